"""The threads of a role, in one block or over a cluster: their barriers, and what only some of them do."""

import math
from dataclasses import dataclass
from typing import Any

import cutlass.cute as cute
from cutlass import Int32, Int64
from cutlass._mlir.dialects import cf

from tilec.backends.cutedsl.emit.device.scalars import (
    Scalar,
    access_type,
    choose,
    itemsize,
    places,
    ptx,
    shared_pointer,
    store_vector,
    to_words,
    typed,
)
from tilec.backends.cutedsl.emit.device.source_lines import ptx_block
from tilec.backends.cutedsl.emit.device.tiles import Layout, digit_of, thread_index, when


@dataclass(frozen=True)
class WarpGroup:
    """The threads of one role: the first one's number in the block, how many they are, and their barrier."""

    warp: Scalar  # this one's number among the role's, in a uniform register
    first: Scalar
    threads: int
    barrier: Scalar
    blocks: int = 1  # of a cluster, that the threads are spread over. Each has its own copy of shared memory.

    @property
    def thread(self) -> Scalar:
        """Read afresh for each use, or every address would be hoisted out of every loop, and spilled."""
        return ptx("mov.u32 $0, %tid.x;", [Int32])[0] - self.first


def sync(warp_group: WarpGroup) -> None:
    if warp_group.blocks > 1:
        cute.arch.cluster_arrive()
        cute.arch.cluster_wait()
    elif warp_group.threads == 32:
        cute.arch.sync_warp()
    else:
        cute.arch.barrier(barrier_id=warp_group.barrier, number_of_threads=warp_group.threads)


def first_holder(layout: Layout, warp_group: WarpGroup) -> Scalar:
    """Whether this is the first of the threads that hold the same elements; None if no two do."""
    digits = [digit for axis in layout for digit in axis if digit[1]]
    if math.prod(size for size, _ in digits) == warp_group.threads:
        return None
    return warp_group.thread == sum(digit_of(warp_group.thread, size, stride) * stride for size, stride in digits)


def store_in_each_block(
    stores: list[tuple[Scalar, list[Scalar]]], dtype: Any, layout: Layout, warp_group: WarpGroup, mailbox: Scalar
) -> None:
    """Stores vectors at their addresses in each block of a cluster. Lanes that hold copies share out the blocks."""
    digits = [digit for axis in layout for digit in axis if digit[1]]
    free = [bit for bit in (1, 2, 4, 8, 16) if not any(stride <= bit < stride * size for size, stride in digits)]
    sharers = tuple((2, bit) for bit in free[: warp_group.blocks.bit_length() - 1])
    guard, first = first_holder((*layout, sharers), warp_group), thread_index(sharers, warp_group.thread)
    if mailbox is not None:
        sent = sum(max(len(elements) * itemsize(dtype), 4) for _, elements in stores)  # by a thread, in whole words
        count = math.prod(size for size, _ in digits) * sent
        with when(cute.arch.thread_idx()[0] == 0):
            cute.arch.mbarrier_arrive_and_expect_tx(shared_pointer(Int64, mailbox, 8), count)

    def in_block(rank: Scalar, address: Scalar) -> Scalar:
        return ptx("mapa.shared::cluster.u32 $0, $1, $2;", [Int32], address, rank, pure=True)[0]

    with when(True if guard is None else guard):
        for rank in (first + step for step in range(0, warp_group.blocks, 1 << len(sharers))):
            for address, elements in stores:
                if mailbox is None:
                    store_vector("shared::cluster", in_block(rank, address), dtype, elements)
                    continue
                words = to_words(elements)
                kind = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{access_type(4 * len(words))}"
                text = f"{kind} [$0], {places(2, len(words)) if len(words) > 1 else '$2'}, [$1];"
                ptx(text, [], in_block(rank, address), in_block(rank, mailbox), *words)


def receive(mailbox: Scalar) -> None:
    ptx_block(cute.arch.mbarrier_wait, shared_pointer(Int64, mailbox, 8), 0)


def print_once(warp_group: WarpGroup, text: str, *scalars: Scalar) -> None:
    with when(warp_group.thread == 0):
        cute.printf(text, *map(typed, scalars))


def assert_once(warp_group: WarpGroup, condition: Scalar, text: str) -> None:
    with when(warp_group.thread == 0):
        cf.assert_(typed(condition).ir_value(), text)


def order_barrier(step: str, first: int, warp_group: WarpGroup) -> None:
    """Each warpgroup has a named barrier, from `first` on. It waits there, and the warpgroup before it arrives."""
    group, last = warp_group.warp >> 2, warp_group.threads // 128 - 1
    if step == "take":
        cute.arch.barrier(barrier_id=group + first, number_of_threads=256)
    elif step == "pass":
        cute.arch.barrier_arrive(barrier_id=choose(group == last, first, group + (first + 1)), number_of_threads=256)
    else:
        with when(group == (last if step == "open" else 0)):
            (cute.arch.barrier_arrive if step == "open" else cute.arch.barrier)(barrier_id=first, number_of_threads=256)
