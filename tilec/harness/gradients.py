"""A derived backward as a kernel for the harness, and the check of the derivation itself.

The two are judged apart. The derived programs are interpreted in float64 and compared with `autograd`'s reference,
which they must match closely. A backend then runs them as it would any kernel, against their own interpretation.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch

from tilec.autodiff import Derivation
from tilec.harness.autograd import reference_gradients
from tilec.harness.compare import index_of_most
from tilec.harness.judge import Verdict
from tilec.harness.memory import Arena, TensorSpec
from tilec.harness.problems import LARGE, Problem
from tilec.interpreter import interpret
from tilec.ir import Empty, Program, Tensor
from tilec.ir.evaluate import evaluate_host, read_arguments
from tilec.language import Draw
from tilec.passes import tilings
from tilec.runtime.arguments import Call
from tilec.runtime.derived import backward_arguments, bind_program, definition_of, derivation_of
from tilec.runtime.guards import as_tuple
from tilec.runtime.operators import allocate_results

TOLERANCE = 1e-6  # of the largest gradient. Both sides are in float64, but for constants that one side folds in f32.
_LARGE_TILE = 256


def derive_all(program: Program) -> Derivation:
    """For every float tensor among the arguments."""
    floats = (each.name for each in program.parameters if isinstance(each, Tensor) and each.dtype.kind == "float")
    return derivation_of(program, tuple(floats))


@dataclass(frozen=True)
class BackwardProblem(Problem):
    """Its arguments are those of the `forward` problem, what the interpreter saves from them, and random gradients."""

    forward: Problem | None = None
    derivation: Derivation | None = None

    def arguments(self, arena: Arena, seed: int = 0) -> list[Any]:
        assert self.forward and self.derivation
        names = [each.name for each in self.program.parameters]
        generator = torch.Generator(self.home(arena.device)).manual_seed(seed + 1)
        known = _named(self.forward.program, self.forward.arguments(arena, seed))
        if self.derivation.saved:
            program = self.derivation.forward or self.forward.program
            tiles = {each.name: _LARGE_TILE for each in tilings(program) if not each.fixed and self.elements > LARGE}
            at_home = [each.to(self.home(arena.device)) if torch.is_tensor(each) else each for each in known.values()]
            outputs = as_tuple(interpret(program, at_home, tiles, empty=torch.zeros))
            for tensor, output in zip(program.returned, outputs):
                if tensor.name in self.derivation.saved:
                    known[tensor.name] = arena.empty(output.shape, dtype=output.dtype).copy_(output)
        known |= backward_arguments(self.derivation, known)
        specs = zip(names, self.specs, strict=True)
        known |= {name: arena.argument(spec, generator) for name, spec in specs if name in self.derivation.incoming}  # type: ignore[arg-type]
        return [known[name] for name in names]


def backward_problem(problem: Problem, derivation: Derivation | None = None) -> BackwardProblem:
    """It raises `NotDifferentiable` if there is none."""
    derivation = derivation or derive_all(problem.program)
    program, arguments = derivation.forward or problem.program, problem.meta_arguments()
    known = _named(program, arguments)
    known |= {each.name: made for each, made in zip(program.returned, as_tuple(allocate_results(program, arguments)))}
    named = backward_arguments(derivation, known) | {
        name: known[result] for name, result in derivation.incoming.items()
    }
    own = dict(zip((each.name for each in program.parameters), problem.specs, strict=True))
    specs = tuple(own.get(each.name, _spec(each.name, named[each.name])) for each in derivation.backward.parameters)
    return BackwardProblem(
        problem.label, derivation.backward, problem.sizes, specs, forward=problem, derivation=derivation
    )


def backward_call(call: Call, problem: Problem) -> tuple[Call, BackwardProblem]:
    """As `example_call` gives them for the kernel itself."""
    backward = backward_problem(problem)
    named = _named(backward.program, backward.meta_arguments())
    return bind_program(definition_of(call.definition, backward.program), backward.program, named), backward


def _named(program: Program, arguments: list[Any]) -> dict[str, Any]:
    return {each.name: value for each, value in zip(program.parameters, arguments, strict=True)}


def _spec(name: str, value: Any) -> Any:
    if not torch.is_tensor(value):
        return value
    return TensorSpec(name, value.dtype, tuple(value.shape), value.stride(), 0, Draw())


def memory_report(problem: BackwardProblem, tiles: Mapping[str, int]) -> str:
    """What is kept between the two passes, and what the backward allocates while it runs."""
    derivation, program = problem.derivation, problem.program
    assert derivation and problem.forward
    host = evaluate_host(program, read_arguments(program, problem.meta_arguments()), lambda tiling: tiles[tiling.name])
    results = {each.name for each in problem.forward.program.returned}
    tensors = [each for each in program.parameters if isinstance(each, Tensor) and each.name not in derivation.incoming]
    groups = {
        "arguments and results that it reads": [
            t for t in tensors if t.name in results or t.name not in derivation.saved
        ],
        "saved by the forward pass": [t for t in tensors if t.name in derivation.saved and t.name not in results],
        "workspaces of the backward": [
            op.tensor
            for op in program.body
            if isinstance(op, Empty) and op.tensor not in program.returned and not op.reuses
        ],
    }
    lines = [f"gradients of {', '.join(derivation.wanted)}"]
    for title, group in groups.items():
        shapes = {tensor: [int(host[size]) for size in tensor.sizes] for tensor in group}
        sizes = {tensor: torch.Size(shape).numel() * tensor.dtype.itemsize for tensor, shape in shapes.items()}
        lines.append(f"{title}: {sum(sizes.values()):,} bytes")
        lines += [f"  {tensor.name}: {tensor.dtype}{shapes[tensor]}, {sizes[tensor]:,} bytes" for tensor in group]
    lines += [f"{location}: {note}" for location, note in derivation.notes]
    return "\n".join(lines)


def check_derivation(
    problem: Problem, tiles: Mapping[str, int], other: Mapping[str, int], derivation: Derivation | None = None
) -> Verdict:
    """The reference and the forward pass run on `tiles`. The backward does too, but for those in `other`."""
    derivation, device = derivation or derive_all(problem.program), torch.device("cpu")
    arguments, generator = problem.arguments(Arena(device)), torch.Generator().manual_seed(1)
    program = derivation.forward or problem.program

    def run(program: Program, arguments: list[Any], sizes: Mapping[str, int]) -> tuple[torch.Tensor, ...]:
        own = {each.name: sizes[each.name] for each in tilings(program) if each.name in sizes and not each.fixed}
        return as_tuple(interpret(program, arguments, own, float64=True, empty=Arena(device).empty))

    known = _named(program, arguments) | dict(
        zip((each.name for each in program.returned), run(program, arguments, tiles))
    )
    floats = [each.name for each in problem.program.new_results if each.dtype.kind == "float"]
    incoming = {name: torch.randn(known[name].shape, dtype=torch.float64, generator=generator) for name in floats}
    named = backward_arguments(derivation, known) | {name: incoming[of] for name, of in derivation.incoming.items()}
    outputs = run(
        derivation.backward, [named[each.name] for each in derivation.backward.parameters], {**tiles, **other}
    )
    for location, flags in zip(derivation.checks, outputs[len(derivation.wanted) :]):
        if not flags[-1]:
            return Verdict(
                skipped="no gradient",
                note=f"{location}: this loop's ranges leave their tensor, so a backward pass would raise",
            )
    reference = reference_gradients(problem.program, arguments, derivation.wanted, incoming, tiles)
    verdict = Verdict()
    for (name, exact), found in zip(reference.items(), outputs):
        finite = exact.isfinite()
        if not finite.all():
            verdict = replace(verdict, note=f"autograd's gradient of `{name}` is not finite everywhere")
        if finite.any():
            error = torch.where(finite, (found - exact).abs().nan_to_num(nan=torch.inf), 0)
            if error.max() > TOLERANCE * max(float(exact[finite].abs().max()), TOLERANCE):
                at = index_of_most(error)
                return Verdict(
                    f"the derived gradient of {name}{list(at)} is {found[at]:.9g}, and autograd's is {exact[at]:.9g}"
                )
            verdict = replace(verdict, compared=verdict.compared or bool(exact[finite].any()))
    return verdict
