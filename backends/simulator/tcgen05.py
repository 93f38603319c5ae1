"""Blackwell: TMEM, the dots that `tcgen05.commit` finishes, pairs of blocks, and cluster launch control."""

from __future__ import annotations

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.launch import RESPONSE_BYTES
from tilec.backends.cutedsl.plan.memory import LEAST_TMEM_COLUMNS, TMEM_LANES
from tilec.backends.simulator.arithmetic import poisoned, product, shifted
from tilec.backends.simulator.asynchronous import require_one_warp, start_load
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
from tilec.backends.simulator.onchip import POISON, Log, Touch, clash
from tilec.backends.simulator.ordering import Barrier, Clock, Moment
from tilec.backends.simulator.pipelines import barrier_of, neighbours, reached
from tilec.backends.simulator.warp_group import Pause, Steps, ThreadBlock, WarpGroup, executes
from tilec.ir import Value
from tilec.ir.functions import torch_dtype

COLUMN_BYTES = 4 * TMEM_LANES


class Tmem(Log):
    """A block's allocation. Touches are compared by what their warp group knew at its last "after" fence."""

    def __init__(self, columns: int, allocated: Moment) -> None:
        super().__init__()
        self.columns, self.allocated = columns, allocated
        self.bytes = torch.full((columns * COLUMN_BYTES,), POISON, dtype=torch.uint8)
        self.freed = self.paired = False

    def check_order(self, new: Touch, old: Touch, clock: Clock, name: str) -> None:
        group = new.group
        assert isinstance(group, WarpGroup)
        if old.group is group and _in_program_order(group, new, old):
            return
        if not old.precedes(group.clock):
            raise clash(new, old, name)
        if not (old.precedes(clock) if old.asynchronous else old.fenced and clock.knows(old.fenced)):
            raise fault(NO_FENCE, f"no tcgen05 fences round a barrier order this use of {name} after {old}")


def _in_program_order(group: WarpGroup, new: Touch, old: Touch) -> bool:
    """Dots of one shape on one accumulator run in order. A warp waits for its loads and stores, in its own lanes."""
    if isinstance(new.op, p.Umma) and isinstance(old.op, p.Umma):
        return new.op.tiled == old.op.tiled and new.start == old.start and old.buffer is old.op.accumulator.buffer
    return not (new.asynchronous or old.asynchronous) and (group.role.warps == 4 or new.buffer is old.buffer)


def _tmem(group: WarpGroup, block: ThreadBlock) -> Tmem:
    memory = block.tmem
    require(group.has_tmem_address, ILLEGAL, "TMEM is used before its address is read")
    if not (isinstance(memory, Tmem) and group.tensor_clock.knows(memory.allocated)):
        raise fault(EARLY_READ, f"TMEM of block {block.number} is used before it is known to be allocated")
    require(not memory.freed, OVERWRITE, f"TMEM of block {block.number} is used after it was freed")
    return memory


def _touch(group: WarpGroup, touch: Touch, view: p.View, block: ThreadBlock) -> torch.Tensor:
    memory, buffer, stage = _tmem(group, block), view.tmem, group.get(view.stage) if view.stage else 0
    first = buffer.offset + stage * buffer.columns
    require(first + buffer.columns <= memory.columns, OUT_OF_BOUNDS, f"{buffer.name} is beyond the allocated columns")
    touch.buffer, touch.lap = buffer, getattr(stage, "lap", 0)
    touch.start, touch.stop = first * COLUMN_BYTES, (first + buffer.columns) * COLUMN_BYTES
    memory.add(touch, group.tensor_clock)
    if not touch.asynchronous:
        group.tensor_unfenced.append(touch)
    tile = memory.bytes[touch.start : touch.start + buffer.bytes].view(torch_dtype(buffer.dtype))
    return tile.view(buffer.extents).permute(view.dims)


@executes(p.AllocateTmem)
def _allocate(group: WarpGroup, op: p.AllocateTmem) -> None:
    budget = group.cluster.plan.tmem_budget
    legal = LEAST_TMEM_COLUMNS <= op.columns <= budget and op.columns.bit_count() == 1
    require(legal, ILLEGAL, f"{op.columns} columns are no power of two from {LEAST_TMEM_COLUMNS} to {budget}")
    require(not group.block.tmem, ILLEGAL, "the block has given up its right to allocate")
    group.block.tmem = Tmem(op.columns, group.now)
    group.view(group.touch(op, writes=True), op.view)


@executes(p.RetrieveTmem)
def _retrieve(group: WarpGroup, op: p.RetrieveTmem) -> None:
    group.view(group.touch(op, writes=False), op.view)
    group.has_tmem_address = True


@executes(p.FreeTmem)
def _free(group: WarpGroup, op: p.FreeTmem) -> None:
    own = _tmem(group, group.block)
    require(op.columns == own.columns, ILLEGAL, f"{op.columns} columns are freed, of {own.columns}")
    for block in neighbours(group, 1 + op.paired):
        for touch in block.tmem.touches if block.tmem else ():
            require(touch.precedes(group.tensor_clock), OVERWRITE, f"TMEM is freed while {touch} may use it")
    own.freed, own.paired = True, op.paired
    group.clock.learn([((group.block, "tmem freed"), 1)])


@executes(p.TmemFence)
def _fence(group: WarpGroup, op: p.TmemFence) -> None:
    if op.side == "after":
        group.tensor_clock = Clock(group.clock)
        return
    for touch in group.tensor_unfenced:
        touch.fenced = group.now
    group.tensor_unfenced.clear()


