"""A loop of reductions gives in parts what it gives whole, and is split by default where the GPU would idle."""

import math

import pytest
import torch

import tilec
from tests.language.sources import from_tile, kernel, module, program_for
from tilec.backends import cutedsl, triton
from tilec.backends.summary import launch_workloads
from tilec.errors import ScheduleError
from tilec.interpreter import interpret
from tilec.passes import lower
from tilec.schedule import Schedule, parse_schedule
from tilec.variant import Target, describe

ROWS = """
    first, second = tc.empty([M]), tc.empty([M], {dtype})
    for m in tc.grid(tc.tiles(M)):
        a, b = tc.full([m], {a}), tc.full([m], {b}, {dtype})
        for n in tc.tiles(N):
            s = x[m, n]
            {update}
        first[m], second[m] = a, b
    return first, second
"""
TOP, BOTTOM, PLACE = "tc.max(s, axis=1)", "tc.min(s, axis=1)", "tc.argmax(s, axis=1) + n.start"
SOFTMAX = (
    f"new = tc.maximum(a, {TOP}); b = b * tc.exp(a - new) + tc.sum(tc.exp(s - new[:, None]), axis=1); a = new",
    "-tc.inf",
    1,
)
REDUCTIONS = {
    "extremes": (f"a, b = tc.maximum(a, {TOP}), tc.minimum({BOTTOM}, b)", 2, -2),
    "a count": (f"a, b = tc.maximum(a, {TOP}), b + tc.sum((s > 0).to(tc.i64), axis=1)", 0, 5, "tc.i64"),
    "argmax": (f"a, b = tc.maximum(a, {TOP}), tc.where({TOP} > a, {PLACE}, b)", 2, -1, "tc.i64"),
    "argmax by where": (f"c = a < {TOP}; a, b = tc.where(c, {TOP}, a), tc.where(c, {PLACE}, b)", 2, -1, "tc.i64"),
    "softmax": SOFTMAX,
    "softmax from a finite start": (SOFTMAX[0], 2.5, 3),
}
IN_ORDER = {
    "the last of equals": (f"a, b = tc.maximum(a, {TOP}), tc.where({TOP} >= a, {PLACE}, b)", 2, -1, "tc.i64"),
    "a selection against the extreme": (f"a, b = tc.maximum(a, {TOP}), tc.where({TOP} < a, {BOTTOM}, b)", 2, 0),
    "a selection by another offer": (f"a, b = tc.maximum(a, {TOP}), tc.where({BOTTOM} > a, {TOP}, b)", 2, 0),
    "a sum of running maxima": (f"a = tc.maximum(a, {TOP}); b += a", 0, 0),
    "a stored running maximum": (f"a = tc.maximum(a, {TOP}); x[m, n] = s - a[:, None]", 0, 0),
    "a decaying maximum": (f"a = tc.maximum(a * 0.5, {TOP}); b += {TOP}", 0, 0),
    "a sum that is not rescaled": (SOFTMAX[0].replace("b * tc.exp(a - new)", "b"), 0, 0),
    "a maximum of other scores": (SOFTMAX[0].replace(TOP, "tc.max(-s, axis=1)"), 0, 0),
}
DECODE = """
    out = tc.empty([M, K], q.dtype)
    for m in tc.grid(tc.tiles(M)):
        top, total, acc = tc.full([m], -tc.inf), tc.zeros([m]), tc.zeros([m, K])
        for n in tc.tiles(N):
            s = tc.where(n.index[None, :] < seen[m][:, None], q[m, :] @ k[n, :].T * 0.25, -tc.inf)
            new = tc.maximum(top, tc.max(s, axis=1))
            p, shrink = tc.exp(s - new[:, None]), tc.exp(top - new)
            top, total = new, total * shrink + tc.sum(p, axis=1)
            acc = acc * shrink[:, None] + p.to(v.dtype) @ v[n, :]
        out[m, :] = acc / total[:, None]
    return out
"""
DECODE_SIGNATURE = "q: tc.Tensor[M, K], k: tc.Tensor[N, K], v: tc.Tensor[N, K], seen: tc.Tensor[M]"


def rows(update, a, b, dtype="tc.f32"):
    return ROWS.format(update=update, a=a, b=b, dtype=dtype)


