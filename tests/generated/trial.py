"""One generated program on one backend, under a random schedule."""

import re
import time
import traceback
from dataclasses import dataclass, replace
from random import Random

import torch

from tests.generated.extended import write_extended_program
from tests.generated.gradients import derivation_verdict, without_side_effects
from tests.generated.large import judge_large, write_large_program
from tests.generated.programs import write_program
from tilec.autodiff import NotDifferentiable
from tilec.backends.cutedsl.plan.lookahead import stateless_dots
from tilec.errors import ScheduleError, TilecError
from tilec.harness.gradients import backward_problem
from tilec.harness.judge import judge
from tilec.harness.problems import example_call
from tilec.interpreter import interpret
from tilec.ir import F32, Dot, Grid
from tilec.ir.verify import Checks
from tilec.ir.walk import walk
from tilec.language import load_text
from tilec.passes import lower, tilings
from tilec.runtime.devices import backend_module, default_device, target_named
from tilec.schedule import GridSchedule, Schedule, format_schedule, parse_schedule
from tilec.variant import describe

Checks.after_every_pass = True  # also in the child processes, which do not read conftest.py

TILES = (64, 64, 64, 128, 128, 32, 32, 16, 48, 96)
SHARED = {"warps": (4, 4, 8), "stages": (2, 3, 4, 1, 0), "persistent": (True,), "group": (2, 3), "split": (2, 3)}
SHARED |= {"blocks": (1, 2), "overlap_launch": (False,), "lean": (True,)}
PLANNED = SHARED | {"cluster": (2, 2, 4), "pingpong": (True,)}
OPTIONS = {"interpreter": {"split": (2, 3)}, "triton": SHARED, "cutedsl": PLANNED, "simulator": PLANNED}
PINNED_ATTEMPTS = 3


@dataclass
class Result:
    kind: str = ""  # of fault, in words that are the same for faults of one cause; empty if there is none
    detail: str = ""
    schedule: str = ""
    compared: bool = False
    refusals: int = 0  # of random schedules, which is no fault
    refused: str = ""  # why no gradient is derived, which is no fault
    seconds: float = 0.0


def numbered(seed, number, dtype=None, empty=False, large=False, extended=False):
    if extended:
        return write_extended_program(Random(f"{seed}/extended/{number}"), dtype)
    if large:
        return write_large_program(Random(f"{seed}/large/{number}"), dtype)
    return write_program(Random(f"{seed}/{number}"), dtype, empty)


def random_schedule(random, program, backend, large=False):
    free = [tiling.name for tiling in tilings(program) if tiling.fixed is None]
    # Products of f32 are unrolled, and take seconds to compile on large tiles.
    sizes = [size for size in TILES if size <= 64] if _has_f32_dots(program) else TILES
    # On the smallest tiles, a long loop would take the reference too many iterations.
    sizes = [size for size in sizes if size >= 32] if large else sizes
    tiles = {name: random.choice(sizes) for name in free if backend == "interpreter" or random.random() < 0.8}
    grids = [
        {name: random.choice(values) for name, values in OPTIONS[backend].items() if random.random() < 0.3}
        for op in program.body
        if isinstance(op, Grid)
    ]
    for options, grid in zip(grids, (op for op in program.body if isinstance(op, Grid)), strict=True):
        if OPTIONS[backend] is PLANNED and stateless_dots(grid.body) and random.random() < 0.7:
            options["lookahead"] = True
    return Schedule(tiles, tuple(GridSchedule(**options) for options in grids))


def _has_f32_dots(program):
    return any(isinstance(op, Dot) and op.a.dtype == F32 for op in walk(program.body))


def try_program(source, backend, *, compile_only=False, arch=None, pinned=None, large=False, backward=False):
    """The random choices follow from the source. A pinned schedule may be refused, but not the cost model's.

    With `backward`, the backend runs the derived gradient, and the interpreter also compares that with autograd's.
    """
    random, result, started = Random(source), Result(), time.monotonic()
    try:
        definition = load_text(source, "generated.tile")["kernel"]
        _, problem = example_call(definition, definition.examples[0], {})
        if backward:
            problem = without_side_effects(problem)
            if backend == "interpreter" and (verdict := derivation_verdict(problem, random)).fault:
                return Result("wrong gradient", verdict.fault)
            problem = backward_problem(problem)
        program = problem.program
        target = target_named(arch)
        if not large:
            # With few multiprocessors, small problems get large tiles and persistent blocks run many iterations.
            target = replace(target, multiprocessors=random.choice((4, 4, 8, target.multiprocessors)))
        variant = describe(program, problem.meta_arguments(), target)
        attempts = PINNED_ATTEMPTS if backend == "interpreter" or random.random() < 0.65 else 0
        schedules = [random_schedule(random, program, backend, large) for _ in range(attempts)]
        if backend == "interpreter":
            schedules.append(Schedule(schedules[0].tiles))
        else:
            schedules.append(Schedule())
        if pinned is not None:
            schedules = [parse_schedule(pinned, sum(isinstance(op, Grid) for op in program.body))]
        for schedule in schedules:
            try:
                _run(problem, variant, schedule, backend, compile_only, large, result)
                break
            except ScheduleError:
                if schedule is schedules[-1]:
                    raise
                result.refusals += 1
    except NotDifferentiable as error:
        result.refused = error.message
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        message = error.message if isinstance(error, TilecError) else str(error).strip().rpartition("\n")[2]
        result.kind = f"{type(error).__name__} in {place.name}: {re.sub(r'[0-9]+', '#', message)[:120]}"
        result.detail = "".join(traceback.format_exception(error))[-3000:]
    result.seconds = round(time.monotonic() - started, 2)
    return result


def _run(problem, variant, schedule, backend, compile_only, large, result):
    module = None if backend == "interpreter" else backend_module(backend)
    result.schedule = format_schedule(schedule)
    if module:
        schedule = module.choose_schedule(variant, problem.sizes, schedule)
        result.schedule = format_schedule(schedule)
    if module and compile_only:
        module.binaries(variant, schedule)
        return
    if module:
        run = module.load(variant, schedule)
    else:
        lowered = lower(variant, schedule)  # so that the shared passes are on trial

        def run(*arguments, empty):
            return interpret(lowered, arguments, {}, empty=empty)

    device = default_device() if backend in ("triton", "cutedsl") else torch.device("cpu")
    verdict = (judge_large if large else judge)(replace(problem, tiles=schedule.tiles), run, schedule.tiles, device)
    result.compared, result.detail = verdict.compared, verdict.fault
    if verdict.fault:
        kinds = ("never written", "two runs differ", "wrote outside", "only reads")
        result.kind = next((kind for kind in kinds if kind in verdict.fault), "wrong values")
