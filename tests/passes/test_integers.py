"""Integer expressions keep Python's meaning through `simplify`, `bounds` and `narrow`, and on every backend."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tilec
from tests.language.sources import from_tile, module, program_for
from tilec.interpreter import interpret
from tilec.ir.functions import fit
from tilec.ir.types import I64
from tilec.passes import lower
from tilec.schedule import Schedule
from tilec.variant import Target, describe

AT = [0, 1, -1, 7, -9, 2**31 - 1, -(2**31), 65536, -65537]
FORMS = ("{} + {}", "{} - {}", "{} * {}", "{} // {}", "{} % {}", "min({}, {})", "max({}, {})", "{} & {}", "{} ^ {}")
FORMS += ("abs({}) | {}", "-{} >> ({} & 31)", "{} << ({} & 15)")
leaves = st.sampled_from(("i", "a", "n", "M", "(i - 4)", "(i * 3)", "(i * 1073741823)", "(n - 2147483647)"))
expressions = st.recursive(
    leaves,
    lambda parts: st.builds(lambda form, *xs: f"({form.format(*xs)})", st.sampled_from(FORMS), parts, parts),
    max_leaves=5,
)


def kernel_of(texts):
    stores = "".join(f"    out[m, {column}] = {text}\n" for column, text in enumerate(texts))
    body = f"for m in tc.grid(tc.tiles(M)):\n    i, a = m.index, at[m]\n{stores}"
    return from_tile(module(body, "out: tc.Tensor[M, N], at: tc.Tensor[M], n: int"))


def arguments(columns, n, device="cpu"):
    out = torch.zeros(len(AT), columns, dtype=torch.int64, device=device)
    return {"out": out, "at": torch.tensor(AT, dtype=torch.int32, device=device), "n": n}


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(expressions, st.sampled_from((0, 3, -5, 2**30 - 1, -(2**30) + 1, 2**40)))
def test_lowering_changes_no_integer(text, n):
    before, after = arguments(1, n), arguments(1, n)
    program = program_for(kernel_of([text]), **before)
    interpret(program, list(before.values()), {"m": 4})
    lowered = lower(describe(program, list(after.values()), Target()), Schedule({"m": 4}))
    interpret(lowered, list(after.values()), {})
    assert after["out"].tolist() == before["out"].tolist()


def test_every_backend_computes_as_python_does(device):
    texts = [form.format(*pair) for form in FORMS for pair in (("a", "(i - 9)"), ("(a * n)", "(2 * i - 7)"))]
    call = arguments(len(texts), 2**20 + 1, device)
    tilec.Kernel(kernel_of(texts))(**call)
    expected = [[fit(eval(text, {"i": i, "a": a, "n": call["n"]}), I64) for text in texts] for i, a in enumerate(AT)]
    assert call["out"].tolist() == expected
