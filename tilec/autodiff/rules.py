"""The transpose of each operation on tiles: from the gradient of its result to those of its operands."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilec.autodiff.activity import Activity, room_of
from tilec.autodiff.derivatives import DERIVATIVES, Term
from tilec.autodiff.draft import NotDifferentiable, renamed_with_yields
from tilec.ir import (
    BF16,
    F16,
    F32,
    I64,
    Arrange,
    Custom,
    Dot,
    DType,
    Iota,
    Map,
    Op,
    Pick,
    Reduce,
    Reshape,
    Scan,
    Shape,
    Value,
    Window,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import results

_HINT = "stop the gradient with tc.detach, or give a helper its own with @tc.gradient"


@dataclass(frozen=True)
class Gradient:
    """`where(keep, value, 0)`, in f32. Selecting last means that `0 * inf` in a dropped element never matters."""

    value: Value
    keep: Value | None = None
    guarded: bool = False  # `keep` is false wherever some later selection dropped the element


class Transposer:
    """Gathers the gradients of one block's values, while its operations are transposed from the last to the first.

    With `scaled`, the caller's own tensors are f16, so the loss is taken to be scaled to keep gradients in its range.
    """

    def __init__(self, activity: Activity, defined: Mapping[Value, Op], scaled: bool) -> None:
        self.activity, self.defined, self.scaled = activity, defined, scaled
        self.build = Builder()
        self.pending: dict[Value, Gradient] = {}

    def give(self, value: Value, gradient: Gradient | Value) -> None:
        """Adds to the gradient of `value`. That of a scalar which was stretched is summed."""
        if value not in self.activity.active:
            return
        new = gradient if isinstance(gradient, Gradient) else Gradient(gradient)
        if new.value.shape != value.shape:
            new = Gradient(self._summed(self._selected(new), keep=()))
        if old := self.pending.get(value):
            if old.keep is new.keep:
                new = Gradient(self.build.map("add", old.value, new.value), old.keep, old.guarded and new.guarded)
            else:
                new = Gradient(self.build.map("add", self._selected(old), self._selected(new)))
        self.pending[value] = new

    def take(self, value: Value) -> Value:
        """The whole gradient of `value`, which may be zero."""
        if value in self.pending:
            return self._selected(self.pending.pop(value))
        zero = self.build.const(0.0, F32)
        return self.build.arrange(zero, value.shape) if value.shape else zero

    def _selected(self, gradient: Gradient) -> Value:
        return self.build.map("where", gradient.keep, gradient.value, 0.0) if gradient.keep else gradient.value

    def transpose(self, op: Op) -> None:
        """`op` has no blocks and does not access memory."""
        if not any(result in self.pending for result in results(op)):
            return
        match op:
            case Map():
                self._map(op, self.pending.pop(op.result))
            case Arrange():
                self._arrange(op, self.take(op.result))
            case Window():
                self._window(op, self.take(op.result))
            case Reshape():
                self.give(op.operand, self._define(Reshape(Value(F32, op.operand.shape), self.take(op.result), op.dim)))
            case Pick():
                here = self.build.map("eq", self._positions(op.operand.shape, op.dim), op.index)
                self.give(op.operand, Gradient(self._stretched(self.take(op.result), op.operand.shape, op.dim), here))
            case Reduce():
                self._reduce(op, self.take(op.result))
            case Scan():
                total = Scan(Value(F32, op.result.shape), self.take(op.result), op.dim, not op.reverse)
                self.give(op.operand, self._define(total))
            case Dot():
                self._dot(op, self.take(op.result))
            case _:
                raise NotDifferentiable("no gradient is derived for this operation", op.location, _HINT)

    def _define(self, op: Op) -> Value:
        return self.build.define(replace(op, location=self.build.location))

    def _masked(self, gradient: Gradient, keep: Value, guarded: bool) -> Gradient:
        return Gradient(gradient.value, self.build.map("and", gradient.keep, keep) if gradient.keep else keep, guarded)

    def _map(self, op: Map, gradient: Gradient) -> None:
        build, active = self.build, self.activity.active
        guarded = gradient.guarded or op.result not in self.activity.selected
        if op.function == "cast":
            if limit := op.result.dtype.saturation:
                size = build.map("abs", build.cast(op.operands[0], F32))
                gradient = self._masked(gradient, build.map("le", size, limit), guarded)
            self.give(op.operands[0], gradient)
        elif op.function == "where":
            condition, first, second = op.operands
            self.give(first, self._masked(gradient, condition, guarded))
            self.give(second, self._masked(gradient, build.map("not", condition), guarded))
        elif op.function in ("maximum", "minimum"):
            for own, other in (op.operands, op.operands[::-1]):
                if own in active:
                    self._extreme(op.function, own, other, gradient, guarded)
        elif op.function in DERIVATIVES:
            terms = [Term(build, value) for value in (op.result, *op.operands)]
            pairs = zip(op.operands, DERIVATIVES[op.function], strict=True)
            factors = [(operand, derivative(*terms)) for operand, derivative in pairs if operand in active]
            scales = op.function == "mul" and not all(operand in self.defined for operand in op.operands)  # by the host
            if not guarded and not scales and any(isinstance(factor, Term) for _, factor in factors):
                gradient = self._masked(gradient, build.map("ne", gradient.value, 0.0), True)
            for operand, factor in factors:
                self.give(operand, replace(gradient, value=self._times(gradient.value, factor)))
        else:
            raise NotDifferentiable(f"no gradient is derived for `{op.function}`", op.location, _HINT)

    def _times(self, value: Value, factor: Term | float) -> Value:
        if isinstance(factor, Term):
            return self.build.map("mul", value, factor.value)
        return value if factor == 1 else self.build.map("neg", value)

    def _extreme(self, function: str, own: Value, other: Value, gradient: Gradient, guarded: bool) -> None:
        """A tie is shared, as in torch's `maximum`. Against a scalar bound it all passes, as in torch's `clamp`."""
        build = self.build
        loses = build.map("lt" if function == "maximum" else "gt", own, other)
        tie = build.map("eq", own, other)
        if not own.shape and other.shape:
            loses = build.map("or", loses, tie)
        elif other.shape or (not own.shape and other in self.defined):
            gradient = replace(gradient, value=build.map("mul", gradient.value, build.map("where", tie, 0.5, 1.0)))
        self.give(own, self._masked(gradient, build.map("not", loses), guarded))

    def _summed(self, tile: Value, keep: tuple[int, ...]) -> Value:
        for dim in reversed(range(len(tile.shape))):
            if dim not in keep:
                tile = self._define(Reduce(Value(F32, tile.shape[:dim] + tile.shape[dim + 1 :]), "sum", tile, dim))
        return tile

    def _stretched(self, tile: Value, shape: Shape, dim: int) -> Value:
        return self.build.arrange(tile, shape, tuple(each for each in range(len(shape)) if each != dim))

    def _positions(self, shape: Shape, dim: int) -> Value:
        return self.build.arrange(self._define(Iota(Value(I64, (shape[dim],)))), shape, (dim,))

    def _arrange(self, op: Arrange, gradient: Value) -> None:
        total = self._summed(gradient, keep=op.dims)
        places = tuple(op.dims.index(dim) for dim in sorted(op.dims))
        self.give(op.operand, self.build.arrange(total, op.operand.shape, places) if places else total)

    def _window(self, op: Window, gradient: Value) -> None:
        shape, length = op.operand.shape, room_of(op.result.shape[op.dim])
        moved = Gradient(self._define(Window(Value(F32, shape), gradient, op.dim, -op.offset)))
        if op.offset > 0:
            moved = self._masked(moved, self.build.map("ge", self._positions(shape, op.dim), op.offset), False)
        if op.offset + length < room_of(shape[op.dim]):
            moved = self._masked(moved, self.build.map("lt", self._positions(shape, op.dim), op.offset + length), False)
        self.give(op.operand, moved)

    def _reduce(self, op: Reduce, gradient: Value) -> None:
        build, shape = self.build, op.operand.shape
        if op.kind == "sum":
            self.give(op.operand, self._stretched(gradient, shape, op.dim))
            return
        attains = build.map("eq", op.operand, self._stretched(op.result, shape, op.dim))
        ties = self._define(Reduce(replace(op.result), "sum", build.map("where", attains, 1.0, 0.0), op.dim))
        self.give(op.operand, Gradient(self._stretched(build.map("div", gradient, ties), shape, op.dim), attains))

    def gradient_dtype(self, dtype: DType) -> DType:
        """In which the gradient of a value of `dtype` is rounded. One that nobody scaled needs the range of bf16."""
        return BF16 if dtype.saturation or (dtype == F16 and not self.scaled) else dtype

    def _dot(self, op: Dot, gradient: Value) -> None:
        if op.accumulator:
            self.give(op.accumulator, gradient)
        dtype = self.gradient_dtype(op.a.dtype)
        rounded, a, b = (self.build.cast(value, dtype) for value in (gradient, op.a, op.b))
        for operand, left, right in ((op.a, rounded, self._transposed(b)), (op.b, self._transposed(a), rounded)):
            source = self.defined.get(operand)
            if isinstance(source, Arrange) and source.dims == (1, 0):  # so that the product can join an accumulator
                operand, left, right = source.operand, self._transposed(right), self._transposed(left)
            if operand in self.activity.active:
                self.give(operand, self._define(Dot(Value(F32, operand.shape), left, right, tf32=op.tf32)))

    def _transposed(self, matrix: Value) -> Value:
        return self.build.arrange(matrix, matrix.shape[::-1], (1, 0))

    def custom(self, ops: list[Custom]) -> None:
        """Runs a helper's own rule once, for all the results of one call."""
        first, rule = ops[0], ops[0].rule
        if not any(op.result in self.pending for op in ops):
            return
        if any(output in self.activity.varied for output in first.outputs):
            message = "this helper has its own gradient, but it reads a differentiable value that is not an argument"
            raise NotDifferentiable(message, first.location, "pass that tile to the helper")
        named = {op.position: op.result for op in ops}
        incoming = [self.take(named.get(at, replace(output))) for at, output in enumerate(first.outputs)]
        mapping = dict(zip((*rule.parameters, *rule.axes), (*first.outputs, *first.inputs, *first.axes), strict=True))
        body, gradients = renamed_with_yields(rule.body, rule.gradients, mapping | dict(zip(rule.incoming, incoming)))
        self.build.ops += body
        for value, gradient in zip(first.inputs, gradients, strict=True):
            if gradient:
                self.give(value, gradient)
