"""Arithmetic on scalars and on tiles in registers, Hopper's dots included."""

from __future__ import annotations

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.library import reserved_names
from tilec.backends.cutedsl.emit.printer import Printer, spell
from tilec.backends.cutedsl.emit.syntax import TYPES, call, constant
from tilec.backends.naming import Names, tuple_of
from tilec.ir import I64, Arrange, Combiner, Const, Fold, Iota, Map, Reduce, Reshape, Scan
from tilec.ir.functions import FUNCTIONS

_BUILT_IN_IDENTITIES = {"block": "cute.arch.block_idx()[0]", "blocks": "cute.arch.grid_dim()[0]"}


@spell.register
def elementwise(op: Map, printer: Printer) -> str:
    operands = [printer.text(operand) for operand in op.operands]
    function, first = FUNCTIONS[op.function], op.operands[0]
    if first.dtype.kind == "int" and op.function != "cast":
        if op.result.dtype.kind == "bool" and not op.result.shape:  # CuTe DSL's own comparisons take no tiles
            return function.python.format(*operands)
        addend = printer.number(op.operands[1]) if op.function == "add" else None
        if addend and -(2**31) < addend < 0:
            return f"{operands[0]} - {constant(-addend, first.dtype)}"
    return _applied(op, operands)


def _applied(op: Map, operands: list[str]) -> str:
    if op.function in ("cast", "bitcast") and op.operands[0].dtype != op.result.dtype:
        return call(op.function, operands[0], TYPES[op.result.dtype.name])
    return FUNCTIONS[op.function].cutedsl.format(*operands)


@spell.register
def identity(op: p.Identity, printer: Printer) -> str:
    """The others are locals of the kernel."""
    text = _BUILT_IN_IDENTITIES.get(op.of, op.of)
    return f"{text} >> {printer.plan.spread.bit_length() - 1}" if printer.plan.spread > 1 and text != op.of else text


@spell.register
def reciprocal(op: p.Reciprocal, printer: Printer) -> str:
    return call("divisor_reciprocal", printer.text(op.value))


@spell.register
def fast_divide(op: p.FastDivide, printer: Printer) -> str:
    function = "fast_remainder" if op.remainder else "fast_divide"
    return call(function, printer.text(op.dividend), printer.divisor(op.divisor))


@spell.register
def tile_order(op: p.TileOrder, printer: Printer) -> str:
    bands = None
    if op.bands:
        bands = tuple_of((printer.text(op.bands.rows), str(op.bands.height), printer.divisor(op.bands.size)))
    return call("tile_order", printer.text(op.item), *map(printer.divisor, op.counts), bands=bands)


@spell.register
def subtile(op: p.Subtile, printer: Printer) -> str:
    whole, part = p.layout_of(op.operand), p.layout_of(op.result)
    first_register = op.first * whole.fragment[op.dim] // whole.extents[op.dim]
    return call("subtile", printer.text(op.operand), op.dim, first_register, part.fragment[op.dim])


@spell.register
def iota(op: Iota, printer: Printer) -> str:
    indices = call("iota", printer.layout(op.result), "warp_group.thread")
    return call("cast", indices, "Int64") if op.result.dtype == I64 else indices


@spell.register
def arrange(op: Arrange, printer: Printer) -> str:
    return call("arrange", printer.text(op.operand), op.dims, printer.layout(op.result))


@spell.register
def mask_tail(op: p.MaskTail, printer: Printer) -> str:
    operand, count, fill = printer.text(op.operand), printer.text(op.count), constant(op.fill, op.result.dtype)
    function = "mask_tail" if op.branches else "mask_short"
    return call(function, operand, op.dim, count, fill, printer.layout(op.result), "warp_group.thread")


@spell.register
def rescale(op: p.Rescale, printer: Printer) -> str:
    return call("scale_unless_one", printer.text(op.operand), printer.text(op.factor), printer.layout(op.result))


@spell.register
def reduce(op: Reduce, printer: Printer) -> str:
    operand, layout = printer.text(op.operand), printer.layout(op.operand)
    return call("reduce", repr(op.kind), operand, op.dim, layout, "warp_group", scratch=_scratch(op, printer))


@spell.register
def thread_sum(op: p.ThreadSum, printer: Printer) -> str:
    return call("thread_sum", printer.text(op.operand), op.dim)


@spell.register
def scan(op: Scan, printer: Printer) -> str:
    operand, layout = printer.text(op.operand), printer.layout(op.operand)
    return call("scan", operand, op.dim, op.reverse, layout, "warp_group", scratch=_scratch(op, printer))


@spell.register
def fold(op: Fold, printer: Printer) -> None:
    if op.combiner not in printer.combiners:
        printer.combiners[op.combiner] = printer.names.fresh("combine")
    identity = (constant(number, tile.dtype) for number, tile in zip(op.combiner.identity, op.operands, strict=True))
    folded = call(
        "fold",
        printer.combiners[op.combiner],
        tuple_of(map(printer.text, op.operands)),
        tuple_of(identity),
        op.dim,
        printer.layout(op.operands[0]),
        "warp_group",
        running=op.running,
        reverse=op.reverse,
        scratch=_scratch(op, printer),
    )
    printer.statement(f"{tuple_of(map(printer.text, op.results))} = {folded}")


def combiner_text(name: str, combiner: Combiner) -> str:
    """A function of the module, on single registers."""
    names = Names(reserved_names())
    texts = {value: names.of(value) for value in combiner.parameters}
    lines = [f"def {call(name, *texts.values())}:"]
    for op in combiner.steps:
        if isinstance(op, Const):
            texts[op.result] = constant(op.value, op.result.dtype)
        else:
            texts[op.result] = names.of(op.result, op.result.name or "term")
            lines.append(f"    {texts[op.result]} = {_applied(op, [texts[operand] for operand in op.operands])}")
    return "\n".join([*lines, f"    return {tuple_of(texts[value] for value in combiner.yields)}\n"])


@spell.register
def reshape(op: Reshape, printer: Printer) -> str:
    return call("reshape", printer.text(op.operand), printer.layout(op.result))


def _scratch(op: Reduce | Scan | Fold, printer: Printer) -> str | None:
    return next(map(printer.buffer, p.buffers_of(op)), None)


@spell.register
def mma(op: p.Mma, printer: Printer) -> str:
    tiled = op.tiled
    return call(
        "mma_transposed" if tiled.swapped else "mma",
        *map(printer.text, (op.a, op.b, op.accumulator or op.overwrites)),
        "warp_group",
        rows=tiled.rows,
        groups=(tiled.row_groups, tiled.column_groups),
        width=tiled.width,
        zeros=op.zeros,
        overwrites=bool(op.overwrites),
    )


@spell.register
def warp_mma(op: p.WarpMma, printer: Printer) -> str:
    axes = (op.result.shape[dim] for dim in op.tiled.dims)
    layouts = tuple_of(map(printer.named_layout, op.tiled.loaded_operands(), ((axis,) for axis in axes)))
    operands = map(printer.text, (op.a, op.b, op.accumulator))
    return call("mma_sync", *operands, layouts, "warp_group", swapped=op.tiled.swapped)


@spell.register
def mma_wait(op: p.MmaWait, printer: Printer) -> str:
    return call("mma_wait", op.pending, *map(printer.text, op.ready))


@spell.register
def fma_dot(op: p.FmaDot, printer: Printer) -> str:
    return call("fma_dot", *map(printer.text, (op.a, op.b, op.accumulator)), printer.layout(op.result), "warp_group")
