"""One copy of a role as a coroutine, and the block and cluster that it runs in.

A team takes each step for all its threads at once. That they may drift apart shows in its clock, which
learns of its own steps only at a `Sync` or through a barrier.
"""

from __future__ import annotations

import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.layout import WARP
from tilec.backends.simulator.faults import EARLY_READ, describe, fault
from tilec.backends.simulator.onchip import Log, SharedMemory, Touch
from tilec.backends.simulator.ordering import Barrier, Clock, Moment
from tilec.backends.simulator.tensors import GlobalMemory
from tilec.errors import Location
from tilec.ir import Block, For, If, Op, Value
from tilec.ir.functions import torch_dtype


@dataclass(frozen=True)
class Pause:
    """Lets others run, until `over()`."""

    over: Callable[[], bool] = lambda: True
    reason: Callable[[], str] = str


Steps = Iterator[Pause]
Handler = TypeVar("Handler", bound=Callable[..., Steps | None])
HANDLERS: dict[type[Op], Callable[..., Steps | None]] = {}


def executes(*kinds: type[Op]) -> Callable[[Handler], Handler]:
    """Registers `handler(team, op)`, which is a generator if it may wait."""

    def register(handler: Handler) -> Handler:
        HANDLERS.update(dict.fromkeys(kinds, handler))
        return handler

    return register


@dataclass(eq=False)
class Task:
    """A team, or something asynchronous that one has started. Tasks of greater `pace` are run more often."""

    name: str
    steps: Steps
    pace: float
    where: Callable[[], Location]
    pause: Pause = Pause()


@dataclass(eq=False)
class Cluster:
    plan: p.Plan
    memory: GlobalMemory
    chance: random.Random
    unlaunched: list[int]  # the numbers of the clusters that have yet to start
    blocks: list[ThreadBlock] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    drained: bool = False  # there is no more work for it to steal

    def start(self, name: str, steps: Steps, where: Callable[[], Location]) -> None:
        self.tasks.append(Task(name, steps, 10 ** self.chance.uniform(-1.5, 1.5), where))


class ThreadBlock:
    def __init__(self, cluster: Cluster, number: int) -> None:
        memory = cluster.plan.memory
        self.cluster, self.number, self.shared = cluster, number, SharedMemory(memory)
        self.barriers = {
            (ring, side, slot): Barrier(f'the "{side}" barrier of {ring.name}[{slot}] in block {number}', count)
            for ring in memory.barriers
            for side, count in (("full", ring.fillers), ("empty", ring.drainers))
            for slot in range(memory.slots[ring])
        }
        self.columns: Log | None = None  # its tensor memory
        self.incoming: dict[Barrier, tuple[Moment, Op]] = {}  # the latest commit, or arrival from another block


@dataclass(eq=False)
class Running:
    """The result of an `Mma`. It is `finished` by a wait, and may be read once a wait has listed it as ready."""

    op: p.Mma
    compute: Callable[[], torch.Tensor]
    touches: list[Touch]
    finished: torch.Tensor | None = None


class Team:
    def __init__(self, block: ThreadBlock, role: p.Role, copy: int, scalars: Mapping[Value, Any]) -> None:
        self.block, self.cluster, self.role, self.copy = block, block.cluster, role, copy
        self.threads, self.values = role.warps * WARP, dict(scalars)
        self.clock, self.step = Clock(), 0
        self.location = block.cluster.plan.grid.location
        self.advances: Counter[p.Ring] = Counter()
        self.unfenced: list[Touch] = []
        self.dots: list[Running] = []
        self.stores: dict[Touch, bool] = {}  # the bulk writes that are not yet waited for, and whether each is over
        # For Blackwell:
        self.tensor_clock = Clock()  # as at the last "after" fence
        self.tensor_unfenced: list[Touch] = []
        self.issued = 0  # dots so far, of which the latest may be `unfinished`
        self.unfinished: list[Callable[[], None]] = []
        self.found_columns = self.refused = False

    def __str__(self) -> str:
        return f"{self.role.name}{f' {self.copy}' * (self.role.copies > 1)} of block {self.block.number}"

    @property
    def now(self) -> Moment:
        return self, self.step

    def run(self, block: Block) -> Steps:
        for op in block:
            self.step += 1
            if op.location.line:
                self.location = op.location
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

    def shared(
        self,
        touch: Touch,
        buffer: p.Buffer,
        slot: Value | None,
        block: ThreadBlock | None = None,
        rows: range | None = None,
    ) -> torch.Tensor:
        """Logs a touch of a buffer, or of some of its `rows`, and gives all its elements."""
        memory, number = (block or self.block).shared, self.values[slot] if slot else 0
        address = memory.address(buffer, number, self.copy)
        touch.buffer, touch.lap = buffer, getattr(number, "lap", 0)
        touch.start, touch.stop = address, address + buffer.bytes
        if rows:
            touch.start, touch.stop = (address + n * buffer.bytes // buffer.extents[0] for n in (rows.start, rows.stop))
        memory.log.add(touch, self.clock)
        if not touch.asynchronous:
            self.unfenced.append(touch)
        return memory.tile(buffer, address)

    def view(self, touch: Touch, view: p.View, block: ThreadBlock | None = None) -> torch.Tensor:
        return self.shared(touch, view.buffer, view.slot, block).permute(view.dims)

    def assign(self, targets: tuple[Value, ...], sources: tuple[Value, ...]) -> None:
        self.values.update(zip(targets, [self.values[source] for source in sources], strict=True))


@executes(For)
def _loop(team: Team, op: For) -> Steps:
    each = op.range
    team.assign(op.carried, op.initial)
    for index in range(team.get(each.start), team.get(each.stop), each.axis.capacity if each.axis else 1):
        team.values[each.index] = index
        yield from team.run(op.body)
        team.assign(op.carried, op.yields)
    team.assign(op.results, op.carried)


@executes(If)
def _branch(team: Team, op: If) -> Steps:
    body, yields = (op.then, op.then_yields) if team.get(op.condition) else (op.otherwise, op.otherwise_yields)
    yield from team.run(body)
    team.assign(op.results, yields)


@executes(p.Identity)
def _identity(team: Team, op: p.Identity) -> None:
    team.values[op.result] = team.block.number if op.of == "block" else team.copy
