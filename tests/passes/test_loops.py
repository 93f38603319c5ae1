"""The passes that rewrite loops: what they make of a kernel, and that it still means the same."""

import math
from random import Random

import pytest
import torch

import tilec
from tests.language.sources import from_tile, kernel, module, program_for
from tilec.analysis.grid import GridAnalysis
from tilec.interpreter import interpret
from tilec.ir import Dot, Grid, If, Map
from tilec.ir.walk import walk
from tilec.passes import lower, tilings
from tilec.schedule import Schedule
from tilec.variant import Target, describe

SIGNATURE = "a: tc.Tensor[M, K], b: tc.Tensor[K, N], r: tc.Tensor[M, N], at: tc.Tensor[4], c: float, w: int"


def looped(statements, first="tc.zeros([m, n])", over="tc.tiles(K)"):
    lines = [
        "out = tc.empty([M, N])",
        "for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):",
        f"    acc = {first}",
        f"    for k in {over}:",
        "        x, y = a[m, k], b[k, n]",
        *(f"        {line}" for line in statements.splitlines()),
        "    out[m, n] = acc",
        "return out",
    ]
    return "\n".join(lines)


def inputs(M=21, K=45, N=6, dtype=torch.bfloat16, at=(0, 1, 13, 30), c=0.3, w=11):
    """Small integers, whose products are summed exactly in any order."""
    generator = torch.Generator().manual_seed(0)
    a, b, r = (torch.randint(-4, 5, shape, generator=generator).float() for shape in ((M, K), (K, N), (M, N)))
    at = at if isinstance(at, torch.Tensor) else torch.tensor(at, dtype=torch.int32)
    return {"a": a.to(dtype), "b": b.to(dtype), "r": r, "at": at, "c": c, "w": w}


def compared(body, arguments, sizes=None):
    """The lowered grid, once it has given the same results as the source."""
    program, values = program_for(from_tile(module(body, SIGNATURE)), **arguments), list(arguments.values())
    tiles = {tiling.name: (sizes or {}).get(tiling.name, 8) for tiling in tilings(program)}
    lowered = lower(describe(program, values, Target()), Schedule(tiles))
    expected = interpret(program, values, tiles)
    torch.testing.assert_close(interpret(lowered, values, {}), expected, equal_nan=True, rtol=1e-5, atol=1e-4)
    (grid,) = (op for op in lowered.body if isinstance(op, Grid))
    return GridAnalysis(grid)


def is_gemm(loop):
    """Whether a loop does no arithmetic on matrices but its dots."""
    others = [op for op in walk(loop.body) if isinstance(op, Map) and len(op.result.shape) > 1]
    return not others and all(op.accumulator for op in walk(loop.body) if isinstance(op, Dot))


SUMS = [
    "acc -= x @ y",
    "acc += 0.5 * (x @ y)",
    "acc = c * (x @ y) + acc",
    "acc -= (x @ y) / c",
    "acc += (x @ y) * r[m, 0][:, None] * r[0, n]",
    "acc += r[m, n] * -(x @ y)",
    "acc += x @ y + a[m + 1, k] @ y",
    "acc = x @ y - (a[m + 1, k] @ y - acc)",
    "acc += c * (x @ y + a[m + 1, k] @ y) + x @ b[k, n + 1]",
    "acc += c * (y.T @ x.T).T",
    "acc += tc.where(m.index[:, None] >= n.index, x @ y, 0.0)",
    "acc += tc.where(r[m, n] > 0, 0.0, x @ y)",
    "acc += (-x).to(x.dtype) @ y",
    "acc += x @ (y.T * 0.25).to(x.dtype).T",
    "if at[k.id % 4] != 0:\n    acc -= c * (x @ y)",
    "acc = acc if at[k.id % 4] == 0 else acc + x @ y",
    "acc -= x @ y if at[k.id % 4] != 0 else 0.0",
    "if at[k.id % 4] != 0:\n    acc -= x @ y\nelse:\n    acc += a[m + 1, k] @ y",
]


@pytest.mark.parametrize("first", ["tc.zeros([m, n])", "r[m, n] * 2.0"])
@pytest.mark.parametrize("statement", SUMS)
def test_a_sum_of_products_only_accumulates(statement, first):
    grid = compared(looped(statement, first), inputs())
    assert grid.accumulates_only and all(map(is_gemm, grid.loops))


@pytest.mark.parametrize("statement", ["acc += (x * c) @ y", "acc += (x * r[m, 0][:, None]) @ (y / c)"])
def test_a_factor_comes_off_an_operand_that_is_not_rounded(statement):
    grid = compared(looped(statement), inputs(dtype=torch.float32))
    assert grid.accumulates_only and all(map(is_gemm, grid.loops))


