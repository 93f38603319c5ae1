"""Derives a kernel's backward pass: reverse mode from tile IR to tile IR, before any schedule is chosen.

`reverse` makes a backward that is right and slow. The steps in `_improve` then only move its work about.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from tilec.analysis.dataflow import closure
from tilec.autodiff.activity import Activity
from tilec.autodiff.distribute import distribute
from tilec.autodiff.draft import Draft, NotDifferentiable
from tilec.autodiff.fusion import fuse_loops
from tilec.autodiff.invariance import free_tensors, separate_tilings
from tilec.autodiff.overlay import overlay_tapes
from tilec.autodiff.rescaling import settle_rescaled_sums
from tilec.autodiff.reverse import REPLAY, Reversal, reverse, without_steering
from tilec.autodiff.sums import accumulate, store_plainly, sum_in_blocks
from tilec.autodiff.symbolic import decide_comparisons
from tilec.errors import Location
from tilec.ir import (
    Block,
    Dimension,
    DType,
    Empty,
    For,
    Grid,
    Load,
    LoopIndex,
    Program,
    Require,
    Store,
    Tensor,
    TileSize,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import accessed, blocks, expand, free_values, ranges, results, uses, walk, written

__all__ = ["Derivation", "NotDifferentiable", "derive"]


@dataclass(frozen=True)
class Derivation:
    """Tensors and scalars pass between the kernel's call and the two programs by name."""

    forward: Program | None  # returns the kernel's new results and then what is saved; None if they are all it needs
    backward: Program  # returns the gradient of each of `wanted`, and then a tensor for each of `checks`
    wanted: tuple[str, ...]
    incoming: Mapping[str, str]  # for each parameter of the backward that is a gradient, the name of its result
    saved: tuple[str, ...]  # the parameters of the backward that the forward pass computes
    dimensions: tuple[Dimension, ...]  # of the kernel, which the backward takes as integers
    checks: tuple[Location, ...]  # the loops whose saved states may not have fitted, which a last element of 0 means
    notes: tuple[tuple[Location, str], ...]  # where the backward is slower than it might be, or reuses memory


def derive(program: Program, wanted: Collection[str]) -> Derivation:
    """The gradients of the float tensor arguments in `wanted`. It raises `NotDifferentiable` at the line at fault."""
    _check_interface(program)
    draft = Draft(program)
    draft.returns = program.new_results
    draft.tidy(keep_grids=True)
    decide_comparisons(draft)
    settle_rescaled_sums(draft, Activity(draft, _named(draft, wanted)))
    draft.tidy(keep_grids=True)
    arguments = _named(draft, wanted)
    found = reverse(draft, arguments)

    forward = draft.fork()
    forward.grids = [replace(grid, body=without_steering(grid.body)) for grid in found.sweeps]
    can_save = free_tensors(forward, _settled(forward, found))
    grids = [new for grid in found.sweeps for new in (*found.preparation[grid], grid)] + found.transposes
    draft.grids = [replace(grid, body=without_steering(_without_stores(grid, can_save))) for grid in grids]
    draft.parameters += [*can_save, *found.incoming.values()]
    draft.allocations = {tensor: op for tensor, op in draft.allocations.items() if tensor not in can_save}
    draft.returns = [found.gradients[tensor] for tensor in arguments]
    draft.tidy()
    for tensor in accessed(tuple(draft.grids)):
        if tensor.name in found.refusals:
            raise found.refusals[tensor.name]
    _improve(draft, found.narrow)

    pools = [tensor for tensor in draft.allocations if tensor.name in draft.pools]
    draft.returns += pools
    backward, dimensions = _with_needed_parameters(draft)
    names = {parameter.name for parameter in backward.parameters}
    saved = [tensor for tensor in can_save if tensor.name in names]
    return Derivation(
        _saving(forward, saved),
        replace(backward, name=f"{program.name}_backward"),
        tuple(tensor.name for tensor in arguments),
        {gradient.name: result.name for result, gradient in found.incoming.items() if gradient.name in names},
        tuple(tensor.name for tensor in saved),
        tuple(each for each in program.dimensions if each.value.name in dimensions),
        tuple(draft.pools[tensor.name] for tensor in pools),
        tuple(dict.fromkeys(_notes(backward, found))),
    )


def _notes(backward: Program, found: Reversal) -> Iterator[tuple[Location, str]]:
    for op in walk(backward.body):
        if isinstance(op, Store) and op.atomic == "add" and op.tensor.dtype.kind == "float":
            yield op.location, f"`{op.tensor.name}` is summed by atomics, so its last bits may differ between runs"
        elif isinstance(op, For) and op.range.index.name == REPLAY:
            yield op.location, found.replays[op.location]
        elif isinstance(op, Empty) and op.reuses:
            yield op.location, f"`{op.tensor.name}` is written over `{op.reuses}`, and takes no memory of its own"


