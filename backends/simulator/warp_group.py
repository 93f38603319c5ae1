"""One copy of a role as a coroutine, and the block and cluster that it runs in.

A warp group takes each step for all its threads at once. That they may drift apart shows in its clock, which
learns of its own steps only at a `Sync` or through a barrier.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar

import torch

from tilec.analysis.dataflow import Dataflow
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.layout import WARP, Layout
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.backends.cutedsl.plan.registers import launch_registers
from tilec.backends.simulator.faults import BARRIER, DEADLOCK, EARLY_READ, describe, fault, require
from tilec.backends.simulator.onchip import Log, SharedMemory, Touch
from tilec.backends.simulator.ordering import Barrier, Clock, Moment
from tilec.backends.simulator.tensors import GlobalMemory, Region
from tilec.errors import Location
from tilec.ir import Block, For, If, Op, Value
from tilec.ir.functions import torch_dtype
from tilec.ir.walk import walk


@dataclass(frozen=True)
class Pause:
    """Lets others run, until `over()`."""

    over: Callable[[], bool] = lambda: True
    reason: Callable[[], str] = str


Steps = Iterator[Pause]
Handler = TypeVar("Handler", bound=Callable[..., Steps | None])
HANDLERS: dict[type[Op], Callable[..., Steps | None]] = {}


def executes(*kinds: type[Op]) -> Callable[[Handler], Handler]:
    """Registers `handler(warp group, op)`, which is a generator if it may wait."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


@dataclass(eq=False)
class Task:
    """A warp group, or something asynchronous that one has started. Tasks of greater `pace` are run more often."""

    name: str
    steps: Steps
    pace: float
    where: Callable[[], Location]
    pause: Pause = Pause()


@dataclass(eq=False)
class Cluster:
    """What is simulated at once: the blocks of a cluster, or the packed CTAs of one block."""

    plan: p.Plan
    memory: GlobalMemory
    chance: random.Random
    launched: int  # blocks in all
    unlaunched: list[int]  # the numbers of the clusters that have yet to start
    blocks: list[ThreadBlock] = field(default_factory=list)
    groups: list[WarpGroup] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    named_barriers: dict[tuple[int, int], WarpGroup] = field(default_factory=dict)  # by block and number: the user
    out_of_work: bool = False  # there are no more clusters for it to cancel

    def add_block(self, number: int) -> None:
        plan, shared = self.plan, SharedMemory(self.plan)
        pool = RegisterPool(launch_registers(plan.architecture, plan.warps, plan.resident))
        self.blocks += [ThreadBlock(self, number, packed, shared, pool) for packed in range(plan.packing.count)]

    def start(self, name: str, steps: Steps, where: Callable[[], Location]) -> None:
        self.tasks.append(Task(name, steps, 10 ** self.chance.uniform(-1.5, 1.5), where))


@dataclass
class RegisterPool:
    at_launch: int  # each thread's registers
    free: int = 0  # what warps have given up, summed over one thread of each


class ThreadBlock:
    """One CTA of the plan. Packed CTAs share their block's `number`, shared memory and registers."""

    def __init__(
        self, cluster: Cluster, number: int, packed: int, shared: SharedMemory, registers: RegisterPool
    ) -> None:
        memory = cluster.plan.memory
        self.cluster, self.number, self.packed, self.shared, self.registers = cluster, number, packed, shared, registers
        self.barriers = {
            (pipeline, side, stage): Barrier(f'the "{side}" barrier of {pipeline.name}[{stage}] in {self}', count)
            for pipeline in memory.barriers
            for side, count in (("full", pipeline.full_arrivals), ("empty", pipeline.empty_arrivals))
            for stage in range(memory.stages[pipeline])
        }
        self.initialised: Moment | None = None  # its barriers
        self.signalled_dependents = False
        self.tmem: Log | None = None
        self.incoming: dict[Barrier, tuple[Moment, Op]] = {}  # the latest commit, or arrival from another block

    def __str__(self) -> str:
        return f"block {self.number}" + (f".{self.packed}" if self.cluster.plan.packing.count > 1 else "")


@dataclass(eq=False)
class Running:
    """The result of an `Mma`. It is `finished` by a wait, and may be read once a wait has listed it as ready."""

    op: p.Mma
    compute: Callable[[], torch.Tensor]
    touches: list[Touch]
    finished: torch.Tensor | None = None


