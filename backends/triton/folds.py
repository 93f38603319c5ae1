"""Prints scans and reductions that have a combiner of their own."""

from __future__ import annotations

from tilec.backends.naming import Names, Writer, literal, tuple_of
from tilec.backends.triton.prelude import PRELUDE
from tilec.backends.triton.values import TYPES, Values, converted, reinterpreted, stretched, widened
from tilec.ir import F32, Combiner, Const, Fold, Map
from tilec.ir.functions import FUNCTIONS, fit


def write_combiner(name: str, combiner: Combiner, out: Writer) -> None:
    names = Names(("tl", *PRELUDE))
    out.line("@triton.jit")
    with out.block(f"def {name}({', '.join(map(names.of, combiner.parameters))}):"):
        for op in combiner.steps:
            text = _constant(op) if isinstance(op, Const) else _applied(op, [names.of(each) for each in op.operands])
            out.line(f"{names.of(op.result, op.result.name or 'term')} = {text}")
        out.line(f"return {tuple_of(map(names.of, combiner.yields))}")
    out.line("\n")


def _constant(op: Const) -> str:
    dtype = op.result.dtype
    made = F32 if dtype.kind == "float" else dtype
    return converted(f"tl.full((), {literal(fit(op.value, dtype))}, {TYPES[made]})", made, dtype)


def _applied(op: Map, operands: list[str]) -> str:
    if op.function == "cast":
        return converted(operands[0], op.operands[0].dtype, op.result.dtype)
    if op.function == "bitcast":
        return reinterpreted(operands[0], op.result.dtype)
    return FUNCTIONS[op.function].triton.format(*operands)


def write_fold(values: Values, op: Fold) -> None:
    """`tl.reduce` combines in any order, so a reduction is the last element of a scan."""
    names = [values.names.of(result, result.name or "folded") for result in op.results]
    operands = tuple_of(map(values.whole, op.operands))
    scan = f"tl.associative_scan({operands}, {op.dim}, {values.combiners[op.combiner]}{', reverse=True' * op.reverse})"
    if op.running:
        values.writer.line(f"{tuple_of(names)} = {scan}")
        return
    shape, scans = op.operands[0].shape, [values.names.fresh(f"{name}_scan") for name in names]
    is_last = f"{values.positions(shape[op.dim])} == {values.plan.size(shape[op.dim]) - 1}"
    values.writer.line(f"{tuple_of(scans)} = {scan}")
    for name, scanned, result in zip(names, scans, op.results, strict=True):
        summed = widened(result.dtype)
        last = f"tl.where({stretched(is_last, [op.dim], len(shape))}, {converted(scanned, result.dtype, summed)}, 0)"
        values.writer.line(f"{name} = {converted(f'tl.sum({last}, {op.dim})', summed, result.dtype)}")