def _improve(draft: Draft, narrow: Mapping[str, DType]) -> None:
    steps: tuple[Callable[[Draft], None], ...] = (
        distribute,
        fuse_loops,
        accumulate,
        lambda draft: store_plainly(draft, narrow),
        sum_in_blocks,
        accumulate,
        separate_tilings,
        overlay_tapes,
    )
    for step in steps:
        before = _census(draft)
        step(draft)
        if _census(draft) != before:
            draft.tidy()


def _census(draft: Draft) -> list[object]:
    """Changes whenever a step does anything. Tidying takes most of the derivation's time, so it is often skipped."""
    return [ranges(op) if blocks(op) else op for op in walk(draft.grids)]


def _named(draft: Draft, names: Collection[str]) -> list[Tensor]:
    return [each for each in draft.parameters if isinstance(each, Tensor) and each.name in names]


def _check_interface(program: Program) -> None:
    for op in walk(program.body):
        if isinstance(op, Store) and op.tensor in program.parameters:
            message = f"{program.name} writes its argument `{op.tensor.name}`, so no gradient can flow through it"
            raise NotDifferentiable(message, op.location, "store to a new tensor, and return that")
        if isinstance(op, LoopIndex):
            message = f"{program.name} launches grids in a run-time loop, whose gradient is not derived"
            raise NotDifferentiable(message, op.location, "make the loop's bounds tc.Const, so that it unrolls")
    inputs = {result: uses(op) for op in program.body for result in results(op)}
    for op in program.body:
        if isinstance(op, Empty) and op.tensor in program.returned and op.tensor.dtype.kind == "float":
            needed = closure(op.tensor.sizes, inputs)
            if any(
                isinstance(each, TileSize) and each.result in needed and not each.tiling.fixed for each in program.body
            ):
                message = f"the shape of `{op.tensor.name}` depends on a tile size, which its gradient cannot know"
                raise NotDifferentiable(message, op.location, "fix that size with tc.tiles(..., size=)")


def _settled(forward: Draft, found: Reversal) -> list[Tensor]:
    """What the forward pass could keep: its loops' results, and tensors that nothing changes once they are loaded."""
    tensors = dict.fromkeys(found.totals) | dict.fromkeys(found.workspaces)
    loaded: set[Tensor] = set()
    for grid in forward.grids:
        loaded.update(op.tensor for op in walk(grid.body) if isinstance(op, Load))
        for tensor in loaded.intersection(written(grid.body)):
            tensors.pop(tensor, None)
    return list(tensors)


def _without_stores(grid: Grid, tensors: list[Tensor]) -> Block:
    return expand(grid.body, lambda op: [] if isinstance(op, Store) and op.tensor in tensors else [op])


def _saving(forward: Draft, saved: list[Tensor]) -> Program | None:
    extra = [tensor for tensor in saved if tensor not in forward.returns]
    if not extra:
        return None
    forward.returns += extra
    forward.tidy(keep_grids=True)
    return forward.finish()


def _with_needed_parameters(draft: Draft) -> tuple[Program, set[str]]:
    """Leaves out what the backward does not read. A dimension that no remaining tensor has becomes an integer."""
    program = draft.finish()
    used = {*accessed(program.body), *free_values(program.body)}
    kept = [each for each in program.parameters if each in used]
    if not any(isinstance(each, Tensor) for each in kept):  # one must say which device it runs on
        kept.insert(0, next(each for each in program.parameters if isinstance(each, Tensor)))
    tensors = [*(each for each in kept if isinstance(each, Tensor)), *draft.allocations]
    needed = used | {size for tensor in tensors for size in tensor.sizes}
    dimensions, integers, build = [], [], Builder(program.location)
    for each in program.dimensions:
        holders = [tensor for tensor in kept if isinstance(tensor, Tensor) and each.value in tensor.sizes]
        if each.tensor in kept:
            dimensions.append(each)
        elif holders:
            dimensions.append(Dimension(each.value, holders[0], holders[0].sizes.index(each.value)))
        elif each.value in needed:
            integers.append(each.value)
            build.emit(Require(build.map("ge", each.value, 0), f"{each.value.name} >= 0", location=program.location))
    kept += [each for each in program.parameters if isinstance(each, Value) and each in needed and each not in kept]
    body = (*build.finish(), *program.body)
    return replace(program, parameters=(*kept, *integers), dimensions=tuple(dimensions), body=body), {
        each.name for each in integers
    }
