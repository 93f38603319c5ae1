"""Runs compiled code on one problem, and says what is wrong with what it did, if anything."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from tilec.harness.compare import compare, index_of_most, least_error, tile_of
from tilec.harness.memory import Arena
from tilec.harness.problems import LARGE, Problem
from tilec.harness.sampling import choose_sample
from tilec.harness.workers import computing_reference
from tilec.interpreter import Sample, interpret
from tilec.ir import Program, Store, Tensor
from tilec.ir.walk import walk, written
from tilec.passes import tilings
from tilec.runtime.guards import as_tuple
from tilec.runtime.launchers import interpreter_tiles

RUNS = {"cuda": 3}  # by device type, how many runs must give the same bits; other devices run once
# The interpreter would take minutes over a large problem, so it runs some iterations, on large tiles.
SAMPLED_ITERATIONS = 64
_LARGE_TILE = 256


@dataclass(frozen=True)
class Verdict:
    fault: str = ""
    norm: float = 0.0
    worst: float = 0.0
    note: str = ""
    compared: bool = False  # at least one number
    skipped: str = ""  # why there was no reference to compare with


@dataclass(frozen=True)
class _Reference:
    exact: dict[str, torch.Tensor]  # the outputs, in float64
    rounded: dict[str, torch.Tensor]  # every argument and output, at the kernel's dtypes
    known: dict[str, torch.Tensor]  # where an output was computed, if not everywhere


_last: dict[object, _Reference] = {}  # only the latest, which the next backend or schedule often needs


def judge(problem: Problem, run: Callable[..., Any], tiles: Mapping[str, int], device: torch.device) -> Verdict:
    """`run(*arguments, empty=...)` is given poisoned outputs and guarded memory. `tiles` only name a faulty tile.

    The checks that need no reference come first, so they are made even if the reference proves too slow.
    """
    results, fault = _observe(problem, run, device)
    for _ in range(0 if _sums_in_any_order(problem.program) else RUNS.get(device.type, 1) - 1):
        fault = fault or _rerun_fault(problem, run, results, tiles, device)
    if fault:
        return Verdict(fault)
    with computing_reference():
        reference = _reference(problem, device, sampled=problem.elements > LARGE)
        if any((results[name].isnan() & ~known).any() for name, known in reference.known.items()):
            # Only the full reference can tell whether an element outside the sample should have been written.
            reference = _reference(problem, device, sampled=False)
        return _compare_all(problem.program, results, reference, tiles)


def _sums_in_any_order(program: Program) -> bool:
    stores = (op for op in walk(program.body) if isinstance(op, Store))
    return any(op.atomic == "add" and op.tensor.dtype.kind == "float" for op in stores)


def _rerun_fault(
    problem: Problem,
    run: Callable[..., Any],
    results: Mapping[str, torch.Tensor],
    tiles: Mapping[str, int],
    device: torch.device,
) -> str:
    again, fault = _observe(problem, run, device)
    if fault:
        return fault
    for name, result in results.items():
        if (index := _first_difference(result, again[name])) is not None:
            return f"two runs differ, first in {_element(problem.program, name, index, tiles)}"
    return ""


def _observe(problem: Problem, run: Callable[..., Any], device: torch.device) -> tuple[dict[str, torch.Tensor], str]:
    arena = Arena(device)
    arguments = problem.arguments(arena)
    returned = run(*arguments, empty=arena.empty)
    if device.type == "cuda":
        torch.cuda.synchronize(device)  # so that a kernel that hangs does so here, and not in the reference
    results = _by_name(problem.program, arguments, returned)
    return {name: result.to(problem.home(device)) for name, result in results.items()}, arena.trespass() or ""


def _by_name(program: Program, arguments: list[Any], returned: Any) -> dict[str, torch.Tensor]:
    pairs = [*zip(program.parameters, arguments), *zip(program.returned, as_tuple(returned), strict=True)]
    return {each.name: value for each, value in pairs if isinstance(each, Tensor)}


def _reference(problem: Problem, device: torch.device, sampled: bool) -> _Reference:
    device = problem.home(device)
    key = (problem.identity, frozenset(problem.tiles.items()), device, sampled)
    if key in _last:
        return _last[key]
    _last.clear()
    program = problem.program
    large = {tiling.name: _LARGE_TILE for tiling in tilings(program) if problem.elements > LARGE}
    tiles = interpreter_tiles(program, problem.tiles or large)
    stored = written(program.body)
    outputs = {each.name for each in (*stored, *program.returned)}
    sample = Sample({})
    if sampled:
        sample = choose_sample(program, problem.arguments(Arena(device)), tiles, SAMPLED_ITERATIONS)

    def interpreted(float64: bool) -> dict[str, torch.Tensor]:
        arena = Arena(device)
        arguments = [
            value.double() if float64 and each in stored and each.dtype.kind == "float" else value
            for each, value in zip(program.parameters, problem.arguments(arena))
        ]
        returned = interpret(program, arguments, tiles, float64=float64, empty=arena.empty, sample=sample)
        return _by_name(program, arguments, returned)

    exact = {name: tensor for name, tensor in interpreted(float64=True).items() if name in outputs}
    known = dict(sample.written)
    _last[key] = _Reference(exact, interpreted(float64=False), known)
    return _last[key]


def _compare_all(
    program: Program, results: Mapping[str, torch.Tensor], reference: _Reference, tiles: Mapping[str, int]
) -> Verdict:
    norm, worst, note = 0.0, 0.0, ""
    for name, result in results.items():
        rounded = reference.rounded[name]
        if (result.shape, result.dtype) != (rounded.shape, rounded.dtype):
            return Verdict(
                f"`{name}` is {result.dtype} {list(result.shape)}, not {rounded.dtype} {list(rounded.shape)}"
            )
        if name not in reference.exact:
            if (index := _first_difference(result, rounded)) is not None:
                return Verdict(f"changed {name}{list(index)}, which the kernel only reads")
            continue
        exact = reference.exact[name]
        known = reference.known.get(name, torch.ones((), dtype=torch.bool, device=exact.device))
        found = compare(result, exact, rounded, known, least_error(program))
        if not found.passed:
            value = result[found.index].item()
            return Verdict(
                f"{_element(program, name, found.index, tiles)} is {value:.6g}"
                f"{' (never written?)' if value != value else ''} and should be {exact[found.index].item():.6g};"
                f" the error is {found.norm:.3g} times the interpreter's by norm and {found.worst:.3g} times at worst"
            )
        norm, worst = max(norm, found.norm), max(worst, found.worst)
        if (exact.isnan() & known).any():
            note = f"the interpreter leaves elements of `{name}` unwritten or NaN"
    return Verdict("", norm, worst, note, compared=any(not each.isnan().all() for each in reference.exact.values()))


def _element(program: Program, name: str, index: tuple[int, ...], tiles: Mapping[str, int]) -> str:
    tile = tile_of(program, name, index, tiles)
    return f"{name}{list(index)}" + (f" (tile {tile})" if tile else "")


def _first_difference(first: torch.Tensor, second: torch.Tensor) -> tuple[int, ...] | None:
    """Compares bits, so that a NaN equals itself."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[first.itemsize]
    first, second = first.view(bits), second.view(bits)
    return None if torch.equal(first, second) else index_of_most((first != second).to(torch.uint8))
