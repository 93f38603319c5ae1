"""Evaluates expressions: constants are worked out, and the rest becomes operations."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import replace
from operator import is_
from typing import Any

from tilec.ir import BOOL, If, Map, Op, Print, Require, Store, Value
from tilec.ir.walk import expand, walk
from tilec.language import algebra, indexing, lists
from tilec.language.arithmetic import apply, python_truth, truth, where
from tilec.language.attributes import attribute, lookup
from tilec.language.calls import call, give_name
from tilec.language.coercion import need_numeric, rearranged, static
from tilec.language.context import Context, Place
from tilec.language.lists import need_length, sequence
from tilec.language.sizes import Size
from tilec.language.source import Function, defaults_of
from tilec.language.surface import Annotation, Builtin
from tilec.language.values import (
    Foreign,
    Items,
    LoopTile,
    Memory,
    OneShot,
    Steps,
    Tile,
    describe,
    is_numeric,
    kind_of,
    unwatched,
)

_OPERATORS: dict[type[ast.AST], str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod"},
    **{ast.Pow: "pow", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr"},
    **{ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt", ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge"},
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


def _negation(cx: Context, item: Any) -> Any:
    return apply(cx, "not", truth(cx, item))


def _unary(cx: Context, node: ast.UnaryOp) -> Any:
    operand = evaluate(cx, node.operand)
    if isinstance(node.op, ast.UAdd):
        need_numeric(cx, operand)
        return apply(cx, "add", operand, 0) if kind_of(operand) == "bool" else operand
    return _negation(cx, operand) if isinstance(node.op, ast.Not) else apply(cx, _OPERATORS[type(node.op)], operand)


def _speculated(cx: Context, node: ast.expr, test: Tile, taken_if: bool) -> Any:
    """Evaluates what Python skips unless `test` is `taken_if`. It is always computed; its effects are conditional."""
    with cx.region(inlined=True) as region:
        item = evaluate(cx, node)
    kinds = {type(op) for op in walk(region.ops)}
    if Store in kinds:
        raise cx.error("a helper that stores cannot be called on one side of a condition", "use an `if` statement")
    ops = tuple(region.ops)
    has_effects = bool(region.changes or kinds & {Print, Require})
    if has_effects and test.value.shape:
        message = f"a helper that prints or changes a list cannot depend on {describe(test)}"
        raise cx.error(message, "call it first, and choose with tc.where")
    if has_effects:
        skipped = _negation(cx, test) if taken_if else test
        ops = expand(ops, lambda op: _unless(skipped.value, op))
    cx.regions[-1].ops += ops
    cx.regions[-1].sizes |= region.sizes
    cx.keep_stale(region)
    for place, changed in region.changes.items():
        cx.write(place, _select(cx, skipped, place.get(), changed))
    return item


def _unless(skipped: Value, op: Op) -> list[Op]:
    if isinstance(op, Print):
        return [If((), skipped, (), (), (op,), (), location=op.location)]
    if isinstance(op, Require):
        holds = Map(Value(BOOL), "or", (skipped, op.condition), location=op.location)
        return [holds, replace(op, condition=holds.result)]
    return [op]


def _select(cx: Context, test: Tile, chosen: Any, otherwise: Any) -> Any:
    if chosen is otherwise:
        return chosen
    if isinstance(chosen, tuple) and isinstance(otherwise, tuple) and len(chosen) == len(otherwise):
        lists.afford_walk(cx, chosen)
        return tuple(_select(cx, test, *pair) for pair in zip(chosen, otherwise, strict=True))
    if not is_numeric(chosen) or not is_numeric(otherwise):
        message = f"a run-time condition cannot choose between {describe(chosen)} and {describe(otherwise)}"
        raise cx.error(message, "choose between tiles or scalars, or make the condition a tc.Const")
    return where(cx, test, chosen, otherwise)


def _choice(cx: Context, node: ast.IfExp) -> Any:
    test = condition(cx, node.test)
    if isinstance(test, bool):
        return evaluate(cx, node.body if test else node.orelse)
    return _select(cx, test, _speculated(cx, node.body, test, True), _speculated(cx, node.orelse, test, False))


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
        right = _speculated(cx, operand, test, both)
        if is_numeric(right) and kind_of(left) == kind_of(right) == "bool":
            left = apply(cx, "and" if both else "or", left, right)
        else:
            left = _select(cx, test, right, left) if both else _select(cx, test, left, right)
    return left


def _same(left: Any, right: Any) -> bool:
    if isinstance(left, Foreign) and isinstance(right, Foreign):
        return left.item is right.item
    return left is right or (type(left) is type(right) and left == right)


def _is(cx: Context, left: Any, right: Any) -> bool:
    """A global list is read anew at each use, so it is known by its items, as a tuple is."""
    if not isinstance(left, Items) or not isinstance(right, Items) or max(left.born, right.born) < 0:
        if type(left) is type(right):
            lists.afford_walk(cx, left)
        return _same(left, right)
    if left is not right and lists.may_be_same(left, right):
        raise cx.error("a run-time branch or loop decides whether these are one list", "compare their items with `==`")
    return left is right


def _equal(cx: Context, left: Any, right: Any) -> Any:
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        lists.afford_walk(cx, left)
    return _items_equal(cx, left, right)


def _items_equal(cx: Context, left: Any, right: Any) -> Any:
    if any(isinstance(each, (OneShot, Steps)) for each in (left, right)) and None not in (left, right):
        raise cx.error("`==` cannot compare a range or an iterator", "compare its items: `list(...)`")
    if isinstance(left, (tuple, list)) and isinstance(right, (tuple, list)):
        if isinstance(left, list) != isinstance(right, list) or len(lists.use(cx, left)) != len(lists.use(cx, right)):
            return False
        result = True
        for pair in zip(left, right, strict=True):
            result = _combined(cx, "and", result, _items_equal(cx, *pair))
        return result
    if isinstance(left, Foreign) or isinstance(right, Foreign):
        return _objects_equal(cx, left, right)
    misused = any(isinstance(each, (LoopTile, Memory)) for each in (left, right))
    if (is_numeric(left) and is_numeric(right)) or (misused and (is_numeric(left) or is_numeric(right))):
        return apply(cx, "eq", left, right)
    return _same(left, right)


def _objects_equal(cx: Context, left: Any, right: Any) -> bool:
    """Of one of Python's own objects, such as an enum's member or a NumPy bool, and anything."""
    if isinstance(left, (Tile, Size)) or isinstance(right, (Tile, Size)):
        need_numeric(cx, left)
        need_numeric(cx, right)
    first, second = (each.item if isinstance(each, Foreign) else each for each in (left, right))
    return first is second or python_truth(cx, lambda: first == second)


def _combined(cx: Context, function: str, left: Any, right: Any) -> Any:
    """`and` or `or` of two bools, which stays known if one side decides it."""
    for known, other in ((left, right), (right, left)):
        if isinstance(known, bool):
            return other if known == (function == "and") else known
    return apply(cx, function, left, right)


def _compare_pair(cx: Context, operator: ast.cmpop, left: Any, right: Any) -> Any:
    if isinstance(operator, (ast.Is, ast.IsNot)):
        if is_numeric(left) and is_numeric(right) and any(isinstance(each, (Tile, Size)) for each in (left, right)):
            raise cx.error("`is` cannot compare run-time values", "use `==`")
        return _is(cx, left, right) == isinstance(operator, ast.Is)
    if isinstance(operator, (ast.In, ast.NotIn)):
        found = False
        for item in sequence(cx, right):
            found = _combined(cx, "or", found, _equal(cx, left, item))
        return found if isinstance(operator, ast.In) else _negation(cx, found)
    if isinstance(operator, ast.Eq):
        return _equal(cx, left, right)
    if isinstance(operator, ast.NotEq) and not (is_numeric(left) and is_numeric(right)):
        return _negation(cx, _equal(cx, left, right))
    return apply(cx, _OPERATORS[type(operator)], left, right)


def _compare(cx: Context, node: ast.Compare) -> Any:
    result: Any = True
    left = evaluate(cx, node.left)
    for operator, operand in zip(node.ops, node.comparators, strict=True):
        right = evaluate(cx, operand) if result is True else _speculated(cx, operand, result, True)
        result, left = _combined(cx, "and", result, _compare_pair(cx, operator, left, right)), right
        if result is False:
            break
    return result


def _slice(cx: Context, node: ast.Slice) -> Any:
    lower, upper = node.lower, node.upper
    start = lower and evaluate(cx, lower)
    adds = lower and isinstance(upper, ast.BinOp) and isinstance(upper.op, ast.Add) and not node.step
    if adds and isinstance(start, (Tile, Size)) and ast.dump(upper.left) == ast.dump(lower):  # type: ignore[union-attr,arg-type]
        return indexing.Run(start, evaluate(cx, upper.right))  # type: ignore[union-attr]
    return slice(start, upper and evaluate(cx, upper), node.step and evaluate(cx, node.step))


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
    if isinstance(owner, Memory):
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
    held = [(place.owner, unwatched(place.owner.variables[place.key])) for place in _mentioned(cx, node)]  # type: ignore[union-attr]
    return [item for scope, item in held if scope.born >= 0 or isinstance(item, (tuple, list))]


def subscript(cx: Context, owner: Any, key: Any) -> Any:
    if isinstance(owner, Memory):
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
    if isinstance(owner, Memory):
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


def _call(cx: Context, node: ast.Call) -> Any:
    callee, arguments = evaluate(cx, node.func), [evaluate(cx, argument) for argument in node.args]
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
