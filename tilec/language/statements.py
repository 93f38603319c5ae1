"""Checks statements: what is known at compile time is followed, and the rest becomes loops and branches."""

from __future__ import annotations

import ast
from dataclasses import dataclass, replace
from typing import Any

from tilec.errors import CompileError
from tilec.ir import BOOL, Assert, Empty, Grid, LoopIndex, Range, Require
from tilec.language import algebra, limits, lists, tiling
from tilec.language.arithmetic import truth
from tilec.language.branches import Branches, Mismatch
from tilec.language.coercion import cast
from tilec.language.context import MISSING, Context, Place
from tilec.language.expressions import (
    assign,
    binary,
    condition,
    define,
    evaluate,
    local_variables,
    store_item,
    subscript,
    subscripted,
)
from tilec.language.flow import label, retire
from tilec.language.loops import Loop
from tilec.language.ragged import RaggedAxis
from tilec.language.source import Function
from tilec.language.values import IntRange, Items, Launch, Ragged, Tile, Tiles, Unavailable, axes_of, describe

_INSTEAD_OF_BREAK = "compute the loop's bound first, or skip iterations with `continue`"


@dataclass(frozen=True)
class Exit:
    """How a block ended early: the `return`, `break` or `continue`, and the value that was returned."""

    node: ast.stmt
    item: Any = None


@dataclass(frozen=True)
class _Rest:
    """The statements still to run before the end of a function or of a loop's iteration."""

    statements: list[ast.stmt]
    position: int = 0
    then: _Rest | None = None


def run_body(cx: Context, function: Function) -> Any:
    """Checks a function in the current frame, and gives what it returns."""
    if isinstance(function.node, ast.Lambda):
        return evaluate(cx, function.node.body)
    ending = run_statements(cx, function.node.body)
    return ending.item if ending else None


def run_statements(cx: Context, body: list[ast.stmt]) -> Exit | None:
    ending = _run(cx, _Rest(body))
    if ending and not isinstance(ending.node, ast.Return):
        raise _error_at(cx, ending.node, "this is not inside a loop", "leave a helper with `return`")
    return ending


def _error_at(cx: Context, node: ast.AST, message: str, hint: str) -> CompileError:
    with cx.at(node):
        return cx.error(message, hint)


def _run(cx: Context, rest: _Rest | None) -> Exit | None:
    while rest:
        if rest.position == len(rest.statements):
            rest = rest.then
            continue
        node, rest = rest.statements[rest.position], _Rest(rest.statements, rest.position + 1, rest.then)
        with cx.at(node):
            if isinstance(node, ast.If):
                test = condition(cx, node.test)
                if isinstance(test, bool):
                    rest = _Rest(node.body if test else node.orelse, 0, rest)
                elif _may_exit(node):  # what follows runs only on the paths that stay, so it moves into them
                    return _branch(cx, node, test, rest)
                else:
                    _branch(cx, node, test, None)
            elif ending := _statement(cx, node):
                return ending
    return None


def _may_exit(node: ast.stmt, kinds: tuple[type, ...] = (ast.Return, ast.Break, ast.Continue)) -> bool:
    if isinstance(node, ast.If):
        return any(_may_exit(inner, kinds) for inner in (*node.body, *node.orelse))
    if isinstance(node, ast.For):
        return any(_may_exit(inner, (ast.Return,)) for inner in node.body)
    return isinstance(node, kinds)


def _statement(cx: Context, node: ast.stmt) -> Exit | None:
    if isinstance(node, ast.Assign):
        item = evaluate(cx, node.value)
        for target in node.targets:
            assign(cx, target, item)
    elif isinstance(node, ast.AnnAssign):
        if node.value:
            assign(cx, node.target, evaluate(cx, node.value))
    elif isinstance(node, ast.AugAssign):
        _augment(cx, node)
    elif isinstance(node, ast.Expr):
        _discard(cx, node.value)
    elif isinstance(node, ast.Assert):
        _assert(cx, node)
    elif isinstance(node, ast.For):
        return _for(cx, node)
    elif isinstance(node, ast.FunctionDef):
        if node.decorator_list:
            raise cx.error("a function inside a kernel cannot have decorators", "a plain `def` is inlined")
        cx.write(Place.of(cx.frame.scope, node.name), define(cx, node))
    elif isinstance(node, (ast.Return, ast.Break, ast.Continue)):
        return Exit(node, evaluate(cx, node.value) if isinstance(node, ast.Return) and node.value else None)
    elif not isinstance(node, ast.Pass):
        raise cx.error("this statement cannot be inside a kernel", "imports belong at the top of the file")
    return None


def _assert(cx: Context, node: ast.Assert) -> None:
    """A tile must hold at every element."""
    if not cx.in_grid:
        raise cx.error("`assert` must be inside a grid", "state a condition on the arguments with tc.require(...)")
    text, holds = evaluate(cx, node.msg) if node.msg else ast.unparse(node.test), truth(cx, evaluate(cx, node.test))
    if not isinstance(text, str):
        raise cx.error(f"the message must be a string, not {describe(text)}", "show values with `print`")
    if axes_of(holds):
        holds = truth(cx, algebra.reduce(cx, "min", holds))
    if holds is not True:
        cx.emit(Assert, cast(cx, holds, BOOL).value, text)