def ties(length):
    """Few distinct values, so that equal maxima fall in different parts. One row stays under every start."""
    x = torch.randint(-4, 5, (6, length), generator=torch.Generator().manual_seed(length)).float()
    x[0] = x[0].clamp(-1, 2)
    return x


def in_parts(body, x, parts, tiles="m=4 n=4"):
    program = program_for(from_tile(module(body, "x: tc.Tensor[M, N]")), x=x)
    schedule = parse_schedule(f"{tiles} split={parts}", 1)
    lowered = lower(describe(program, [x], Target()), schedule)
    return interpret(lowered, [x], {}), interpret(program, [x], schedule.tiles)


@pytest.mark.parametrize("name", REDUCTIONS)
@pytest.mark.parametrize(("length", "parts"), [(0, 2), (3, 4), (45, 3)])
def test_the_parts_give_what_the_whole_loop_does(name, length, parts):
    torch.testing.assert_close(*in_parts(rows(*REDUCTIONS[name]), ties(length), parts))


@pytest.mark.parametrize("name", REDUCTIONS)
def test_every_backend_merges_them(name, device):
    body, x = rows(*REDUCTIONS[name]), ties(150)
    with tilec.use_schedule("m=4 n=32 split=3"):
        results = kernel(body, "x: tc.Tensor[M, N]")(x.to(device))
    torch.testing.assert_close(results, in_parts(body, x, 1)[1], check_device=False)


def test_a_reversed_loop_keeps_the_last_of_equals():
    body = rows(*REDUCTIONS["argmax"]).replace("tc.tiles(N)", "reversed(tc.tiles(N))")
    torch.testing.assert_close(*in_parts(body, ties(45), 3))


def test_a_branch_may_keep_the_best():
    body = """
        top, place = tc.empty([M]), tc.empty([M], tc.i64)
        for i in tc.grid(M):
            best, at = 2.0, -1
            for n in tc.tiles(N):
                if tc.max(x[i, n]) > best:
                    best, at = tc.max(x[i, n]), n.start + tc.argmax(x[i, n], axis=0)
            top[i], place[i] = best, at
        return top, place
    """
    torch.testing.assert_close(*in_parts(body, ties(45), 3, "n=4"))


def test_a_sum_is_followed_through_an_inner_loop():
    inner = "for i in range(n.start, n.stop):\n                a, b = a + x[m, i], b + x[m, i] * i"
    torch.testing.assert_close(*in_parts(rows(inner, 1, 2), ties(45), 3))


def storing(statement, first="pass"):
    return f"""
    out, totals, columns = tc.zeros([M, N]), tc.empty([M]), tc.zeros([N])
    for m in tc.grid(tc.tiles(M)):
        total = tc.zeros([m])
        {first}
        for n in tc.tiles(N):
            total += tc.sum(x[m, n], axis=1)
            {statement}
        totals[m] = total
    return out, totals, columns
    """


@pytest.mark.parametrize(
    "statement",
    ["out[m, n] = 2 * x[m, n]", "out[m, n] += x[m, n]", "tc.atomic_add(columns[n], tc.sum(x[m, n], axis=0))"],
)
def test_a_split_loop_may_store_its_own_slice_or_add_atomically(statement, device):
    x = ties(150)
    with tilec.use_schedule("m=4 n=32 split=3"):
        results = kernel(storing(statement), "x: tc.Tensor[M, N]")(x.to(device))
    torch.testing.assert_close(results, in_parts(storing(statement), x, 1)[1], check_device=False)


@pytest.mark.parametrize(
    "body",
    [
        storing("out[m, 0] = tc.sum(x[m, n], axis=1)"),
        storing("out[m, n] = out[m, n - 1] + x[m, n]"),
        storing("out[m, n] = x[m, n] * edge[:, None]", first="edge = out[m, 0]"),
    ],
    ids=["one place", "a neighbour", "read before the loop"],
)
def test_a_loop_whose_iterations_meet_in_memory_is_refused(body):
    with pytest.raises(ScheduleError, match="may read or write what another stores"):
        in_parts(body, ties(24), 2)


