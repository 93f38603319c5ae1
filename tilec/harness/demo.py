"""`./dev demo`: compiles kernels for both backends, verifies them at ragged sizes, and says what to try next."""

from __future__ import annotations

import io
import math
import time
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path

from tilec import cli
from tilec.harness.terminal import print_verification, progress, showing_outcomes
from tilec.harness.verify import Verification, verify
from tilec.harness.workers import Failure, Workers
from tilec.runtime.devices import default_device
from tilec.runtime.kernel import load

ARCH = "sm_90a"
BACKENDS = ("cutedsl", "triton")

_GPU_SECONDS = 600  # for one case. Only a GPU can hang, so on a CPU there is no limit for a busy machine to pass.
_NEXT = {
    "less {build}/cutedsl/{name}.py": "the generated code",
    "./dev tilec explain {file}": "tile sizes, roles, layouts and memory",
    "./dev tilec verify {file}": "all examples, and empty sizes too",
    "less docs/tutorial.md": "write a kernel of your own",
}
_NEXT_ON_A_GPU = {"./dev tilec bench {name}": "time it beside its peers"}


def main(names: Sequence[str], build: Path = Path("build")) -> int:
    """Each file holds a kernel that is named after it. Returns the exit status."""
    started, files = time.monotonic(), [Path(name) for name in names]
    on_gpu = default_device().type == "cuda"
    print(f"Compiling {', '.join(file.stem for file in files)} for {ARCH}, through CuTe DSL and Triton.", flush=True)
    if not _compile_all(files, build):
        return 1
    print("Verifying each one's first example at ragged sizes, against the float64 interpreter.", flush=True)
    definitions = [load(file)[file.stem].definition for file in files]
    with showing_outcomes() as on_outcome:
        result = verify(
            [replace(each, examples=each.examples[:1]) for each in definitions],
            small=True,
            kinds=("aligned", "odd"),
            limit=_GPU_SECONDS if on_gpu else math.inf,
            on_outcome=on_outcome,
        )
    print_verification(result)
    _print_summary(files, build, result, on_gpu, time.monotonic() - started)
    return 0 if result.passed else 1


def _compile_all(files: Sequence[Path], build: Path) -> bool:
    """Says whether all compiled."""
    builds = [(file, backend) for file in files for backend in BACKENDS]
    tasks = [partial(_compile, file, backend, build / backend) for file, backend in builds]
    compiled = True
    with Workers(None, math.inf) as workers, progress("compiling") as show:
        for done, (position, status) in enumerate(workers.each(tasks), start=1):
            show(done, len(tasks))
            if status != 0:
                file, backend = builds[position]
                cause = f": {status.trace or status.reason}" if isinstance(status, Failure) else ""
                print(f"FAILED to compile {file} for {backend}{cause}")
                compiled = False
    return compiled


def _compile(file: Path, backend: str, folder: Path) -> int:
    """Runs `tilec compile` for the source and for the cubins, in a child that has paid for the imports once."""
    command = ["compile", str(file), "--backend", backend, "--arch", ARCH]
    source = [*command, "-o", str(folder / f"{file.stem}.py")]
    cubins = [*command, "--emit", "cubin", "-o", str(folder)]
    with redirect_stdout(io.StringIO()):
        return cli.main(source) or cli.main(cubins)


def _print_summary(files: Sequence[Path], build: Path, result: Verification, on_gpu: bool, seconds: float) -> None:
    print(f"\n{'Done' if result.passed else 'FAILED'} in {seconds:.0f} s.")
    print(f"  {len(files)} kernels compiled to source and cubins, in {build}/cutedsl and {build}/triton.")
    if not result.passed:
        print("  Verification failed; the causes are above.")
        return
    print(f"  {len(result.outcomes)} runs matched the float64 reference, and no kernel races.")
    if not on_gpu:
        print("  With no GPU here, Triton's code ran in its interpreter and CuTe DSL's plans in the simulator.")
    steps = _NEXT | (_NEXT_ON_A_GPU if on_gpu else {})
    commands = [step.format(build=build, file=files[0], name=files[0].stem) for step in steps]
    width = max(map(len, commands))
    print("\nTry next:")
    for command, purpose in zip(commands, steps.values()):
        print(f"  {command:{width}}  # {purpose}")
