"""Blackwell: tensor memory, the dots that commits finish, pairs of blocks, and cluster launch control."""

from __future__ import annotations

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.blackwell import plan as b
from tilec.backends.cutedsl.blackwell.target import COLUMNS, LANES, LEAST_COLUMNS, column_budget
from tilec.backends.simulator.arithmetic import poisoned, product
from tilec.backends.simulator.asynchronous import arrive_in, barrier_of, start_read
from tilec.backends.simulator.faults import (
    EARLY_READ,
    ILLEGAL,
    NO_FENCE,
    OUT_OF_BOUNDS,
    OVERWRITE,
    UNFINISHED,
    fault,
    require,
)
from tilec.backends.simulator.movement import shifted
from tilec.backends.simulator.onchip import POISON, Log, Touch, clash
from tilec.backends.simulator.ordering import Barrier, Clock, Moment
from tilec.backends.simulator.team import Pause, Steps, Team, ThreadBlock, executes
from tilec.ir import Value
from tilec.ir.functions import torch_dtype

COLUMN_BYTES = 4 * LANES


class TensorMemory(Log):
    """A block's allocation. Touches are compared by what their team knew at its last "after" fence."""

    def __init__(self, columns: int, allocated: Moment) -> None:
        super().__init__()
        self.columns, self.allocated = columns, allocated
        self.bytes = torch.full((columns * COLUMN_BYTES,), POISON, dtype=torch.uint8)
        self.freed = False

    def check_order(self, new: Touch, old: Touch, clock: Clock, name: str) -> None:
        team = new.team
        assert isinstance(team, Team)
        if old.team is team and _in_program_order(team, new, old):
            return
        if not old.precedes(team.clock):
            raise clash(new, old, name)
        if not (old.precedes(clock) if old.asynchronous else old.fenced and clock.knows(old.fenced)):
            raise fault(NO_FENCE, f"no tensor fences round a barrier order this use of {name} after {old}")


def _in_program_order(team: Team, new: Touch, old: Touch) -> bool:
    """Dots of one shape on the same sums are pipelined. A warp waits for its loads and stores, in its own lanes."""
    if isinstance(new.op, b.TensorMma) and isinstance(old.op, b.TensorMma):
        return new.op.shape == old.op.shape and new.start == old.start and old.buffer is old.op.sums.buffer
    return not (new.asynchronous or old.asynchronous) and (team.role.warps == 4 or new.buffer is old.buffer)


def _columns(team: Team, block: ThreadBlock) -> TensorMemory:
    memory = block.columns
    require(team.found_columns, ILLEGAL, "tensor memory is used before its address is read")
    if not (isinstance(memory, TensorMemory) and team.tensor_clock.knows(memory.allocated)):
        raise fault(EARLY_READ, f"tensor memory of block {block.number} is used before it is known to be allocated")
    require(not memory.freed, OVERWRITE, f"tensor memory of block {block.number} is used after it was freed")
    return memory


def _touch(team: Team, touch: Touch, view: b.TensorView, block: ThreadBlock) -> torch.Tensor:
    memory, buffer, slot = _columns(team, block), view.buffer, team.get(view.slot) if view.slot else 0
    first = buffer.offset + slot * buffer.columns
    require(first + buffer.columns <= memory.columns, OUT_OF_BOUNDS, f"{buffer.name} is beyond the allocated columns")
    touch.buffer, touch.lap = buffer, getattr(slot, "lap", 0)
    touch.start, touch.stop = first * COLUMN_BYTES, (first + buffer.columns) * COLUMN_BYTES
    memory.add(touch, team.tensor_clock)
    if not touch.asynchronous:
        team.tensor_unfenced.append(touch)
    tile = memory.bytes[touch.start : touch.start + buffer.bytes].view(torch_dtype(buffer.dtype))
    return tile.view(buffer.extents).permute(view.dims)


def _group(team: Team, size: int) -> list[ThreadBlock]:
    blocks = team.cluster.blocks
    require(len(blocks) % size == 0, ILLEGAL, f"a cluster of {len(blocks)} has no groups of {size} blocks")
    first = blocks.index(team.block) // size * size
    return blocks[first : first + size]


@executes(b.AllocateColumns)
def _allocate(team: Team, op: b.AllocateColumns) -> None:
    budget = column_budget(team.cluster.plan.options.blocks or 1)
    legal = LEAST_COLUMNS <= op.columns <= min(COLUMNS, budget) and op.columns.bit_count() == 1
    require(legal, ILLEGAL, f"{op.columns} columns are no power of two from {LEAST_COLUMNS} to {budget}")
    require(not team.block.columns, ILLEGAL, "the block has given up its right to allocate")
    team.block.columns = TensorMemory(op.columns, team.now)
    team.view(team.touch(op, writes=True), op.view)


@executes(b.FindColumns)
def _find(team: Team, op: b.FindColumns) -> None:
    team.view(team.touch(op, writes=False), op.view)
    team.found_columns = True


@executes(b.FreeColumns)
def _free(team: Team, op: b.FreeColumns) -> None:
    own = _columns(team, team.block)
    require(op.columns == own.columns, ILLEGAL, f"{op.columns} columns are freed, of {own.columns}")
    for block in _group(team, 1 + op.paired):
        for touch in block.columns.touches if block.columns else ():
            require(touch.precedes(team.tensor_clock), OVERWRITE, f"tensor memory is freed while {touch} may use it")
    own.freed = True


