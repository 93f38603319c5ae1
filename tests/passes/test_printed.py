"""Each shared pass, on printed IR."""

import pytest

from tests.passes.printed import assert_prints, checked, grids, simplified
from tilec import ScheduleError
from tilec.analysis.grid import GridAnalysis
from tilec.passes.mask import mask
from tilec.passes.narrow import narrow
from tilec.passes.simplify import simplify
from tilec.passes.specialise import specialise
from tilec.passes.split import split
from tilec.schedule import parse_schedule


def test_specialise_sizes_tiles():
    expected = """
        grid %m: i64 in tiles(0, %M, 8) as m:
          %0: i64 = add %m, 8
          %1: i64 = minimum %0, %M
          %2: i32 = cast %1
          %3: i32[m] = arrange %2, dims=()
          store at[%m:+m], %3
    """
    assert_prints(simplified("for m in tc.grid(tc.tiles(M)):\n    at[m] = m.stop"), expected)


@pytest.mark.parametrize("tiles", [{}, {"m": 0}, {"m": 8, "other": 8}, {"m": 8, "k": 8}])
def test_specialise_refuses_sizes_that_are_missing_unknown_or_fixed_otherwise(tiles):
    program = checked("for m in tc.grid(tc.tiles(M)):\n    for k in tc.tiles(N, size=4):\n        x[m, k] = 0.0")
    with pytest.raises(ScheduleError):
        specialise(program, tiles)


def test_simplify_hoists_scalars_shares_loads_and_applies_identities():
    body = """
        for i in tc.grid(M):
            for k in tc.tiles(N):
                x[i, k] = w[i // (M // n), k] * 1.0 + w[i // (M // n), k] / 4
    """
    expected = """
        %0: i64 = floordiv %M, %n
        grid %i: i64 in range(0, %M):
          %1: i64 = floordiv %i, %0
          for %k: i64 in tiles(0, %N, 8) as k:
            %2: f32[k] = load w[%1, %k:+k]
            %3: f32[k] = mul %2, 0.25
            %4: f32[k] = add %2, %3
            store x[%i, %k:+k], %4
    """
    assert_prints(simplified(body), expected)


def test_simplify_loads_a_written_tensor_again():
    expected = """
        grid %m: i64 in tiles(0, %M, 8) as m:
          %0: f32[m] = load x[%m:+m, 0]
          %1: f32[m] = add %0, 1.0
          store x[%m:+m, 0], %1
          %2: f32[m] = load x[%m:+m, 0]
          store x[%m:+m, 1], %2
    """
    assert_prints(simplified("for m in tc.grid(tc.tiles(M)):\n    x[m, 0] += 1\n    x[m, 1] = x[m, 0]"), expected)


def test_a_sum_becomes_an_accumulator_and_an_unread_carried_value_goes():
    body = """
        for m in tc.grid(tc.tiles(M)):
            a, b = x[m, :], x[m, :]
            for i in range(n):
                a, b = a @ w[:, :] + a, b + a
            x[m, :] = a
    """
    expected = """
        grid %m: i64 in tiles(0, %M, 8) as m:
          %a: f32[m, N] = load x[%m:+m, 0:+N]
          %a.1: f32[m, N] = for %i: i64 in range(0, %n) with %a.2 = %a:
            %0: f32[N, N] = load w[0:+N, 0:+N]
            %a.3: f32[m, N] = dot %a.2, %0, accumulator=%a.2
            yield %a.3
          store x[%m:+m, 0:+N], %a.1
    """
    assert_prints(simplified(body), expected)


def test_mask_fills_padding_with_what_each_reduction_ignores():
    body = """
        for m in tc.grid(tc.tiles(M)):
            a = x[m, :]
            x[m, 0] = tc.sum(a, axis=1) + tc.sum(tc.exp(a), axis=1) + tc.max(a, axis=1)
    """
    expected = """
        grid %m: i64 in tiles(0, %M, 8) as m:
          %a: f32[m, N] = load x[%m:+m, 0:+N]
          %a.1: f32[m, N] = mask %a, dim=1, fill=-inf
          %0: f32[m] = reduce kind='sum', %a, dim=1
          %1: f32[m, N] = exp %a
          %2: f32[m, N] = mask %1, dim=1, fill=0.0
          %3: f32[m] = reduce kind='sum', %2, dim=1
          %4: f32[m] = add %0, %3
          %5: f32[m] = reduce kind='max', %a.1, dim=1
          %6: f32[m] = add %4, %5
          store x[%m:+m, 0], %6
    """
    assert_prints(mask(simplified(body)), expected)


