import textwrap

import torch

from tests.language.sources import from_tile, module, program_for
from tilec.ir import Grid
from tilec.ir.printer import print_program
from tilec.passes import tilings
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise

SIGNATURE = "x: tc.Tensor[M, N], w: tc.Tensor[N, N], at: tc.Tensor[M], n: int"
ARGUMENTS = {
    "x": torch.randn(21, 6, generator=torch.Generator().manual_seed(0)),
    "w": torch.randn(6, 6, generator=torch.Generator().manual_seed(1)),
    "at": torch.arange(21, dtype=torch.int32),
    "n": 3,
}


def checked(body):
    return program_for(from_tile(module(body, SIGNATURE)), **ARGUMENTS)


def simplified(body):
    """With tiles of 8."""
    program = checked(body)
    return simplify(specialise(program, {tiling.name: 8 for tiling in tilings(program) if tiling.fixed is None}))


def grids(program):
    return [op for op in program.body if isinstance(op, Grid)]


def assert_prints(program, expected):
    """Leaves out the signature and the lines that read the dimensions."""
    lines = [line for line in print_program(program).splitlines()[1:] if ".shape[" not in line]
    assert textwrap.dedent("\n".join(lines)) == textwrap.dedent(expected).strip("\n").rstrip()
