"""The loops that Triton would not pipeline as they are written."""

import math
import re

import pytest
import torch

from tests.triton.compiled import compile_text, pipelined_ir, planned
from tests.triton.test_targets import MATRICES, PRODUCT, SQUARE
from tilec.backends import triton
from tilec.backends.triton.hazards import find_hazard
from tilec.interpreter import interpret
from tilec.runtime.devices import default_device

pytest.importorskip("triton")

ON_GPU = [pytest.mark.gpu] * torch.cuda.is_available()
SKIPPING = f"{MATRICES}, live: tc.Tensor[K]"


def skipping(lines, over="tc.tiles(K)"):
    return PRODUCT.replace("acc += a[m, k] @ b[n, k].T", lines.replace("\n", "\n" + " " * 12)).replace(
        "tc.tiles(K)", over
    )


def agrees(variant, schedule, *arguments):
    """The third argument is the output."""
    expected, results = ([each.clone().to(device) for each in arguments] for device in ("cpu", default_device()))
    interpret(variant.program, expected, schedule.tiles)
    triton.load(variant, schedule)(*results)
    torch.testing.assert_close(results[2].cpu(), expected[2], rtol=0, atol=0)


SKIPS = [
    ("if live[k.id] > 0:\n    acc += a[m, k] @ b[n, k].T", "tc.tiles(K)"),
    ("if live[k.id] <= 0:\n    continue\nacc = a[m, k] @ b[n, k].T - acc", "reversed(tc.tiles(3, K))"),
    ("x = a[m, k]\nif live[k.start] > 0 and k.id % 3 != m.id:\n    acc = x @ b[n, k].T - acc", "tc.tiles(K)"),
]


@pytest.mark.parametrize(("lines", "over"), [pytest.param(*each, marks=ON_GPU) for each in SKIPS])
@pytest.mark.parametrize(("length", "share"), [(16 * 130 + 5, 0.2), (16 * 64, 1), (40, 0), (0, 1)])
def test_only_the_live_iterations_run_and_in_order(lines, over, length, share):
    shapes = {"a": (20, length), "b": (16, length), "out": (20, 16), "live": (length,)}
    variant, schedule = planned(skipping(lines, over), SKIPPING, "m=16 n=16 k=16 stages=3", **shapes)
    torch.manual_seed(0)
    a, b, out = (torch.randint(-3, 4, shapes[name]).float() for name in ("a", "b", "out"))
    assert "lowest_bit" in triton.emit(variant, schedule)
    agrees(variant, schedule, a if share else a * math.inf, b, out, (torch.rand(length) < share).float())


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a", "sm_100a"])
def test_a_dot_in_a_branch_is_pipelined(arch):
    launch = planned(skipping(*SKIPS[0]), SKIPPING, "", arch, torch.bfloat16, **SQUARE, live=(4096,))
    code = pipelined_ir(*launch)
    assert launch[1].grid(0).stages > 2 and re.search(r"async_(tma_)?copy", code) and find_hazard(code) is None


def test_a_branch_stays_if_the_other_iterations_do_something():
    body = skipping("if live[k.id] > 0:\n    acc += a[m, k] @ b[n, k].T\nacc *= 0.5")
    assert "lowest_bit" not in triton.emit(*planned(body, SKIPPING, "stages=3", **SQUARE, live=(4096,)))


def test_only_a_short_last_tile_is_masked():
    body = PRODUCT.replace("a[m, k] @", "tc.exp2(a[m, k]) @")
    shapes = {"a": (20, 150), "b": (16, 150), "out": (20, 16)}
    variant, schedule = planned(body, MATRICES, "m=16 n=16 k=16", **shapes)
    _, full, last = triton.emit(variant, schedule).partition("def launch")[0].split("    for ")
    assert "tl.where" not in full and "tl.where" in last
    agrees(variant, schedule, *(torch.randint(0, 4, shape).float() for shape in shapes.values()))


