"""Derived gradients against autograd in float64, and the shapes that make them fast."""

from functools import cache
from pathlib import Path

import pytest
import torch

import tilec as tc
from tests.language.sources import kernel
from tilec.autodiff import derivatives
from tilec.autodiff.activity import STEP_FUNCTIONS
from tilec.harness.gradients import backward_problem, check_derivation, derive_all
from tilec.harness.judge import judge
from tilec.harness.problems import example_call
from tilec.ir import Dot, Empty, For, Grid, Store
from tilec.ir.functions import FUNCTIONS
from tilec.ir.walk import walk
from tilec.passes import tilings
from tilec.runtime.devices import backend_module, target_of
from tilec.runtime.selection import named_backend
from tilec.schedule import Schedule
from tilec.variant import describe

ROOT = Path(__file__).parents[2]
CASES = tc.load(Path(__file__).with_name("cases.tile"))
NAMES = [each.definition.name for each in CASES]


@cache
def problem_of(name, file=None, **sizes):
    definition = (tc.load(ROOT / file) if file else CASES)[name].definition
    return example_call(definition, definition.examples[0], sizes)[1]


def verdict_of(problem):
    """The backward gets other tile sizes than the forward pass, and a different one for each loop."""
    backward = [each.name for each in tilings(derive_all(problem.program).backward)]
    forward = dict.fromkeys((each.name for each in tilings(problem.program) if not each.fixed), 32)
    return check_derivation(problem, forward, {name: (24, 16, 20)[at % 3] for at, name in enumerate(backward)})


@pytest.mark.parametrize("name", NAMES)
def test_the_gradient_is_autograds(name):
    verdict = verdict_of(problem_of(name))
    assert verdict.compared and not verdict.fault and not verdict.note, verdict


def test_attention_is_autograds():
    verdict = verdict_of(problem_of("flash_attention", "examples/flash_attention.tile", Batch=1, H=4, G=2, L=70, D=8))
    assert verdict.compared and not verdict.fault, verdict


def test_the_check_notices_a_wrong_derivative(monkeypatch):
    monkeypatch.setitem(derivatives.DERIVATIVES, "tanh", (lambda y, x: 1 - y * x,))
    assert "autograd's is" in verdict_of(problem_of.__wrapped__("branches", "tests/autodiff/cases.tile")).fault


@pytest.mark.parametrize("name", ["mlp", "windowed", "packed_recurrence", "gathers", "overwrites", "folds"])
def test_a_backend_runs_the_backward(device, name):
    if named_backend() == "interpreter":
        pytest.skip("the interpreter is the reference")
    problem, backend = backward_problem(problem_of(name)), backend_module(named_backend())
    variant = describe(problem.program, problem.meta_arguments(), target_of(device))
    schedule = backend.choose_schedule(variant, problem.sizes, Schedule())
    verdict = judge(problem, backend.load(variant, schedule), schedule.tiles, device)
    assert verdict.compared and not verdict.fault, verdict


def test_every_function_of_floats_has_a_derivative():
    smooth = {name for name, each in FUNCTIONS.items() if "float" in each.kinds and not each.compares}
    selecting = {"cast", "bitcast", "where", "maximum", "minimum"}
    assert smooth - selecting - set(STEP_FUNCTIONS) == set(derivatives.DERIVATIVES)


def outline(program):
    """For each grid, its number of dots and the tensors that it stores to. An atomic has a `+`."""
    return [
        (
            sum(isinstance(op, Dot) for op in walk(grid.body)),
            *sorted({op.tensor.name + "+" * bool(op.atomic) for op in walk(grid.body) if isinstance(op, Store)}),
        )
        for grid in program.body
        if isinstance(grid, Grid)
    ]


def test_a_matmuls_gradients_are_two_matmuls():
    derivation = derive_all(problem_of("matmul", "kernels/matmul.tile").program)
    assert sorted(outline(derivation.backward)) == [(1, "da"), (1, "db")]
    assert derivation.forward is None and not any(op.fill for op in derivation.backward.body if isinstance(op, Empty))


def test_an_mlp_keeps_its_activations_and_multiplies_four_times():
    derivation = derive_all(problem_of("mlp").program)
    assert len(derivation.saved) == 2 and sum(dots for dots, *_ in outline(derivation.backward)) == 4


