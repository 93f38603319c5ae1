"""Runs one snippet twice: as the body of a kernel's grid, and in CPython."""

import textwrap

import torch

import tilec
from tests.language.sources import from_tile, module

INTEGERS, FLOATS = [0, 1, -1, 3, -7, 64, 70, 1000], [0.0, 0.5, -0.75, 3.0, -8.0, 100.25]
RESULTS = 16
SIGNATURE = "out: tc.Tensor[K], ints: tc.Tensor[M], floats: tc.Tensor[N], n: int, q: int, s: float"
HELPERS = """
LIMIT = 3

def extend(items):
    items += [2]

def bump(items):
    items[0] += 1
    return items[0]

def swap(items):
    items[0], items[-1] = items[-1], items[0]
    return True

def either(test, first, second):
    if test:
        return first
    return second
"""


def kernel_of(code):
    """`code` stores to `out`. It may read `ints` and `floats`, which are tensors, and the scalars `n`, `q` and `s`."""
    body = "for one in tc.grid(range(1, 2)):\n" + textwrap.indent(code, "    ")
    return tilec.Kernel(from_tile(module(body, SIGNATURE, HELPERS)))


def in_tilec(kernel, dtype=torch.float32, device="cpu", *, n, q, s):
    out = torch.zeros(RESULTS, dtype=dtype, device=device)
    kernel(out, torch.tensor(INTEGERS, device=device), torch.tensor(FLOATS, device=device), n, q, s)
    return out.tolist()


def in_python(code, **names):
    scope = {"out": [0] * RESULTS, "ints": INTEGERS, "floats": FLOATS, "M": len(INTEGERS), "one": 1, **names}
    exec(HELPERS, scope)
    exec(code, scope)
    return scope["out"]