@pytest.mark.parametrize(
    ("statement", "dtype"),
    [
        ("acc += (x * c).to(x.dtype) @ y", torch.bfloat16),
        ("acc += (x * 32768.0).to(x.dtype) @ y", torch.float16),
        ("acc += (x * b[k, 0]) @ y", torch.float32),
        ("acc += (x @ y) * k.id", torch.bfloat16),
        ("acc += (x @ y) * len(k)", torch.bfloat16),
        ("acc += (x @ y) * tc.sum(tc.full([k], 1.0))", torch.bfloat16),
        ("acc = x @ y - acc", torch.bfloat16),
        ("acc = (acc + x @ y) * c", torch.bfloat16),
        ("acc += acc - x @ y", torch.bfloat16),
        ("acc -= (x @ y) * tc.tanh(acc)", torch.bfloat16),
        ("acc -= x @ y\nif tc.max(acc) > 50:\n    acc -= a[m + 1, k] @ y", torch.bfloat16),
        ("acc -= tc.tanh(tc.sum(acc, axis=1)[:, None] + x).to(x.dtype) @ y", torch.bfloat16),
    ],
)
def test_what_is_not_a_sum_with_fixed_factors_stays(statement, dtype):
    assert not any(map(is_gemm, compared(looped(statement), inputs(dtype=dtype)).loops))


@pytest.mark.parametrize("c", [0.0, math.inf, math.nan])
@pytest.mark.parametrize("K", [0, 20])
@pytest.mark.parametrize(
    "statement", ["acc += c * (x @ y)", "acc -= (x @ y) / c", "if at[k.id] > 99:\n    acc += c * (x @ y)"]
)
def test_a_factor_of_zero_or_infinity_spares_the_starting_value(statement, K, c):
    arguments = inputs(K=K, c=c)
    compared(looped(statement, "r[m, n]"), arguments | {"a": arguments["a"].abs() + 1, "b": arguments["b"].abs() + 1})


@pytest.mark.parametrize("over", ["tc.tiles(K)", "reversed(tc.tiles(at[1], K))"])
@pytest.mark.parametrize(
    "condition",
    ["w > 0", "w < 0", "at[m.id] != 0", "k.start < m.stop", "k.id >= at[1] and k.stop <= at[3]", "k.id == m.id"],
)
def test_a_branch_becomes_the_bounds_of_a_gemm_loop(condition, over):
    for statement in (f"if {condition}:\n    acc -= c * (x @ y)", f"if {condition}:\n    continue\nacc += x @ y"):
        grid = compared(looped(statement, over=over), inputs())
        if "continue" not in statement or not ("==" in condition or "and" in condition):
            (loop,) = grid.loops
            assert is_gemm(loop) and not any(isinstance(op, If) for op in loop.body)


@pytest.mark.parametrize(("condition", "count"), [("w > 0", 2), ("k.start < at[2]", 2), ("k.id != m.id", 3)])
def test_each_arm_of_a_branch_gets_its_own_loop(condition, count):
    grid = compared(looped(f"if {condition}:\n    acc += x @ y\nelse:\n    acc -= a[m + 1, k] @ y"), inputs())
    assert len(grid.loops) == count and all(map(is_gemm, grid.loops))
    assert not any(isinstance(step.op, If) for step in grid.steps)


def masking(mask):
    return f"acc += tc.where({mask}, x, 0.0).to(x.dtype) @ y"


def selects(loop):
    return any(isinstance(op, Map) and op.operands[0].dtype.kind == "bool" and op.result.shape for op in loop.body)


@pytest.mark.parametrize(
    ("statement", "masked"),
    [
        (masking("m.index[:, None] >= k.index"), [False, True]),
        (masking("k.index < at[3]"), [False, True]),
        (masking("k.index >= w"), [True, False]),
        (masking("(m.index[:, None] >= k.index) & (m.index[:, None] - k.index < w)"), [True, False, True]),
        (masking("tc.abs(m.index[:, None] - k.index) <= 17"), [True, False, True]),
        (masking("k.index // 4 <= m.index[:, None] // 4"), [False, True]),
        ("acc += tc.where(k.index > m.index[:, None] + w, 0.0, x).to(x.dtype) @ y", [False, True]),
        ("acc += (x * (k.index <= m.index[:, None])).to(x.dtype) @ y", [False, True]),
        (masking("k.index % 3 == 0"), [True]),
        (masking("k.index < tc.max(at[:])"), [True]),
    ],
)
def test_a_mask_leaves_the_iterations_in_which_it_hides_nothing(statement, masked):
    assert list(map(selects, compared(looped(statement), inputs(M=40)).loops)) == masked


def test_a_loop_over_another_tile_is_not_split():
    body = looped(masking("m.index[:, None] >= k.index"), over="tc.tiles(m.start, m.stop)")
    assert len(compared(body, inputs()).loops) == 1


def test_masked_iterations_still_pass_on_a_nan():
    arguments = inputs()
    arguments["b"][-1] = math.nan
    compared(looped(masking("m.index[:, None] >= k.index")), arguments)


def test_iterations_that_change_nothing_are_dropped():
    statement = "acc += tc.sum(tc.where(k.index < w, x, 0.0), axis=1)[:, None]"
    grid = compared(looped(statement), inputs())
    assert grid.definitions.get(grid.loops[0].range.stop, "host") == "host" and grid.loops[0].range.stop.name == "stop"


