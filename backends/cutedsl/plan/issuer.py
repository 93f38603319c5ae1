"""Makes a warp that only issues dots out of a version of the compute role's body."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

from tilec.analysis.dataflow import Dataflow, read_after_write
from tilec.backends.cutedsl.plan.memory import Buffer, View
from tilec.backends.cutedsl.plan.operations import ClearShared, LoadShared, Mma
from tilec.backends.cutedsl.plan.pipelines import Advance, ConsumerWait, Pipeline, UmmaCommit
from tilec.backends.cutedsl.plan.rewriting import shared_pipelines_in, with_properties
from tilec.backends.cutedsl.plan.structure import Plan, Role
from tilec.backends.cutedsl.plan.tma import TmaLoad
from tilec.ir import Block, If, Op
from tilec.ir.walk import map_blocks, walk


def issuable_dots(plan: Plan) -> list[Mma]:
    """The dots that one thread issues, whose operands in shared memory TMA loads, and whose loops any warp can run."""
    body = plan.compute.body
    dataflow = Dataflow(body)
    loaded = {op.buffer for op in plan.ops if isinstance(op, TmaLoad)}
    tiles = [value for value in dataflow.inputs if value.shape]
    handed_over = [op.result for op in walk(body) if isinstance(op, LoadShared)]
    tied_to_compute = dataflow.dependents([*tiles, *handed_over, *read_after_write(body)])
    return [
        op
        for op in walk(body)
        if isinstance(op, Mma)
        and op.tiled.atom.issuer == "one thread"
        and all(each.buffer in loaded for each in (op.a, op.b) if isinstance(each, View))
        and tied_to_compute.isdisjoint(dataflow.control[op])
    ]


def contested_buffers(body: Block, moved: Collection[Mma]) -> set[Buffer]:
    """Those that may need clearing, which the issuer would do, and that the compute role would still read."""
    cleared = {op.view.buffer for op in walk(body) if isinstance(op, ClearShared)}
    return cleared.intersection(buffer for op in walk(body) if op not in moved for buffer in op.reads)


def clears(op: Op, buffers: Collection[Buffer]) -> bool:
    """`specialise_warps` gives each clearing a branch of its own."""
    first = op.then[0] if isinstance(op, If) and op.then else None
    return isinstance(first, ClearShared) and first.view.buffer in buffers


def with_issuer(plan: Plan, issuing: Block, issued: Collection[Op], remaining: Block) -> Plan:
    """Adds a role for the `issued` operations of `issuing`, and gives the compute role the `remaining` work."""
    operands, also_read = shared_pipelines_in(issued), shared_pipelines_in(remaining)

    def is_issuers(op: Op) -> bool:
        return op in issued or (isinstance(op, Advance) and op.pipeline in operands)

    def is_computes(op: Op) -> bool:
        return op.pipeline not in operands - also_read if isinstance(op, Advance) else op.has_effect

    name = "second_mma" if any(role.name == "mma" for role in plan.roles) else "mma"
    role = Role(name, 1, _with_waits_and_releases(Dataflow(issuing).slice(is_issuers), operands))
    plan = replace(plan, roles=(*plan.roles, role)).with_compute(Dataflow(remaining).slice(is_computes))
    released_by_umma = {
        each: replace(each, umma_consumer=True, consumer_warps=each.consumer_warps if each in also_read else 0)
        for each in operands
    }
    return with_properties(plan, released_by_umma)


def _with_waits_and_releases(block: Block, pipelines: set[Pipeline]) -> Block:
    """Waits for each stage of operands, and releases it after its last dot."""
    ops = [map_blocks(op, lambda inner: _with_waits_and_releases(inner, pipelines)) for op in block]
    for step in [op for op in ops if isinstance(op, Advance) and op.pipeline in pipelines]:
        first = ops.index(step) + 1
        readers = [n for n in range(first, len(ops)) if step.pipeline in shared_pipelines_in([ops[n]])]
        ops.insert(readers[-1] + 1 if readers else first, UmmaCommit(step.pipeline, step.stage))
        ops.insert(first, ConsumerWait(step.pipeline, *step.results))
    return tuple(ops)
