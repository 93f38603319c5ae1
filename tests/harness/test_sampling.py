"""A sample of a kernel's iterations stores what the whole kernel would, and runs little else."""

import pytest
import torch

from tests.language.sources import from_tile, module, program_for
from tilec.harness import sampling
from tilec.interpreter import interpret

SIGNATURE = "x: tc.Tensor[M, N], rows: tc.Tensor[M], y: tc.Tensor[M, N]"
SIZE = 12
PREPARED = """
    w = tc.empty([M, N])
    for i, j in tc.grid(M, N):
        w[i, j] = 2 * x[i, j]
    for i in tc.grid(M):
        y[i, :] = tc.cumsum(w[ROW, :], axis=0)
"""
KERNELS = {
    "a workspace": PREPARED.replace("ROW", "i"),
    "a loaded row of it": PREPARED.replace("ROW", "rows[i]"),
    "rows that an earlier grid computes": """
        w, order = tc.empty([M, N]), tc.empty([M], tc.i32)
        for i in tc.grid(M):
            order[i] = M - 1 - i
        for i, j in tc.grid(M, N):
            w[i, j] = 2 * x[i, j]
        for i in tc.grid(M):
            y[i, :] = w[order[i], :]
    """,
    "an output that is overwritten": """
        for i, j in tc.grid(M, N):
            y[i, j] = x[i, j]
        for j in tc.grid(N):
            y[0, j] = -x[0, j]
    """,
    "atomics": """
        for i, j in tc.grid(M, N):
            tc.atomic_add(y[rows[i] // 3, j], x[i, j])
    """,
    "a loop on the host": """
        for step in range(3):
            for j in tc.grid(N):
                y[step + 1, j] = y[step, N - 1 - j] + x[step, j]
    """,
}


def sampled(body, most):
    """The sample, and `y` after it and after the whole kernel."""
    x, rows = torch.rand(SIZE, SIZE), torch.randperm(SIZE).int()
    part, whole = torch.ones(SIZE, SIZE), torch.ones(SIZE, SIZE)
    program = program_for(from_tile(module(body, SIGNATURE)), x=x, rows=rows, y=part)
    sample = sampling.choose_sample(program, [x, rows, part], {}, most)
    interpret(program, [x, rows, part], {}, sample=sample)
    interpret(program, [x, rows, whole], {})
    return sample, part, whole


@pytest.mark.parametrize("name", KERNELS)
def test_what_a_sample_stores_is_final(name, monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET", 100)
    sample, part, whole = sampled(KERNELS[name], most=3)
    known = sample.written["y"]
    assert 3 <= known.sum() <= known.numel() // 2
    assert torch.equal(part[known], whole[known])


def test_an_earlier_grid_runs_only_what_the_sample_reads():
    sample, _, _ = sampled(KERNELS["a workspace"], most=3)
    assert sample.iterations[0] == [row * SIZE + j for row in sample.iterations[1] for j in range(SIZE)]
    assert len(sample.iterations[1]) == 3


def test_the_first_and_last_iterations_are_compared_whatever_they_cost(monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET", 0)
    assert sampled(KERNELS["a workspace"], most=5)[0].iterations[1] == [0, SIZE - 1]


def test_both_grids_that_store_an_output_are_compared(monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET", 100)
    known = sampled(KERNELS["an output that is overwritten"], most=3)[0].written["y"]
    assert known[0].any() and known[1:].any()


def test_a_grid_runs_whole_if_floats_choose_what_is_read_of_it():
    sample, part, whole = sampled(PREPARED.replace("ROW", "int(x[i, 0] * M)"), most=3)
    known = sample.written["y"]
    assert list(sample.iterations) == [1] and known.any() and torch.equal(part[known], whole[known])
