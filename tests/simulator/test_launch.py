"""What concerns a whole block is in the plan: damage to it fails in the simulator, and changes the emitted module."""

from dataclasses import replace

import pytest

from tests.simulator.plans import planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.registers import launch_registers
from tilec.backends.simulator import faults

PRODUCT = "k=64 stages=2 split=1 pingpong=false persistent=true"
BIASED = """\
import tilec as tc

M, N, D = tc.dims("M N D")


@tc.kernel
@tc.example(M=72, N=136, D=64, dtype=tc.bf16)
def biased(q: tc.Tensor[M, D], k: tc.Tensor[N, D], v: tc.Tensor[N, D], bias: tc.Tensor[N]):
    out = tc.empty([M, D], q.dtype)
    for m in tc.grid(tc.tiles(M)):
        queries = q[m, :]
        acc = tc.zeros([m, D])
        for n in tc.tiles(N):
            weights = tc.sigmoid(queries @ k[n, :].T + bias[n].to(tc.f32)[None, :])
            acc += weights.to(v.dtype) @ v[n, :]
        out[m, :] = acc
    return out
"""


def packed():
    plans = planned("product", f"{PRODUCT} m=128 n=160 warps=4 blocks=2 cluster=1")
    assert plans.plans[0].packing.count == 2
    return plans


def reallocating():
    plans = planned("product", f"{PRODUCT} m=256 n=192 warps=8 blocks=1 cluster=1")
    assert [role.registers for role in plans.plans[0].roles] == [232, 40]
    return plans


def clustered():
    return planned("product", f"{PRODUCT} m=128 n=128 warps=4 blocks=1 cluster=2")


def without_dots():
    return planned("shifted", "warps=4")


def paired(cluster=2):
    return planned(
        "product", f"m=128 n=128 k=64 warps=4 stages=2 split=1 persistent=true cluster={cluster}", "sm_100a", M=1032
    )


def repacked(plans, **fields):
    return plans.with_fields(packing=replace(plans.plans[0].packing, **fields))


def with_registers(plans, *counts):
    roles = zip(plans.plans[0].roles, counts, strict=True)
    return plans.with_fields(roles=tuple(replace(role, registers=count) for role, count in roles))


def without_in_prologue(plans, kind):
    return plans.with_fields(prologue=tuple(op for op in plans.plans[0].prologue if not isinstance(op, kind)))


def only_a_blocks_barrier(plans):
    prologue = [p.BlockSync() if isinstance(op, p.BlockSync) else op for op in plans.plans[0].prologue]
    return plans.with_fields(prologue=tuple(prologue))


def waiting_after_the_first_load(plans):
    late = plans.without("compute", p.GridDependencyWait)
    return late.changed("compute", p.LoadGlobal, lambda op: [op, p.GridDependencyWait()])


DAMAGES = {
    "packed CTAs share memory": (packed, lambda plans: repacked(plans, shared_bytes=1024), "overlaps the next"),
    "packed CTAs share a named barrier": (packed, lambda plans: repacked(plans, barriers=0), "named barrier 1 is also"),
    "more registers than the pool has": (reallocating, lambda plans: with_registers(plans, 240, 40), "pool never has"),
    "a producer keeps too many": (reallocating, lambda plans: with_registers(plans, 232, 48), "pool never has"),
    "registers that setmaxnreg cannot name": (reallocating, lambda plans: with_registers(plans, 228, 40), "cannot ask"),
    "no wait for the previous kernel": (
        reallocating,
        lambda plans: without_in_prologue(plans, p.GridDependencyWait),
        "while the previous kernel may still run",
    ),
    "a late wait for the previous kernel": (
        without_dots,
        waiting_after_the_first_load,
        "previous kernel may still run",
    ),
    "no signal to the next kernel": (
        reallocating,
        lambda plans: plans.without("loader", p.LaunchDependents),
        "without letting the next kernel start",
    ),
    "no barrier after the initialisation": (
        reallocating,
        lambda plans: without_in_prologue(plans, p.BlockSync),
        "known to be initialised",
    ),
    "a cluster starts without its barrier": (clustered, only_a_blocks_barrier, "known to be initialised"),
    "a pair exits without its barrier": (paired, lambda plans: plans.with_fields(epilogue=()), "frees the pair's TMEM"),
    "a commit reaches only the even block": (
        paired,
        lambda plans: plans.with_pipeline("acc", commit_reach="block"),
        faults.DEADLOCK,
    ),
    "a release reaches only the even block": (
        paired,
        lambda plans: plans.with_pipeline("a_b", release_reach="block"),
        faults.DEADLOCK,
    ),
    "a release reaches only its own pair": (
        lambda: paired(cluster=4),
        lambda plans: plans.with_pipeline("a_b", release_reach="pair"),
        "",
    ),
    "an epilogue releases in its own block": (
        paired,
        lambda plans: plans.with_pipeline("acc", release_reach="block"),
        "",
    ),
    "a multicast stage is released in one block": (
        clustered,
        lambda plans: plans.with_pipeline("a_b", release_reach="block"),
        "",
    ),
}


@pytest.mark.parametrize("make", [packed, reallocating, clustered, without_dots, paired])
def test_the_undamaged_plans_pass(make):
    make().check()


@pytest.mark.parametrize("name", DAMAGES)
def test_damage_shows_in_the_simulator_and_in_the_module(name):
    make, damage, message = DAMAGES[name]
    plans = make()
    assert message in damage(plans).fault().message
    assert damage(plans).source != plans.source


def test_roles_in_two_warpgroups_keep_only_what_the_pool_leaves(tmp_path):
    """Idle warps fill up the last warpgroup, so every thread starts with fewer registers than nine warps would."""
    (file := tmp_path / "biased.tile").write_text(BIASED)
    planned("biased", "blocks=2 m=64 n=64 warps=4", "sm_100a", str(file)).check()
    plans = planned("biased", "blocks=2 m=128 n=64 warps=4", "sm_100a", str(file))
    (plan,) = plans.plans
    assert launch_registers(plan.architecture, plan.warps, plan.resident) == 80
    assert [role.registers for role in plan.roles] == [176, 32, 32, 32, 32]
    plans.check()
    assert "pool never has" in with_registers(plans, 176, 64, 64, 64, 64).fault().message
