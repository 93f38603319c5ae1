"""The planner's frame: its verifiers, its printer, and the direction of imports."""

import ast
from dataclasses import replace
from graphlib import TopologicalSorter

import pytest

from tests.simulator.plans import ROOT, planned
from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl import planner
from tilec.backends.cutedsl.plan.verifier import plan_problems
from tilec.cli import main
from tilec.ir import F32, I32, Dot, Map, Store, Value
from tilec.ir.verify import InvalidIR, program_problems
from tilec.ir.walk import expand, walk

SCHEDULE = "m=128 n=128 k=64 warps=4 cluster=1 split=1"
MATMUL = ["compile", str(ROOT / "kernels/matmul.tile"), "--kernel", "matmul", "--emit", "plan"]


def first_problem(plans):
    return next(plan_problems(plans.plans[0], finished=True))[0]


@pytest.mark.parametrize(
    ("kind", "change", "problem"),
    [
        (Dot, lambda op: [replace(op, a=op.b, b=op.a)], "the summed axes match"),
        (Dot, lambda op: [op, op], "defines %acc again"),
        (Dot, lambda op: [], "uses %acc, which is not defined there"),
        (Store, lambda op: [replace(op, indices=op.indices[:1])], "each axis of the tensor has one index"),
        (Map, lambda op: [replace(op, function="add")], "`add` has the dtypes of its type rule"),
    ],
)
def test_the_tile_irs_verifier_names_the_broken_rule(kind, change, problem):
    program = planned("product", SCHEDULE).program
    assert not list(program_problems(program))
    damaged = replace(program, body=expand(program.body, lambda op: change(op) if isinstance(op, kind) else [op]))
    assert any(problem in text for text, _ in program_problems(damaged))


def test_the_plans_verifier_names_the_broken_rule():
    plans = planned("product", SCHEDULE)
    assert not list(plan_problems(plans.plans[0], finished=True))
    assert "which is not defined there" in first_problem(plans.without("compute", p.Advance))
    assert "which the plan does not list" in first_problem(plans.with_fields(pipelines=()))
    stray = Map(Value(F32), "add", (Value(I32), Value(I32)))
    assert "not defined there" in first_problem(plans.with_fields(epilogue=(stray,)))
    assert "start 0 times" in first_problem(plans.without("loader", p.LaunchDependents))


def test_a_load_by_vectors_must_stay_inside_its_buffer():
    plans = planned("delta_step", "warps=8", file="kernels/mixer_decode.tile")
    widened = plans.changed("compute", p.LoadShared, lambda op: [replace(op, transfer=p.Transfer(4))])
    assert "reaches beyond its buffer" in first_problem(widened)


def test_a_pass_that_breaks_a_plan_is_named(monkeypatch):
    def forgetful(plan):
        return replace(plan, pipelines=())

    at = planner.PASS_NAMES.index("schedule")
    monkeypatch.setattr(planner, "PASSES", (*planner.PASSES[:at], forgetful, *planner.PASSES[at:]))
    plans = planned("product", SCHEDULE)
    with pytest.raises(InvalidIR, match="after `forgetful`: Advance uses the pipeline a_b"):
        planner.plan_program(plans.plans[0].variant, plans.schedule)


@pytest.mark.parametrize("arch", ["sm_90a", "sm_100a"])
def test_a_plan_prints_after_every_pass(arch, capsys):
    printed = {}
    for name in planner.PASS_NAMES:
        assert main([*MATMUL, "--arch", arch, "--after", name]) == 0
        printed[name] = capsys.readouterr().out
    assert "= load a[" in printed["pad"] and "= async_load a[" in printed["async_copies"]
    assert "role loader" in printed["specialise_warps"] and "role loader" not in printed["tile_scheduler"]
    assert ("role mma" in printed["mma_warp"]) == (arch == "sm_100a")
    assert not any(" object at 0x" in text for text in printed.values())
    assert main([*MATMUL, "--arch", arch]) == 0 and capsys.readouterr().out == printed["simplify"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--after", "roles"], "no pass called 'roles'"),
        (["--backend", "triton"], "only the cutedsl backend has plans"),
        (["--emit", "ptx", "--after", "pad"], "--after goes with --emit plan"),
    ],
)
def test_what_cannot_be_printed_is_refused(options, message, capsys):
    assert main([*MATMUL, *options]) == 1
    assert message in capsys.readouterr().err


def test_a_finished_plan_has_no_trivial_arithmetic():
    for plan in planned("mamba2", "", file="kernels/mamba2.tile").plans:
        ops = [*plan.host, *walk(plan.prologue), *plan.ops]
        numbers = {op.result: op.value for op in ops if hasattr(op, "value") and hasattr(op, "result")}
        neutral = {"add": 0, "mul": 1, "and": True}
        maps = [op for op in ops if isinstance(op, Map) and op.function in neutral]
        trivial = [op for op in maps if any(repr(numbers.get(x)) == repr(neutral[op.function]) for x in op.operands)]
        assert maps and not trivial


def test_modules_import_each_other_in_one_direction():
    def name_of(path):
        parts = path.relative_to(ROOT).with_suffix("").parts
        return ".".join(parts if parts[0] == "tilec" else ("tilec", *parts)).removesuffix(".__init__")

    files = {name_of(path): path for folder in ("tilec", "backends") for path in (ROOT / folder).rglob("*.py")}
    imports = {}
    for name, path in files.items():
        statements = [node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ImportFrom)]
        named = [(node.module, f"{node.module}.{alias.name}") for node in statements for alias in node.names]
        imports[name] = {inner if inner in files else module for module, inner in named} & files.keys() - {name}
    TopologicalSorter(imports).prepare()

    layers = ["tilec.ir", "tilec.analysis", "tilec.passes"]
    layers += [f"tilec.backends.cutedsl.{each}" for each in ("targets", "plan", "passes", "planner", "tuning")]

    def layer(name):
        return next((n for n, each in enumerate(layers) if f"{name}.".startswith(f"{each}.")), None)

    upwards = [(a, b) for a in imports for b in imports[a] if None not in (layer(a), layer(b)) and layer(b) > layer(a)]
    assert upwards == []
