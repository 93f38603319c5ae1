"""A kernel as it was written: its signature, its examples and its unchecked body."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tilec.errors import Location
from tilec.ir import DType
from tilec.language.draw import Draw
from tilec.language.outer import Variable
from tilec.language.sizes import Dim, Size, evaluate, names_in
from tilec.language.source import Function

Kind = Literal["tensor", "int", "float", "const"]


@dataclass(frozen=True)
class Parameter:
    name: str
    kind: Kind
    location: Location
    sizes: tuple[Size | int, ...] = ()  # of a tensor
    optional: bool = False  # annotated `| None`: None is allowed, and makes it absent
    has_default: bool = False
    default: Any = None
    keyword_only: bool = False

    @property
    def annotation(self) -> str:
        kinds = {"tensor": f"tc.Tensor[{', '.join(map(str, self.sizes)) or '()'}]", "const": "tc.Const"}
        return kinds.get(self.kind, self.kind) + " | None" * self.optional

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(evaluate(size, sizes) for size in self.sizes)


@dataclass(frozen=True)
class Example:
    """One `@tc.example`, completed: it covers every parameter, and every dimension of a present tensor."""

    sizes: Mapping[str, Size | int]  # a dimension may be given in terms of others: `H=4 * G`
    tensors: Mapping[str, Draw]  # those that are present, each with its dtype filled in
    scalars: Mapping[str, Size | float | None]  # the `int` and `float` parameters; None if absent
    constants: Mapping[str, object]
    location: Location

    @property
    def free(self) -> dict[str, int]:
        """The dimensions that are given as plain numbers. The others follow from these."""
        return {name: size for name, size in self.sizes.items() if isinstance(size, int)}

    @property
    def dtypes(self) -> dict[str, DType]:
        return {name: draw.dtype for name, draw in self.tensors.items() if draw.dtype}

    def sizes_at(self, changes: Mapping[str, int] | None = None) -> dict[str, int]:
        """Every dimension as a number, after `changes` have replaced some."""
        found = {**self.free, **(changes or {})}
        for name, size in self.sizes.items():  # which are in the order of their dependencies
            if name not in found:
                found[name] = evaluate(size, found)
        return found

    def scalars_at(self, sizes: Mapping[str, int]) -> dict[str, float | None]:
        return {name: evaluate(value, sizes) for name, value in self.scalars.items()}


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    location: Location
    parameters: tuple[Parameter, ...]
    examples: tuple[Example, ...]
    doc: str | None
    function: Function = field(repr=False)

    # Only for a decorated function: the function, and the variables that held its dimensions when it was decorated.
    python_function: Any = field(default=None, repr=False)
    dimension_variables: Mapping[Variable, Dim] = field(default_factory=dict, repr=False)

    @property
    def signature(self) -> inspect.Signature:
        """As `help` and a notebook show it."""
        return inspect.Signature(
            [
                inspect.Parameter(
                    each.name,
                    inspect.Parameter.KEYWORD_ONLY if each.keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD,
                    default=each.default if each.has_default else inspect.Parameter.empty,
                    annotation=each.annotation,
                )
                for each in self.parameters
            ]
        )

    @property
    def dimensions(self) -> tuple[str, ...]:
        """The names in the tensors' sizes, in order."""
        return names_in(tuple(parameter.sizes for parameter in self.parameters))
