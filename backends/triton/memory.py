"""Prints loads and stores: 64-bit addresses, and masks for only what is not provably in range."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from tilec.backends.triton.plan import Descriptor
from tilec.backends.triton.values import Values, bracketed, stretched
from tilec.ir import I64, Index, Load, Range, Span, Store, Tensor, Value
from tilec.ir.walk import tile_dims
from tilec.variant import ALIGNMENT, NARROW_LIMIT


def _all_of(conditions: list[str]) -> str:
    return " & ".join(map(bracketed, conditions)) if len(conditions) > 1 else "".join(conditions)


class Memory:
    """`strides` holds the literal or the i64 variable of each stride."""

    def __init__(self, values: Values, strides: Mapping[tuple[Tensor, int], str]) -> None:
        self.values, self.plan, self.strides = values, values.plan, strides
        self.indices: list[str] = []  # of the loops that are being printed
        self.loops_ended = 0

    @contextmanager
    def inside(self, loop: Range) -> Iterator[None]:
        self.indices.append(self.values.names.of(loop.index))
        yield
        self.indices.pop()
        self.loops_ended += 1

    def disguised(self, stride: str) -> str:
        """In a `lean` grid a stride looks new in each iteration and after each loop, so no tile's offsets are kept.

        A launch has one axis, so what this adds is zero.
        """
        if not self.plan.lean or stride.isdigit():
            return stride
        factors = ["tl.program_id(1)", *self.indices[-1:], str(ALIGNMENT * (self.loops_ended + 1))]
        return f"({stride} + {' * '.join(factors)})"

    def load(self, op: Load) -> str:
        if op in self.plan.descriptors:
            return self.tma_load(op, self.plan.descriptors[op])
        address, mask = self.locate(op, len(op.result.shape))
        other = "0.0" if op.result.dtype.kind == "float" else "0"
        return f"tl.load({address}, mask={mask}, other={other})" if mask else f"tl.load({address})"

    def store(self, op: Store) -> str:
        address, mask = self.locate(op, len(op.value.shape))
        value, guard = self.values.whole(op.value), f", mask={mask}" if mask else ""
        if not op.atomic:
            return f"tl.store({address}, {value}{guard})"
        if op.atomic != "add" and op.value.dtype.kind == "float":
            value = f"winning_nan({value}, {2**31 - 1 if op.atomic == 'max' else -1})"
        return f'tl.atomic_{op.atomic}({address}, {value}{guard}, sem="relaxed")'

    def tma_load(self, op: Load, descriptor: Descriptor) -> str:
        indices = [op.indices[dim] for dim in descriptor.order]
        offsets = ", ".join(self.coordinate(index.offset if isinstance(index, Span) else index) for index in indices)
        text = f"{self.values.names.of(descriptor)}.load([{offsets}])"
        text = text if len(indices) == 2 else f"tl.reshape({text}, {descriptor.box[-2:]})"
        return text if descriptor.order[-2] < descriptor.order[-1] else f"tl.trans({text})"

    def coordinate(self, offset: Value) -> str:
        """TMA takes 32 bits. The variant is narrow, so whatever is clipped is outside the tensor either way."""
        if offset.dtype != I64:
            return self.values.loose(offset)
        return f"tl.minimum(tl.maximum({self.values.typed(offset)}, -{NARROW_LIMIT}), {NARROW_LIMIT}).to(tl.int32)"

    def locate(self, op: Load | Store, rank: int) -> tuple[str, str]:
        """Prints the address and the mask of a tile, and gives their names. A scalar's are given as expressions."""
        start, offsets, conditions = [self.values.names.of(op.tensor)], [], []
        for dim, (index, size, position) in enumerate(zip(op.indices, op.tensor.sizes, tile_dims(op.indices))):
            stride, tests = self.strides[op.tensor, dim], self.tests(index, size)
            first = index.offset if isinstance(index, Span) else index
            if not first.shape and self.plan.constants.get(first) != 0:
                start.append(self.scaled(self.values.typed(first), first.dtype == I64, stride))
            if position is not None:
                along = self.values.positions(index.axis) if isinstance(index, Span) else self.values.whole(index)
                is_wide = bool(first.shape) and first.dtype == I64
                offsets.append(self.scaled(stretched(along, [position], rank), is_wide, self.disguised(stride)))
                tests = [stretched(_all_of(tests), [position], rank)] if tests else []
            conditions += tests
        # The offsets within a tile are kept apart, so that they are computed once outside a loop.
        address = " + ".join([*start, *([f"({' + '.join(offsets)})"] if len(offsets) > 1 else offsets)])
        mask = _all_of(conditions)
        if not rank:
            return address, mask
        return self.named(address, f"{op.tensor.name}_at"), mask and self.named(mask, f"{op.tensor.name}_mask")

    def named(self, text: str, hint: str) -> str:
        name = self.values.names.fresh(hint)
        self.values.writer.line(f"{name} = {text}")
        return name

    def scaled(self, text: str, is_wide: bool, stride: str) -> str:
        if stride == "1":
            return bracketed(text)
        # A stride that is a variable is an i64 already.
        text = text if is_wide or not stride.isdigit() else f"{bracketed(text)}.to(tl.int64)"
        return f"{bracketed(text)} * {stride}"

    def tests(self, index: Index, size: Value) -> list[str]:
        values = self.values
        above, below = self.plan.bounds.inside(index, size)
        if isinstance(index, Span):
            element = f"{bracketed(values.typed(index.offset))} + {values.positions(index.axis)}"
            real = values.real(index.axis)
        else:
            element = bracketed(values.whole(index))
            real = values.real(index.shape[0]) if index.shape else None
        tests = [real, None if above else f"{element} >= 0", None if below else f"{element} < {values.loose(size)}"]
        return [test for test in tests if test]
