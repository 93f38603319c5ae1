"""Names and attributes."""

from __future__ import annotations

import builtins
from itertools import takewhile
from typing import Any

from tilec.ir import Axis
from tilec.language import algebra, tiling
from tilec.language.builtins import PACKAGE
from tilec.language.coercion import is_anonymous, rearranged
from tilec.language.context import Context, suggestion
from tilec.language.habits import INSTEAD, instead_of
from tilec.language.outer import UNBOUND
from tilec.language.python import PYTHON_BUILTINS, convert
from tilec.language.sizes import Dim
from tilec.language.surface import Builtin
from tilec.language.values import (
    Foreign,
    Items,
    LoopTile,
    Method,
    Package,
    TensorRef,
    Tile,
    Tiles,
    describe,
    is_numeric,
)


def lookup(cx: Context, name: str) -> Any:
    scope = cx.frame.scope.holder(name)
    if scope and not scope.foreign:
        return cx.read(scope.variables[name])
    if (item := cx.outer.variable(cx.frame.scope, name)) is not UNBOUND:
        return convert(item)
    if name in PYTHON_BUILTINS:
        return Builtin(f"python.{name}")
    if hasattr(builtins, name):
        hint = instead_of(name, f"of Python's own functions it has {', '.join(PYTHON_BUILTINS)}")
        raise cx.error(f"`{name}` is not part of the kernel language", hint)
    hint = "assign it before this line, or declare it with tc.dims if it is a dimension"
    if name in ("tc", "tilec"):
        hint = "start the file with `import tilec as tc`"
    elif name in ("tl", "triton", "torch"):
        used = cx.frame.source.lines[cx.location.line - 1].partition(f"{name}.")[2]
        hint = instead_of("".join(takewhile(lambda letter: letter.isalnum() or letter == "_", used)))
    elif name in PACKAGE:
        hint = f"did you mean `tc.{name}`?"
    else:
        hint = suggestion(name, [*cx.frame.scope.names(), *PYTHON_BUILTINS], hint)
    raise cx.error(f"unknown name `{name}`", hint)


def package_member(cx: Context, name: str) -> Any:
    if name not in PACKAGE:
        hint = suggestion(name, PACKAGE, f"it has {', '.join(sorted(PACKAGE))}", "tc.")
        raise cx.error(f"the kernel language has no `tc.{name}`", INSTEAD.get(name, hint))
    return PACKAGE[name]


def _extent(cx: Context, axis: Axis | None) -> Any:
    """An axis as `tc.zeros` takes it."""
    if axis is None:
        return None
    return cx.loop_tiles[axis] if axis.tiling else axis.size if is_anonymous(axis) else Dim(axis.name)


def attribute(cx: Context, owner: Any, name: str) -> Any:
    if isinstance(owner, Package):
        return package_member(cx, name)
    if isinstance(owner, Foreign):
        if not hasattr(owner.item, name):
            hint = suggestion(name, dir(owner.item), "check its spelling")
            raise cx.error(f"{describe(owner)} has no attribute `{name}`", hint)
        return convert(cx.outer.attribute(owner.item, name))
    known: dict[str, Any] = {}
    if isinstance(owner, LoopTile):
        known = {key: lambda get=get: get(cx, owner) for key, get in tiling.ATTRIBUTES.items()}
    elif isinstance(owner, Tiles):
        known = {"count": lambda: tiling.count(cx, owner)}
    elif isinstance(owner, TensorRef):
        known = {"dtype": lambda: getattr(owner, "packed", owner.tensor.dtype), "shape": lambda: owner.sizes}
        known["view"] = lambda: Method(owner, name)
    elif isinstance(owner, Items):
        known = {"append": lambda: Method(owner, name)}
    elif is_numeric(owner):
        known = {"to": lambda: Method(owner, name)}
    if isinstance(owner, Tile):
        known["dtype"] = lambda: owner.dtype
        known["shape"] = lambda: tuple(_extent(cx, axis) for axis in owner.axes)
        known["reshape"] = known["permute"] = lambda: Method(owner, name)
        known["T"] = lambda: rearranged(lambda tile: algebra.transpose(cx, tile), owner)
    if name in known:
        return known[name]()
    raise cx.error(f"{describe(owner)} has no attribute `{name}`", _attribute_hint(owner, name, list(known)))


def _attribute_hint(owner: Any, name: str, known: list[str]) -> str:
    if owner is None:
        return "guard an optional argument with `if ... is not None:`"
    if isinstance(owner, TensorRef) and name in PACKAGE:
        return f"load a tile first: `tc.{name}({owner.tensor.name}[...])`"
    if isinstance(owner, TensorRef) and name in ("T", "to", "reshape", "permute"):
        return f"load a tile first: `{owner.tensor.name}[...].{name}`"
    if isinstance(owner, Tile) and name in PACKAGE:
        return f"call it as a function: `tc.{name}(...)`"
    if isinstance(owner, Tile) and name in tiling.ATTRIBUTES:
        return "only the variable of a loop over tc.tiles(...) has it"
    if isinstance(owner, (Tile, tuple)) and name in ("values", "indices"):
        return "write `values, positions = tc.topk(x, k)`; `tc.max` gives only values, and `tc.argmax` positions"
    if isinstance(owner, (Tile, TensorRef)) and name in INSTEAD:
        return INSTEAD[name]
    return suggestion(name, known, f"it has {', '.join(known)}" if known else "it has no attributes")
