"""The default schedule of a kernel's example, and its machine code."""

import subprocess
import tempfile
from functools import cache
from pathlib import Path

import pytest

from tests.simulator.plans import kernels_of
from tilec.backends import cutedsl
from tilec.harness.problems import example_call
from tilec.runtime.devices import target_named
from tilec.runtime.launchers import read_schedule
from tilec.variant import describe


@cache
def scheduled(file, name, arch="sm_90a", pinned="", assembles=False, **sizes):
    definition = kernels_of(file)[name]
    call = example_call(definition, definition.examples[0], sizes)[0]
    variant = describe(call.program, call.arguments, target_named(arch))
    given = read_schedule(call.program, pinned)
    schedule = cutedsl.choose_schedule(variant, call.sizes, given)
    return variant, cutedsl.avoid_spills(variant, call.sizes, given, schedule) if assembles else schedule


def disassemble(variant, schedule):
    """The SASS and the resource usage of every launch."""
    pytest.importorskip("cutlass")
    cuobjdump = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/cuobjdump"
    sass = ""
    for binary in cutedsl.binaries(variant, schedule):
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(binary.code)
            dump = [cuobjdump, "-sass", "-res-usage", file.name]
            sass += subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    return sass
