"""Runs generated programs in child processes, and reports the faults by kind. It exits 1 if there is any."""

import argparse
import json
import os
import sys
import time
from collections import Counter, defaultdict
from dataclasses import asdict
from functools import partial

from tests.generated.trial import Result, numbered, try_program
from tilec.harness.workers import Failure, Workers


def read_options():
    parser = argparse.ArgumentParser(prog="python -m tests.generated.run", description=__doc__)
    add = parser.add_argument
    add("--count", type=int, default=100, help="programs")
    add("--first", type=int, default=0, help="the number of the first program")
    add("--seed", type=int, default=0)
    add("--only", help="these programs instead, such as 3,17")
    add("--dtype", help="of every program's dots and most of its tensors, such as e4m3")
    add("--empty", action="store_true", help="give every program a dimension of size 0")
    add("--backends", default="interpreter,triton,simulator")
    add("--workers", type=int, help="child processes, by default one a core; 0 runs in this one")
    add("--seconds", type=float, default=float("inf"), help="stop after this long, and report what has run")
    add("--timeout", type=float, default=60, help="seconds for one program on one backend")
    add("--schedule", help="pin this schedule instead of random ones")
    add("--compile-only", action="store_true", help="compile to binaries, which needs no GPU")
    add("--arch", help="for --compile-only and the simulator")
    add("--show", action="store_true", help="print each program, and each fault in full")
    add("--out", default=os.devnull, help="a file that gets a line of JSON for each run")
    return parser.parse_args()


def source_of(options, number):
    return numbered(options.seed, number, options.dtype, options.empty)


def results(options, cases):
    settings = {"compile_only": options.compile_only, "arch": options.arch, "pinned": options.schedule}
    tasks = [partial(try_program, source_of(options, number), backend, **settings) for number, backend in cases]
    deadline = time.monotonic() + options.seconds
    with Workers(options.workers, options.timeout) as workers:
        for position, result in workers.each(tasks):
            yield *cases[position], Result(result.reason, result.trace) if isinstance(result, Failure) else result
            if time.monotonic() > deadline:
                return


def main():
    options = read_options()
    numbers = range(options.first, options.first + options.count)
    numbers = [int(each) for each in options.only.split(",")] if options.only else numbers
    backends = options.backends.split(",")
    for number in numbers if options.show else ():
        print(f"# program {number}\n{source_of(options, number)}", flush=True)
    faults, totals = defaultdict(dict), {backend: Counter() for backend in backends}
    with open(options.out, "w", buffering=1) as out:
        for number, backend, result in results(options, [(n, backend) for n in numbers for backend in backends]):
            source = source_of(options, number) if result.kind else None
            print(json.dumps({"number": number, "backend": backend, **asdict(result), "source": source}), file=out)
            totals[backend] += Counter(
                run=1, failed=bool(result.kind), compared=result.compared, seconds=result.seconds
            )
            if result.kind:
                faults[backend, result.kind][number] = result
    for (backend, kind), found in sorted(faults.items()):
        print(f"{backend}: {kind}\n    --seed {options.seed} --only {','.join(map(str, sorted(found)))}")
        for number in sorted(found)[: None if options.show else 1]:
            print(f"    {number} [{found[number].schedule}] {found[number].detail[0 if options.show else -250 :]}")
    for backend, total in totals.items():
        print(
            f"{backend}: {total['run']} of {len(numbers)} programs run, {total['failed']} failed,"
            f" {total['compared']} passed with numbers to compare, {total['seconds']:.0f} s of work"
        )
    return int(bool(faults))


if __name__ == "__main__":
    sys.exit(main())
