"""A quick set of generated programs. `python -m tests.generated.run` runs as many as one likes."""

import pytest
import torch
from hypothesis import HealthCheck, given, settings

from tests.generated import trial
from tests.generated.programs import programs
from tests.generated.trial import numbered, try_program
from tilec.backends import triton
from tilec.harness.problems import example_call
from tilec.language import load_text
from tilec.passes import tilings
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise
from tilec.schedule import Schedule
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


@pytest.mark.parametrize("number", [281, 332, 409])
def test_the_default_fits_where_triton_takes_more_shared_memory_than_is_estimated(number):
    pytest.importorskip("triton")
    check(numbered(21, number), "triton", compile_only=True, arch="sm_90a", pinned="")


def test_a_program_depends_only_on_its_number():
    assert numbered(3, 7) == numbered(3, 7) != numbered(3, 8)


def test_the_programs_notice_tiles_of_the_wrong_size(monkeypatch):
    def lower(variant, schedule):
        return simplify(specialise(variant.program, {name: size + 1 for name, size in schedule.tiles.items()}))

    monkeypatch.setattr(trial, "lower", lower)
    assert any(try_program(numbered(0, number), "interpreter").kind == "wrong values" for number in range(20))
