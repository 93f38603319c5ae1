"""Calls made from a kernel's examples: at their own sizes, and at small ragged ones."""

from __future__ import annotations

import uuid
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from tilec.errors import ArgumentError, CompileError
from tilec.harness.memory import Arena, TensorSpec
from tilec.interpreter import check_host
from tilec.ir import Grid, Program, Range
from tilec.ir.walk import ranges, walk
from tilec.language import Definition, Example, evaluate
from tilec.language.sizes import names_in
from tilec.runtime.arguments import TORCH_DTYPES, Call, bind
from tilec.runtime.launchers import interpreter_tiles
from tilec.runtime.stored import bounding_sizes, bounding_tensors

# For the first tiled dimension, the second and so on. Each spans several tiles of 64 and of 128 and ends inside one.
_ALIGNED = (296, 168, 136, 72)  # rows of these stay 16-byte aligned, so the fast loads meet an edge
_ODD = (131, 67, 149, 37)
_FEW = (2, 3, 4, 6, 1, 8)  # for a dimension that is not tiled
_MOST_TRIALS = 200
LARGE = 2**22  # elements of arguments
OTHER_TILE = 48  # the interpreter's second tile size, which does not divide its first


@dataclass(frozen=True)
class Problem:
    """One call, in a form that a child process can repeat."""

    label: str
    program: Program
    sizes: Mapping[str, int]
    specs: tuple[TensorSpec | int | float, ...]  # of the program's parameters
    identity: uuid.UUID = field(default_factory=uuid.uuid4)  # by which a child knows that it has seen it
    tiles: Mapping[str, int] = field(default_factory=dict)  # for the reference, if the result depends on them

    @staticmethod
    def of(label: str, call: Call, tensors: Mapping[str, TensorSpec]) -> Problem:
        specs = tuple(tensors.get(each.name, call.named[each.name]) for each in call.program.parameters)
        return Problem(label, call.program, call.sizes, specs)

    @property
    def elements(self) -> int:
        return sum(spec.extent for spec in self.specs if isinstance(spec, TensorSpec))

    def home(self, device: torch.device) -> torch.device:
        """The device where its values are drawn and its reference is computed. Small tiles are quicker on the CPU."""
        return device if self.elements > LARGE else torch.device("cpu")

    def meta_arguments(self) -> list[Any]:
        return [spec.meta() if isinstance(spec, TensorSpec) else spec for spec in self.specs]

    def arguments(self, arena: Arena, seed: int = 0) -> list[Any]:
        generator = torch.Generator(self.home(arena.device)).manual_seed(seed)
        return [arena.argument(spec, generator) if isinstance(spec, TensorSpec) else spec for spec in self.specs]


def examples_of(definition: Definition) -> tuple[Example, ...]:
    if not definition.examples:
        hint = "add one below @tc.kernel, such as @tc.example(M=1024, dtype=tc.bf16)"
        raise CompileError(f"{definition.name} has no example to take sizes and dtypes from", definition.location, hint)
    return definition.examples


def example_call(definition: Definition, example: Example, changes: Mapping[str, Any]) -> tuple[Call, Problem]:
    """The example on meta tensors, with some of its dimensions, scalars or constants changed."""
    sizes = example.sizes_at({name: value for name, value in changes.items() if name in example.sizes})
    tensors = {}
    for parameter in definition.parameters:
        if draw := example.tensors.get(parameter.name):
            shape = parameter.shape(sizes)
            if not all(isinstance(size, int) and size >= 0 for size in shape):
                raise ArgumentError(f"`{parameter.name}` cannot have the shape {list(shape)}", parameter.location)
            assert draw.dtype is not None
            strides, shift = draw.strides_for(shape, sizes), evaluate(draw.shift, sizes)
            spec = TensorSpec(parameter.name, TORCH_DTYPES[draw.dtype], shape, strides, shift, draw.at(sizes))
            if max(*shape, *strides, (shift + spec.extent) * spec.dtype.itemsize, 0) >= 2**63:
                message = f"`{parameter.name}` is too large: its sizes, strides and bytes must fit in 64 bits"
                raise ArgumentError(message, parameter.location)
            tensors[parameter.name] = spec
    named: dict[str, Any] = dict.fromkeys(parameter.name for parameter in definition.parameters)
    named |= {**example.constants, **example.scalars_at(sizes), **changes}
    call = bind(definition, named | {name: spec.meta() for name, spec in tensors.items()})
    label = " ".join(f"{name}={sizes[name]}" for name in example.free)
    return call, Problem.of(label, call, tensors)


def small_problems(definition: Definition, example: Example) -> dict[str, Problem]:
    """By kind: "aligned" and "odd" end inside a tile, "ones" has sizes of 1 and "no M" has M = 0.

    Whole dimensions keep their sizes, except in "odd". A kind that the kernel's requirements rule out is left out.
    """
    dimensions = _Dimensions.of(example_call(definition, example, {})[0].program, example)
    tiled, others = dimensions.tiled, dimensions.others
    narrower = {name: (size - 3, size) for name, size in example.free.items() if name in dimensions.whole and size > 8}
    ones = {name: (1, *_few(example.free[name])) for name in (*tiled, *others)}
    choices = {
        "aligned": _ragged(example, dimensions, _ALIGNED),
        "odd": _ragged(example, dimensions, _ODD) | narrower,
        "ones": ones,
    }
    outermost, innermost = (others or tiled)[:1], tiled[-1:]
    choices |= {f"no {name}": ones | {name: (0,)} for name in (*outermost, *innermost)}
    found = {kind: next(_valid(definition, example, options), None) for kind, options in choices.items()}
    return {kind: problem for kind, problem in found.items() if problem}


