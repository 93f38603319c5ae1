"""Orders each computing role's work and places its waits, so that the tensor cores and the producers run ahead.

Loads, stores and dots keep the order of the source. Arithmetic sinks to its first use, and so does every wait. A
stage is released after its last reader:

    s = q @ k;  p = exp(s);  u = a @ b;  o = p @ v      ->      mma s;  mma u;  wait for s;  p = exp(s);  mma o

A loop that only accumulates leaves its dots running into the next iteration, and releases each stage one late.
So does one that accumulates only when a condition holds. `reload`, `overlap_products` and `make_room`
adjust the order first.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tilec.backends.cutedsl.passes.make_room import make_room
from tilec.backends.cutedsl.passes.overlap_products import overlap_products
from tilec.backends.cutedsl.passes.reload import reload_in_branches
from tilec.backends.cutedsl.plan import (
    Advance,
    ConsumerRelease,
    ConsumerWait,
    LoadShared,
    LoadTmem,
    MaskTail,
    Mma,
    MmaWait,
    Pipeline,
    Plan,
    ProducerAcquire,
    ProducerCommit,
    Role,
    StoreShared,
    StoreTmem,
    ThreadSum,
    View,
    buffers_of,
)
from tilec.backends.cutedsl.plan.registers import compute_registers
from tilec.backends.summary import Loss
from tilec.ir import I32, Arrange, Block, Const, For, If, Iota, Map, Op, Reduce, Scan, Value
from tilec.ir.builder import Builder
from tilec.ir.walk import free_values, map_blocks, results, uses, walk

SINKING: tuple[type[Op], ...] = (Const, Map, Iota, Arrange, MaskTail, LoadShared, LoadTmem)


def schedule(plan: Plan) -> Plan:
    losses: list[Loss] = []
    return plan.map_computing(lambda role: _scheduled(role, plan, losses)).with_losses(*losses)


def _scheduled(role: Role, plan: Plan, losses: list[Loss]) -> Block:
    body = role.body
    # Reducing early frees registers for the dots. With no dots, it is better to have all loads in flight first.
    sinking = SINKING if any(isinstance(op, Mma) for op in walk(body)) else (*SINKING, Reduce, Scan, ThreadSum)
    body = sink(reload_in_branches(body, compute_registers(plan, role)) if plan.atoms else body, sinking)
    # A late release needs a second stage, and `allocate_tmem` needs each dot to finish in its own iteration.
    may_run_on = plan.options.stages != 1 and not plan.uses_tmem
    if plan.atoms and not plan.uses_tmem:
        body, lost = overlap_products(body, compute_registers(plan, role), may_run_on)
        losses += lost
    if plan.ahead:  # Other plans have more registers, and lose by waiting early where ptxas would have found room.
        body = make_room(body, compute_registers(plan, role))
    return _Scheduler(body, may_run_on).block(body)


def sink(block: Block, sinking: tuple[type[Op], ...]) -> Block:
    position = {op: number for number, op in enumerate(block)}
    waiting: dict[Value, Op] = {}
    ordered: list[Op] = []
    for op in block:
        if type(op) in sinking:
            waiting[results(op)[0]] = op
            continue
        needed, frontier = [], free_values((op,))
        while frontier:
            if earlier := waiting.pop(frontier.pop(), None):
                needed.append(earlier)
                frontier += uses(earlier)
        ordered += sorted(needed, key=position.__getitem__)
        ordered.append(map_blocks(op, lambda inner: sink(inner, sinking)))
    return (*ordered, *waiting.values())


def _finish(running: list[Mma], count: int) -> MmaWait:
    """Waits for the first `count` of the running dots, and takes them off the list."""
    continued = {mma.accumulator for mma in running}
    done, running[:] = running[:count], running[count:]
    ready = tuple(mma.result for mma in done if mma.result not in continued)
    return MmaWait(len(running), ready, frees=tuple(buffer for mma in done for buffer in mma.reads))


class _Scheduler:
    def __init__(self, body: Block, may_run_on: bool) -> None:
        self.use_counts = Counter(value for op in walk(body) for value in uses(op))
        loops = [op for op in walk(body) if isinstance(op, For)]
        for guard in filter(None, map(_guard_of, loops)):  # to hand a value on untouched is not to read it
            self.use_counts.subtract(guard.otherwise_yields)
        self.running_on = {loop for loop in loops if may_run_on and self.only_accumulates(_unguarded(loop))}
        products = {op.result for op in walk(body) if isinstance(op, Mma)}
        # For each tile that a loop yields, the carried tile whose registers it will take.
        self.replaces = {new: old for loop in loops for old, new in zip(loop.carried, loop.yields, strict=True)}
        self.carried_products = {
            carried
            for loop in loops
            for carried, yielded in zip(loop.carried, loop.yields, strict=True)
            if yielded in products and loop not in self.running_on
        }

    def block(self, block: Block) -> Block:
        running: list[Mma] = []
        ops = self.with_mma_waits(block, running)
        if running:
            ops.append(_finish(running, len(running)))
        return _with_waits_and_releases(ops)

    def with_mma_waits(self, block: Block, running: list[Mma]) -> list[Op]:
        ops: list[Op] = []
        for op in block:
            if isinstance(op, MmaWait):  # from `make_room`
                ops += [_finish(running, len(running))] if running else []
                continue
            needed = set(free_values((op,)))
            if isinstance(op, Mma):
                needed -= {mma.result for mma in running if self.continues(op, mma.result, mma)}
            needs_all = not isinstance(op, Mma) and any(isinstance(each, (Mma, For)) for each in walk([op]))
            replaced = {self.replaces.get(value) for value in results(op)} - {None}
            overwrites = {mma for mma in running if not replaced.isdisjoint((mma.a, mma.b))}
            awaited = [n for n, mma in enumerate(running) if needs_all or mma.result in needed or mma in overwrites]
            if awaited:
                ops.append(_finish(running, awaited[-1] + 1))
            elif running and needed & self.carried_products and not any(isinstance(each, MmaWait) for each in ops):
                # This waits for nothing. Without it, ptxas takes the last iteration's accumulator for unfinished,
                # and waits for every running dot.
                ops.append(MmaWait(len(running)))
            if isinstance(op, Mma):
                running.append(op)
            ops += self.run_on(op) if isinstance(op, For) and op in self.running_on else [map_blocks(op, self.block)]
        return ops

    def continues(self, mma: Mma, value: Value, earlier: Mma) -> bool:
        """Whether `mma` may add to `value` while `earlier` is still making it."""
        return mma.tiled == earlier.tiled and mma.accumulator is value and self.use_counts[value] == 1

    def only_accumulates(self, loop: For) -> bool:
        """Whether nothing in the loop needs a result of its dots, or their operands' memory, before the next stage."""
        mmas = {op.result: op for op in loop.body if isinstance(op, Mma)}
        if not mmas or sum(isinstance(op, (Mma, For)) for op in walk(loop.body)) != len(mmas):
            return False
        stored = {op.view.buffer for op in walk(loop.body) if isinstance(op, StoreShared)}
        makers = mmas | {old: mmas[new] for old, new in zip(loop.carried, loop.yields, strict=True) if new in mmas}
        passed_on = {mma.accumulator for mma in mmas.values()} | set(loop.yields)
        for mma in mmas.values():
            start = mma.accumulator
            if not (start and start in makers and self.continues(mma, start, makers[start])):
                return False
            if self.use_counts[mma.result] != 1 or mma.result not in passed_on:
                return False
            if not all(isinstance(operand, View) and operand.buffer not in stored for operand in (mma.a, mma.b)):
                return False
        return all(step.pipeline.mainloop for step in _operand_steps(loop.body, mmas.values()))

    def run_on(self, loop: For) -> list[Op]:
        """Each iteration waits for the previous one's dots only, and then releases the stages that those held."""
        running: list[Mma] = []
        guarded, loop = loop, _unguarded(loop)
        ops = self.with_mma_waits(loop.body, running)
        steps = _operand_steps(ops, running)
        pipelines = [step.pipeline for step in steps]
        held, last_held = (tuple(Value(I32, name=f"{each.name}_held") for each in pipelines) for _ in range(2))
        builder = Builder(loop.location)
        none_held = tuple(builder.const(-1, I32) for _ in steps)
        body = _with_waits_and_releases(ops, released_late=pipelines)
        rewritten = replace(
            loop,
            body=(*body, MmaWait(len(running)), *_release_held(pipelines, held)),
            initial=loop.initial + none_held,
            carried=loop.carried + held,
            yields=loop.yields + tuple(step.stage for step in steps),
            results=loop.results + last_held,
        )
        products = {mma.result for mma in running}
        ready = tuple(result for result, new in zip(loop.results, loop.yields, strict=True) if new in products)
        last_wait = MmaWait(0, ready, frees=tuple(buffer for mma in running for buffer in mma.reads))
        if guard := _guard_of(guarded):
            rewritten = _guarded(rewritten, self.block(guarded.body[:-1]), guard)
        return [*builder.finish(), rewritten, last_wait, *_release_held(pipelines, last_held)]