@pytest.mark.parametrize("over", ["tc.tiles(K)", "tc.tiles(3, K - 9)", "reversed(tc.tiles(K - 9))"])
@pytest.mark.parametrize("lean", ["true", "false"])
@pytest.mark.parametrize("length", [pytest.param(n, marks=ON_GPU) for n in (12, 73, 150)])
def test_a_lean_loop_has_a_last_tile_of_its_own_only_for_a_loads_sake(over, lean, length):
    body = skipping("acc += tc.exp2(a[m, k]) @ b[n, k].T", over)
    shapes = {"a": (20, length), "b": (16, length), "out": (20, 16)}
    variant, schedule = planned(body, MATRICES, f"m=16 n=16 k=16 lean={lean}", **shapes)
    source = triton.emit(variant, schedule).partition("def launch")[0]
    assert source.count("tl.dot(") == (1 if (lean, over) == ("true", "tc.tiles(K)") else 2)
    assert source.count("    for ") == (1 if lean == "true" else 2)
    agrees(variant, schedule, *(torch.randint(0, 4, shape).float() for shape in shapes.values()))


def test_rows_that_are_aligned_to_eight_bytes_are_copied_eight_at_a_time():
    shapes = {"a": (128, 260), "b": (128, 260), "out": (128, 128)}
    ptx = compile_text(PRODUCT, MATRICES, "m=64 n=64 k=32 stages=3", dtype=torch.bfloat16, **shapes)["ptx"]
    assert set(re.findall(r"cp\.async\.c[ag]\S+ \[.*?\], \[.*?\], (\w+)", ptx)) == {"0x8"} and "ld.global" not in ptx


@pytest.mark.parametrize(
    ("length", "shift"), [pytest.param(*each, marks=ON_GPU) for each in [(44, 0), (42, 0), (43, 2)]]
)
def test_narrow_vectors_reach_every_element(length, shift):
    shapes = {"a": (20, 42), "b": (16, 42), "out": (20, 16)}
    variant, schedule = planned(PRODUCT, MATRICES, "m=16 n=16 k=16 stages=3", dtype=torch.bfloat16, **shapes)
    a, b = torch.randint(-2, 3, (2, 20, shift + length + length % 2), device=default_device()).bfloat16()
    a, b, out = a[:, shift : shift + length], b[:16, shift : shift + length], a.new_empty(20, 16)
    triton.load(variant, schedule)(a, b, out)
    assert torch.equal(out, a @ b.T)


def test_a_recurrence_with_few_blocks_loads_many_steps_ahead():
    body = """
        for n in tc.grid(tc.tiles(N)):
            state = tc.zeros([n])
            for t in range(M):
                state = state * 0.5 + x[t, n]
                out[t, n] = state
    """
    signature, shapes = "x: tc.Tensor[M, N], out: tc.Tensor[M, N]", dict.fromkeys(("x", "out"), (4096, 8192))
    code = pipelined_ir(*planned(body, signature, dtype=torch.bfloat16, **shapes))
    assert code.count("async_copy_global_to_local") > 8 and find_hazard(code) is None


COLUMN_SUMS = """
    for n in tc.grid(tc.tiles(N)):
        first, second = tc.full([n], 5.0), tc.zeros([n])
        for m in tc.tiles(3, M):
            first += tc.sum(x[m, n] + 1.0, axis=0)
            second = tc.sum(x[m, n] * y[m, n], axis=0) + second
        out[0, n] = first
        out[1, n] = second
"""


@pytest.mark.parametrize("schedule", [pytest.param(each, marks=ON_GPU) for each in ("m=24 n=32", "m=16 n=8 split=4")])
@pytest.mark.parametrize("rows", [2, 200])
def test_rows_are_summed_after_their_loop(schedule, rows):
    shapes = {"x": (rows, 40), "y": (rows, 40), "out": (2, 40)}
    signature = "x: tc.Tensor[M, N], y: tc.Tensor[M, N], out: tc.Tensor[2, N]"
    variant, chosen = planned(COLUMN_SUMS, signature, schedule, **shapes)
    sums = [line for line in triton.emit(variant, chosen).splitlines() if "tl.sum(" in line]
    assert len(sums) == 2 and not any(line.startswith(" " * 8) for line in sums)
    torch.manual_seed(0)
    agrees(variant, chosen, *(torch.randint(-3, 4, shape).float() for shape in shapes.values()))