@executes(p.LoadTmem)
def _load(group: WarpGroup, op: p.LoadTmem) -> None:
    source, shape = _touch(group, group.touch(op, writes=False), op.view, group.block), poisoned(op.result).shape
    part = source[shifted(shape, source.shape, op.shift)[1]]
    require(part.shape == shape, OUT_OF_BOUNDS, f"a load reaches beyond {op.view.buffer.name}")
    group.set(op.result, part.clone())


@executes(p.StoreTmem)
def _store(group: WarpGroup, op: p.StoreTmem) -> None:
    target, tile = _touch(group, group.touch(op, writes=True), op.view, group.block), group.get(op.value)
    part = target[shifted(tile.shape, target.shape, op.shift)[1]]
    require(part.shape == tile.shape, OUT_OF_BOUNDS, f"a store reaches beyond {op.view.buffer.name}")
    part.copy_(tile)


@executes(p.Umma)
def _mma(group: WarpGroup, op: p.Umma) -> None:
    blocks, adds = (
        neighbours(group, 1 + op.paired),
        group.get(op.accumulates) if isinstance(op.accumulates, Value) else op.accumulates,
    )
    require(blocks[0] is group.block, ILLEGAL, "only the even block of a pair may start its dots")
    group.issued += 1

    def use(view: p.View, block: ThreadBlock, writes: bool = False) -> torch.Tensor:
        touch = Touch(group, op, writes, asynchronous=True, done=[((group, "dots"), group.issued)])
        return _touch(group, touch, view, block) if view.in_tmem else group.view(touch, view, block)

    halves = [use(op.b, block) for block in blocks]
    parts = [
        (use(op.a, each), use(op.accumulator, each) if adds else None, use(op.accumulator, each, True))
        for each in blocks
    ]

    def finish() -> None:
        for a, start, accumulator in parts:
            accumulator.copy_(product(a, torch.cat([half.double() for half in halves], 1), start, op.tiled.atom.tf32))

    group.unfinished.append(finish)


@executes(p.UmmaCommit)
def _commit(group: WarpGroup, op: p.UmmaCommit) -> None:
    clock, issued = Clock(group.clock), group.issued
    clock.learn([((group, "dots"), issued)])

    def arrive(block: ThreadBlock, barrier: Barrier) -> Steps:
        yield Pause()
        while len(group.unfinished) > group.issued - issued:
            group.unfinished.pop(0)()
        block.incoming[barrier] = barrier.ending, op
        barrier.arrive(1, clock, barrier.ending)

    pipeline = op.pipeline
    side, reach = ("full", pipeline.commit_reach) if pipeline.producer == "umma" else ("empty", pipeline.release_reach)
    for block in reached(group, pipeline, reach):
        group.start(op, arrive(block, barrier_of(group, pipeline, side, group.get(op.stage), block)))


@executes(p.PairTmaLoad)
def _pair_tma_load(group: WarpGroup, op: p.PairTmaLoad) -> None:
    blocks = group.cluster.blocks if op.map.kind == "multicast" else neighbours(group, 2)
    pair, half = divmod(blocks.index(group.block), 2)
    share = (op.buffer.extents[0] - op.skipped) // (len(blocks) // 2)
    barriers = [barrier_of(group, op.buffer.pipeline, "full", group.get(op.stage), leader) for leader in blocks[::2]]
    require_one_warp(group, op)
    start_load(group, op, range(pair * share, (pair + 1) * share), list(zip(blocks[half::2], barriers, strict=True)))


@executes(p.WorkLoop)
def _work_loop(group: WarpGroup, op: p.WorkLoop) -> Steps:
    index = group.get(op.range.start)
    while index < group.get(op.range.stop):
        group.values[op.range.index] = index
        yield from group.run(op.body)
        assert op.following
        index = group.get(op.following)


@executes(p.TryCancel)
def _try_cancel(group: WarpGroup, op: p.TryCancel) -> None:
    cluster, clock = group.cluster, Clock(group.clock)
    assert op.view.stage
    require(not group.refused, ILLEGAL, "the block asks for work after it has read a refusal")
    require(group.role.warps == 1, ILLEGAL, "every warp of the role would ask for work")
    # Other multiprocessors take work too, so sometimes what is left has gone to them.
    cluster.out_of_work |= not cluster.unlaunched or cluster.chance.random() < 0.2
    response = -1 if cluster.out_of_work else cluster.unlaunched.pop()

    def land(touch: Touch, stage: torch.Tensor, barrier: Barrier) -> Steps:
        yield Pause()
        stage.fill_(response)
        touch.done.append(barrier.ending)
        barrier.land(RESPONSE_BYTES, clock)

    for block in neighbours(group, cluster.plan.cluster):
        barrier = barrier_of(group, op.view.buffer.pipeline, "full", group.get(op.view.stage), block)
        touch = group.touch(op, writes=True, asynchronous=True)
        group.start(op, land(touch, group.view(touch, op.view, block), barrier))


@executes(p.QueryCancel)
def _query_cancel(group: WarpGroup, op: p.QueryCancel) -> None:
    response = int(group.view(group.touch(op, writes=False), op.view)[0])
    group.refused = response < 0
    group.values[op.result] = group.get(op.default) if group.refused else response


def check_freed(block: ThreadBlock, known: Clock) -> None:
    """`known` is all that the block's warps know when it exits."""
    if not isinstance(block.tmem, Tmem):
        return
    require(block.tmem.freed, UNFINISHED, f"{block} exits without freeing its TMEM")
    if block.tmem.paired:
        peer = block.cluster.blocks[block.cluster.blocks.index(block) ^ 1]
        require(
            known.knows(((peer, "tmem freed"), 1)), UNFINISHED, f"{block} may exit before {peer} frees the pair's TMEM"
        )
