"""Plans of small kernels, and ways to damage them."""

from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path

import pytest
import torch

from tilec.backends import simulator
from tilec.backends.cutedsl.build import load_module
from tilec.backends.cutedsl.emit.module import emit_module
from tilec.backends.cutedsl.plan.rewriting import with_properties
from tilec.harness.judge import judge
from tilec.harness.problems import Problem, example_call
from tilec.ir import Program
from tilec.ir.walk import expand, walk
from tilec.language import load_text
from tilec.runtime.devices import default_device
from tilec.runtime.launchers import read_schedule
from tilec.schedule import Schedule
from tilec.variant import Target, describe

ROOT = Path(__file__).parents[2]
ON_BOTH = pytest.mark.parametrize("on_gpu", [False, pytest.param(True, marks=pytest.mark.gpu)])  # for `Planned.check`
SAMPLES = """\
import tilec as tc

M, N, K, D = tc.dims("M N K D")


@tc.kernel
@tc.example(M=520, N=264, K=328, dtype=tc.bf16)
def product(a: tc.Tensor[M, K], b: tc.Tensor[K, N]):
    out = tc.empty([M, N], a.dtype)
    for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
        acc = tc.zeros([m, n])
        for k in tc.tiles(K):
            acc += a[m, k] @ b[k, n]
        out[m, n] = acc
    return out


@tc.kernel
@tc.example(M=136, N=264, D=64, dtype=tc.bf16)
def chained(q: tc.Tensor[M, D], k: tc.Tensor[N, D], v: tc.Tensor[N, D]):
    out = tc.empty([M, D], q.dtype)
    for m in tc.grid(tc.tiles(M)):
        acc = tc.zeros([m, D])
        for n in tc.tiles(N):
            weights = tc.tanh(q[m, :] @ k[n, :].T).to(q.dtype)
            acc = acc * 0.5 + weights @ (v[n, :] * 2.0).to(q.dtype)
        out[m, :] = acc
    return out


@tc.kernel
@tc.example(M=3, D=512, dtype=tc.f32)
def shifted(x: tc.Tensor[M, D]):
    out = tc.empty([M, D], x.dtype)
    for row in tc.grid(M):
        x[row, :] = x[row, :] * 2.0
        for d in tc.tiles(D, size=512):
            out[row, d] = x[row, d + 1]
    return out
"""


@cache
def kernels_of(file):
    return load_text((ROOT / file).read_text() if file else SAMPLES, file or "samples.tile")


@dataclass(frozen=True)
class Planned:
    problem: Problem
    program: Program
    plans: list
    schedule: Schedule

    @property
    def tiles(self):
        return self.schedule.tiles

    @property
    def source(self):
        return emit_module(self.plans[0].variant, self.schedule, self.program, self.plans)

    def ops(self, kind, role=None):
        roles = [each for plan in self.plans for each in plan.roles if role in (None, each.name)]
        return [op for each in roles for op in walk(each.body) if isinstance(op, kind)]

    @property
    def roles(self):
        return [role.name for role in self.plans[-1].roles]

    def check(self, seed=0, on_gpu=False):
        def run(*arguments, empty):
            return simulator.simulate(self.program, self.plans, arguments, empty=empty, seed=seed)

        run, device = (load_module(self.source), default_device()) if on_gpu else (run, torch.device("cpu"))
        verdict = judge(replace(self.problem, tiles=self.tiles), run, self.tiles, device)
        assert not verdict.fault, verdict.fault

    def fault(self, seed=0):
        with pytest.raises(simulator.Fault) as caught:
            self.check(seed)
        return caught.value

    def changed(self, role, kind, change, where=lambda op: True):
        """`change(op)` gives the operations that take the place of each `kind` in the role."""
        assert any(map(where, self.ops(kind, role))), "there is nothing to damage"

        def rule(op):
            return change(op) if isinstance(op, kind) and where(op) else [op]

        def roles(plan):
            return tuple(replace(r, body=expand(r.body, rule)) if r.name == role else r for r in plan.roles)

        return replace(self, plans=[replace(plan, roles=roles(plan)) for plan in self.plans])

    def without(self, role, kind, where=lambda op: True):
        return self.changed(role, kind, lambda op: [], where)

    def setting(self, role, kind, where=lambda op: True, **fields):
        return self.changed(role, kind, lambda op: [replace(op, **fields)], where)

    def with_fields(self, **fields):
        return replace(self, plans=[replace(plan, **fields) for plan in self.plans])

    def with_memory(self, **fields):
        return self.with_fields(shared=replace(self.plans[0].memory, **fields))

    def with_pipeline(self, name, **fields):
        (plan,) = self.plans
        (old,) = [each for each in plan.pipelines if each.name == name]
        return replace(self, plans=[with_properties(plan, {old: replace(old, **fields)})])


@cache
def planned(name, schedule, arch="sm_90a", file=None, example=0, **sizes):
    definition = kernels_of(file)[name]
    call, problem = example_call(definition, definition.examples[example], sizes)
    variant = describe(call.program, call.arguments, Target(arch, simulator.MULTIPROCESSORS))
    chosen = simulator.choose_schedule(variant, call.sizes, read_schedule(call.program, schedule))
    return Planned(problem, *simulator.plan_program(variant, chosen), chosen)


def source_of(fault):
    return fault.location.text.strip()
