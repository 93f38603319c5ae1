"""A quick set of generated programs. `python -m tests.generated.run` runs as many as one likes."""

import itertools
from math import prod
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, given, settings

from tests.generated import trial
from tests.generated.large import RUNS, judge_large
from tests.generated.programs import programs
from tests.generated.trial import numbered, try_program
from tests.language.sources import module
from tests.triton.compiled import pipelined_ir
from tilec.backends import triton
from tilec.backends.triton import plan
from tilec.backends.triton.hazards import find_hazard
from tilec.harness.problems import example_call
from tilec.language import load_text
from tilec.passes import tilings
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise
from tilec.schedule import GridSchedule, Schedule
from tilec.variant import Target, describe

ON_GPU = [pytest.mark.gpu] * torch.cuda.is_available()


def check(source, backend, **options):
    result = try_program(source, backend, **options)
    assert not result.kind, f"{result.kind}\n{result.schedule}\n{result.detail}\n{source}"


@pytest.mark.parametrize("number", range(60, 100))
def test_the_shared_passes_keep_the_meaning(number):
    check(numbered(0, number), "interpreter")


# Hypothesis's examples change with the modules that are loaded, so the checks that compare numbers use plain seeds.
@settings(max_examples=30, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck))
@given(programs)
def test_any_program_is_accepted_and_printed_for_triton(source):
    (definition,) = load_text(source).values()
    call, _ = example_call(definition, definition.examples[0], {})
    variant = describe(call.program, call.arguments, Target())
    tiles = {tiling.name: tiling.fixed or 16 for tiling in tilings(call.program)}
    assert compile(triton.emit(variant, Schedule(tiles)), "emitted.py", "exec")


@pytest.mark.parametrize("number", range(30))
def test_the_simulated_plan_is_right(number):
    check(numbered(0, number), "simulator")


@pytest.mark.parametrize("number", [pytest.param(number, marks=ON_GPU) for number in range(30, 50)])
def test_triton_is_right(number):
    pytest.importorskip("triton")
    check(numbered(0, number), "triton")


@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize(
    "backend", ["simulator", pytest.param("triton", marks=ON_GPU), pytest.param("cutedsl", marks=pytest.mark.gpu)]
)
def test_extended_programs_are_right(backend, number):
    check(numbered(0, number, extended=True), backend)


@pytest.mark.parametrize("number", range(4))
@pytest.mark.parametrize("backend", ["simulator", pytest.param("triton", marks=ON_GPU)])
def test_eight_bit_programs_are_right(backend, number):
    check(numbered(1, number, ("e4m3", "e5m2")[number % 2]), backend)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(12))
def test_cutedsl_is_right(number):
    check(numbered(0, number), "cutedsl")


@pytest.mark.parametrize("number", range(50, 58))
@pytest.mark.parametrize(("backend", "package"), [("cutedsl", "cutlass"), ("triton", "triton")])
def test_it_compiles(backend, package, number):
    pytest.importorskip(package)
    check(numbered(0, number), backend, compile_only=True)


@pytest.mark.parametrize("number", [1, 2, 3])
def test_the_default_fits_where_triton_takes_more_shared_memory_than_is_estimated(number):
    pytest.importorskip("triton")
    source = (Path(__file__).parent / "found" / f"shared_memory_{number}.tile").read_text()
    check(source, "triton", compile_only=True, arch="sm_90a", pinned="")


def test_large_programs_fill_a_gpu_and_would_race_in_tritons_pipeliner(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setattr(plan, "protect_operands", lambda body, pipeliner: body)

    def races(number):
        (definition,) = load_text(numbered(21, number, large=True)).values()
        call, _ = example_call(definition, definition.examples[0], {})
        variant = describe(call.program, call.arguments, Target())
        assert prod(size for name, size in call.sizes.items() if name != "count") > 2**18
        tiles = {tiling.name: tiling.fixed or 64 for tiling in tilings(call.program)}
        return find_hazard(pipelined_ir(variant, Schedule(tiles, (GridSchedule(stages=3),))))

    assert any(map(races, range(9, 40)))


@pytest.mark.parametrize(("wrong_runs", "fault"), [((), ""), (range(RUNS), "the error in"), ((2,), "two runs differ")])
def test_the_judge_of_large_programs_notices_errors_and_races(wrong_runs, fault):
    body = "for m in tc.grid(tc.tiles(M)):\n    y[m] = x[m] * 2.0"
    source = module(body, "x: tc.Tensor[M], y: tc.Tensor[M]").replace("@tc.kernel", "@tc.kernel\n@tc.example(M=999)")
    (definition,) = load_text(source).values()
    _, problem = example_call(definition, definition.examples[0], {})
    runs = itertools.count()

    def run(x, y, empty):
        y.copy_(x * (2.1 if next(runs) in wrong_runs else 2.0))

    verdict = judge_large(problem, run, {"m": 16}, torch.device("cpu"))
    assert verdict.fault.startswith(fault) and verdict.compared == (not fault)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
def test_large_programs_are_right(backend, number):
    check(numbered(21, number, large=True), backend, large=True)


def test_a_program_depends_only_on_its_number():
    assert numbered(3, 7) == numbered(3, 7) != numbered(3, 8)


def test_the_programs_notice_tiles_of_the_wrong_size(monkeypatch):
    def lower(variant, schedule):
        return simplify(specialise(variant.program, {name: size + 1 for name, size in schedule.tiles.items()}))

    monkeypatch.setattr(trial, "lower", lower)
    assert any(try_program(numbered(0, number), "interpreter").kind == "wrong values" for number in range(20))


@pytest.mark.parametrize("number", [*range(22, 32), 45])
def test_the_derived_gradient_is_autograds(number):
    check(numbered(0, number), "interpreter", backward=True)


@pytest.mark.gpu
@pytest.mark.parametrize("number", range(6))
@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
def test_the_derived_backward_is_right(backend, number):
    check(numbered(0, number), backend, backward=True)