def long_problem(definition: Definition, example: Example) -> Problem | None:
    """A small problem in which each loop with a fixed tile size has several tiles, if there is such a loop."""
    program = example_call(definition, example, {})[0].program
    dimensions = _Dimensions.of(program, example)
    tile_sizes: dict[str, int] = {}  # the largest, by the dimension that bounds the loop
    for loop in _tiled_loops(program):
        if loop.axis and loop.axis.tiling and (size := loop.axis.tiling.fixed):
            for name in _sources(example, _bounding(program, example, [loop])) - dimensions.whole:
                tile_sizes[name] = max(tile_sizes.get(name, 0), size)
    if not tile_sizes:
        return None
    longer = {name: (3 * size + 8, 4 * size, example.free[name]) for name, size in tile_sizes.items()}
    return next(_valid(definition, example, _ragged(example, dimensions, _ALIGNED) | longer), None)


@dataclass(frozen=True)
class _Dimensions:
    """The dimensions that an example gives as plain numbers, by how the kernel uses them."""

    whole: set[str]
    tiled: list[str]
    others: list[str]

    @staticmethod
    def of(program: Program, example: Example) -> _Dimensions:
        whole = _sources(example, {name for name, _ in program.whole})
        bounding = _bounding(program, example, _tiled_loops(program))
        # A grid that also takes several of these one at a time would have thousands of iterations if all were long.
        stops = {each.stop for op in program.body if isinstance(op, Grid) for each in op.ranges if not each.axis}
        stepped = _sources(example, bounding & {each.value.name for each in program.dimensions if each.value in stops})
        short = whole | stepped if len(stepped) > 1 else whole
        tiled = [name for name in example.free if name in _sources(example, bounding) - short]
        others = [name for name in example.free if name not in whole and name not in tiled]
        return _Dimensions(whole, tiled, others)


def _tiled_loops(program: Program) -> list[Range]:
    return [each for op in walk(program.body) for each in ranges(op) if each.axis]


def _bounding(program: Program, example: Example, loops: list[Range]) -> set[str]:
    """The dimensions and integers that bound these loops, directly or through the values drawn for a tensor."""
    names = bounding_sizes(program, loops)
    for name in bounding_tensors(program, loops) & example.tensors.keys():
        names |= set(names_in((example.tensors[name].high, example.tensors[name].offsets)))
    return names


def _ragged(example: Example, dimensions: _Dimensions, lengths: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The sizes to try for each dimension, best first."""
    options: dict[str, tuple[int, ...]] = {}
    for position, name in enumerate(dimensions.tiled):
        length, own = lengths[min(position, len(lengths) - 1)], example.free[name]
        options[name] = (_below(own, length), 256, own)
    return options | {name: _few(example.free[name]) for name in dimensions.others}


def _below(own: int, size: int) -> int:
    """A dimension that is small in the example, such as a decode batch, grows only enough to be ragged."""
    remainder = 8 if size % 8 == 0 else 3
    return min(size, max(own, 16) // 16 * 16 + remainder)


def _few(own: int) -> tuple[int, ...]:
    """The sizes to try for a dimension that is not tiled, best first."""
    if own <= 2:
        return tuple(dict.fromkeys((own, *_FEW)))
    smaller = [size for size in _FEW[1:] if size <= own]
    return tuple(dict.fromkeys((*smaller, 2, own)))


def _sources(example: Example, names: set[str]) -> set[str]:
    """The dimensions given as plain numbers from which these dimensions and integers follow."""
    formulas = {**example.sizes, **example.scalars}
    parts = {part for name in names - example.free.keys() for part in names_in(formulas.get(name))}
    return (names & example.free.keys()) | (_sources(example, parts) if parts else set())


def _valid(definition: Definition, example: Example, options: Mapping[str, tuple[int, ...]]) -> Iterator[Problem]:
    """The combinations that the kernel accepts, those nearest to every first option first."""
    for ranks, _ in zip(_by_total([len(each) for each in options.values()]), range(_MOST_TRIALS)):
        changes = {name: sizes[rank] for (name, sizes), rank in zip(options.items(), ranks)}
        try:
            call, problem = example_call(definition, example, changes)
            check_host(call.program, call.arguments, interpreter_tiles(call.program, {}))
            problem.arguments(Arena(torch.device("cpu")))
        except (ArgumentError, CompileError, ZeroDivisionError):
            continue
        # Strides that the example gives as numbers can be too short for other sizes, and a call refuses that.
        specs = [spec for spec in problem.specs if isinstance(spec, TensorSpec)]
        if not any(spec.name in call.written and spec.overlaps_itself for spec in specs):
            yield problem


def _by_total(lengths: list[int]) -> Iterator[tuple[int, ...]]:
    """Every tuple of positions, in order of their sum."""

    def summing(total: int, rest: list[int]) -> Iterator[tuple[int, ...]]:
        if not rest:
            if total == 0:
                yield ()
            return
        for first in range(min(total + 1, rest[0])):
            yield from ((first, *tail) for tail in summing(total - first, rest[1:]))

    for total in range(sum(lengths) + 1):
        yield from summing(total, lengths)
