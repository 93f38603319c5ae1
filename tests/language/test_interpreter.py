"""What the harness relies on: float64 rounds nowhere, dtypes round everywhere, and samples say what they cover."""

import torch

from tests.language.sources import from_tile, module, program_for
from tilec.interpreter import Sample, interpret

ROUNDING = """
    out = tc.empty([M, N], tc.bf16)
    for m in tc.grid(tc.tiles(M)):
        out[m, :] = tc.dot(x[m, :].to(tc.f16).to(tc.f32), w[:, :], precision="tf32")
    return out
"""


def interpreted(body, signature, tiles, arguments, **options):
    program = program_for(from_tile(module(body, signature)), **arguments)
    return interpret(program, list(arguments.values()), tiles, **options)


def test_only_float64_skips_every_rounding():
    arguments = {"x": torch.tensor([[1 + 2.0**-12, 1]]), "w": torch.tensor([[1, 1], [-1, -1 - 2.0**-11]])}
    call = (ROUNDING, "x: tc.Tensor[M, N], w: tc.Tensor[N, N]", {}, arguments)
    exact, rounded = interpreted(*call, float64=True), interpreted(*call)
    assert (exact.dtype, exact.tolist()) == (torch.float64, [[2.0**-12, -(2.0**-12)]])
    assert (rounded.dtype, rounded.tolist()) == (torch.bfloat16, [[0, 0]])


def test_a_sample_marks_the_outputs_of_the_launches_that_it_cuts_short():
    body = """
        for i in tc.grid(M):
            x[i] = i + 1
        for m in tc.grid(tc.tiles(M)):
            y[m] = x[m]
    """
    x, y, sample = torch.zeros(39), torch.zeros(39), Sample({1: [0, 3, 9]})
    interpreted(body, "x: tc.Tensor[M], y: tc.Tensor[M]", {"m": 4}, {"x": x, "y": y}, sample=sample)
    known = sample.written["y"]
    assert list(sample.written) == ["y"] and x.tolist() == list(range(1, 40))
    assert known.nonzero().flatten().tolist() == [0, 1, 2, 3, 12, 13, 14, 15, 36, 37, 38]
    assert torch.equal(y, x * known)
