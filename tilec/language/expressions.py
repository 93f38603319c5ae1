"""Evaluates expressions: constants are worked out, and the rest becomes operations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import is_
from typing import Any

from tilec.language import algebra, indexing, lists
from tilec.language.arithmetic import apply, truth
from tilec.language.attributes import attribute, lookup
from tilec.language.calls import call, give_name
from tilec.language.coercion import need_numeric, rearranged, static
from tilec.language.comparisons import compare
from tilec.language.conditions import combined, negation, select, speculate
from tilec.language.context import Context, Place
from tilec.language.lists import need_length, sequence
from tilec.language.sizes import Size
from tilec.language.source import Function, defaults_of
from tilec.language.surface import Annotation, Builtin
from tilec.language.values import (
    Elements,
    Foreign,
    Items,
    LoopTile,
    OneShot,
    TensorRef,
    Tile,
    describe,
    is_numeric,
    kind_of,
    unwatched,
)

_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr"},
    **{ast.USub: "neg", ast.Invert: "not"},
}
_SCALAR_TYPES = {Builtin("python.int"): Annotation("int"), Builtin("python.float"): Annotation("float")}


def evaluate(cx: Context, node: ast.expr) -> Any:
    outer, cx.node = cx.node, node
    try:
        item = _RULES[type(node)](cx, node)
        if isinstance(item, int):
            need_numeric(cx, item)
        return lists.use(cx, item)
    finally:
        cx.node = outer


def condition(cx: Context, node: ast.expr) -> bool | Tile:
    """The test of an `if`, which must be a scalar."""
    with cx.at(node):
        test = truth(cx, evaluate(cx, node))
        if isinstance(test, Tile) and test.value.shape:
            hint = "choose element by element with tc.where(condition, a, b), or reduce the condition with tc.max"
            raise cx.error(f"`if` needs a scalar, not {describe(test)}", hint)
    return test


def define(cx: Context, node: ast.FunctionDef | ast.Lambda) -> Function:
    defaults = {name: evaluate(cx, default) for name, default in defaults_of(node).items()}
    return Function(node, cx.frame.source, cx.frame.scope, defaults)


def as_annotation(item: Any) -> Annotation | None:
    return item if isinstance(item, Annotation) else _SCALAR_TYPES.get(item) if isinstance(item, Builtin) else None


def binary(cx: Context, operator: ast.operator, left: Any, right: Any) -> Any:
    if isinstance(operator, ast.MatMult):
        return algebra.dot(cx, left, right)
    if isinstance(operator, ast.BitOr) and (left is None or right is None):
        annotation = as_annotation(right if left is None else left)
        if annotation:
            return annotation | None
    if isinstance(operator, ast.Mult) and isinstance(right, (tuple, list)):
        left, right = right, left
    if isinstance(left, (tuple, list)):
        rebuild: Callable[[Any], Any] = tuple if isinstance(left, tuple) else cx.new_list
        if isinstance(operator, ast.Add) and isinstance(right, (tuple, list)):
            need_length(cx, len(left) + len(right))
            return rebuild([*left, *right])
        if isinstance(operator, ast.Mult):
            times = static(cx, right, "the number of copies")
            need_length(cx, max(len(left), 1) * times)
            return rebuild(list(left) * max(times, 0))
    return apply(cx, _OPERATORS[type(operator)], left, right)


def _unary(cx: Context, node: ast.UnaryOp) -> Any:
    operand = evaluate(cx, node.operand)
    if isinstance(node.op, ast.UAdd):
        need_numeric(cx, operand)
        return apply(cx, "add", operand, 0) if kind_of(operand) == "bool" else operand
    return negation(cx, operand) if isinstance(node.op, ast.Not) else apply(cx, _OPERATORS[type(node.op)], operand)


def _arm(cx: Context, node: ast.expr, test: Tile, taken_if: bool) -> Any:
    return speculate(cx, lambda: evaluate(cx, node), test, taken_if)


def _choice(cx: Context, node: ast.IfExp) -> Any:
    test = condition(cx, node.test)
    if isinstance(test, bool):
        return evaluate(cx, node.body if test else node.orelse)
    return select(cx, test, _arm(cx, node.body, test, True), _arm(cx, node.orelse, test, False))


def _logical(cx: Context, node: ast.BoolOp) -> Any:
    both = isinstance(node.op, ast.And)
    left = evaluate(cx, node.values[0])
    for operand in node.values[1:]:
        test = truth(cx, left)
        if isinstance(test, bool):
            if test != both:
                return left
            left = evaluate(cx, operand)
            continue
        right = _arm(cx, operand, test, both)
        if is_numeric(right) and kind_of(left) == kind_of(right) == "bool":
            left = apply(cx, "and" if both else "or", left, right)
        else:
            left = select(cx, test, right, left) if both else select(cx, test, left, right)
    return left


def _compare(cx: Context, node: ast.Compare) -> Any:
    result: Any = True
    left = evaluate(cx, node.left)
    for operator, operand in zip(node.ops, node.comparators, strict=True):
        right = evaluate(cx, operand) if result is True else _arm(cx, operand, result, True)
        result, left = combined(cx, "and", result, compare(cx, operator, left, right)), right
        if result is False:
            break
    return result


def _slice(cx: Context, node: ast.Slice) -> Any:
    start = node.lower and evaluate(cx, node.lower)
    length = _length_of(node)
    if length and isinstance(start, (Tile, Size)):
        return indexing.SizedSlice(start, evaluate(cx, length))
    return slice(start, node.upper and evaluate(cx, node.upper), node.step and evaluate(cx, node.step))


def _length_of(node: ast.Slice) -> ast.expr | None:
    """The `n` of a slice that is written `start : start + n`."""
    match node:
        case ast.Slice(lower=ast.expr() as start, upper=ast.BinOp(op=ast.Add()) as stop, step=None):
            return stop.right if ast.dump(stop.left) == ast.dump(start) else None
    return None


def list_index(cx: Context, items: Any, key: Any) -> int:
    if isinstance(key, Tile):
        message = f"{describe(items)} cannot be indexed with {describe(key)}"
        raise cx.error(message, "loop over `range(n)` with `n: tc.Const`, which unrolls")
    index = static(cx, key, "the index of a list")
    if not -len(items) <= index < len(items):
        raise cx.error(f"index {index} is outside {describe(items)}", "check the bounds of the loop")
    return index % len(items)


def subscripted(cx: Context, node: ast.Subscript) -> tuple[Any, Any]:
    """What is indexed, and the index."""
    owner, key = evaluate(cx, node.value), evaluate(cx, node.slice)
    if isinstance(owner, TensorRef):
        written = zip(node.slice.elts, key, strict=True) if isinstance(node.slice, ast.Tuple) else [(node.slice, key)]
        # An index such as `i - 1` in an unrolled loop is negative on purpose, to read zero at a boundary.
        if any(isinstance(index, int) and index < 0 and not local_variables(cx, part) for part, index in written):
            with cx.at(node):
                message = "a negative index of a tensor is out of range, so a load gives zero and a store is dropped"
                cx.warn(message, "count from the end with the dimension, as in `N - 1`")
    return owner, key


def _mentioned(cx: Context, node: ast.AST) -> list[Place]:
    """The variables that `node` names and that have a value now."""
    names = dict.fromkeys(each.id for each in ast.walk(node) if isinstance(each, ast.Name))
    return [Place.of(scope, name) for name in names if (scope := cx.frame.scope.holder(name))]


def local_variables(cx: Context, node: ast.AST) -> list[Any]:
    """What the kernel's own variables that `node` names hold, and the global lists that it names."""
    held = [(place.owner, unwatched(place.get())) for place in _mentioned(cx, node)]
    return [item for scope, item in held if scope.born >= 0 or isinstance(item, (tuple, list))]


