"""Staggers a role's warpgroups, so that one's arithmetic runs under another's dots, as in FlashAttention-3.

    for n:                                  for n:
        s = mma q, k;  acc = mma p, v   ->      take a turn;  s = mma q, k;  acc = mma p, v;  pass it on
        wait for s;  p = softmax(s)             wait for s;  p = softmax(s)

Left alone, the warpgroups share the tensor cores, finish together, and then all leave them idle. It is done for the
loops that `delay_dots` has rotated round an earlier dot, unless their warpgroups meet at a barrier anyway, or
the dots take so much longer than the arithmetic that one warpgroup's own already cover it.
"""

from __future__ import annotations

from dataclasses import replace

from tilec.backends.cutedsl.plan import AcrossWarps, Advance, ConsumerWait, Mma, MmaWait, Plan, Sync, Turn
from tilec.backends.cutedsl.plan.dots import instruction_operands
from tilec.backends.cutedsl.plan.operations import is_scalar_arithmetic
from tilec.ir import Block, For, Op
from tilec.ir.walk import expand, walk

MOST_PRODUCTS = 256  # multiply-adds for each computed element, which take the tensor cores twice as long as its exp


def take_turns(plan: Plan) -> Plan:
    warpgroups, spare_warps = divmod(plan.compute.warps, 4)
    if warpgroups < 2 or spare_warps or plan.compute.copies > 1 or plan.resident > 1:
        return plan
    barrier = max((role.barrier or 0) + role.copies for role in plan.roles)

    def rewrite(op: Op) -> Block:
        return (_in_turns(op, barrier) if isinstance(op, For) else op,)

    body = expand(plan.compute.body, rewrite)
    if not any(isinstance(op, Turn) for op in walk(body)):
        return plan
    return plan.with_compute((Turn("open", barrier), *body, Turn("close", barrier)))


def _in_turns(loop: For, barrier: int) -> For:
    body = loop.body
    dots = [n for n, op in enumerate(body) if isinstance(op, Mma)]
    if len(dots) < 2 or any(isinstance(op, (Sync, AcrossWarps)) for op in walk(body)):
        return loop
    before, batch, after = body[: dots[0]], body[dots[0] : dots[-1] + 1], body[dots[-1] + 1 :]
    issuing = [op for op in batch if isinstance(op, Mma) or (isinstance(op, MmaWait) and not op.frees)]
    last, others = batch[-1], [op for op in batch if op not in issuing]
    is_delayed = isinstance(last, Mma) and not set(loop.carried).isdisjoint((last.a, last.b))
    if not is_delayed or not all(isinstance(op, (Advance, ConsumerWait)) or is_scalar_arithmetic(op) for op in others):
        return loop
    assert isinstance(last, Mma)
    if sum(_products(op) for op in batch if isinstance(op, Mma)) > MOST_PRODUCTS * last.tiled.rows * _depth(last):
        return loop
    turn = (Turn("take", barrier), *issuing, Turn("pass", barrier))
    return replace(loop, body=(*before, *others, *turn, *after))


def _depth(dot: Mma) -> int:
    _, b = instruction_operands(dot)
    return b.buffer.extents[b.dims[0]]


def _products(dot: Mma) -> int:
    return dot.tiled.rows * dot.tiled.columns * _depth(dot)
