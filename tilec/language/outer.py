"""Records what a check reads from the Python around a kernel, so that a call can tell when its program is out of date.

For a kernel that computes `helper(x[n]) * config.scale`, the reads are the globals `helper` and `config`, the code
and defaults of `helper`, whatever its body reads in turn, and the attribute `scale`. A list counts with its items.
"""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from types import CellType, FunctionType, ModuleType
from typing import Any

from tilec.ir import DType
from tilec.language.sizes import Dim, Size
from tilec.language.source import Scope
from tilec.language.surface import GRADIENT_ATTRIBUTE, Annotation, Builtin

Getter = Callable[[], Any]
Guard = Callable[[], bool]  # whether everything that was read still has the value that it had
Variable = tuple[int, str]  # the identity of a namespace or of a closure's cell, and the name

UNBOUND: Any = object()

_COMPARED_BY_VALUE = (int, str, Size, DType, Builtin, Annotation)
# These are kept for comparison. Any other object may be a whole model, which an old program must not keep alive.
_KEPT = (*_COMPARED_BY_VALUE, numbers.Real, tuple, list, FunctionType, ModuleType, type(None))


class Closure(dict[str, Any]):
    """A function's cells by name, as a namespace. A cell that is not yet bound counts as absent."""

    def __getitem__(self, name: str) -> Any:
        return _contents(self.cell(name))

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) and self[str(name)] is not UNBOUND

    def cell(self, name: str) -> Any:
        return super().get(name)


class OuterReads:
    """The reads of one check. The variables in `dimensions` keep those values, whatever Python now binds them to."""

    def __init__(self, dimensions: Mapping[Variable, Dim] | None = None) -> None:
        self._dimensions = dimensions or {}
        self._reads: dict[Hashable, tuple[Getter, Any]] = {}
        self._objects: dict[int, tuple[Any, Getter]] = {}  # by identity: an object, and how it was reached

    def variable(self, scope: Scope | None, name: str) -> Any:
        """A closure's variable or a global. That a name is UNBOUND is recorded too, as it may later hide a builtin."""
        while scope:
            if scope.foreign and (found := _locate(scope, name)):
                variable, get = found
                if variable in self._dimensions:
                    return self._dimensions[variable]
                value = self._read(variable, get)
                if value is not UNBOUND:
                    return value
            scope = scope.parent
        return UNBOUND

    def attribute(self, owner: Any, name: str) -> Any:
        if id(owner) not in self._objects:
            return self._read((id(owner), name), partial(getattr, owner, name))
        _, get_owner = self._objects[id(owner)]
        return self._read((id(owner), name), lambda: getattr(get_owner(), name))

    def helper(self, function: FunctionType) -> None:
        """A notebook's autoreload changes a function in place."""
        self._reads[id(function), "code"] = (partial(getattr, function, "__code__"), function.__code__)
        if function.__defaults__:
            self.attribute(function, "__defaults__")
        if function.__kwdefaults__:
            self._read((id(function), "keywords"), lambda: tuple((function.__kwdefaults__ or {}).items()))

    def gradient(self, function: FunctionType) -> Any:
        """The rule that `tc.gradient` gave a helper, or None."""
        return self._read((id(function), "gradient"), partial(vars(function).get, GRADIENT_ATTRIBUTE))

    def guard(self) -> Guard | None:
        """What each call runs before it uses the checked program, or None if the program read nothing."""
        reads = tuple(self._reads.values())

        def unchanged() -> bool:
            try:
                for get, before in reads:
                    now = get()
                    if now is not before and not _equivalent(now, before):
                        return False
            except Exception:  # such as a deleted attribute, which the next check reports with its line
                return False
            return True

        return unchanged if reads else None

    def _read(self, key: Hashable, get: Getter) -> Any:
        value = get()
        if value is UNBOUND or isinstance(value, _KEPT):
            self._reads[key] = (get, value)
            self._read_lists(value)
            return value
        self._objects.setdefault(id(value), (value, get))
        # A property may make a new object at each read. Then only its attributes matter, and not its identity.
        identify = _type_and_identity if get() is value else type
        self._reads[key] = (lambda: identify(get()), identify(value))
        return value

    def _read_lists(self, value: Any) -> None:
        pending, seen = [value], set()
        while pending:
            item = pending.pop()
            if isinstance(item, (tuple, list)) and id(item) not in seen:
                seen.add(id(item))
                pending += item
                if isinstance(item, list):
                    self._reads[id(item)] = (partial(_has_items, item, tuple(item)), True)


def dimension_variables(scope: Scope | None, names: tuple[str, ...]) -> dict[Variable, Dim]:
    """The variables that hold these dimensions now. Scripts often reuse them for numbers, as in `M, N = x.shape`."""
    found = {}
    while scope:
        for name in list(scope.variables):
            value = scope.variables[name]
            if type(value) is Dim and value.name in names and (located := _locate(scope, name)):
                found[located[0]] = value
        scope = scope.parent
    return found


def _locate(scope: Scope, name: str) -> tuple[Variable, Getter] | None:
    variables = scope.variables
    if not isinstance(variables, Closure):
        return (id(variables), name), partial(variables.get, name, UNBOUND)
    cell = variables.cell(name)
    return None if cell is None else ((id(cell), name), partial(_contents, cell))


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return UNBOUND


def _type_and_identity(value: object) -> tuple[type, int]:
    return type(value), id(value)


def _has_items(items: list[Any], before: tuple[Any, ...]) -> bool:
    return len(items) == len(before) and all(map(operator.is_, items, before))


def _equivalent(now: Any, before: Any) -> bool:
    """Whether two objects give the same program. Unlike `==`, it tells 1 from 1.0, and 0.0 from -0.0."""
    if now is before:
        return True
    if type(now) is not type(before):
        return False
    if isinstance(now, _COMPARED_BY_VALUE):
        return bool(now == before)
    if isinstance(now, numbers.Real):
        return float(now).hex() == float(before).hex()
    if isinstance(now, (tuple, list)):
        return len(now) == len(before) and all(map(_equivalent, now, before))
    if isinstance(now, FunctionType):
        same_text = now.__code__ is before.__code__ and now.__globals__ is before.__globals__
        return same_text and _equivalent(_captured(now), _captured(before))
    return False


def _captured(function: FunctionType) -> tuple[Any, ...]:
    cells = [_contents(cell) for cell in function.__closure__ or ()]
    return cells, function.__defaults__, list((function.__kwdefaults__ or {}).values())