def subscript(cx: Context, owner: Any, key: Any) -> Any:
    if isinstance(owner, TensorRef):
        return indexing.load(cx, owner, key)
    if isinstance(owner, Tile):
        return rearranged(lambda tile: indexing.index_tile(cx, tile, key), owner)
    if isinstance(owner, Annotation):
        return owner[key]
    if isinstance(owner, (tuple, list)):
        if not isinstance(key, slice):
            return owner[list_index(cx, owner, key)]
        ends = [
            None if end is None else static(cx, end, "the bound of a slice") for end in (key.start, key.stop, key.step)
        ]
        if ends[2] == 0:
            raise cx.error("the step of a slice cannot be zero", "leave it out")
        return owner[slice(*ends)] if isinstance(owner, tuple) else cx.new_list(owner[slice(*ends)])
    hint = "tensors, tiles, lists and tuples can"
    if owner is None:
        hint = "an optional argument is absent here; guard its use with `if ... is not None:`"
    elif isinstance(owner, LoopTile):
        hint = "its positions are `.index`, as in `t.index[:, None]`"
    elif isinstance(owner, Foreign):
        hint = "pass a tensor to the kernel as an argument"
    raise cx.error(f"{describe(owner)} cannot be indexed", hint)


def store_item(cx: Context, owner: Any, key: Any, item: Any) -> None:
    if isinstance(owner, TensorRef):
        indexing.store(cx, owner, key, item)
    elif isinstance(owner, Items) and owner.born >= cx.regions[0].number:
        lists.set_item(cx, lists.use(cx, owner), list_index(cx, owner, key), item)
    else:
        hint = "only tensors, and lists made in the kernel, can; make a changed tile with tc.where"
        if owner is None:
            hint = "an optional argument is absent here; guard its use with `if ... is not None:`"
        raise cx.error(f"{describe(owner)} cannot be assigned into", hint)


