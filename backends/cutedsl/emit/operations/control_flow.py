"""Loops and branches. What they carry or yield is kept in `Variable`s, as CuTe DSL cannot carry a `Tile`."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.backends.cutedsl.emit.syntax import TYPES, call, without_brackets
from tilec.ir import Assert, Block, For, If, Print, Value
from tilec.ir.walk import uses


@spell.register
def loop(op: For, printer: Printer) -> None:
    each = op.range
    variables = _declare(printer, op.carried, op.initial)
    step = [each.axis.capacity] if each.axis else []
    iterations = call("cutlass.range", printer.text(each.start), printer.text(each.stop), *step, unroll=1)
    with printer.out.block(f"for {printer.text(each.index)} in {iterations}:"):
        _fetch(printer, op.carried, variables)
        _body(printer, op.body, op.yields, variables)
    _fetch_results(printer, op.results, variables)


@spell.register
def work_loop(op: p.WorkLoop, printer: Printer) -> None:
    assert op.following
    index = (op.range.index,)
    variables = _declare(printer, index, (op.range.start,))
    with printer.out.block(f"while value({variables[0]}) < {printer.text(op.range.stop)}:"):
        _fetch(printer, index, variables)
        _body(printer, op.body, (op.following,), variables)


@spell.register
def branch(op: If, printer: Printer) -> None:
    variables = _declare(printer, op.results)
    with printer.out.block(f"if {without_brackets(printer.text(op.condition))}:"):
        _body(printer, op.then, op.then_yields, variables)
    if op.otherwise or variables:
        with printer.out.block("else:"):
            _body(printer, op.otherwise, op.otherwise_yields, variables)
    _fetch_results(printer, op.results, variables)


def _declare(printer: Printer, values: tuple[Value, ...], initial: tuple[Value, ...] = ()) -> list[str]:
    variables = []
    for position, value in enumerate(values):
        if initial and initial[position] in printer.left_in:
            variables.append(printer.left_in.pop(initial[position]))
            continue
        variables.append(printer.names.fresh(f"{printer.values.hint(value)}_variable"))
        first = [printer.text(initial[position])] if initial else []
        made = call("Variable", TYPES[value.dtype.name], printer.layout(value), *first)
        printer.statement(f"{variables[-1]} = {made}")
    return variables


def _fetch(printer: Printer, values: tuple[Value, ...], variables: list[str]) -> None:
    for value, variable in zip(values, variables, strict=True):
        printer.statement(f"{printer.text(value)} = value({variable})")


def _fetch_results(printer: Printer, results: tuple[Value, ...], variables: list[str]) -> None:
    """A result that only starts the next loop stays in its variable, which that loop goes on with."""
    for value, variable in zip(results, variables, strict=True):
        if printer.only_starts_a_loop(value):
            printer.left_in[value] = variable
        elif printer.is_read(value):
            _fetch(printer, (value,), [variable])


def _body(printer: Printer, block: Block, yields: tuple[Value, ...], variables: list[str]) -> None:
    printer.block(block)
    for variable, value in zip(variables, yields, strict=True):
        printer.statement(call("assign", variable, printer.text(value)))


@spell.register
def print_scalars(op: Print, printer: Printer) -> str:
    text = " ".join(part if isinstance(part, str) else "{}" for part in op.parts)
    return call("print_once", "warp_group", repr(text), *map(printer.text, uses(op)))


@spell.register
def assertion(op: Assert, printer: Printer) -> str:
    return call("assert_once", "warp_group", printer.text(op.condition), repr(op.text))
