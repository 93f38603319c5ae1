"""Runs a lowered program: the host's part, then each launch a cluster at a time, in a seeded random order."""

from __future__ import annotations

import itertools
import random
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.plan.verifier import hardware_problems
from tilec.backends.simulator import movement  # noqa: F401 (it registers handlers)
from tilec.backends.simulator.asynchronous import check_finished
from tilec.backends.simulator.block import check_exit, reallocate_registers
from tilec.backends.simulator.faults import DEADLOCK, ILLEGAL, UNFINISHED, Fault, fault
from tilec.backends.simulator.ordering import Clock
from tilec.backends.simulator.tcgen05 import check_freed
from tilec.backends.simulator.tensors import GlobalMemory
from tilec.backends.simulator.warp_group import Cluster, Steps, WarpGroup
from tilec.interpreter import check_host
from tilec.ir import Empty, Grid, Program, Tensor, Value
from tilec.ir.evaluate import evaluate_host, launches, read_arguments
from tilec.ir.functions import Number, fit, torch_dtype
from tilec.ir.walk import written


def simulate(
    program: Program,
    plans: Sequence[p.Plan],
    arguments: Sequence[Any],
    *,
    empty: Callable[..., torch.Tensor] = torch.empty,
    seed: int = 0,
) -> Any:
    """`program` and `plans` are from `plan_program`. The same seed gives the same interleaving."""
    check_host(program, arguments, {})
    inputs = read_arguments(program, arguments)
    host = _evaluated(program, inputs)
    tensors = {each: given for each, given in zip(program.parameters, arguments) if isinstance(each, Tensor)}
    for op in program.body:
        if isinstance(op, Empty) and op.reuses:
            tensors[op.tensor] = next(made for each, made in tensors.items() if each.name == op.reuses)
        elif isinstance(op, Empty):
            shape = tuple(host[size] for size in op.tensor.sizes)
            tensors[op.tensor] = empty(shape, dtype=torch_dtype(op.tensor.dtype), device=torch.device("cpu"))
            if op.fill:
                tensors[op.tensor].fill_(fit(host[op.fill], op.tensor.dtype))
    chance = random.Random(seed)
    with torch.no_grad(), torch.autocast("cpu", enabled=False):
        planned = dict(zip((op for op in program.body if isinstance(op, Grid)), plans, strict=True))
        for grid, host in launches(program, inputs, lambda _: 1):
            plan = planned[grid]
            for text, location in hardware_problems(plan):
                raise Fault(f"{ILLEGAL}: {text}", location)
            if all(host[each.start] < host[each.stop] for each in plan.grid.ranges):
                scalars = _evaluated(Program("", (), (), (), plan.host, None), host)
                reciprocals = [op for op in plan.host if isinstance(op, p.Reciprocal)]
                scalars |= {op.result: 2**62 // max(scalars[op.value], 1) + 1 for op in reciprocals}
                memory = GlobalMemory(tensors, set(written(plan.grid.body)))
                _launch(plan, {value: fit(number, value.dtype) for value, number in scalars.items()}, memory, chance)
    if isinstance(program.returns, tuple):
        return tuple(tensors[each] for each in program.returns)
    return tensors[program.returns] if program.returns else None


def _evaluated(program: Program, inputs: Mapping[Value, Number]) -> dict[Value, Number]:
    return evaluate_host(program, inputs, lambda _: 1)  # a lowered program asks for no tile's size


def _launch(plan: p.Plan, scalars: Mapping[Value, Any], memory: GlobalMemory, chance: random.Random) -> None:
    assert plan.blocks
    blocks = scalars[plan.blocks]
    count, spare = divmod(blocks, plan.cluster)
    if spare or count < 1:
        raise Fault(f"{ILLEGAL}: a launch of {blocks} blocks in clusters of {plan.cluster}")
    unlaunched = chance.sample(range(count), count)
    while unlaunched:
        cluster, first = Cluster(plan, memory, chance, blocks, unlaunched), unlaunched.pop() * plan.cluster
        for rank in range(plan.cluster):
            cluster.add_block(first + rank)
        for block, role in itertools.product(cluster.blocks, plan.roles):
            cluster.groups += [WarpGroup(block, role, copy, scalars) for copy in range(role.copies)]
        for group in cluster.groups:
            cluster.start(str(group), _life(group), lambda group=group: group.location)  # type: ignore[misc]
        _interleave(cluster)
        _check_exit(cluster)


def _life(group: WarpGroup) -> Steps:
    plan = group.cluster.plan
    yield from group.run(plan.prologue)
    yield from reallocate_registers(group)
    yield from group.run(group.role.body)
    yield from group.run(plan.epilogue)
    check_finished(group)


def _interleave(cluster: Cluster) -> None:
    tasks = cluster.tasks
    while tasks:
        ready = [task for task in tasks if task.pause.over()]
        if not ready:
            waits = "".join(f"\n  {task.name}, at line {task.where().line}, {task.pause.reason()}" for task in tasks)
            raise Fault(f"{DEADLOCK}: every role that is left waits{waits}", tasks[0].where())
        (task,) = cluster.chance.choices(ready, [task.pace for task in ready])
        try:
            task.pause = next(task.steps)
        except StopIteration:
            tasks.remove(task)
        except Fault as found:
            raise Fault(f"{found.message} ({task.name})", task.where()) from None


def _check_exit(cluster: Cluster) -> None:
    """What lands after its block has gone would overwrite another's memory."""
    for block in cluster.blocks:
        groups = [group for group in cluster.groups if group.block is block]
        known = _knowledge(groups)
        check_exit(groups)
        check_freed(block, known)
        for barrier, (moment, op) in block.incoming.items():
            if not known.knows(moment):
                what = "a commit" if isinstance(op, p.UmmaCommit) else "another block"
                raise fault(UNFINISHED, f"{what} may arrive on {barrier.name} after that block has gone", op.location)
        sharers = _knowledge([group for group in cluster.groups if group.block.shared is block.shared])
        for touch in block.shared.log.touches:
            if not touch.precedes(sharers):
                raise fault(UNFINISHED, f"nothing waits for {touch}", touch.op.location)


def _knowledge(groups: list[WarpGroup]) -> Clock:
    known = Clock()
    for group in groups:
        known.learn([*group.clock.items(), group.now])
    return known
