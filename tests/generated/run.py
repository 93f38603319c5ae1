"""Runs generated programs in child processes, and reports the faults by kind. It exits 1 if there is any."""

import argparse
import json
import os
import sys
import time
from collections import Counter, defaultdict
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial

import torch

from tests.generated.trial import Result, numbered, try_program
from tests.triton.as_sm80 import as_sm80
from tilec.harness.workers import Failure, Workers


def read_options():
    parser = argparse.ArgumentParser(prog="python -m tests.generated.run", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=100, help="small programs")
    add("--large", type=int, default=0, help="programs that fill a GPU and have long loops, named L0, L1 and so on")
    add("--first", type=int, default=0, help="the number of the first program")
    add("--seed", type=int, default=0)
    add("--only", help="these programs instead, such as 3,17,L4")
    add("--dtype", help="of every program's dots and most of its tensors, such as e4m3")
    add("--empty", action="store_true", help="give every program a dimension of size 0")
    add("--extended", action="store_true", help="also use folds, reshapes, quantised loads, atomics and ragged grids")
    add("--backward", action="store_true", help="derive each program's gradient, and try that instead")
    add("--backends", default="interpreter,triton,simulator")
    add("--workers", type=int, help="child processes, by default one a core; 0 runs in this one")
    add("--seconds", type=float, default=float("inf"), help="stop after this long, and report what has run")
    add("--timeout", type=float, default=60, help="seconds for one program on one backend")
    add("--schedule", help="pin this schedule instead of random ones")
    add("--compile-only", action="store_true", help="compile to binaries, which needs no GPU")
    add("--arch", help="for --compile-only and the simulator; Triton's code for sm_80 also runs on a later GPU")
    add("--show", action="store_true", help="print each program, and each fault in full")
    add("--out", default=os.devnull, help="a file that gets a line of JSON for each run")
    return parser.parse_args()


def program_names(options):
    """The large programs come first, as they take longest."""
    if options.only:
        return options.only.split(",")
    large = [f"L{options.first + number}" for number in range(options.large)]
    return [*large, *(str(options.first + number) for number in range(options.count))]


def source_of(options, name):
    number, large = int(name.removeprefix("L")), name.startswith("L")
    return numbered(options.seed, number, options.dtype, options.empty, large, options.extended and not large)


def results(options, cases):
    # A child process cannot find the functions of `__main__`, so it is given those of this module by its full name.
    from tests.generated.run import try_named

    tasks = [partial(try_named, options, name, backend) for name, backend in cases]
    deadline = time.monotonic() + options.seconds
    with Workers(options.workers, options.timeout) as workers:
        for position, result in workers.each(tasks):
            yield *cases[position], Result(result.reason, result.trace) if isinstance(result, Failure) else result
            if time.monotonic() > deadline:
                return


def try_named(options, name, backend):
    settings = {"compile_only": options.compile_only, "arch": options.arch, "pinned": options.schedule}
    settings["backward"] = options.backward
    runs_on_gpu = torch.cuda.is_available() and not options.compile_only
    with as_sm80() if (backend, options.arch) == ("triton", "sm_80") and runs_on_gpu else nullcontext():
        return try_program(source_of(options, name), backend, large=name.startswith("L"), **settings)


def main():
    options = read_options()
    names, backends = program_names(options), options.backends.split(",")
    if any(name.startswith("L") for name in names) and not options.compile_only:
        if not torch.cuda.is_available() or not set(backends) <= {"cutedsl", "triton"}:
            sys.exit("large programs need --compile-only, or a GPU and --backends cutedsl,triton")
    for name in names if options.show else ():
        print(f"# program {name}\n{source_of(options, name)}", flush=True)
    faults, totals = defaultdict(dict), {backend: Counter() for backend in backends}
    with open(options.out, "w", buffering=1) as out:
        for name, backend, result in results(options, [(name, backend) for name in names for backend in backends]):
            source = source_of(options, name) if result.kind else None
            print(json.dumps({"program": name, "backend": backend, **asdict(result), "source": source}), file=out)
            totals[backend] += Counter(
                run=1,
                refused=bool(result.refused),
                failed=bool(result.kind),
                compared=result.compared,
                seconds=result.seconds,
            )
            if result.kind:
                faults[backend, result.kind][name] = result
    for (backend, kind), found in sorted(faults.items()):
        failed = [name for name in names if name in found]
        print(f"{backend}: {kind}\n    --seed {options.seed} --only {','.join(failed)}")
        for name in failed if options.show else failed[:1]:
            detail = found[name].detail if options.show else found[name].detail[-250:]
            print(f"    {name} [{found[name].schedule}] {detail}")
    for backend, total in totals.items():
        print(
            f"{backend}: {total['run']} of {len(names)} programs run, {total['failed']} failed,"
            + f" {total['refused']} not differentiable," * options.backward
            + f" {total['compared']} passed with numbers to compare, {total['seconds']:.0f} s of work"
        )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
