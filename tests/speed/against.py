"""Times the benchmarks beside an earlier commit's, in turns in one process, so that both see the same clocks.

That commit is unpacked once into build/, as a package of another name. A machine with no git history needs only that
folder, which `--unpack` makes and then stops.
"""

import argparse
import io
import os
import re
import subprocess
import sys
import tarfile
from dataclasses import replace
from functools import cache, partial
from importlib import import_module
from pathlib import Path

from tilec.harness import report
from tilec.harness.bench import Peer, bench
from tilec.harness.terminal import console
from tilec.kernels import benchmarks

ROOT = Path(__file__).parents[2]
PACKAGE = "earlier_tilec"
FOLDERS = ("tilec", "backends", "kernels", "examples")


def unpack(commit, folder):
    archive = subprocess.run(["git", "archive", commit, *FOLDERS], cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        tar.extractall(folder, filter="data")
    (folder / "tilec").rename(folder / PACKAGE)
    for path in (*folder.rglob("*.py"), *folder.rglob("*.tile")):
        path.write_text(re.sub(r"\btilec\b", PACKAGE, path.read_text(encoding="utf-8")), encoding="utf-8")


@cache
def earlier_cases(workload):
    earlier = import_module(f"{PACKAGE}.kernels.benchmarks")
    return {case.name: case for case in earlier.select(workload)} if workload in earlier.WORKLOADS else {}


def earlier_setup(workload, name, inputs):
    return earlier_cases(workload)[name].ours(inputs)


def shared_cases(names, commit):
    """The cases that both commits have, with the earlier one as the only peer. Pinned schedules are left out."""
    # A child process cannot find the functions of `__main__`, so it is given those of this module by its full name.
    from tests.speed.against import earlier_setup

    for workload, _, pattern in (name.partition(":") for name in names):
        earlier = earlier_cases(workload)
        for case in benchmarks.select(workload, pattern):
            if case.name in earlier and not any(case.schedules.values()):
                yield replace(case, peers=(Peer(commit, partial(earlier_setup, workload, case.name), 1),))


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.speed.against", description=__doc__)
    parser.add_argument("commit")
    parser.add_argument("names", nargs="*", help="as for `tilec bench`; by default every workload")
    parser.add_argument("--backend", default="cutedsl")
    parser.add_argument("--seconds", type=float, default=0.3, help="timing for each case")
    parser.add_argument("--json", type=Path, help="written after each case, for `tilec bench --from`")
    parser.add_argument("--unpack", action="store_true")
    options = parser.parse_args()
    folder = ROOT / "build" / f"against-{options.commit}"
    if not folder.exists():
        unpack(options.commit, folder)
    if options.unpack:
        return print(folder)
    sys.path.append(str(folder))
    os.environ["TILEC_BACKEND"] = options.backend  # which the earlier package reads too

    def on_progress(so_far):
        print(report.progress_line(so_far.results[-1]), file=sys.stderr, flush=True)
        if options.json:
            report.write_json(so_far, options.json)

    cases = list(shared_cases(options.names or benchmarks.WORKLOADS, options.commit))
    result = bench(cases, [options.backend], seconds=options.seconds, on_progress=on_progress)
    report.print_report(result, console())
    return int(any(entry.problem for each in result.results for entry in each.entries))


if __name__ == "__main__":
    sys.exit(main())