def assign(cx: Context, target: ast.expr, item: Any) -> None:
    if isinstance(target, ast.Name):
        give_name(cx, item, target.id)
        cx.write(Place.of(cx.frame.scope, target.id), item)
        return
    with cx.at(target):
        if isinstance(target, ast.Subscript):
            store_item(cx, *subscripted(cx, target), item)
        elif isinstance(target, (ast.Tuple, ast.List)):
            parts = sequence(cx, item)
            if len(parts) != len(target.elts):
                message = f"{len(parts)} values cannot be unpacked into {len(target.elts)} names"
                raise cx.error(message, "give one name for each value")
            for element, part in zip(target.elts, parts, strict=True):
                assign(cx, element, part)
        else:
            raise cx.error("an attribute cannot be assigned", "assign to a variable")


def _comprehension(cx: Context, node: ast.ListComp | ast.GeneratorExp) -> Items:
    found: list[Any] = []

    def unroll(clauses: list[ast.comprehension]) -> None:
        if not clauses:
            found.append(evaluate(cx, node.elt))
            return
        for item in lists.unrolled(cx, evaluate(cx, clauses[0].iter)):
            assign(cx, clauses[0].target, item)
            if all(_known(cx, test) for test in clauses[0].ifs):
                unroll(clauses[1:])

    with cx.at(node, replace(cx.frame, scope=cx.new_scope(cx.frame.scope))):
        unroll(node.generators)
    return cx.new_list(found)


def _generator(cx: Context, node: ast.GeneratorExp) -> OneShot:
    """Its items are worked out at once. Python waits until each is needed, so what they read must not change."""
    items = _comprehension(cx, node)
    bound = {name.id for each in node.generators for name in ast.walk(each.target) if isinstance(name, ast.Name)}
    places = [place for place in _mentioned(cx, node) if place.owner.born >= 0 and place.key not in bound]
    held = tuple(unwatched(place.get()) for place in places)
    lists.afford_walk(cx, held)
    contents = [(each, tuple(each)) for each in lists.lists_in(held)]
    line = cx.location.line

    def start() -> Iterator[Any]:
        checked = None
        for item in items:
            if checked != cx.writes:
                checked = cx.writes
                pairs = [(held, [unwatched(place.get()) for place in places]), *contents]
                if any(len(a) != len(b) or not all(map(is_, a, b)) for a, b in pairs):
                    message = f"what the generator on line {line} reads has changed since it was made"
                    raise cx.error(message, "make it a list comprehension, with `[...]`")
            yield item

    return lists.one_shot(cx, start)


def _known(cx: Context, node: ast.expr) -> bool:
    test = condition(cx, node)
    if not isinstance(test, bool):
        raise cx.error("the length of a list cannot depend on a run-time condition", "choose values with tc.where")
    return test


def keywords_of(cx: Context, node: ast.Call) -> dict[str, Any]:
    found = {}
    for keyword in node.keywords:
        if keyword.arg in found:
            raise cx.frame.source.error(keyword, f"`{keyword.arg}` is given twice", "remove one of them")
        found[str(keyword.arg)] = evaluate(cx, keyword.value)
    return found


def _elements(cx: Context, node: ast.expr) -> Any:
    """Like `evaluate`, but a tensor's elements are named and not loaded."""
    if not isinstance(node, ast.Subscript):
        return evaluate(cx, node)
    with cx.at(node):
        owner, key = subscripted(cx, node)
        return Elements(owner, key) if isinstance(owner, TensorRef) else subscript(cx, owner, key)


def _call(cx: Context, node: ast.Call) -> Any:
    callee = evaluate(cx, node.func)
    is_atomic = isinstance(callee, Builtin) and callee.name.startswith("atomic_")
    arguments = [_elements(cx, each) for each in node.args[:1]] if is_atomic else []
    arguments += [evaluate(cx, each) for each in node.args[len(arguments) :]]
    keywords = keywords_of(cx, node)
    if callee == Builtin("require") and len(arguments) == 1:
        keywords.setdefault("message", ast.unparse(node.args[0]))
    return call(cx, callee, arguments, keywords)


_RULES: dict[type[ast.AST], Callable[[Context, Any], Any]] = {
    ast.Constant: lambda cx, node: node.value,
    ast.Name: lambda cx, node: lookup(cx, node.id),
    ast.Attribute: lambda cx, node: attribute(cx, evaluate(cx, node.value), node.attr),
    ast.Subscript: lambda cx, node: subscript(cx, *subscripted(cx, node)),
    ast.BinOp: lambda cx, node: binary(cx, node.op, evaluate(cx, node.left), evaluate(cx, node.right)),
    ast.Tuple: lambda cx, node: tuple(evaluate(cx, each) for each in node.elts),
    ast.List: lambda cx, node: cx.new_list([evaluate(cx, each) for each in node.elts]),
    ast.UnaryOp: _unary,
    ast.BoolOp: _logical,
    ast.Compare: _compare,
    ast.IfExp: _choice,
    ast.Slice: _slice,
    ast.Call: _call,
    ast.Lambda: define,
    ast.ListComp: _comprehension,
    ast.GeneratorExp: _generator,
}