def test_attention_saves_nothing_for_each_iteration_and_needs_no_atomics():
    backward = derive_all(problem_of("flash_attention", "examples/flash_attention.tile").program).backward
    loops = [op for op in walk(backward.body) if isinstance(op, For)]
    assert not any(isinstance(op, Store) for loop in loops for op in walk(loop.body))
    assert outline(backward)[-1] == (8, "dk", "dv")


def test_a_recurrence_only_stores_its_states():
    backward = derive_all(problem_of("packed_recurrence").program).backward
    assert [dots for dots, *stores in outline(backward) if any("tape" in name for name in stores)] == [1, 1]


def test_log_softmax_writes_its_gradient_once():
    derivation = derive_all(problem_of("log_softmax").program)
    assert outline(derivation.backward) == [(0, "dx")] and len(derivation.saved) == 2


def test_what_depends_on_a_tile_size_is_not_saved():
    assert derive_all(problem_of("split_prefix").program).saved == ()


def gradient(expression, values):
    body = f"out = tc.empty([M])\nfor m in tc.grid(tc.tiles(M)):\n    v = x[m]\n    out[m] = {expression}\nreturn out"
    x = torch.tensor(values, requires_grad=True)
    kernel(body, "x: tc.Tensor[M]")(x).sum().backward()
    return x.grad.tolist()


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("tc.where(v > 0, tc.sqrt(v), 0.0)", [0, 0, 0.25]),
        ("tc.where(v == 0, 1.0, 4 / v)", [-4, 0, -0.25]),
        ("tc.sum(tc.where(v[:, None] > 0, tc.log(v)[:, None] + tc.zeros([m, 2]), 0.0), axis=1)", [0, 0, 0.5]),
        ("tc.minimum(v, 0.0)", [1, 1, 0]),
        ("tc.maximum(v, 0.0)", [0, 1, 1]),
        ("tc.maximum(v, 2 * v)", [1, 1.5, 2]),
        ("v + tc.detach(tc.round(v) - v)", [1, 1, 1]),
    ],
)
def test_selections_and_ties(expression, expected):
    assert gradient(expression, [-1.0, 0.0, 4.0]) == expected


REFUSED = {
    "other iterations may load": (
        """
        out = tc.zeros([M + 1])
        for m in tc.grid(M):
            out[m] = x[m] + out[M] * x[m]
        return out
        """,
        "out[m] = x[m]",
    ),
    "an earlier grid also writes": (
        """
        out = tc.empty([M])
        for m in tc.grid(M):
            out[m] = x[m]
        for m in tc.grid(M):
            tc.atomic_max(out[0], x[m])
        return out
        """,
        "tc.atomic_max",
    ),
    "in a run-time loop": (
        """
        out = tc.zeros([M])
        for _ in range(M):
            for m in tc.grid(M):
                out[m] += x[m]
        return out
        """,
        "for _ in range",
    ),
    "depends on a tile size": (
        """
        tiles = tc.tiles(M)
        out = tc.empty([tiles.count])
        for m in tc.grid(tiles):
            out[m.id] = tc.sum(x[m])
        return out
        """,
        "out = tc.empty",
    ),
}


@pytest.mark.parametrize("cause", REFUSED)
def test_what_cannot_be_derived_raises_at_its_line(cause):
    body, line = REFUSED[cause]
    out = kernel(body, "x: tc.Tensor[M]")(torch.ones(3, requires_grad=True))
    with pytest.raises(tc.TilecError, match=cause) as raised:
        out.sum().backward()
    assert str(raised.value).splitlines()[1].strip().startswith(line)


def test_a_rule_cannot_hide_a_dependence():
    helpers = """
        def scaled(v, x):
            return v * x[0]

        @tc.gradient(scaled)
        def rule(grad, result, v, x):
            return grad, None
    """
    body = "out = tc.empty([M])\nfor m in tc.grid(M):\n    out[m] = scaled(x[m], x)\nreturn out"
    with pytest.raises(tc.TilecError, match="not an argument"):
        kernel(body, "x: tc.Tensor[M]", helpers)(torch.ones(3, requires_grad=True)).sum().backward()


def test_segments_that_leave_their_tensor_raise():
    x = torch.randn(20, 1, 16, requires_grad=True)
    out, _ = CASES.packed_recurrence(x, torch.zeros(1), torch.tensor([0, 200]))
    with pytest.raises(RuntimeError, match="leave their tensor"):
        out.sum().backward()