class WarpGroup:
    def __init__(self, block: ThreadBlock, role: p.Role, copy: int, scalars: Mapping[Value, Any]) -> None:
        self.block, self.cluster, self.role, self.copy = block, block.cluster, role, copy
        self.threads, self.values = role.warps * WARP, dict(scalars)
        self.first_warp = block.cluster.plan.first_warp(role.name) + copy * role.warps
        self.clock, self.step = Clock(), 0
        self.arrivals: list[Clock] = []  # what it told the others at each `BlockSync`
        self.follows_previous = not block.cluster.plan.options.overlap_launch  # the previous kernel has ended
        self.location = block.cluster.plan.grid.location
        self.advances: Counter[p.Pipeline] = Counter()
        self.unfenced: list[Touch] = []
        self.sent: set[p.Buffer] = set()  # those with a mailbox
        self.copies: list[tuple[Touch, Callable[[], object]]] = []  # by `cp.async`, whose stage is not yet committed
        self.dots: list[Running] = []
        self.turn = "closed"  # its warpgroups' order barrier, which may also be "free" or "held"
        self.stores: dict[Touch, bool] = {}  # the TMA stores that are not yet waited for, and whether each is over
        # For tcgen05 and cluster launch control:
        self.tensor_clock = Clock()  # as at the last "after" fence
        self.tensor_unfenced: list[Touch] = []
        self.issued = 0  # dots so far, of which the latest may be `unfinished`
        self.unfinished: list[Callable[[], None]] = []
        self.has_tmem_address = self.refused = False

    def __str__(self) -> str:
        return f"{self.role.name}{f' {self.copy}' * (self.role.copies > 1)} of {self.block}"

    def warps_at(self, op: Op) -> int:
        """How many warps perform an operation. Under a test of the warp's number, it is only the first."""
        return 1 if op in self._elected else self.role.warps

    @cached_property
    def _elected(self) -> set[Op]:
        body = (*self.cluster.plan.prologue, *self.role.body)  # the test moves to the prologue if that makes it too
        warps = [op.result for op in walk(body) if isinstance(op, p.Identity) and op.of == "warp"]
        if not warps:
            return set()
        dataflow = Dataflow(body)
        tests = dataflow.dependents(warps)
        return {op for op, conditions in dataflow.control.items() if tests.intersection(conditions)}

    @property
    def now(self) -> Moment:
        return self, self.step

    def announcements(self) -> dict[Hashable, int]:
        """The part of its clock that is about whole blocks, and not about memory."""
        return {
            who: count for who, count in self.clock.items() if isinstance(who, tuple) and who[0] in self.cluster.blocks
        }

    def run(self, block: Block) -> Steps:
        for op in block:
            self.step += 1
            if op.location.line:
                self.location = op.location
            if self.turn == "held" and not (isinstance(op, (p.Mma, p.MmaWait, p.Turn)) or is_scalar_arithmetic(op)):
                raise fault(BARRIER, f"{describe(op)} runs in a warpgroup's turn, which is only for starting dots")
            if steps := HANDLERS[type(op)](self, op):
                yield from steps

    def start(self, op: Op, steps: Steps) -> None:
        location = self.location
        self.cluster.start(f"{describe(op)} in {self}", steps, lambda: location)

    def get(self, value: Value) -> Any:
        held = self.values[value]
        if isinstance(held, Running):
            raise fault(EARLY_READ, f"the result of {describe(held.op)} is used before the wait for it")
        return held

    def tensor(self, value: Value) -> torch.Tensor:
        held = self.get(value)
        return held if value.shape else torch.tensor(held, dtype=torch_dtype(value.dtype))  # type: ignore[no-any-return]

    def set(self, value: Value, tile: torch.Tensor) -> None:
        self.values[value] = tile if value.shape else tile.item()

    def touch(self, op: Op, *, writes: bool, asynchronous: bool = False) -> Touch:
        return Touch(self, op, writes, asynchronous, [] if asynchronous else [self.now])

    def touch_tensor(
        self, op: Op, region: Region, clock: Clock, layout: Layout | None, asynchronous: bool = False
    ) -> Touch:
        """`layout` says which single thread touches each element, if that is known."""
        require(
            self.follows_previous, EARLY_READ, f"{region.tensor.name} is used while the previous kernel may still run"
        )
        touch = self.touch(op, writes=region.tensor in op.writes, asynchronous=asynchronous)
        self.cluster.memory.record(region, self.block, touch, clock, layout)
        return touch

    def shared(
        self,
        touch: Touch,
        buffer: p.Buffer,
        stage: Value | None,
        block: ThreadBlock | None = None,
        rows: range | None = None,
    ) -> torch.Tensor:
        """Logs a touch of a buffer, or of some of its `rows`, and gives all its elements."""
        block, number = block or self.block, self.values[stage] if stage else 0
        memory = block.shared
        address = memory.address(buffer, number, self.copy, block.packed)
        touch.buffer, touch.lap = buffer, getattr(number, "lap", 0)
        touch.start, touch.stop = address, address + buffer.bytes
        if rows:
            touch.start, touch.stop = (address + n * buffer.bytes // buffer.extents[0] for n in (rows.start, rows.stop))
        if touch.writes and buffer in self.cluster.plan.memory.mailboxes:
            require(buffer not in self.sent, BARRIER, f"the mailbox of {buffer.name} counts only one store")
            touch.done = [(buffer, 1)]
            self.sent.add(buffer)
        memory.log.add(touch, self.clock)
        if not touch.asynchronous:
            self.unfenced.append(touch)
        return memory.tile(buffer, address)

    def receive(self, buffer: p.Buffer) -> None:
        require(buffer in self.sent, DEADLOCK, f"nothing has been sent to the mailbox of {buffer.name}")
        self.clock.learn([(buffer, 1)])

    def view(self, touch: Touch, view: p.View, block: ThreadBlock | None = None) -> torch.Tensor:
        return self.shared(touch, view.buffer, view.stage, block).permute(view.dims)

    def assign(self, targets: tuple[Value, ...], sources: tuple[Value, ...]) -> None:
        self.values.update(zip(targets, [self.values[source] for source in sources], strict=True))


@executes(For)
def _loop(group: WarpGroup, op: For) -> Steps:
    each = op.range
    group.assign(op.carried, op.initial)
    for index in range(group.get(each.start), group.get(each.stop), each.axis.capacity if each.axis else 1):
        group.values[each.index] = index
        yield from group.run(op.body)
        group.assign(op.carried, op.yields)
    group.assign(op.results, op.carried)


@executes(If)
def _branch(group: WarpGroup, op: If) -> Steps:
    body, yields = (op.then, op.then_yields) if group.get(op.condition) else (op.otherwise, op.otherwise_yields)
    yield from group.run(body)
    group.assign(op.results, yields)
