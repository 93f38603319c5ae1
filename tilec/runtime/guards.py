"""The checks that every call repeats, because they depend on addresses or on floats, which its key does not hold."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

import torch

from tilec.interpreter import check_host
from tilec.ir import Empty, Map, Program, Require, Value
from tilec.runtime.arguments import Call, refusal
from tilec.runtime.overlap import Footprint, overlaps, overlaps_itself

Run = Callable[..., Any]


def guarded(call: Call, run: Run) -> Run:
    """`run`, for any arguments with the shapes and strides of these. It keeps none of them alive."""
    definition, names = call.definition, call.names
    written = [names.index(name) for name in call.written]
    if not written:
        return run
    footprints = {names.index(name): Footprint.of(tensor) for name, tensor in call.tensors.items() if tensor.numel()}
    written = [target for target in written if target in footprints]
    for target in written:
        if overlaps_itself(footprints[target]):
            tensor = call.tensors[names[target]]
            layout = f"shape {list(tensor.shape)}, strides {list(tensor.stride())}"
            message = f"is written, but some of its elements share memory ({layout})"
            raise refusal(definition, names[target], message, hint="pass a tensor that is not expanded")
    if call.device.type == "meta":
        return run
    # Another tensor can overlap a written one only if the distance between their addresses is within these bounds.
    bounds = []
    for target in written:
        others = [(other, -footprint.extent) for other, footprint in footprints.items() if other != target]
        bounds.append((target, footprints[target].extent, others))
    increment_version = torch.autograd.graph.increment_version

    def checked(*arguments: Any) -> Any:
        for target, highest, others in bounds:
            address = arguments[target].data_ptr()
            for other, lowest in others:
                distance = arguments[other].data_ptr() - address
                if lowest < distance < highest and overlaps(footprints[target], footprints[other], distance):
                    message = f"is written, but it shares memory with `{names[other]}`"
                    raise refusal(definition, names[target], message, hint="pass a clone of one of them")
            increment_version(arguments[target])  # so that autograd notices if it had saved the old values
        return run(*arguments)

    return checked


def explaining_requirements(program: Program, tiles: Mapping[str, int], run: Run) -> Run:
    """`run`, with an `ArgumentError` in place of generated code's `ValueError` if a float fails a `tc.require`."""
    if not _depend_on_floats(program, (op.condition for op in program.body if isinstance(op, Require))):
        return run

    def explaining(*arguments: Any) -> Any:
        try:
            return run(*arguments)
        except ValueError:
            check_host(program, arguments, tiles)
            raise

    return explaining


@lru_cache(maxsize=256)
def floats_size_a_tensor(program: Program) -> bool:
    """Whether a float argument sets the size of a `tc.empty`, and so its alignment, which a variant fixes."""
    sizes = (size for op in program.body if isinstance(op, Empty) for size in op.tensor.sizes)
    return _depend_on_floats(program, sizes)


def _depend_on_floats(program: Program, values: Iterable[Value]) -> bool:
    dependent = {each for each in program.parameters if isinstance(each, Value) and each.dtype.kind == "float"}
    for op in program.body:
        if isinstance(op, Map) and dependent.intersection(op.operands):
            dependent.add(op.result)
    return not dependent.isdisjoint(values)


def as_tuple(result: torch.Tensor | tuple[torch.Tensor, ...] | None) -> tuple[torch.Tensor, ...]:
    if result is None:
        return ()
    return result if isinstance(result, tuple) else (result,)


def assembled(program: Program, arguments: Sequence[Any], new: tuple[torch.Tensor, ...]) -> Any:
    """What the kernel returns, given the results that are not among its arguments."""
    known = dict(zip((*program.parameters, *program.new_results), (*arguments, *new)))
    results = tuple(known[each] for each in program.returned)
    return results if isinstance(program.returns, tuple) else packed(results)


def packed(results: tuple[torch.Tensor, ...]) -> Any:
    """As an operator returns them: a tuple, one tensor or None."""
    if len(results) > 1:
        return results
    return results[0] if results else None
