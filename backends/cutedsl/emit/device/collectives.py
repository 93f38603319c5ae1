"""Reductions and scans, digit by digit: registers by a loop, lanes by shuffles, warps through shared memory."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from cutlass import Float32, Int32

from tilec.backends.cutedsl.emit.device.roles import WarpGroup, receive, store_in_each_block, sync
from tilec.backends.cutedsl.emit.device.scalars import (
    Scalar,
    choose,
    extreme,
    from_words,
    instruction,
    itemsize,
    load_vector,
    ptx,
    store_vector,
    to_words,
    typed,
)
from tilec.backends.cutedsl.emit.device.tiles import Layout, Tile, digit_of, from_array

Parts = tuple[Scalar, ...]  # one element of each of the tiles that are folded together


def shuffle(mode: str, x: Scalar, lanes: Scalar) -> Scalar:
    """With `cute.arch.shuffle_sync`, some kernels get other machine code, which reads special registers more often."""
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else 31}, 0xffffffff;"
    return from_words([ptx(text, [Int32], word, lanes)[0] for word in to_words([x])], type(typed(x)), 1)[0]


def exact_add(a: Scalar, b: Scalar) -> Scalar:
    """An addition that is never fused with a product, so that both lanes of a pair get the same bits."""
    return instruction("add.rn.f32", a, b) if type(typed(a)) is Float32 else typed(a) + b


def each(function: Callable[..., Scalar], *arrays: Any) -> Any:
    shape = arrays[0].shape
    return Tile(map(function, *(array.flat for array in arrays)), shape).registers


def exchange(totals: Any, digit: tuple[int, int], layout: Layout, scratch: Any, warp_group: WarpGroup) -> list[Any]:
    """The `totals` of each warp along `digit`. `layout` has every digit in which threads' totals differ."""
    dtype = type(typed(totals.flat[0]))
    size, place, step = itemsize(dtype), scratch.address, 0
    others = [other for axis in layout for other in axis if other[1] and other != digit]
    for other in others:
        place, size = place + digit_of(warp_group.thread, *other) * size, size * other[0]
    step, mine = size * digit[0], place + digit_of(warp_group.thread, *digit) * size
    stores = [(mine + i * step, [total]) for i, total in enumerate(totals.flat)]
    if warp_group.blocks > 1:
        store_in_each_block(stores, dtype, (tuple(others), (digit,)), warp_group, scratch.mailbox)
    else:
        for address, elements in stores:
            store_vector("shared", address, dtype, elements)
    if scratch.mailbox is None:
        sync(warp_group)
    else:
        receive(scratch.mailbox)
    numbers = np.arange(totals.size).reshape(totals.shape)
    return [
        each(lambda i, warp=warp: load_vector("shared", place + (int(i) * step + warp * size), dtype, 1)[0], numbers)
        for warp in range(digit[0])
    ]


def tree(function: Callable[[Scalar, Scalar], Scalar], parts: list[Any]) -> Any:
    """Combines arrays in four chains, to keep the pipeline busy and still fuse products into additions."""
    chains = parts[:4] if len(parts) > 8 else parts[:1]
    for i, part in enumerate(parts[len(chains) :]):
        chains[i % len(chains)] = each(function, chains[i % len(chains)], part)
    return chains[0] if len(chains) == 1 else tree(function, chains)


def thread_sum(x: Tile, dim: int) -> Any:
    parts = np.split(x.registers, x.registers.shape[dim], dim)
    return from_array(tree(lambda a, b: typed(a) + b, parts))


def reduce(kind: str, x: Tile, dim: int, layout: Layout, warp_group: WarpGroup, scratch: Any = None) -> Any:
    def combine(a: Scalar, b: Scalar) -> Scalar:
        return typed(a) + b if kind == "sum" else extreme(kind, a, b)

    across = exact_add if kind == "sum" else combine
    ordered = np.moveaxis(x.registers, dim, 0)
    total = tree(combine, [ordered[i, ...] for i in range(len(ordered))])
    shape = total.shape
    warps = [(size, stride) for size, stride in layout[dim] if stride >= 32]
    dealt = []  # the digits of lanes that each keep only half of the totals
    for size, stride in layout[dim]:
        lane_bits = size.bit_length() - 1 if 0 < stride < 32 else 0
        for lanes in (stride << bit for bit in range(lane_bits)):
            if warps and total.size % 4 == 0:  # so that no two lanes fetch the same totals of the other warps
                kept, sent = swap_halves(total.reshape(2, -1)[0], total.reshape(2, -1)[1], lanes, warp_group)
                total = each(lambda a, b, lanes=lanes: across(a, shuffle("bfly", b, lanes)), kept, sent)
                dealt.append((2, lanes))
            else:
                total = each(lambda part, lanes=lanes: across(part, shuffle("bfly", part, lanes)), total)
    for digit in warps:
        varying = (*layout[:dim], *layout[dim + 1 :], tuple(dealt))
        total = tree(across, exchange(total, digit, varying, scratch, warp_group))
    for _, lanes in reversed(dealt):
        theirs = each(lambda part, lanes=lanes: shuffle("bfly", part, lanes), total)
        total = np.concatenate(swap_halves(total, theirs, lanes, warp_group))
    return from_array(total.reshape(shape))