def test_mask_selects_before_rounding_and_leaves_loaded_operands_alone():
    body = "for m in tc.grid(tc.tiles(M)):\n    x[m, :] = tc.exp(x[m, :]).to(tc.bf16) @ w[:, :].to(tc.bf16)"
    expected = """
        grid %m: i64 in tiles(0, %M, 8) as m:
          %0: f32[m, N] = load x[%m:+m, 0:+N]
          %1: f32[m, N] = exp %0
          %2: f32[m, N] = mask %1, dim=1, fill=0.0
          %3: bf16[m, N] = cast %2
          %4: f32[N, N] = load w[0:+N, 0:+N]
          %5: bf16[N, N] = cast %4
          %6: f32[m, N] = dot %3, %5
          store x[%m:+m, 0:+N], %6
    """
    assert_prints(simplify(mask(simplified(body))), expected)


INTEGERS = "for i in tc.grid(M):\n    x[i, 0] = w[i // 4, at[i] // 4] + i * M"


def test_narrow_keeps_64_bits_and_the_sign_only_where_they_may_matter():
    expected = """
        grid %i: i32 in range(0, %M):
          %0: i32 = udiv %i, 4
          %1: i32 = load at[%i]
          %2: i32 = floordiv %1, 4
          %3: f32 = load w[%0, %2]
          %i.1: i64 = cast %i
          %M.1: i64 = cast %M
          %4: i64 = mul %i.1, %M.1
          %5: f32 = cast %4
          %6: f32 = add %3, %5
          store x[%i, 0], %6
    """
    assert_prints(simplify(narrow(simplified(INTEGERS), wide=False)), expected)


def test_narrow_keeps_the_indices_of_a_wide_variant():
    (grid,) = grids(narrow(simplified(INTEGERS), wide=True))
    assert grid.ranges[0].index.dtype.name == "i64"


def summing(update, before="pass"):
    return f"""
        for m in tc.grid(tc.tiles(M)):
            {before}
            total = tc.zeros([m])
            for k in tc.tiles(N):
                {update}
            at[m] = tc.exp(total)
    """


def test_split_sums_the_parts_in_order_before_the_epilogue():
    expected = """
        %0: i64 = maximum %M, 0
        %1: i64 = add %0, 3
        %2: i64 = floordiv %1, 4
        %3: i64 = mul %2, 4
        empty total_parts: f32[2, %3]
        %4: i64 = maximum %N, 0
        %5: i64 = add %4, 15
        %6: i64 = floordiv %5, 16
        %share: i64 = mul %6, 8
        grid %part: i64 in range(0, 2), %m: i64 in tiles(0, %M, 8) as m:
          %total: f32[m] = arrange 0.0, dims=()
          %7: i64 = mul %part, %share
          %8: i64 = add %7, %share
          %stop: i64 = minimum %8, %N
          %total.1: f32[m] = for %k: i64 in tiles(%7, %stop, 8) as k with %total.2 = %total:
            %9: f32[m, k] = load x[%m:+m, %k:+k]
            %10: f32[m] = reduce kind='sum', %9, dim=1
            %total.3: f32[m] = add %total.2, %10
            yield %total.3
          store total_parts[%part, %m:+m], %total.1
        grid %m.1: i64 in tiles(0, %M, 8) as m':
          %total.4: f32[m'] = load total_parts[0, %m.1:+m']
          %total.5: f32[m'] = load total_parts[1, %m.1:+m']
          %total.6: f32[m'] = add %total.4, %total.5
          %11: f32[m'] = exp %total.6
          %12: i32[m'] = cast %11
          store at[%m.1:+m'], %12
    """
    program = simplified(summing("total += tc.sum(x[m, k], axis=1)"))
    assert_prints(split(program, parse_schedule("split=2", 1)), expected)


@pytest.mark.parametrize(
    ("update", "before", "reason"),
    [
        ("total = total * 0.5 + tc.sum(x[m, k], axis=1)", "pass", "other than sums"),
        ("total += tc.sum(x[m, k], axis=1) * total", "pass", "other than sums"),
        ("total += tc.sum(x[m, k], axis=1)", "x[m, 0] = 1.0", "stores before"),
    ],
)
def test_split_refuses_a_loop_whose_order_matters(update, before, reason):
    program = simplified(summing(update, before))
    assert GridAnalysis(grids(program)[0]).split_loop is None
    with pytest.raises(ScheduleError, match=reason):
        split(program, parse_schedule("split=2", 1))


def test_a_grid_starts_with_its_last_tiles_if_asked_to():
    (grid,) = grids(simplified("for i, m in tc.grid(N, reversed(tc.tiles(M))):\n    x[m, i] = 0.0"))
    assert [each.reverse for each in grid.ranges] == [False, True]
