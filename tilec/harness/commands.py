"""What each command of the command line does. Each returns its exit status."""

from __future__ import annotations

import ast
import re
import sys
import traceback
from argparse import Namespace
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

import tilec
from tilec import cache
from tilec.backends.cutedsl.plan.printer import print_plans
from tilec.backends.cutedsl.planner import plan_program
from tilec.backends.summary import format_replaced, format_summaries
from tilec.errors import ArgumentError, CompileError, TilecError
from tilec.export.writer import export
from tilec.harness import report, startup, tune, verify
from tilec.harness.bench import Case, Report, bench
from tilec.harness.bundle import bundle
from tilec.harness.example_cases import example_cases
from tilec.harness.gradients import BackwardProblem, backward_call, memory_report
from tilec.harness.jobs import case_jobs, problem_job
from tilec.harness.problems import Problem, example_call, examples_of
from tilec.harness.terminal import console, print_verification, progress, showing_outcomes
from tilec.ir import Dot
from tilec.ir.printer import print_program
from tilec.ir.walk import walk
from tilec.language import Definition, Example
from tilec.passes import lower
from tilec.runtime.arguments import Call
from tilec.runtime.devices import (
    UNPROVEN,
    automatic_backend,
    backend_module,
    default_device,
    fastest_backend,
    record_verdict,
    target_named,
)
from tilec.runtime.kernel import load
from tilec.runtime.launchers import plan
from tilec.runtime.selection import named_backend
from tilec.schedule import Schedule, format_schedule
from tilec.variant import Backend, Variant

_SOURCES = (".tile", ".py")
_STARTUP = "startup"  # a workload with a table of its own


def run_compile(options: Namespace) -> int:
    if options.after and options.emit != "plan":
        raise TilecError("--after goes with --emit plan")
    if options.emit == "plan":
        if options.backend == "triton":
            raise TilecError("only the cutedsl backend has plans", hint="use --emit ir, or `tilec explain`")
        options.backend = "cutedsl"
    # The IR and plans are for finding faults, so they must print even if the code cannot be compiled.
    backend, calls = _plans(options, _calls(options), assembles=options.emit not in ("ir", "plan"))
    plans = {name: (variant, schedule) for name, (variant, schedule, _) in calls.items()}
    if options.emit in ("source", "ir", "plan"):
        if options.emit == "source":
            text = bundle({name: backend.emit(*each) for name, each in plans.items()})
        elif options.emit == "plan":
            text = "\n".join(print_plans(*plan_program(*each, options.after)) for each in plans.values())
        else:
            text = "\n".join(print_program(lower(*each)).rstrip() + "\n" for each in plans.values())
        if options.output is None:
            sys.stdout.write(text)
        else:
            _write(options.output, text.encode())
        return 0
    if options.output is None and options.emit == "cubin":
        raise TilecError("--emit cubin needs a folder to write to", hint="add -o FOLDER")
    for variant, schedule in plans.values():
        suffixes = {"ptx": "amdgcn", "cubin": "hsaco"} if variant.target.arch.startswith("gfx") else {}
        for binary in backend.binaries(variant, schedule):
            if options.output is None:
                print(binary.assembly)
                continue
            path = options.output / f"{binary.name}.{suffixes.get(options.emit, options.emit)}"
            _write(path, binary.code if options.emit == "cubin" else binary.assembly.encode())
            print(path)
    return 0


def run_export(options: Namespace) -> int:
    definitions = _definitions(options.files, options.kernel)
    for name, count in Counter(each.name for each in definitions).items():
        if count > 1:
            raise TilecError(f"{count} kernels are called {name}", hint="export them to separate folders")
    changes, target = _changes(options.set, definitions), target_named(options.arch)
    calls = [example_call(each, example, changes)[0] for each, example in _examples(definitions, options.example)]
    export(calls, target, options.output, options.schedule)
    print(
        f"{options.output}: {len(calls)} variants of {', '.join(each.name for each in definitions)} for {target.arch}"
    )
    return 0


def run_explain(options: Namespace) -> int:
    calls = _calls(options)
    backend, plans = _plans(options, calls, assembles=True)
    _, firsts = _plans(options, calls, assembles=False)
    for (_, problem), (name, (variant, schedule, sizes)) in zip(calls, plans.items(), strict=True):
        print(f"{name} for {variant.target.arch}, with --schedule '{format_schedule(schedule)}'\n")
        if isinstance(problem, BackwardProblem):
            print(memory_report(problem, schedule.tiles) + "\n")
        print(format_summaries(backend.summarise(variant, schedule, sizes)))
        if (first := firsts[name][1]) != schedule:
            print(format_replaced(first, backend.summarise(variant, first, sizes)))
    for variant, schedule, _ in plans.values():
        print(backend.explain(variant, schedule).rstrip() + "\n")
    return 0