@pytest.mark.parametrize("limit", [-(2**63), -1, 2**62, 2**63 - 1])
@pytest.mark.parametrize("mask", ["k.index <= at[0]", "k.index // 3 > at[0]", "k.index + at[0] < 9"])
def test_limits_of_64_bits_do_not_wrap_around(mask, limit):
    compared(looped(masking(mask)), inputs(at=torch.full((4,), limit)))


def random_condition(random, moving, fixed, depth=2):
    if depth and random.random() < 0.5:
        first, second = (random_condition(random, moving, fixed, depth - 1) for _ in range(2))
        return random.choice(("({}) & ({})", "({}) | ({})", "~({}) & ({})")).format(first, second)
    steps = ("{} + {}", "{} - {}", "{1} - {0}", "{} * 2", "{} // 3", "-{}", "tc.abs({} - {})")
    steps += ("tc.minimum({}, {})", "tc.maximum({}, {})")
    sides = [random.choice(moving), random.choice(fixed)]
    for side in random.choices((0, 0, 1), k=random.randint(0, 3)):
        sides[side] = f"({random.choice(steps).format(sides[side], random.choice(fixed))})"
    random.shuffle(sides)
    return f" {random.choice(('<', '<=', '>', '>=', '<', '>=', '==', '!='))} ".join(sides)


@pytest.mark.parametrize("seed", range(60))
def test_any_condition_keeps_its_meaning(seed):
    random, scalars = Random(seed), ["w", "at[2]", "m.start", "m.stop", "7", "K - 5"]
    mask = random_condition(random, ["k.index[None, :]"], [*scalars, "m.index[:, None]", "m.index[:, None]"])
    branch = random_condition(random, ["k.start", "k.id", "k.stop"], scalars)
    statement = random.choice(
        [
            masking(mask),
            f"acc += tc.max(tc.where({mask}, x, 0.0), axis=1)[:, None]",
            f"if {branch}:\n    acc += x @ y",
            f"if {branch}:\n    acc = acc * 0.5 + x @ y\nelse:\n    {masking(mask)}",
        ]
    )
    over = random.choice(("tc.tiles(K)", "reversed(tc.tiles(K))", "tc.tiles(at[1], at[3])", "tc.tiles(w, m.stop + 30)"))
    at = [random.randint(-9, 60) for _ in range(4)]
    sizes = {"m": random.choice((3, 8)), "k": random.choice((1, 3, 4, 8))}
    compared(looped(statement, over=over), inputs(K=random.randint(30, 50), at=at, w=random.randint(-5, 30)), sizes)


@pytest.mark.parametrize(
    "statement",
    [
        "acc -= c * (x @ y) - a[m + 8, k] @ y",
        "if at[k.id % 4] != 0:\n    acc += c * (x @ y)",
        "if k.start < m.stop and at[1] > 0:\n    acc -= x @ y",
        "if k.id < at[1]:\n    acc += x @ y\nelse:\n    acc += a[m + 8, k] @ y",
        masking("(m.index[:, None] >= k.index) & (m.index[:, None] - k.index < 200)"),
    ],
)
def test_the_backends_run_what_the_passes_make(statement, device):
    arguments, product = inputs(M=264, K=296, N=24), kernel(looped(statement, "r[m, n]"), SIGNATURE)
    tiles = {"m": 64, "n": 32, "k": 32}
    program = program_for(from_tile(module(looped(statement, "r[m, n]"), SIGNATURE)), **arguments)
    expected = interpret(program, list(arguments.values()), tiles)
    on_device = {name: item.to(device) if torch.is_tensor(item) else item for name, item in arguments.items()}
    result = product.with_schedule(tilec.Schedule(tiles))(**on_device)
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-5, atol=1e-4)


SOFTMAX = """
    out = tc.empty([M, N])
    for m in tc.grid(tc.tiles(M)):
        peak, total = tc.full([m], -tc.inf), tc.zeros([m])
        for n in tc.tiles(N):
            scores = tc.where(m.index[:, None] >= n.index, {}, -tc.inf)
            new = tc.maximum(peak, tc.max(scores, axis=1))
            peak, total = new, total * tc.exp(peak - new) + tc.sum(tc.exp(scores - new[:, None]), axis=1)
        out[m, :] = tc.where(tc.arange(N) == 0, peak[:, None], total[:, None])
    return out
"""


@pytest.mark.parametrize("c", [0.3, -0.3, 0.0, math.inf, math.nan])
@pytest.mark.parametrize("scores", ["(a[m, :] @ b[:, n]) * c", "(a[m, :] @ b[:, n]) / c", "0.2 * (a[m, :] @ b[:, n])"])
def test_a_softmax_scales_each_score_once_whatever_the_sign(scores, c):
    unmasked, _ = compared(SOFTMAX.format(scores), inputs(M=45, K=5, N=45, c=c)).loops
    on_matrices = [op.function for op in unmasked.body if isinstance(op, Map) and len(op.result.shape) == 2]
    assert on_matrices == ["mul", "sub", "exp2"]


def test_a_negative_constant_stays_inside_the_maximum():
    compared(SOFTMAX.format("-0.2 * (a[m, :] @ b[:, n])"), inputs(M=45, K=5, N=45))