def _guard_of(loop: For) -> If | None:
    """The `if` that ends the loop's body, if all of its dots are there and an iteration otherwise changes nothing."""
    guard = loop.body[-1] if loop.body else None
    if not isinstance(guard, If) or guard.otherwise or any(isinstance(op, (Mma, For)) for op in walk(loop.body[:-1])):
        return None
    hands_on = dict(zip(guard.results, guard.otherwise_yields, strict=True))
    is_own = all(buffer.pipeline in _advanced(guard) for op in guard.then if isinstance(op, Mma) for buffer in op.reads)
    return guard if is_own and tuple(map(hands_on.get, loop.yields)) == loop.carried else None


def _advanced(op: Op) -> set[Pipeline]:
    return {each.pipeline for each in walk([op]) if isinstance(each, Advance)}


def _unguarded(loop: For) -> For:
    """The loop as if its guard always held."""
    if guard := _guard_of(loop):
        taken = dict(zip(guard.results, guard.then_yields, strict=True))
        return replace(loop, body=guard.then, yields=tuple(taken[value] for value in loop.yields))
    return loop


def _guarded(loop: For, before: Block, guard: If) -> For:
    merged = tuple(replace(value) for value in loop.carried)
    branch = replace(guard, results=merged, then=loop.body, then_yields=loop.yields, otherwise_yields=loop.carried)
    return replace(loop, body=(*before, branch), yields=merged)


