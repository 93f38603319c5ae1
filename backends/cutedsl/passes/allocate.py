"""Divides a multiprocessor's shared memory and registers.

Rings get their least number of slots, and then more while they fit. Scratch buffers share memory only if
they must, because that costs barriers.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from math import prod

from tilec.backends.cutedsl.blackwell.plan import TensorBuffer, TensorMma
from tilec.backends.cutedsl.layout import MMA_COLUMNS, WARP
from tilec.backends.cutedsl.passes.roles import DEEPEST, Pipeline
from tilec.backends.cutedsl.plan import Buffer, Memory, Mma, Ring, Role, buffers_of, layout_of
from tilec.errors import Location, ScheduleError
from tilec.ir import Arrange, Block, For, Value
from tilec.ir.walk import blocks, free_values, results, walk
from tilec.schedule import GridSchedule
from tilec.variant import Target

RESERVED_BYTES = 1024  # the driver's, in each block
MOST_TRADED = 240  # registers that a trade gives one thread
REGISTER_FILE = 512  # for each lane of each of a multiprocessor's four schedulers
ADDRESS_REGISTERS = 40


def shared_budget(target: Target, blocks: int) -> int:
    return (target.shared_bytes + RESERVED_BYTES) // blocks - RESERVED_BYTES


def allocate_memory(
    roles: list[Role], pipelines: list[Pipeline], options: GridSchedule, target: Target, location: Location
) -> Memory:
    budget = shared_budget(target, options.blocks or 1)
    buffers = list(dict.fromkeys(buffer for role in roles for op in walk(role.body) for buffer in buffers_of(op)))
    buffers = [buffer for buffer in buffers if not isinstance(buffer, TensorBuffer)]
    slots = {each.ring: (options.stages or 2) if each.deepens else each.least for each in pipelines}
    lives = {buffer: (0, 1) for buffer in buffers if not buffer.ring}

    def laid_out(slots: dict[Ring, int]) -> Memory:
        return _lay_out(buffers, slots, lives, roles[0].copies)

    if laid_out(slots).bytes > budget:
        lives = _lifetimes(roles[0].body)
    if (needed := laid_out(slots).bytes) > budget:
        largest = sorted(buffers, key=lambda buffer: -buffer.bytes * (slots[buffer.ring] if buffer.ring else 1))[:4]
        parts = ", ".join(f"{b.name or 'a tile'}: {slots[b.ring] if b.ring else 1} x {b.bytes}" for b in largest)
        message = f"the schedule needs {needed} bytes of shared memory and a block has {budget} ({parts})"
        raise ScheduleError(message, location, "use smaller tiles, or fewer stages or resident blocks")

    # Shallow rings first, and at equal depth the tensor cores' operands.
    for depth, operands in itertools.product(range(2, (options.stages or DEEPEST) + 1), (True, False)):
        growing = [each for each in pipelines if each.deepens == operands and slots[each.ring] < depth <= each.most]
        for step in [growing] if operands else [[each] for each in growing]:
            grown = slots | {each.ring: slots[each.ring] + 1 for each in step}
            slots = grown if laid_out(grown).bytes <= budget else slots
    return laid_out(slots)


def _alignment(buffer: Buffer) -> int:
    """A swizzle repeats every eight rows."""
    return max(128, 8 * buffer.panel * buffer.dtype.itemsize) if buffer.panel else 16


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _lay_out(
    buffers: list[Buffer], slots: dict[Ring, int], lives: dict[Buffer, tuple[int, int]], copies: int
) -> Memory:
    offsets: dict[Buffer, int] = {}
    strides = {buffer: _round_up(buffer.bytes, _alignment(buffer)) for buffer in buffers}
    buffers = sorted(buffers, key=lambda buffer: -_alignment(buffer))

    # The stores of a role share one staging ring.
    staged = [buffer for buffer in buffers if buffer.ring and buffer.private]
    piece = _round_up(max((buffer.bytes for buffer in staged), default=0), 1024)
    offsets |= dict.fromkeys(staged, 0)
    strides |= dict.fromkeys(staged, piece)
    end = base = max((piece * slots[buffer.ring] for buffer in staged if buffer.ring), default=0)

    placed: list[Buffer] = []
    for buffer in (buffer for buffer in buffers if not buffer.ring):
        first, last = lives[buffer]
        offset = base
        for other in sorted(placed, key=offsets.__getitem__):
            if lives[other][0] <= last and first <= lives[other][1] and offsets[other] < offset + buffer.bytes:
                offset = max(offset, _round_up(offsets[other] + other.bytes, _alignment(buffer)))
        offsets[buffer], end = offset, max(end, offset + buffer.bytes)
        placed.append(buffer)

    private = _round_up(end, 1024) if copies > 1 else 0
    end += private * (copies - 1)
    for buffer in buffers:
        if buffer.ring and not buffer.private:
            offsets[buffer] = _round_up(end, _alignment(buffer))
            end = offsets[buffer] + strides[buffer] * slots[buffer.ring]
    barriers = {}
    for ring in (ring for ring in slots if ring.fillers):
        barriers[ring] = _round_up(end, 8)
        end = barriers[ring] + 16 * slots[ring]
    return Memory(slots, offsets, strides, barriers, end, private)


def _lifetimes(body: Block) -> dict[Buffer, tuple[int, int]]:
    """The first and last position at which each buffer matters. One that a loop finds filled lasts to its end."""
    lives: dict[Buffer, tuple[int, int]] = {}
    position = 0

    def visit(block: Block) -> None:
        nonlocal position
        for op in block:
            start = position = position + 1
            for inner in blocks(op):
                visit(inner)
            for buffer in buffers_of(op):
                lives[buffer] = (lives.get(buffer, (position,))[0], position)
            if isinstance(op, For):
                lives.update({b: (first, position) for b, (first, last) in lives.items() if first < start < last})

    visit(body)
    return lives


def registers_of(value: Value) -> int:
    return -(-prod(layout_of(value).fragment) * max(value.dtype.itemsize, 2) // 4)


def register_pressure(body: Block) -> int:
    """An estimate of the most registers that a thread's tiles hold from one dot, loop or store to the next."""
    repeats = {op.result for op in walk(body) if isinstance(op, Arrange) and len(op.dims) < len(op.result.shape)}

    def peak(block: Block, live: set[Value]) -> int:
        most = 0
        for op in reversed(block):
            inputs, live = set(free_values((op,))), live - set(results(op))
            if blocks(op) or isinstance(op, Mma) or not results(op):
                across = live | inputs - set(getattr(op, "initial", ())) - {getattr(op, "accumulator", None)}
                held = sum(
                    registers_of(value) for value in (*across, *results(op)) if value.shape and value not in repeats
                )
                yields = set(getattr(op, "yields", ()))
                most = max(most, held, *(peak(inner, across | yields) for inner in blocks(op)))
            live |= inputs
        return most

    return peak(body, set())