def run_verify(options: Namespace) -> int:
    definitions = _definitions(options.files, options.kernel)
    with showing_outcomes() as on_outcome:
        result = verify.verify(
            definitions,
            options.backend or verify.ORDER,
            schedule=options.schedule,
            changes=_changes(options.set, definitions),
            small=options.small,
            gradients="backends" if options.backward else "derivation",
            arch=options.arch,
            jobs=options.jobs,
            limit=options.timeout,
            on_outcome=on_outcome,
        )
    print_verification(result)
    _record_default(result, definitions, full=options.jobs != 0 and not (options.set or options.schedule))
    return 0 if result.passed and not (options.backend and result.not_run) else 1


def _record_default(result: verify.Verification, definitions: Sequence[Definition], full: bool) -> None:
    """On an unproven architecture, a full pass with a dot in it makes CuTe DSL the default, and a fault undoes that."""
    arch = target_named(None).arch
    verdicts = [each.verdict for each in result.outcomes if each.backend == "cutedsl"]
    if arch not in UNPROVEN or not verdicts:
        return
    if any(each.verdict.fault for each in result.race_checks):
        return  # a kernel that races says nothing about the backend
    programs = [example_call(each, example, {})[0].program for each, example in _examples(definitions, None)]
    has_dot = any(isinstance(op, Dot) for program in programs for op in walk(program.body))
    passed = not any(verdict.fault for verdict in verdicts)
    all_compared = not result.vacuous and not any(verdict.skipped for verdict in verdicts)
    if not passed or (full and has_dot and all_compared):
        record_verdict(arch, passed)
        print(f"{'CuTe DSL' if passed else 'Triton'} is now the default on {arch}")


def run_tune(options: Namespace) -> int:
    device = default_device()
    backend = options.backend or named_backend() or automatic_backend(device)
    files = [Path(name) for name in options.names if name.endswith(_SOURCES)]
    definitions = _definitions(files, options.kernel) if files else []
    cases = [case for name in options.names if not name.endswith(_SOURCES) for case in _cases([name], options.backward)]
    changes = _changes(options.set, definitions)
    tune.require_gpu(backend, device)
    examples = _examples(definitions, options.example)
    jobs = [
        problem_job(*_call(each, example, changes, options.backward), backend, device) for each, example in examples
    ]
    jobs += [
        job for case in cases for job in case_jobs(case, backend, device) if options.kernel in (None, job.place.kernel)
    ]
    torch.cuda.empty_cache()
    if not jobs:
        raise TilecError(f"these cases call no kernel{f' named {options.kernel}' if options.kernel else ''}")
    settings = tune.Settings(
        options.candidates, tuple(options.schedule), options.seconds, options.output, options.jobs, options.timeout
    )
    outcomes = []
    with progress("compiling, checking and timing") as show:
        for job, outcome in tune.search(jobs, settings, show):
            outcomes.append((job, outcome))
            print(report.tuning_summary(job, outcome, shown=8 if len(jobs) < 4 else 0), flush=True)
            if options.json:  # each time, in case the run is cut short
                report.write_tunings(outcomes, options.json)
    for path in dict.fromkeys(outcome.path for _, outcome in outcomes if isinstance(outcome, tune.Tuning)):
        print(f"stored in {path}")
    return int(not all(isinstance(outcome, tune.Tuning) for _, outcome in outcomes))


def run_bench(options: Namespace) -> int:
    if options.read:
        result = report.read_json(options.read)
    else:
        starts = _STARTUP in options.names or not options.names
        cases = _cases([name for name in options.names or _workloads() if name != _STARTUP], options.backward)
        if options.schedule:
            cases = [case.with_schedules([text or None for text in options.schedule]) for case in cases]
        if options.list:
            print("\n".join([f"{case.workload}: {case.name}" for case in cases] + [_STARTUP] * starts))
            return 0
        if options.plot:
            report.require_plotting()
        result = _measured(cases, starts, options)
    report.print_report(result, console())
    if options.json:
        report.write_json(result, options.json)
    if options.plot:
        report.write_plot(result, options.plot)
    return int(any(entry.problem for each in result.results for entry in each.entries if entry.ours))


def _measured(cases: Sequence[Case], starts: bool, options: Namespace) -> Report:
    def on_progress(so_far: Report) -> None:
        print(report.progress_line(so_far.results[-1]), file=sys.stderr, flush=True)
        if options.json:  # each time, in case the run is cut short
            report.write_json(so_far, options.json)

    backends = options.backend or [named_backend() or automatic_backend(default_device())]
    result = bench(
        cases,
        backends,
        peers=None if options.peers is None else options.peers.split(","),
        seconds=options.seconds,
        jobs=options.jobs,
        limit=options.timeout,
        on_progress=on_progress,
    )
    if not starts:
        return result
    from tilec.kernels.benchmarks.startup import sweeps

    found = [startup.measure(sweeps(), backend, options.jobs, options.timeout) for backend in backends]
    return replace(result, startups=sum(found, ()))


