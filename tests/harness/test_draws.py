"""The integers that an example draws."""

import pytest
import torch

import tilec as tc
from tilec.harness.memory import Arena
from tilec.harness.problems import example_call
from tilec.language import load_text

SOURCE = """\
import tilec as tc

N = tc.dims("N")


@tc.kernel
@tc.example(N=300, x=tc.draw({}))
def clear(x: tc.Tensor[N]):
    for n in tc.grid(tc.tiles(N)):
        x[n] = 0
"""


def drawn(options):
    definition = load_text(SOURCE.format(options), "clear.tile")["clear"]
    problem = example_call(definition, definition.examples[0], {})[1]
    return problem.arguments(Arena(torch.device("cpu")))[0].tolist()


@pytest.mark.parametrize(
    ("dtype", "low", "high"),
    [("i32", -7, 293), ("i32", 0, 301), ("i32", 0, 2**31), ("i64", 5, 2**62), ("i64", -(2**63), 2**63 - 1)],
)
def test_distinct_integers_spread_over_any_range(dtype, low, high):
    values = drawn(f"tc.{dtype}, low={low}, high={high}, distinct=True")
    assert len(set(values)) == 300 and values != sorted(values)
    assert low <= min(values) < max(values) < high and max(values) - min(values) > (high - low) / 2


def test_fractional_bounds_hold_for_integers():
    assert set(drawn("tc.i32, low=0.5, high=2.5")) == {1, 2}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("tc.i32, low=0, high=299, distinct=True", "cannot draw 300 distinct values"),
        ("tc.i32, low=0, high=2**40, distinct=True", "cannot tell that many apart"),
        ("tc.i64, low=0, high=1e30", "must fit in 64 bits"),
        ("tc.i64, low=0, high=N * 2**62", "must fit in 64 bits"),
        ("tc.i32, low=0, high=tc.inf", "must be finite"),
    ],
)
def test_an_impossible_draw_is_refused(options, message):
    with pytest.raises(tc.TilecError, match=message):
        drawn(options)