def register_limit(warps: int, blocks: int) -> int:
    return min(255, REGISTER_FILE // -(-warps * blocks // 4) // 8 * 8)


def widest_instruction(options: GridSchedule) -> int:
    """ptxas fits each wgmma into the registers that a block starts with, whatever the roles trade later."""
    warps = (options.warps or 4) * (2 if options.pingpong else 1) + 4
    return max(8, min(MMA_COLUMNS, 2 * (register_limit(warps, options.blocks or 1) - 32)))


def traded_registers(warps: int, blocks: int, producers: int, givers: int = 1) -> int:
    """What each compute thread can have once `givers` producer warpgroups have given up all but `producers`."""
    groups = warps // 4
    pool = register_limit(warps + 4 * givers, blocks) * (groups + givers)
    return min(MOST_TRADED, (pool - producers * givers) // groups // 8 * 8)


def allocate_registers(roles: list[Role], blocks: int, location: Location) -> list[Role]:
    """The producers hand registers over to the compute role, if it needs more than an equal share."""
    compute, *producers = roles
    total = sum(role.warps * role.copies for role in roles)
    share = register_limit(total, blocks)
    if total * WARP > 1024 or share < 32:
        raise ScheduleError(f"{blocks} resident blocks of {total} warps do not fit", location, "use fewer of either")
    kept = 40 if len(producers) > 1 or compute.warps * compute.copies < 12 else 32
    givers = -(-sum(role.warps * role.copies for role in producers) // 4)
    # A store to tensor memory takes its tile in consecutive registers, which often means a copy.
    margin = ADDRESS_REGISTERS * (1 + any(isinstance(op, TensorMma) for op in walk(compute.body)))
    if not producers or register_pressure(compute.body) + margin <= share:
        return roles
    gained = traded_registers(compute.warps * compute.copies, blocks, kept, givers)
    if register_pressure(compute.body) + len(producers) * ADDRESS_REGISTERS > gained:
        kept = 24 if len(producers) == 1 else 32  # a loader works mostly in uniform registers
        gained = traded_registers(compute.warps * compute.copies, blocks, kept, givers)
    if gained <= share:
        return roles
    if givers > 1:  # the compute role may be unable to use all that two warpgroups could give
        groups = compute.warps * compute.copies // 4
        kept = (share * (groups + givers) - gained * groups) // givers // 8 * 8
    return [replace(compute, registers=gained), *(replace(role, registers=kept) for role in producers)]