def _discard(cx: Context, node: ast.expr) -> None:
    item = evaluate(cx, node)
    if isinstance(item, Tile) and not isinstance(node, ast.Call):
        raise cx.error("this value is computed and never used", "assign it to a variable, or store it with `=`")


def _augment(cx: Context, node: ast.AugAssign) -> None:
    if isinstance(node.target, ast.Subscript):
        owner, key = subscripted(cx, node.target)
        store_item(cx, owner, key, _augmented(cx, node, subscript(cx, owner, key)))
    else:
        assign(cx, node.target, _augmented(cx, node, evaluate(cx, node.target)))


def _augmented(cx: Context, node: ast.AugAssign, current: Any) -> Any:
    """A list changes in place. Anything else, a tile included, is a value that is replaced."""
    operand = evaluate(cx, node.value)
    if not isinstance(current, Items):
        return binary(cx, node.op, current, operand)
    if isinstance(node.op, ast.Add):
        operand = lists.sequence(cx, operand)
    return lists.updated(cx, current, binary(cx, node.op, lists.use(cx, current), operand))


def _branch(cx: Context, node: ast.If, test: Tile, rest: _Rest | None) -> Exit | None:
    if not cx.in_grid:
        message = "outside the grids, `if` must be decided at compile time"
        hint = "move it into the grid, make the condition a tc.Const, or choose a value with `a if condition else b`"
        raise _error_at(cx, node.test, message, hint)
    regions, endings = [], []
    for body in (node.body, node.orelse):
        with cx.region() as region:
            endings.append(_run(cx, _Rest(body, 0, rest)))
        regions.append(region)
    for ending in endings:
        if ending and isinstance(ending.node, ast.Break):
            message = "`break` cannot depend on a run-time condition"
            raise _error_at(cx, ending.node, message, _INSTEAD_OF_BREAK)
    branches = Branches(cx, *regions)
    outcome = _join_endings(cx, branches, endings)
    if not outcome or not isinstance(outcome.node, ast.Return):
        branches.join_variables()
    branches.emit(test)
    return outcome


def _join_endings(cx: Context, branches: Branches, endings: list[Exit | None]) -> Exit | None:
    returns = [ending for ending in endings if ending and isinstance(ending.node, ast.Return)]
    if not returns:
        return endings[0] or endings[1]
    if cx.frame.loops:
        raise _return_in_loop(cx, returns[0])
    try:
        item = branches.join(*(ending.item if ending else None for ending in endings))
    except Mismatch as error:
        raise cx.error(f"the returned value {error.message}", error.hint) from None
    branches.join_variables()  # for the lists that the helper was given
    return Exit(returns[0].node, item)


def _return_in_loop(cx: Context, ending: Exit) -> CompileError:
    hint = "skip the rest of an iteration with `continue`, and return after the loop"
    return _error_at(cx, ending.node, "`return` cannot leave a loop or a grid at run time", hint)


def _for(cx: Context, node: ast.For) -> Exit | None:
    over = evaluate(cx, node.iter)
    if isinstance(over, Launch):
        _grid(cx, node, over)
    elif isinstance(over, Tiles) or (isinstance(over, IntRange) and not _unrolls(cx, node, over)):
        _loop(cx, node, over)
    elif isinstance(over, (IntRange, tuple, list)):
        return _unroll(cx, node, over)
    else:
        hint = "loop over range(n), tc.tiles(n), tc.grid(...) or a list"
        raise _error_at(cx, node.iter, f"cannot loop over {describe(over)}", hint)
    return None


def _unrolls(cx: Context, node: ast.For, over: IntRange) -> bool:
    """A range over a `tc.Const` does. One over literals and globals does if it is short, or lists need it."""
    if not all(isinstance(bound, int) for bound in (over.start, over.stop, over.step)):
        return False
    if not cx.in_grid or tiling.iterations(cx, over) <= limits.LITERAL_UNROLL or local_variables(cx, node.iter):
        return True
    return any(isinstance(item, (tuple, list)) for item in local_variables(cx, node))


def _iteration(cx: Context, node: ast.For) -> Exit | None:
    with cx.at(node, cx.frame.in_loop()):
        return _run(cx, _Rest(node.body))


def _unroll(cx: Context, node: ast.For, over: Any) -> Exit | None:
    with cx.at(node.iter):
        expected = len(list(lists.iterate(cx, over)))
    cheapest = limits.OPERATIONS
    for done, item in enumerate(lists.unrolled(cx, over), 1):
        before = cx.operations
        assign(cx, node.target, item)
        ending = _iteration(cx, node)
        if ending and not isinstance(ending.node, ast.Continue):
            return ending if isinstance(ending.node, ast.Return) else None
        cheapest = min(cheapest, cx.operations - before)
        if done > 2 and not any(_may_exit(each) for each in node.body):
            cx.afford(cheapest * (expected - done))  # refuses now what would pass the limit later
    return None