def _operand_steps(block: Iterable[Op], mmas: Iterable[Mma]) -> list[Advance]:
    pipelines = {buffer.pipeline for mma in mmas for buffer in mma.reads}
    return [op for op in block if isinstance(op, Advance) and op.pipeline in pipelines]


def _release_held(pipelines: list[Pipeline], stages: tuple[Value, ...]) -> Block:
    builder = Builder()
    for pipeline, stage in zip(pipelines, stages, strict=True):
        builder.emit(If((), builder.map("ge", stage, 0, name="holds"), (ConsumerRelease(pipeline, stage),)))
    return builder.finish()


def _stages_finished(ops: list[Op]) -> dict[Value, int]:
    """For the stages that dots read, the position of the wait for the last. The next stage may have come by then."""
    running, finished = list[Mma](), dict[Value, int]()
    for position, op in enumerate(ops):
        if isinstance(op, Mma):
            running.append(op)
        while isinstance(op, MmaWait) and len(running) > op.pending:
            finished |= dict.fromkeys(uses(running.pop(0)), position)
    return finished


def _with_waits_and_releases(ops: list[Op], released_late: Iterable[Pipeline] = ()) -> Block:
    touched = [{buffer.pipeline for each in walk([op]) for buffer in buffers_of(each)} for op in ops]
    advanced = [_advanced(op) for op in ops]
    finished = _stages_finished(ops)
    before: dict[int, list[Op]] = {}
    after: dict[int, list[Op]] = {}
    for position, op in enumerate(ops):
        if isinstance(op, Advance) and op.pipeline.has_barriers:
            following = range(position + 1, len(ops))
            end = next((n for n in following if op.pipeline in advanced[n]), len(ops))
            readers = [n for n in range(position, end) if op.pipeline in touched[n]] or [position + 1]
            fills = op.pipeline.producer == "warps" and isinstance(ops[readers[0]], (StoreShared, StoreTmem))
            wait, arrive = (ProducerAcquire, ProducerCommit) if fills else (ConsumerWait, ConsumerRelease)
            first = position + 1 if op.pipeline.awaited_first and not fills else readers[0]
            before.setdefault(first, []).append(wait(op.pipeline, *op.results))
            if op.pipeline not in released_late:
                after.setdefault(max(readers[-1], finished.get(op.stage, 0)), []).append(arrive(op.pipeline, op.stage))
    return tuple(new for n, op in enumerate(ops) for new in (*before.get(n, ()), op, *after.get(n, ())))
