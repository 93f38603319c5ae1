"""What a warp group computes in its registers. A fragment is one tensor of its padded extents."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.simulator.block import use_named_barrier
from tilec.backends.simulator.warp_group import WarpGroup, executes
from tilec.interpreter import check_assertion
from tilec.ir import Arrange, Assert, Const, Fold, Iota, Map, Op, Print, Reduce, Reshape, Scan, Value
from tilec.ir.functions import FUNCTIONS, convert, fit, torch_dtype
from tilec.ir.tensors import fold


def poisoned(value: Value) -> torch.Tensor:
    filler = fit({"float": torch.nan, "int": 0x5EADBEEF, "bool": True}[value.dtype.kind], value.dtype)
    return torch.full(p.layout_of(value).extents, filler, dtype=torch_dtype(value.dtype))


def shifted(target: Sequence[int], source: Sequence[int], shift: Sequence[int]) -> tuple[Any, Any]:
    """Keys into both, for `target[i] = source[i + shift]` wherever both exist."""
    moves = shift or [0] * len(target)
    into, out_of = [], []
    for target_size, source_size, move in zip(target, source, moves, strict=True):
        low = max(0, -move)
        high = max(low, min(target_size, source_size - move))
        into.append(slice(low, high))
        out_of.append(slice(low + move, high + move))
    return tuple(into), tuple(out_of)


@executes(Const)
def _const(group: WarpGroup, op: Const) -> None:
    group.values[op.result] = fit(op.value, op.result.dtype)


@executes(Map)
def _map(group: WarpGroup, op: Map) -> None:
    function, result = FUNCTIONS[op.function], op.result
    if op.function == "bitcast":
        group.set(result, group.tensor(op.operands[0]).view(torch_dtype(result.dtype)))
        return
    if not result.shape:
        group.values[result] = fit(function.scalar(*map(group.get, op.operands)), result.dtype)
        return
    tile = function.tensor(*map(group.tensor, op.operands))
    group.values[result] = convert(tile, result.dtype).expand(p.layout_of(result).extents)


def _divmod(group: WarpGroup, dividend: int, divisor: p.Divisor) -> tuple[int, int]:
    """As the device does it, so that a wrong reciprocal shows."""
    value = max(group.get(divisor.value), 1)
    quotient = dividend * group.get(divisor.reciprocal) >> 62 if divisor.reciprocal else dividend // value
    return quotient, dividend - quotient * group.get(divisor.value)


@executes(p.FastDivide)
def _fast_divide(group: WarpGroup, op: p.FastDivide) -> None:
    quotient, remainder = _divmod(group, group.get(op.dividend), op.divisor)
    group.values[op.result] = remainder if op.remainder else quotient


@executes(p.TileOrder)
def _tile_order(group: WarpGroup, op: p.TileOrder) -> None:
    digits = [group.get(op.item)]
    for count in reversed(op.counts):
        digits[:1] = _divmod(group, digits[0], count)
    if op.bands:
        band, inside = _divmod(group, digits[-1], op.bands.size)
        top = band * op.bands.height
        height = max(min(group.get(op.bands.rows) - top, op.bands.height), 1)
        digits[-1:] = top + inside % height, inside // height
    group.values.update(zip(op.results, digits, strict=True))


@executes(p.Rescale)
def _rescale(group: WarpGroup, op: p.Rescale) -> None:
    group.set(op.result, group.tensor(op.operand) * group.tensor(op.factor))


@executes(p.Subtile)
def _subtile(group: WarpGroup, op: p.Subtile) -> None:
    source, tile = group.get(op.operand), poisoned(op.result)
    into, out_of = shifted(tile.shape, source.shape, [op.first * (dim == op.dim) for dim in range(tile.ndim)])
    tile[into] = source[out_of]
    group.set(op.result, tile)


@executes(Print)
def _print(group: WarpGroup, op: Print) -> None:
    print(*(part if isinstance(part, str) else group.get(part) for part in op.parts))


@executes(Assert)
def _assert(group: WarpGroup, op: Assert) -> None:
    check_assertion(op, group.get(op.condition))


@executes(Iota)
def _iota(group: WarpGroup, op: Iota) -> None:
    group.set(op.result, torch.arange(p.layout_of(op.result).extents[0], dtype=torch_dtype(op.result.dtype)))


@executes(Arrange)
def _arrange(group: WarpGroup, op: Arrange) -> None:
    extents = p.layout_of(op.result).extents
    ordered = group.tensor(op.operand).permute(sorted(range(len(op.dims)), key=op.dims.__getitem__))
    key = tuple(slice(None) if dim in op.dims else None for dim in range(len(extents)))
    group.set(op.result, ordered[key].expand(extents))


@executes(p.MaskTail)
def _mask_tail(group: WarpGroup, op: p.MaskTail) -> None:
    tile = group.get(op.operand).clone()
    tile.transpose(0, op.dim)[max(group.get(op.count), 0) :] = op.fill
    group.set(op.result, tile)


@executes(Reshape)
def _reshape(group: WarpGroup, op: Reshape) -> None:
    group.set(op.result, group.get(op.operand).reshape(p.layout_of(op.result).extents))


@executes(Fold, p.FoldAcrossWarps)
def _fold(group: WarpGroup, op: Fold) -> None:
    _exchange_totals(group, op)
    for result, tile in zip(op.results, fold(op, list(map(group.get, op.operands))), strict=True):
        group.set(result, tile)


def _exchange_totals(group: WarpGroup, op: Op) -> None:
    for scratch in p.buffers_of(op):
        group.shared(group.touch(op, writes=True), scratch, None).view(torch.uint8).fill_(0xFF)
        if scratch in group.cluster.plan.memory.mailboxes:
            group.receive(scratch)
        else:
            use_named_barrier(group)
            group.clock.learn([group.now])
        group.step += 1
        group.shared(group.touch(op, writes=False), scratch, None)


@executes(Reduce, Scan, p.ReduceAcrossWarps, p.ScanAcrossWarps)
def _collective(group: WarpGroup, op: Reduce | Scan) -> None:
    _exchange_totals(group, op)
    tile, dtype = group.get(op.operand), torch_dtype(op.result.dtype)
    if isinstance(op, Scan):
        flips = [op.dim] * op.reverse
        group.set(op.result, tile.flip(flips).cumsum(op.dim, dtype=dtype).flip(flips))
    else:
        group.set(op.result, getattr(tile, "sum" if op.kind == "sum" else f"a{op.kind}")(op.dim).to(dtype))


@executes(p.ThreadSum)
def _thread_sum(group: WarpGroup, op: p.ThreadSum) -> None:
    digits = p.layout_of(op.operand).axes[op.dim][::-1]
    tile = group.get(op.operand).unflatten(op.dim, [digit.size for digit in digits])
    for position, digit in enumerate(digits):
        tile = tile if digit.stride else tile.sum(op.dim + position, keepdim=True, dtype=tile.dtype)
    group.set(op.result, tile.reshape(p.layout_of(op.result).extents))


def product(a: torch.Tensor, b: torch.Tensor, accumulator: torch.Tensor | None, tf32: bool = False) -> torch.Tensor:
    """In float64, which no setting of torch's makes less exact, and rounded once."""
    if tf32:
        a, b = (x.float().view(torch.int32).bitwise_and(-(1 << 13)).view(torch.float32) for x in (a, b))
    exact = a.double() @ b.double()
    total = exact if accumulator is None else exact + accumulator
    return total.float() if a.is_floating_point() else total.long().int()


@executes(p.FmaDot, p.WarpMma)
def _synchronous_dot(group: WarpGroup, op: p.FmaDot | p.WarpMma) -> None:
    a, b = (
        group.get(each) if isinstance(each, Value) else group.view(group.touch(op, writes=False), each)
        for each in (op.a, op.b)
    )
    group.set(op.result, product(a, b, group.get(op.accumulator) if op.accumulator else None))
