"""The cost model's choices, where measurement leaves no doubt."""

import json
import re
from math import ceil

import pytest

from tests.cutedsl.compiled import disassemble, scheduled
from tests.simulator.plans import ROOT, kernels_of
from tilec.backends import cutedsl
from tilec.schedule import format_schedule, parse_schedule

SHIPPED = [path for path in sorted(ROOT.glob("*/schedules/*.json")) if "cutedsl" in path.read_text()]
PLAIN = "tests/cutedsl/plain.tile"
MATMUL = ("kernels/matmul.tile", "matmul")


@pytest.mark.parametrize(
    ("m", "n", "k"), [(512, 5376, 4096), (777, 8192, 5376), (3000, 4608, 3584), (128, 1024, 32768)]
)
def test_the_tiles_of_a_product_fill_the_multiprocessors(m, n, k):
    schedule = scheduled(*MATMUL, M=m, N=n, K=k)[1]
    items = ceil(m / schedule.tiles["m"]) * ceil(n / schedule.tiles["n"]) * schedule.grids[0].split
    assert items / (ceil(items / 132) * 132) > 0.8


@pytest.mark.parametrize(("m", "n"), [(4096, 8192), (128, 262144), (262144, 128), (8192, 4096)])
@pytest.mark.parametrize(
    ("name", "own", "looped"), [("row_norms", "m", "n"), ("log_softmax", "r", "v"), ("column_sums", "n", "m")]
)
def test_a_loop_with_no_dots_keeps_megabytes_in_flight(name, own, looped, m, n):
    schedule = scheduled(PLAIN, name, M=m, N=n)[1]
    length, tiles = n if name == "column_sums" else m, schedule.tiles
    blocks = ceil(length / tiles[own]) * (schedule.grids[0].split or 1)
    assert blocks >= 128 and 2 * blocks * tiles[own] * tiles[looped] >= 4 * 2**20
    assert tiles["v" if name == "log_softmax" else "n"] >= 64


def test_a_vector_does_not_shorten_the_rows_of_a_matrix():
    assert scheduled(PLAIN, "scale_rows")[1].tiles["n"] >= 256


def test_idle_multiprocessors_do_not_buy_tiles_that_must_be_padded():
    assert scheduled("kernels/gdn_prefill.tile", "gdn_prefill", H=8)[1].tiles["j"] == 64


@pytest.mark.parametrize(("m", "n"), [(4096, 4096), (3000, 4608), (2048, 3072), (777, 5120)])
def test_a_large_product_takes_no_tile_that_needs_narrow_instructions(m, n):
    widths = re.findall(r"HGMMA\.64x(\d+)x", disassemble(*scheduled(*MATMUL, M=m, N=n)))
    assert min(map(int, widths)) >= 64


def test_what_is_pinned_is_kept():
    text = format_schedule(scheduled(*MATMUL, pinned="n=96 warps=8 cluster=1")[1]).split()
    assert {"n=96", "warps=8", "cluster=1"} <= set(text)


def test_candidates_start_with_the_default_and_differ():
    variant, schedule = scheduled(*MATMUL)
    first = cutedsl.candidates(variant, {"M": 4096, "N": 4096, "K": 4096})[:8]
    assert first[0] == schedule
    assert len({(each.tiles["m"], each.tiles["n"]) for each in first}) >= 4


@pytest.mark.parametrize("path", SHIPPED, ids=lambda path: path.name)
def test_every_shipped_schedule_can_be_planned(path):
    content = json.loads(path.read_text())
    file = f"{path.parts[-3]}/{path.name.split('.')[0]}.tile"
    assert content["kernel"] in kernels_of(file)
    for text in set(content["schedules"]["cutedsl"].values()):
        chosen = scheduled(file, content["kernel"], pinned=text)[1]
        stored = format_schedule(parse_schedule(text, len(chosen.grids)))  # which has no `0.` if there is one grid
        assert set(stored.split()) <= set(format_schedule(chosen).split())
