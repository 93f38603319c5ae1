"""The few lines with which `tilec explain` opens: how each launch fills the GPU, what bounds it, and what it lost."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import ceil, inf, prod

from tilec.analysis.dataflow import Dataflow
from tilec.analysis.grid import Workload, size_of
from tilec.backends.resources import Resources
from tilec.backends.traffic import BYTES_PER_CYCLE, accesses, contentions, handled, memory_bytes
from tilec.ir import Grid, Load, Program, Range, Span, Store
from tilec.ir.evaluate import evaluate_host, read_sizes
from tilec.schedule import Schedule, format_schedule
from tilec.variant import ALIGNMENT, Variant

CYCLES_PER_MICROSECOND = 1500  # that a Hopper GPU holds under load
TENSOR_CORES, ARITHMETIC, MEMORY = "the tensor cores", "the threads' arithmetic", "memory bandwidth"
ATOMICS = "atomics on the same elements"
SLOW_DOT = 'this f32 dot runs without tensor cores; 16-bit operands or `precision="tf32"` would use them'
SERIALISED = "the assembler waits for each instruction of every dot; it does so when it cannot place their registers"

# Round figures for an H200, in cycles, for grids with no dots.
_MULTIPROCESSOR_BYTES_PER_CYCLE = 60
_RESULTS_PER_CYCLE, _WARP = 128, 32
_LOAD_LATENCY, _LAUNCH_LATENCY = 900, 3000
_BOUNDING_SHARE = 0.6  # of the time, for which a unit must be busy to be called the limit
_NOTABLE_SHARE = 0.03  # of a grid's loads and stores, below which a slow one costs little
# What one multiprocessor holds.
_REGISTERS, _REGISTER_UNIT, _THREADS, _BLOCKS = 65536, 8, 2048, 32


@dataclass(frozen=True)
class Loss:
    """A fast path that a line of the kernel does not get, and why."""

    line: int
    text: str


@dataclass(frozen=True)
class Prediction:
    cycles: float  # infinite if the cost model does not expect the schedule to fit
    busy: Mapping[str, float]  # for how many of them each unit works


@dataclass(frozen=True)
class Summary:
    """One launch. `work` is its lowered grid, and `tiles` the schedule's."""

    work: Workload
    tiles: Mapping[str, int]
    threads: int  # of a block
    shared_bytes: int
    persistent_blocks: int | None
    resources: Resources | None  # None if the backend cannot compile here
    prediction: Prediction | None  # None for a grid with no dots, which both backends stream alike
    losses: Sequence[Loss]
    loads_ahead: bool = False  # whether a loop's loads are issued before their iteration
    role_registers: Sequence[int] = ()  # if the roles reallocate them
    spread: int = 1  # the blocks of a cluster that share each iteration

    @property
    def resident(self) -> int:
        """How many blocks a multiprocessor runs at once."""
        target = self.work.variant.target
        if self.persistent_blocks:
            return max(self.persistent_blocks // target.multiprocessors, 1)
        limits = [_BLOCKS, _THREADS // self.threads, target.shared_bytes // max(self.shared_bytes, 1)]
        if self.resources:
            allocated = -(-self.resources.registers // _REGISTER_UNIT) * _REGISTER_UNIT
            limits.append(_REGISTERS // (allocated * self.threads))
        return max(min(limits), 1)

    @property
    def waves(self) -> float:
        return self.work.items(self.tiles) * self.spread / (self.resident * self.work.variant.target.multiprocessors)


def launch_workloads(variant: Variant, lowered: Program, sizes: Mapping[str, int]) -> list[Workload]:
    host = evaluate_host(lowered, read_sizes(lowered, sizes), lambda _: 1)  # its tile sizes are constants by now
    return [Workload(op, host, variant) for op in lowered.body if isinstance(op, Grid)]


def scattered_accesses(
    work: Workload, tiles: Mapping[str, int], by_threads: Callable[[Load | Store], bool]
) -> Iterator[Loss]:
    """The accesses that cannot move 16 bytes at a time, but for those that are too small to matter."""
    moved = {step.op: handled(step, work, tiles) for step in work.tile_steps if isinstance(step.op, (Load, Store))}
    least = _NOTABLE_SHARE * sum(moved.values())
    for op, elements in moved.items():
        if elements >= least and by_threads(op) and (reason := _why_not_in_vectors(op, work.variant)):
            verb = "load" if isinstance(op, Load) else "store"
            yield Loss(op.location.line, f"this {verb} cannot move {ALIGNMENT} bytes at a time: {reason}")


def _why_not_in_vectors(op: Load | Store, variant: Variant) -> str | None:
    storage, name = variant.storage_of(op.tensor), op.tensor.name
    if storage.unit_dim is None:
        return f"no axis of `{name}` has a stride of 1"
    index = op.indices[storage.unit_dim]
    if not isinstance(index, Span):
        how = "is gathered" if index.shape else "has a single index"
        return f"axis {storage.unit_dim} of `{name}`, which has the stride of 1, {how}"
    return None if storage.aligned else f"the address or a stride of `{name}` is no multiple of {ALIGNMENT} bytes"


def format_summaries(summaries: Sequence[Summary]) -> str:
    lines = []
    for number, summary in enumerate(summaries):
        grid = summary.work.grid
        origin = "merges the parts of the launch before" if grid.position is None else f"line {grid.location.line}"
        if not summary.work.runs:
            lines.append(f"launch {number} ({origin}): not launched at these sizes")
            continue
        lines += [f"launch {number} ({origin}): {_time(summary)}", f"  {_blocks(summary)}", f"  {_memory(summary)}"]
        lines += [f"  slow: {text}" for text in dict.fromkeys(_losses(summary))]
    return "\n".join(lines) + "\n"


def format_replaced(first: Schedule, summaries: Sequence[Summary]) -> str:
    """Why the cost model's `first` choice, which has these summaries, is not the default."""
    faults = [
        f"launch {number} " + (f"spills {found.spilled} bytes" if found.spilled else "waits for each dot instruction")
        for number, found in enumerate(summary.resources for summary in summaries)
        if found and (found.spilled or found.serialised)
    ]
    return (
        f"The model's first choice was --schedule '{format_schedule(first)}',\n"
        f"but there {' and '.join(faults)}. It may still be faster: `tilec tune` times both.\n"
    )


def _time(summary: Summary) -> str:
    prediction = summary.prediction or _streaming(summary)
    unit, busy = max(prediction.busy.items(), key=lambda pair: pair[1])
    if prediction.cycles == inf:
        text = f"no prediction for this schedule; {unit} alone would take {_microseconds(busy)}"
    else:
        # With no dots there is no fitted model, only the hardware's limits.
        time = f"{'predicted' if summary.prediction else 'at least'} {_microseconds(prediction.cycles)}"
        share = min(busy / prediction.cycles, 1)
        limit = f"{unit} (" if share >= _BOUNDING_SHARE else f"waits (busiest: {unit}, "
        text = f"{time}, bound by {limit}{share:.0%} of peak)"
    guesses = (f"`{each.index.name}` over {summary.work.lengths[each]}" for each in _loaded_ranges(summary.work))
    assumed = ", ".join(dict.fromkeys(guesses))
    return f"{text}, assuming {assumed}, as its bounds are loaded" if assumed else text


def _microseconds(cycles: float) -> str:
    return f"{float(f'{cycles / CYCLES_PER_MICROSECOND:.2g}'):g} µs"


def _blocks(summary: Summary) -> str:
    items, multiprocessors = summary.work.items(summary.tiles), summary.work.variant.target.multiprocessors
    threads = f"of {summary.threads} threads"
    if summary.persistent_blocks:
        blocks = f"{_counted(min(items, summary.persistent_blocks), 'persistent block')} {threads} for {items} tiles"
    else:
        blocks = f"{_counted(items * summary.spread, 'block')} {threads}"
    if summary.spread > 1:
        blocks += f", {summary.spread} to each iteration"
    return f"{blocks}; {summary.waves:.2f} waves, at {summary.resident} on each of {multiprocessors} multiprocessors"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _memory(summary: Summary) -> str:
    shared, found = f"{summary.shared_bytes / 1024:.0f} KiB of shared memory", summary.resources
    if found is None:
        return f"registers and spills unknown, as the backend cannot compile here; {shared}"
    roles = f" (by role: {', '.join(map(str, summary.role_registers))})" if summary.role_registers else ""
    spills = f"{found.spilled} bytes spilled" if found.spilled else "no spills"
    return f"{found.registers} registers a thread{roles}, {spills}; {shared}"


def _losses(summary: Summary) -> Iterator[str]:
    work = summary.work
    line, items = work.grid.location.line, work.items(summary.tiles) * summary.spread
    multiprocessors = work.variant.target.multiprocessors
    if summary.resources and summary.resources.spilled:
        yield f"line {line}: its tiles do not fit in registers; use smaller tiles or more warps, or keep fewer live"
    if summary.resources and summary.resources.serialised:
        yield f"line {work.dots[0].location.line}: {SERIALISED}"
    # A launch of a few microseconds has nothing to gain from more blocks.
    cycles = (summary.prediction or _streaming(summary)).cycles
    if 2 * items < multiprocessors and cycles > 4 * _LAUNCH_LATENCY:
        yield f"line {line}: {multiprocessors - items} multiprocessors are idle; the grid needs more iterations"
    widest = max((prod(size_of(axis, summary.tiles) for axis in step.shape) for step in accesses(work)), default=_WARP)
    if widest < _WARP and cycles > 4 * _LAUNCH_LATENCY:
        moves = f"each load and store moves at most {_counted(widest, 'element')}"
        yield f"line {line}: {moves}, so most threads are idle; index with tc.tiles, and leave their size open"
    if not summary.prediction and _waiting(summary) >= _BOUNDING_SHARE * cycles:
        for loop in work.loops:
            if not summary.loads_ahead and any(isinstance(op, Load) for op in loop.body):
                yield f"line {loop.location.line}: each iteration waits for its own loads; too few blocks hide that"
    for each in contentions(work):
        if each.cycles(work, summary.tiles) >= _BOUNDING_SHARE * cycles > 4 * _LAUNCH_LATENCY:
            turns = f"{each.visits(work, summary.tiles)} iterations take turns at the same elements"
            yield f"line {each.step.op.location.line}: {turns}; combine more in each iteration before its atomic"
    for loss in sorted(summary.losses, key=lambda loss: loss.line):
        yield f"line {loss.line}: {loss.text}"


def _loaded_ranges(work: Workload) -> list[Range]:
    loaded = Dataflow(work.grid.body).dependents(op.result for op in work.definitions.values() if isinstance(op, Load))
    return [each for each in work.ranges if each.start in loaded or each.stop in loaded]


def _streaming(summary: Summary) -> Prediction:
    work, tiles = summary.work, summary.tiles
    items = work.items(tiles)
    busy_multiprocessors = min(items, work.variant.target.multiprocessors)
    results = sum(handled(step, work, tiles) * step.instructions for step in work.tile_steps)
    results += _WARP * sum(handled(step, work, tiles) for step in accesses(work) if not step.shape)
    moved = memory_bytes(work, tiles)
    busy = {MEMORY: moved / BYTES_PER_CYCLE, ARITHMETIC: items * results / _RESULTS_PER_CYCLE / busy_multiprocessors}
    busy[ATOMICS] = max((each.cycles(work, tiles) for each in contentions(work)), default=0)
    narrow = moved / (_MULTIPROCESSOR_BYTES_PER_CYCLE * busy_multiprocessors)
    return Prediction(max(*busy.values(), _waiting(summary), narrow) + _LAUNCH_LATENCY, busy)


def _waiting(summary: Summary) -> float:
    """A block waits once for the loads of each iteration, unless they were issued ahead."""
    work = summary.work
    nests = {step.loops for step in work.tile_steps if isinstance(step.op, Load)}
    if not nests:  # Loads of scalars are unrolled and cached, so only a block's first one is sure to be waited for.
        return ceil(summary.waves) * _LOAD_LATENCY * any(isinstance(step.op, Load) for step in accesses(work))
    iterations = sum(prod(work.count(each, summary.tiles) for each in loops) for loops in nests)
    return ceil(summary.waves) * (len(nests) if summary.loads_ahead else iterations) * _LOAD_LATENCY
