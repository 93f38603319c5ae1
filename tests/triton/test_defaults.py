"""The cost model, on the timings that its rates for waiting loops were set by. They are medians of graph replays."""

import json
from pathlib import Path

import pytest

from tilec.backends import triton
from tilec.backends.triton.schedule import predictions
from tilec.harness.problems import example_call
from tilec.kernels.benchmarks.sources import HERE
from tilec.language import load_file, load_text
from tilec.runtime.devices import target_named
from tilec.runtime.launchers import read_schedule
from tilec.schedule import Schedule
from tilec.variant import describe

TIMINGS = json.loads((Path(__file__).parent / "timings.json").read_text())["microseconds"]
KERNELS = load_file(HERE / "attention.tile") | load_file(HERE / "edits.tile") | load_file(HERE / "everyday.tile")


@pytest.mark.parametrize("case", TIMINGS)
def test_the_schedule_that_it_ranks_first_was_within_a_tenth_of_the_fastest(case):
    name, *settings = case.split()
    sizes = {dimension: int(size) for dimension, size in (each.split("=") for each in settings)}
    call, _ = example_call(KERNELS[name], KERNELS[name].examples[0], sizes)
    variant, timed = describe(call.program, call.arguments, target_named("sm_90a")), TIMINGS[case]
    first = min(timed, key=lambda text: predictions(variant, call.sizes, read_schedule(call.program, text))[0].cycles)
    assert timed[first] <= 1.1 * min(timed.values())


def test_causal_tiles_of_several_heads_run_together():
    call, _ = example_call(KERNELS["attention"], KERNELS["attention"].examples[0], {})
    variant = describe(call.program, call.arguments, target_named("sm_90a"))
    assert triton.choose_schedule(variant, call.sizes, Schedule()).grid(0).group == 4


ROW_SUMS = """
import tilec as tc

Blocks, Rows, Width = tc.dims("Blocks Rows Width")


@tc.kernel
@tc.example(Blocks=8192, Rows=64, Width=128)
def row_sums(x: tc.Tensor[Blocks, Rows, Width]):
    out = tc.empty([Blocks, Rows])
    for block in tc.grid(Blocks):
        out[block, :] = tc.sum(x[block, :, :], axis=1)
    return out
"""


@pytest.mark.parametrize(("sizes", "warps"), [({}, 4), ({"Blocks": 64}, 8), ({"Rows": 128}, 16)])
def test_many_short_blocks_have_four_warps(sizes, warps):
    definition = load_text(ROW_SUMS, "row_sums.tile")["row_sums"]
    call, _ = example_call(definition, definition.examples[0], sizes)
    variant = describe(call.program, call.arguments, target_named("sm_90a"))
    assert triton.choose_schedule(variant, call.sizes, Schedule()).grid(0).warps == warps