@pytest.mark.parametrize("backend", [cutedsl, triton], ids=["cutedsl", "triton"])
@pytest.mark.parametrize("loop", ["tc.tiles(M)", "range(M)"])
def test_a_long_loop_of_independent_iterations_fills_the_gpu(backend, loop):
    body = f"for n in tc.grid(tc.tiles(N)):\n    for m in {loop}:\n        x[m, n] = tc.exp(x[m, n])"
    x = torch.empty(2**18, 128, device="meta")
    variant = describe(program_for(from_tile(module(body, "x: tc.Tensor[M, N]")), x=x), [x], Target())
    schedule = backend.choose_schedule(variant, {"M": len(x), "N": 128}, Schedule())
    (launch,) = launch_workloads(variant, lower(variant, schedule), {"M": len(x), "N": 128})
    assert launch.items(schedule.tiles) >= variant.target.multiprocessors


def test_a_part_may_be_masked_entirely():
    x = ties(24)
    x[1, 8:16] = x[2, 5:] = -math.inf
    (top, total), _ = in_parts(rows(SOFTMAX[0], "-tc.inf", 0), x, 3)
    torch.testing.assert_close(top + total.log(), x.logsumexp(1))


def test_a_nan_in_any_part_reaches_the_result():
    x = ties(24)
    x[1, 0] = x[2, 11] = x[3, 23] = math.nan
    results, expected = in_parts(rows(*SOFTMAX), x, 3)
    torch.testing.assert_close(results, expected, equal_nan=True)
    assert results[1].isnan().tolist() == [False, True, True, True, False, False]


@pytest.mark.parametrize("name", IN_ORDER)
def test_a_loop_whose_order_matters_is_refused(name):
    with pytest.raises(ScheduleError, match="carries something other than"):
        in_parts(rows(*IN_ORDER[name]), ties(24), 2)


def test_attention_in_parts(device):
    q, k, v = (torch.randn(length, 32).to(device, torch.float16) for length in (5, 300, 300))
    seen = torch.tensor([1, 64, 130, 299, 300], dtype=torch.int32, device=device)
    with tilec.use_schedule("m=16 n=64 split=3"):
        out = kernel(DECODE, DECODE_SIGNATURE)(q, k, v, seen)
    scores = (q.double() @ k.double().T / 4).masked_fill(torch.arange(300, device=device) >= seen[:, None], -math.inf)
    torch.testing.assert_close(out.double(), scores.softmax(1) @ v.double(), rtol=2e-3, atol=2e-3)


def test_products_of_bytes_in_parts(device):
    body = """
        out = tc.empty([M, N], tc.i32)
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([m, n], tc.i32)
            for k in tc.tiles(K):
                acc += a[m, k] @ b[n, k].T
            out[m, n] = acc
        return out
    """
    a, b = (torch.randint(-128, 128, (length, 400), dtype=torch.int8) for length in (20, 24))
    with tilec.use_schedule("m=64 n=32 k=64 split=2"):
        out = kernel(body, "a: tc.Tensor[M, K], b: tc.Tensor[N, K]")(a.to(device), b.to(device))
    assert torch.equal(out.cpu(), a.int() @ b.int().T)


def decoding(queries, keys):
    q, k = (torch.empty(length, 128, dtype=torch.bfloat16, device="meta") for length in (queries, keys))
    arguments = {"q": q, "k": k, "v": k, "seen": torch.empty(queries, dtype=torch.int32, device="meta")}
    program = program_for(from_tile(module(DECODE, DECODE_SIGNATURE)), **arguments)
    return describe(program, list(arguments.values()), Target()), {"M": queries, "N": keys, "K": 128}


@pytest.mark.parametrize("backend", [cutedsl, triton], ids=["cutedsl", "triton"])
def test_few_queries_are_split_by_default_and_many_are_not(backend):
    few, many = (backend.choose_schedule(*decoding(queries, 32768), Schedule()) for queries in (16, 65536))
    assert few.grid(0).split >= 8 and many.grid(0).split == 1


def test_the_merging_launch_is_counted_in_its_own_tiles():
    variant, sizes = decoding(512, 4096)
    schedule = parse_schedule("m=128 n=64 split=4", 1)
    launches = launch_workloads(variant, lower(variant, schedule), sizes)
    assert [each.items(schedule.tiles) for each in launches] == [4 * 512 // 128, 512 // 8]