def swap_halves(first: Any, second: Any, lanes: int, warp_group: WarpGroup) -> tuple[Any, Any]:
    """Exchanges two arrays in the upper of each two lanes that are `lanes` apart."""
    upper = warp_group.thread & lanes != 0
    return each(lambda a, b: choose(upper, b, a), first, second), each(lambda a, b: choose(upper, a, b), first, second)


def scan_lanes(
    combine: Callable[..., Parts], total: Parts, identity: Parts, digit: tuple[int, int], reverse: bool, thread: Scalar
) -> tuple[Parts, Parts]:
    """The totals of the lanes before this one combined, and those of all of them."""
    (size, stride), mode = digit, "down" if reverse else "up"
    position = digit_of(thread, size, stride)
    rank = size - 1 - position if reverse else position
    for bit in range(size.bit_length() - 1):
        total = either(rank >= 1 << bit, combine(shuffled(mode, total, stride << bit), total), total)
    last = (thread & 31) + ((0 if reverse else size - 1) - position) * stride
    return either(rank > 0, shuffled(mode, total, stride), identity), shuffled("idx", total, last)


def shuffled(mode: str, parts: Parts, lanes: Scalar) -> Parts:
    return tuple(shuffle(mode, part, lanes) for part in parts)


def either(condition: Scalar, first: Parts, second: Parts) -> Parts:
    return tuple(choose(condition, a, b) for a, b in zip(first, second, strict=True))


def exchange_parts(totals: Any, digit: tuple[int, int], layout: Layout, scratch: Any, group: WarpGroup) -> list[Any]:
    """`exchange` for elements of several parts, which go as words under one barrier."""
    dtypes = [type(part) for part in totals.flat[0]]
    words = [word for total in totals.flat for part in total for word in to_words([part])]

    def unpacked(theirs: Any) -> Any:
        def part(dtype: Any) -> Scalar:
            return from_words([next(theirs) for _ in range(-(-itemsize(dtype) // 4))], dtype, 1)[0]

        return each(lambda _: tuple(map(part, dtypes)), totals)

    return [
        unpacked(iter(warp)) for warp in exchange(Tile(words, (len(words),)).registers, digit, layout, scratch, group)
    ]


def fold(
    combiner: Callable[..., Parts],
    tiles: tuple[Tile, ...],
    identity: Parts,
    dim: int,
    layout: Layout,
    warp_group: WarpGroup,
    running: bool = False,
    reverse: bool = False,
    scratch: Any = None,
) -> tuple[Any, ...]:
    """Combines tiles in order, into their totals or a `running` scan.

    Before each digit, `scanned` is scanned within the blocks that the lesser digits span, which combine to `totals`.
    """

    def combine(earlier: Parts, later: Parts) -> Parts:
        return tuple(map(typed, combiner(*earlier, *later)))

    def prefixed(before: Any, elements: Any) -> Any:
        return each(combine, *np.broadcast_arrays(before, elements)) if running else elements

    identity = tuple(map(typed, identity))
    ordered = np.moveaxis(each(lambda *parts: tuple(map(typed, parts)), *(x.registers for x in tiles)), dim, -1)
    rows = math.prod(ordered.shape[:-1])
    scanned: Any = ordered.reshape(rows, -1, 1).copy()
    totals = ordered.reshape(rows, -1, 1)
    for position, digit in enumerate(layout[dim]):
        size, stride = digit
        order = list(range(size))[:: -1 if reverse else 1]
        if not stride:
            scanned, parts = scanned.reshape(rows, -1, size, scanned.shape[-1]), totals.reshape(rows, -1, size, 1)
            totals = parts[:, :, order[0]]
            for i in order[1:]:
                scanned[:, :, i], totals = prefixed(totals, scanned[:, :, i]), each(combine, totals, parts[:, :, i])
            scanned = scanned.reshape(rows, totals.shape[1], -1)
        elif stride < 32:
            pairs = each(lambda t, d=digit: scan_lanes(combine, t, identity, d, reverse, warp_group.thread), totals)
            scanned, totals = prefixed(each(lambda pair: pair[0], pairs), scanned), each(lambda pair: pair[1], pairs)
        else:
            varying = (*layout[:dim], layout[dim][position + 1 :], *layout[dim + 1 :])
            theirs = exchange_parts(totals, digit, varying, scratch, warp_group)
            mine = digit_of(warp_group.thread, size, stride)
            before, totals = each(lambda _: identity, totals), theirs[order[0]]
            for i in order[1:]:
                before = each(lambda t, b, here=mine == i: either(here, t, b), totals, before)
                totals = each(combine, totals, theirs[i])
            scanned = prefixed(before, scanned)
    result = np.moveaxis(scanned.reshape(ordered.shape), -1, dim) if running else totals.reshape(ordered.shape[:-1])
    return tuple(from_array(each(operator.itemgetter(i), result)) for i in range(len(tiles)))


def scan(x: Tile, dim: int, reverse: bool, layout: Layout, warp_group: WarpGroup, scratch: Any = None) -> Any:
    """The running sum."""
    zero = type(typed(x.registers.flat[0]))(0)
    return fold(lambda a, b: (b + a,), (x,), (zero,), dim, layout, warp_group, True, reverse, scratch)[0]
