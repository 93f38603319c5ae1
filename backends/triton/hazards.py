"""Checks Triton's compiled code for a stage of shared memory that is refilled before its last reader has finished.

Triton decides in one pass how many stages a load gets, and in others when its readers run. When they disagree, the
kernel may be wrong only on a busy GPU. `operands.py` avoids the known cases, and this finds any other: it runs the
stage counters of the TTGIR for a few iterations, and keeps track of the copies and the MMAs that are in flight.

    %x = ttg.memdesc_index %stages[%read]                     stage 0
    %acc = ttng.warp_group_dot %x, %w {isAsync = true}
    ttng.warp_group_dot_wait %acc {pendings = 1}              leaves that wgmma in flight
    %next = ttg.memdesc_index %stages[%write]                 stage 0 again
    ttng.async_tma_copy_global_to_local %tensor[...] %next    the hazard
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

_OPERATION = re.compile(r'(?:(?P<result>%[\w$.-]+)(?::(?P<count>\d+))? = )?"?(?P<name>[\w.]+)"?(?P<text>.*)')
_VALUE = re.compile(r"%[\w$.#-]+")
_TMA, _CP_ASYNC = "ttng.async_tma_copy_global_to_local", "ttg.async_copy_global_to_local"
_READS = ("ttng.warp_group_dot", "ttng.tc_gen5_mma", "ttg.local_load")
_WRITES = (_TMA, _CP_ASYNC, "ttg.local_store", "ttng.tmem_store")
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "arith.addi": operator.add,
    "arith.cmpi sge": operator.ge,
    "arith.cmpi slt": operator.lt,
    "arith.cmpi eq": operator.eq,
}


@dataclass
class _Operation:
    name: str
    results: list[str]
    operands: list[str]  # every value that it names after its results, a loop's own variables included
    text: str
    regions: list[list[_Operation]] = field(default_factory=list)


class _Memory(NamedTuple):
    """An allocation of shared memory or of tensor memory, or one stage of it."""

    allocation: str
    stage: int | None = None  # None for all of them

    def overlaps(self, other: _Memory) -> bool:
        return self.allocation == other.allocation and (None in (self.stage, other.stage) or self.stage == other.stage)


@dataclass(eq=False)
class _InFlight:
    reads: list[_Memory]
    barriers: list[_Memory] | None = None  # that Blackwell's MMA signals. A wgmma is awaited by count.


def find_hazard(ttgir: str) -> str | None:
    """Triton's name for shared memory that is read and written at once, if there is any. For NVIDIA GPUs."""
    most_stages = max(map(int, re.findall(r"memdesc<(\d+)x\d+x\d+x", ttgir)), default=1)
    return next(_Execution(iterations=most_stages + 2).block(_parse(ttgir)), None)


def _parse(ttgir: str) -> list[_Operation]:
    """MLIR prints an operation on a line, and each of its regions between a line that ends in `{` and one in `}`."""
    top: list[_Operation] = []
    open_blocks = [top]
    for line in map(str.strip, ttgir.splitlines()):
        if line.startswith("}"):
            open_blocks.pop()
        elif found := _OPERATION.match(line):
            result, count = found["result"], found["count"]
            results = [result] if result else []
            if count:
                results = [f"{result}#{number}" for number in range(int(count))]
            open_blocks[-1].append(_Operation(found["name"], results, _VALUE.findall(found["text"]), found["text"]))
        if line.endswith("{"):
            region: list[_Operation] = []
            open_blocks[-1][-1].regions.append(region)
            open_blocks.append(region)
    return top


