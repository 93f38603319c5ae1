"""Drops `print` and `assert`, or under `TILEC_DEBUG=1` leaves a backend only scalars to print.

print "x is", %x: f32[n]      ->      print "x is"
                                      for %i in range(0, real elements of n):
                                        print "  at", %i, ":", (pick %x, %i)
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from tilec.ir import F32, I64, Assert, Block, For, Op, Pick, Print, Program, Range, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import axis_ranges, expand


def lower_debugging(program: Program) -> Program:
    """The program's tiles have their sizes."""
    ranges = axis_ranges(program.body)

    def elements(tile: Value, indices: tuple[Value, ...], builder: Builder) -> Block:
        if not tile.shape:
            builder.emit(Print(("  at", *indices, ":", _printable(tile, builder)), location=builder.location))
            return builder.finish()
        axis, inner, index = tile.shape[0], Builder(builder.location), Value(I64)
        count = builder.const(axis.capacity, I64)
        if each := ranges.get(axis):
            count = builder.map("minimum", builder.map("sub", each.stop, each.index), count)
        row = inner.define(Pick(replace(tile, shape=tile.shape[1:]), tile, 0, index, location=builder.location))
        every, body = Range(index, builder.const(0, I64), count), elements(row, (*indices, index), inner)
        return (*builder.finish(), For((), every, (), (), body, (), location=builder.location))

    def lower(op: Op) -> Iterable[Op]:
        if not isinstance(op, (Print, Assert)):
            return [op]
        if not program.debug:
            return []
        if isinstance(op, Assert):
            return [replace(op, text=_plain(f"{op.text} ({Path(op.location.file).name}, line {op.location.line})"))]
        builder = Builder(op.location)
        tiles = [part for part in op.parts if isinstance(part, Value) and part.shape]
        parts = (
            _plain(part)
            if isinstance(part, str)
            else str(list(part.shape))
            if part.shape
            else _printable(part, builder)
            for part in op.parts
        )
        builder.emit(replace(op, parts=tuple(parts)))
        return [*builder.finish(), *(new for tile in tiles for new in elements(tile, (), builder))]

    return replace(program, body=expand(program.body, lower))


def _printable(scalar: Value, builder: Builder) -> Value:
    return builder.cast(scalar, F32 if scalar.dtype.kind == "float" else I64)


def _plain(text: str) -> str:
    """Without what a device's `printf` would take for a format."""
    return re.sub(r"[^ -~]|[%{}\\]", "?", text)