def run_cache(options: Namespace) -> int:
    files = [path for path in cache.entries() if path.exists()]
    summary = f"{len(files)} files, {sum(path.stat().st_size for path in files) / 2**20:.1f} MiB"
    if options.action == "clear":
        cache.clear()
        print(f"removed {summary} from {cache.cache_root()}")
        return 0
    print(f"{cache.cache_root()}: {summary}")
    for suffix, count in sorted(Counter(path.suffix for path in files).items()):
        print(f"  {count} {suffix}")
    return 0


def _definitions(paths: Sequence[Path], name: str | None) -> list[Definition]:
    found = [definition for path in paths for definition in _load(path)]
    chosen = [each for each in found if name in (None, each.name)]
    if not chosen:
        raise TilecError(f"there is no kernel {name!r}", hint=f"the kernels are {', '.join(d.name for d in found)}")
    return chosen


def _load(path: Path) -> list[Definition]:
    if path.is_dir():
        raise CompileError(f"{path} is a folder", hint="name a .tile or .py file")
    try:
        definitions = [each.definition for each in load(path)]
    except (TilecError, OSError):
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        if not lines:
            raise
        raise CompileError(f"{path}:{lines[-1]}: {type(error).__name__}: {error}") from error
    if not definitions:
        raise CompileError(f"{path} has no kernel", hint="decorate a function with @tc.kernel")
    return definitions


def _example(definition: Definition, number: int) -> Example:
    examples = examples_of(definition)
    if not 1 <= number <= len(examples):
        raise TilecError(f"{definition.name} has no example {number}; it has {len(examples)}, numbered from 1")
    return examples[number - 1]


def _examples(definitions: Sequence[Definition], number: int | None) -> list[tuple[Definition, Example]]:
    """Of each kernel, the example that has this number, or all."""
    if number is not None:
        return [(each, _example(each, number)) for each in definitions]
    return [(each, example) for each in definitions for example in examples_of(each)]


def _changes(settings: Sequence[str], definitions: Sequence[Definition]) -> dict[str, Any]:
    dimensions = {name for each in definitions for name in each.dimensions}
    names = dimensions | {p.name for each in definitions for p in each.parameters if p.kind != "tensor"}
    changes = {}
    for setting in (part for each in settings for part in each.split(",")):
        name, _, text = (part.strip() for part in setting.partition("="))
        if name not in names:
            raise ArgumentError(f"--set cannot change {name!r}", hint=f"it can change {', '.join(sorted(names))}")
        if name in dimensions and not text.isdecimal():
            raise ArgumentError(f"--set {setting}: a dimension is an integer of at least 0")
        changes[name] = _value(setting, text)
    return changes


def _value(setting: str, text: str) -> Any:
    if text.startswith("tc.") and text[3:] in tilec.__all__:
        return getattr(tilec, text[3:])
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError):
        hint = "write a number, True, False or a name such as tc.gelu"
        raise ArgumentError(f"cannot read the value in --set {setting}", hint=hint) from None


def _calls(options: Namespace) -> list[tuple[Call, Problem]]:
    definitions = _definitions([options.file], options.kernel)
    changes = _changes(options.set, definitions)
    return [_call(each, _example(each, options.example), changes, options.backward) for each in definitions]


def _call(definition: Definition, example: Example, changes: dict[str, Any], backward: bool) -> tuple[Call, Problem]:
    found = example_call(definition, example, changes)
    return backward_call(*found) if backward else found


def _plans(
    options: Namespace, calls: list[tuple[Call, Problem]], assembles: bool
) -> tuple[Backend, dict[str, tuple[Variant, Schedule, Mapping[str, int]]]]:
    """By kernel, its variant, schedule and sizes."""
    target = target_named(options.arch)
    backend = options.backend or fastest_backend(target)
    plans = {
        call.definition.name: (*plan(call, backend, target, options.schedule, assembles=assembles), call.sizes)
        for call, _ in calls
    }
    return backend_module(backend), plans


def _workloads() -> list[str]:
    from tilec.kernels import benchmarks  # the library is built on tilec, so tilec asks for it only when told to

    return list(benchmarks.WORKLOADS)


def _cases(names: Sequence[str], backward: bool) -> list[Case]:
    from tilec.kernels import benchmarks

    cases = []
    for entry in names:
        name, _, pattern = entry.partition(":")
        if backward and not name.endswith(_SOURCES):
            hint = "the workload `derived` times forward and backward passes together"
            raise TilecError(f"--backward takes a file of kernels, and {name!r} is not one", hint=hint)
        every = example_cases(Path(name), backward) if name.endswith(_SOURCES) else benchmarks.select(name)
        try:
            found = [case for case in every if re.search(pattern, case.name)]
        except re.error as error:
            raise TilecError(f"{pattern!r} is not a regular expression: {error}") from None
        if not found:
            raise TilecError(f"no case of {name} matches {pattern!r}", hint=f"see `tilec bench --list {name}`")
        cases += found
    return cases


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)