class _Execution:
    """Its methods yield the allocations at which they meet a hazard."""

    def __init__(self, iterations: int) -> None:
        self.iterations = iterations
        self.values: dict[str, Any] = {}  # an integer, a `_Memory`, or None if it depends on the arguments
        self.in_flight: list[_InFlight] = []  # oldest first, which is the order in which they finish
        self.tma_copies: dict[_Memory, _Memory] = {}  # for each stage that TMA is filling, its barrier
        self.copy_groups: list[list[_Memory]] = [[]]  # of cp.async, oldest first. The last is not yet committed.
        self.yielded: list[Any] = []

    def block(self, block: list[_Operation]) -> Iterator[str]:
        for op in block:
            operands = [self.values.get(name) for name in op.operands]
            memories = self.memories(op.operands)
            if op.name == "scf.for":
                yield from self.loop(op)
            elif op.name == "scf.if":
                yield from self.branch(op)
            elif op.name in ("module", "tt.func"):
                yield from self.block(op.regions[0])
            elif op.name == "scf.yield":
                self.yielded = operands
            elif op.name == "ttg.local_dealloc":
                yield from self.free(memories)
            elif op.name in ("ttg.local_alloc", "ttng.tmem_alloc"):
                self.values[op.results[0]] = memory = _Memory(op.results[0])
                yield from self.write([memory] if operands else [])
            else:
                yield from self.read(memories if op.name in _READS else [])
                yield from self.write(memories if op.name in _WRITES else [])
                self.track_copies(op, memories)
                self.track_mmas(op, memories)
                self.values.update(dict.fromkeys(op.results))
                self.values.update(zip(op.results, _evaluate(op, operands)))

    def memories(self, names: list[str]) -> list[_Memory]:
        return [value for value in map(self.values.get, names) if isinstance(value, _Memory)]

    def read(self, memories: list[_Memory]) -> Iterator[str]:
        return _conflicts(memories, [*self.tma_copies, *(memory for group in self.copy_groups for memory in group)])

    def write(self, memories: list[_Memory]) -> Iterator[str]:
        return _conflicts(memories, [memory for mma in self.in_flight for memory in mma.reads])

    def free(self, memories: list[_Memory]) -> Iterator[str]:
        """Copies and Blackwell's MMAs past the end of a loop have false predicates, so Triton does not await them."""
        freed = [memory.allocation for memory in memories]
        self.tma_copies = {stage: each for stage, each in self.tma_copies.items() if stage.allocation not in freed}
        self.in_flight = [mma for mma in self.in_flight if mma.barriers is None]
        return self.write(memories)

    def track_copies(self, op: _Operation, memories: list[_Memory]) -> None:
        if op.name == _TMA and len(memories) == 2:
            stage, barrier = memories
            self.tma_copies[stage] = barrier
        elif op.name == "ttng.wait_barrier":
            self.tma_copies = {stage: each for stage, each in self.tma_copies.items() if each not in memories[:1]}
        elif op.name == _CP_ASYNC:
            self.copy_groups[-1] += memories
        elif op.name == "ttg.async_commit_group":
            self.copy_groups.append([])
        elif op.name == "ttg.async_wait":
            pending = int(re.findall(r"num = (\d+)", op.text)[0])
            self.copy_groups = self.copy_groups[-pending - 1 :]

    def track_mmas(self, op: _Operation, memories: list[_Memory]) -> None:
        if op.name == "ttng.warp_group_dot" and "isAsync = true" in op.text:
            self.in_flight.append(_InFlight(memories))
        elif op.name == "ttng.warp_group_dot_wait":
            pending = int(re.findall(r"pendings = (\d+)", op.text)[0])
            del self.in_flight[: max(len(self.in_flight) - pending, 0)]
        elif op.name == "ttng.tc_gen5_mma" and "is_async" in op.text:
            barriers = re.findall(rf"({_VALUE.pattern})\[", op.text)  # each is followed by its predicate
            self.in_flight.append(_InFlight(self.memories(op.operands[:2]), self.memories(barriers)))
        elif op.name == "ttng.tc_gen5_commit":
            self.in_flight.append(_InFlight([], memories[:1]))
        elif op.name == "ttng.wait_barrier" and memories:
            signalling = [at for at, mma in enumerate(self.in_flight) if memories[0] in (mma.barriers or ())]
            del self.in_flight[: signalling[0] + 1 if signalling else 0]

    def loop(self, op: _Operation) -> Iterator[str]:
        """Its operands are the index, three bounds, and then each carried variable with its initial value."""
        body, carried = op.regions[0], op.operands[4::2]
        state = [self.values.get(name) for name in op.operands[5::2]]
        # Triton pipelines only the innermost loops. Two iterations of any other show what one leaves to the next.
        for _ in range(2 if any(each.name == "scf.for" for each in body) else self.iterations):
            self.values[op.operands[0]] = None
            self.values.update(zip(carried, state))
            yield from self.block(body)
            state = self.yielded
        self.values.update(zip(op.results, state))

    def branch(self, op: _Operation) -> Iterator[str]:
        """Runs both arms. A wait for a wgmma in one of them does not count afterwards, as it may be skipped.

        A wait for a barrier does, since Triton puts it under the condition on which the MMA was started.
        """
        wgmmas = [mma for mma in self.in_flight if mma.barriers is None]
        for region in reversed(op.regions):
            yield from self.block(region)
            self.in_flight = [*wgmmas, *(mma for mma in self.in_flight if mma not in wgmmas)]
        self.values.update(zip(op.results, self.yielded))


def _conflicts(accessed: list[_Memory], busy: list[_Memory]) -> Iterator[str]:
    return (memory.allocation.lstrip("%") for memory in accessed if any(map(memory.overlaps, busy)))


def _evaluate(op: _Operation, operands: list[Any]) -> list[Any]:
    """The results that say which stage is meant. It gives none for any other operation."""
    if op.name == "arith.constant":
        return [int(number) for number in re.findall(r"^ (-?\d+) : i32", op.text)]
    if op.name == "ttng.warp_group_dot_wait":
        return operands
    if op.name == "ttg.memdesc_index" and isinstance(operands[0], _Memory):
        return [operands[0]._replace(stage=operands[1])]
    if op.name.startswith("ttg.memdesc_"):
        return operands[:1]
    if op.name == "arith.select":
        condition, chosen, otherwise = operands
        # Triton selects on a loop's bounds where an iteration may not exist. Here every one does.
        return [otherwise if condition is False else chosen]
    name = f"{op.name}{op.text.partition(',')[0]}" if op.name == "arith.cmpi" else op.name
    return [_ARITHMETIC[name](*operands)] if name in _ARITHMETIC and None not in operands else []