def _run_time_iteration(cx: Context, node: ast.For) -> None:
    ending = _iteration(cx, node)
    if ending and isinstance(ending.node, ast.Return):
        raise _return_in_loop(cx, ending)
    if ending and isinstance(ending.node, ast.Break):
        message = "`break` cannot leave a run-time loop"
        raise _error_at(cx, ending.node, message, _INSTEAD_OF_BREAK)


def _name_of(cx: Context, target: ast.expr) -> str:
    if not isinstance(target, ast.Name):
        raise _error_at(cx, target, "each axis of a loop gives one value", "use one plain name for each")
    return target.id


def _loop(cx: Context, node: ast.For, over: Tiles | IntRange) -> None:
    if not cx.in_grid and isinstance(over, IntRange):
        _host_loop(cx, node, over)
        return
    if not cx.in_grid:
        hint = "if its iterations are independent, write `for ... in tc.grid(...)`; if not, put it inside `tc.grid(1)`"
        raise _error_at(cx, node.iter, "a loop over tiles must be inside a grid", hint)
    name = _name_of(cx, node.target)
    opened, loop = tiling.open_range(cx, over, name), Loop(cx, node.body, name)
    with cx.region() as region:
        loop.enter()
        assign(cx, node.target, tiling.loop_variable(cx, over, opened))
        _run_time_iteration(cx, node)
        loop.leave(region)
    loop.emit(opened, region)


def _host_loop(cx: Context, node: ast.For, over: IntRange) -> None:
    """Launches in a loop. Only tensors pass from one iteration to the next."""
    opened = tiling.open_range(cx, over, _name_of(cx, node.target))
    cx.emit(LoopIndex, opened.index, opened.start, opened.stop, opened.reverse)
    with cx.region() as region:
        assign(cx, node.target, tiling.loop_variable(cx, over, opened))
        _run_time_iteration(cx, node)
    for op in region.ops:
        if isinstance(op, (Empty, Require)):
            what = "a new tensor" if isinstance(op, Empty) else "tc.require"
            raise CompileError(f"{what} cannot be in a run-time loop", op.location, "move it before the loop")
    cx.keep_stale(region)
    for place, before in region.before.items():
        if place.key != _name_of(cx, node.target) and before is not MISSING and not isinstance(before, Unavailable):
            hint = "compute it from the loop's variable, or keep it in a tensor, as in `buffers[i % 2, m]`"
            raise cx.error(f"a run-time loop around grids cannot change {label(place)}", hint)
        retire(cx, place, f"{label(place)} exists only inside the loop on line {node.lineno}", "use it inside the loop")
    cx.regions[-1].ops += [
        replace(op, loops=(opened.index, *op.loops)) if isinstance(op, Grid) else op for op in region.ops
    ]


def _grid(cx: Context, node: ast.For, launch: Launch) -> None:
    if cx.in_grid:
        hint = "add its axes to the outer tc.grid(...), or loop in order with tc.tiles(...) or range(...)"
        raise _error_at(cx, node.iter, "a grid cannot be inside a grid", hint)
    targets = node.target.elts if isinstance(node.target, (ast.Tuple, ast.List)) else [node.target]
    if len(targets) == 2 and [type(part) for part in launch.parts] == [Ragged]:
        targets = [node.target]
    if len(targets) != len(launch.parts):
        message = f"the grid has {len(launch.parts)} axes, but the loop names {len(targets)}"
        raise _error_at(cx, node.target, message, "give one name for each axis")
    pairs = list(zip(targets, launch.parts, strict=True))
    axes = [_open_axis(cx, target, part) for target, part in pairs]
    cx.in_grid = True
    with cx.region() as region:
        for (target, part), axis in zip(pairs, axes, strict=True):
            if isinstance(axis, RaggedAxis):
                assign(cx, target, axis.enter())
            elif not isinstance(part, Ragged):
                assign(cx, target, tiling.loop_variable(cx, part, axis))
        _run_time_iteration(cx, node)
    cx.in_grid = False
    cx.keep_stale(region)
    for place in region.changes:
        what = f"`{place.key}`" if isinstance(place.key, str) else "a list from outside"
        message = f"{what} is assigned in the grid on line {node.lineno}, whose iterations are independent"
        retire(cx, place, message, "pass values out of a grid through a tensor from tc.empty")
    body = tuple(region.ops)
    for axis in reversed(axes):
        body = axis.close(body) if isinstance(axis, RaggedAxis) else body
    cx.emit(Grid, tuple(axis.range if isinstance(axis, RaggedAxis) else axis for axis in axes), body)


def _open_axis(cx: Context, target: ast.expr, part: Tiles | IntRange | Ragged) -> Range | RaggedAxis:
    if not isinstance(part, Ragged):
        return tiling.open_range(cx, part, _name_of(cx, target))
    if not isinstance(target, (ast.Tuple, ast.List)) or len(target.elts) != 2:
        hint = "write `for (e, m), n in tc.grid(tc.ragged(offsets), tc.tiles(N))`"
        raise _error_at(cx, target, "tc.ragged gives a segment's number and a tile", hint)
    _, name = (_name_of(cx, each) for each in target.elts)
    return RaggedAxis(cx, part, name)
