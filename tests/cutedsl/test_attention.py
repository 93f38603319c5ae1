"""What makes a loop of two chained dots with a running softmax fast, each in the simulator."""

from collections import Counter

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator import MULTIPROCESSORS, faults
from tilec.backends.simulator.warp_group import HANDLERS
from tilec.ir import For, Reduce
from tilec.ir.walk import walk

FILE = "kernels/benchmarks/attention.tile"


def attention(options="m=128 n=64 warps=8", **sizes):
    return planned("attention", options, "sm_90a", FILE, **({"Batch": 1, "H": 1, "G": 1, "L": 330, "D": 64} | sizes))


def loops_with_dots(plan):
    return [op for op in plan.ops(For, "compute") if any(isinstance(each, p.Mma) for each in op.body)]


def inside(loop, kind):
    return [op for op in walk(loop.body) if isinstance(op, kind)]


@pytest.mark.parametrize("keys", [1, 129, 400])
@pytest.mark.parametrize("options", ["m=128 n=64 warps=8", "m=128 n=80 warps=8", "m=192 n=128 warps=12"])
def test_the_masked_loop_takes_over_the_dot_that_is_owed(options, keys):
    plan = attention(options, L=keys)
    overlapped = [loop for loop in loops_with_dots(plan) if inside(loop, p.MmaWait)[0].pending]
    assert [loop.initial[-1] for loop in overlapped[1:]] == [overlapped[0].results[-1]]
    assert not any(inside(loop, (p.MaskTail, p.ClearShared)) for loop in overlapped)
    plan.check(seed=keys)


def test_a_dot_is_not_delayed_if_its_operand_would_spill():
    plan = attention("m=192 n=96 warps=12", D=128)
    assert not any(op.pending for op in plan.ops(p.MmaWait))
    assert "too many registers" in " ".join(loss.text for loss in plan.plans[0].losses)


def test_warpgroups_take_turns_only_to_start_their_dots():
    body = loops_with_dots(attention())[0].body
    take, give = (n for n, op in enumerate(body) if isinstance(op, p.Turn))
    assert [type(op) for op in body[take + 1 : give]] == [p.Mma, p.Mma]
    assert attention(D=128).ops(p.Turn)
    assert not attention("m=64 n=64 warps=4").ops(p.Turn) and not attention(D=256).ops(p.Turn)


@pytest.mark.parametrize("persistent", ["false", "true"])
def test_a_sum_that_starts_at_the_diagonal_and_is_never_rescaled_takes_turns_too(persistent):
    plan = planned("from_diagonal", f"m=128 n=64 warps=8 persistent={persistent}", "sm_90a", "tests/cutedsl/loops.tile")
    assert inside(loops_with_dots(plan)[0], p.Turn)
    plan.check()


@pytest.mark.parametrize(
    ("step", "fault"),
    [("open", faults.BARRIER), ("take", faults.BARRIER), ("pass", faults.BARRIER), ("close", faults.UNFINISHED)],
)
def test_every_step_of_a_turn_is_needed(step, fault):
    assert attention().without("compute", p.Turn, lambda op: op.step == step).fault().kind == fault


def test_a_turn_may_neither_wait_nor_share_a_named_barrier():
    waiting = attention().changed("compute", p.Turn, lambda op: [op, p.Sync()], lambda op: op.step == "take")
    assert waiting.fault().kind == attention().setting("compute", p.Turn, barrier=1).fault().kind == faults.BARRIER


def test_threads_exchange_row_sums_only_after_the_loop():
    for loop in loops_with_dots(attention()):
        assert [op.kind for op in inside(loop, Reduce)] == ["max"]


@pytest.mark.parametrize("depth", [8, 200])
@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_sum_beside_a_dot_stays_in_its_threads(arch, depth):
    options = "m=128 n=64 k=64 warps=8 split=1 cluster=1"
    plan = planned("normed_product", options, arch, "kernels/benchmarks/edits.tile", M=130, N=72, K=depth)
    [loop] = [op for op in plan.ops(For) if any(isinstance(each, p.ThreadSum) for each in op.body)]
    assert not inside(loop, (Reduce, p.Sync, p.StoreShared))
    plan.check()


@pytest.mark.parametrize(("heads", "keys"), [(1, 64), (3, 150)])
@pytest.mark.parametrize("blocks", [1, 2])
def test_a_persistent_block_takes_a_long_tile_and_a_short_one(heads, keys, blocks):
    plan = attention(f"m=64 n=64 warps=4 persistent=true group=1 blocks={blocks}", H=heads, L=keys)
    assert "pair = " in plan.source
    plan.check()


@pytest.mark.parametrize("tiles", [4, 5])
def test_persistent_blocks_get_equal_work(tiles, monkeypatch):
    keys, load = Counter(), HANDLERS[p.TmaLoad]

    def counted(group, op):
        keys[group.block.number] += 1
        return load(group, op)

    monkeypatch.setitem(HANDLERS, p.TmaLoad, counted)
    attention("m=64 n=64 warps=4 persistent=true group=1 blocks=1", H=2 * MULTIPROCESSORS, L=64 * tiles).check()
    assert len(keys) == MULTIPROCESSORS and len(set(keys.values())) == 1


def test_results_are_staged_over_finished_operands_if_shared_memory_is_full():
    plan = attention("m=128 n=80 warps=8 stages=2 persistent=false split=1", D=256, L=240)
    assert plan.ops(p.TmaStore) and not plan.plans[0].losses
    plan.check()
    first = next(op for op in plan.plans[0].compute.body if isinstance(op, p.Sync))
    assert plan.without("compute", p.Sync, lambda op: op is first).fault()
    assert not attention("m=128 n=80 warps=8 stages=2 persistent=true", D=256).ops(p.TmaStore)


def test_the_delayed_dot_compiles_without_spills_or_serialising():
    sass = disassemble(*scheduled(FILE, "attention", pinned="m=192 n=128 warps=12", D=64))
    assert "STACK:0" in sass and "gsb0, 0x1" in sass
    assert 4 * sass.count("WARPGROUP.DEPBAR") <= sass.count("HGMMA")


def test_only_a_wide_accumulator_skips_its_rescaling():
    wide = attention(D=256)
    assert all(inside(loop, p.Rescale) for loop in loops_with_dots(wide))
    assert not attention(D=128).ops(p.Rescale)
    wide.check()