@executes(b.TensorFence)
def _fence(team: Team, op: b.TensorFence) -> None:
    if op.side == "after":
        team.tensor_clock = Clock(team.clock)
        return
    for touch in team.tensor_unfenced:
        touch.fenced = team.now
    team.tensor_unfenced.clear()


@executes(b.LoadTensor)
def _load(team: Team, op: b.LoadTensor) -> None:
    source, shape = _touch(team, team.touch(op, writes=False), op.source, team.block), poisoned(op.result).shape
    part = source[shifted(shape, source.shape, op.shift)[1]]
    require(part.shape == shape, OUT_OF_BOUNDS, f"a load reaches beyond {op.source.buffer.name}")
    team.set(op.result, part.clone())


@executes(b.StoreTensor)
def _store(team: Team, op: b.StoreTensor) -> None:
    _touch(team, team.touch(op, writes=True), op.target, team.block).copy_(team.get(op.value))


@executes(b.Part)
def _part(team: Team, op: b.Part) -> None:
    team.set(op.result, team.get(op.operand).narrow(op.dim, op.first, p.layout_of(op.result).extents[op.dim]))


@executes(b.TensorMma)
def _mma(team: Team, op: b.TensorMma) -> None:
    blocks, adds = _group(team, 1 + op.paired), team.get(op.adds) if isinstance(op.adds, Value) else op.adds
    require(blocks[0] is team.block, ILLEGAL, "only the even block of a pair may start its dots")
    team.issued += 1

    def use(view: p.View | b.TensorView, block: ThreadBlock, writes: bool = False) -> torch.Tensor:
        touch = Touch(team, op, writes, asynchronous=True, done=[((team, "dots"), team.issued)])
        return team.view(touch, view, block) if isinstance(view, p.View) else _touch(team, touch, view, block)

    halves = [use(op.b, block) for block in blocks]
    parts = [(use(op.a, each), use(op.sums, each) if adds else None, use(op.sums, each, True)) for each in blocks]

    def finish() -> None:
        for a, start, sums in parts:
            sums.copy_(product(a, torch.cat([half.double() for half in halves], 1), start))

    team.unfinished.append(finish)


@executes(b.Commit)
def _commit(team: Team, op: b.Commit) -> None:
    clock, issued = Clock(team.clock), team.issued
    clock.learn([((team, "dots"), issued)])

    def arrive(block: ThreadBlock, barrier: Barrier) -> Steps:
        yield Pause()
        while len(team.unfinished) > team.issued - issued:
            team.unfinished.pop(0)()
        block.incoming[barrier] = barrier.ending, op
        barrier.arrive(1, clock, barrier.ending)

    for block in _group(team, {"block": 1, "pair": 2, "cluster": len(team.cluster.blocks)}[op.reach]):
        team.start(op, arrive(block, barrier_of(team, op.ring, op.side, op.slot, block)))


@executes(b.ArriveAtLeader)
def _arrive_at_leader(team: Team, op: b.ArriveAtLeader) -> Steps:
    yield Pause()
    arrive_in(team, op, _group(team, op.group)[0], op.ring, "empty", op.slot)


@executes(b.PairRead)
def _pair_read(team: Team, op: b.PairRead) -> None:
    blocks = team.cluster.blocks if op.map.kind == "multicast" else _group(team, 2)
    pair, half = divmod(blocks.index(team.block), 2)
    share = (op.buffer.extents[0] - op.skipped) // (len(blocks) // 2)
    barriers = [barrier_of(team, op.buffer.ring, "full", op.slot, leader) for leader in blocks[::2]]
    start_read(team, op, range(pair * share, (pair + 1) * share), list(zip(blocks[half::2], barriers, strict=True)))


@executes(b.WorkLoop)
def _work_loop(team: Team, op: b.WorkLoop) -> Steps:
    index = team.get(op.range.start)
    while index < team.get(op.range.stop):
        team.values[op.range.index] = index
        yield from team.run(op.body)
        index = team.get(op.following)


@executes(b.StealWork)
def _steal(team: Team, op: b.StealWork) -> None:
    cluster, clock = team.cluster, Clock(team.clock)
    assert op.view.slot
    require(not team.refused, ILLEGAL, "the block asks for work after it has read a refusal")
    require(team.role.warps == 1, ILLEGAL, "every warp of the role would ask for work")
    # Other multiprocessors take work too, so sometimes what is left has gone to them.
    cluster.drained |= not cluster.unlaunched or cluster.chance.random() < 0.2
    answer = -1 if cluster.drained else cluster.unlaunched.pop()

    def land(touch: Touch, slot: torch.Tensor, barrier: Barrier) -> Steps:
        yield Pause()
        slot.fill_(answer)
        touch.done.append(barrier.ending)
        barrier.land(b.ANSWER_BYTES, clock)

    for block in cluster.blocks:
        barrier = barrier_of(team, op.view.buffer.ring, "full", op.view.slot, block)
        touch = team.touch(op, writes=True, asynchronous=True)
        barrier.arrive(1, clock, team.now, b.ANSWER_BYTES)
        team.start(op, land(touch, team.view(touch, op.view, block), barrier))


@executes(b.ReadWork)
def _read_work(team: Team, op: b.ReadWork) -> None:
    answer = int(team.view(team.touch(op, writes=False), op.view)[0])
    team.refused = answer < 0
    team.values[op.result] = team.get(op.otherwise) if team.refused else answer


def check_freed(block: ThreadBlock) -> None:
    if isinstance(block.columns, TensorMemory) and not block.columns.freed:
        raise fault(UNFINISHED, f"block {block.number} exits without freeing its tensor memory")
