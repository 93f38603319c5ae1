"""Vectors of indices that pair up, and ragged grids."""

import pytest
import torch

import tilec
from tests.language.sources import kernel


def test_vectors_along_one_axis_pair_up(device):
    body = """
        for m in tc.grid(tc.tiles(M, size=16)):
            rows[m, :] = x[at[m], :, m.index % 4]
            picked[m.index, at[m]] = x[at[m], 1, at[m]]
            for k in tc.tiles(K):
                outer[m, k] = x[at[m], 0, k.index // 3]
            combine(counts[at[m], m.index % 2], 1)
    """
    signature = (
        "x: tc.Tensor[5, N, 4], at: tc.Tensor[M], rows: tc.Tensor[M, N], picked: tc.Tensor[M, 5], "
        "outer: tc.Tensor[M, K], counts: tc.Tensor[5, 2], combine: tc.Const"
    )
    x, at, numbers = torch.randn(5, 8, 4), torch.randint(-1, 6, (21,)), torch.arange(21)
    results = [torch.zeros(shape, device=device) for shape in ((21, 8), (21, 5), (21, 12), (5, 2))]
    kernel(body, signature)(x.to(device), at.to(device), *results, tilec.atomic_add)
    padded = torch.nn.functional.pad(x, (0, 3, 0, 0, 0, 2))  # so that -1 and 5 find zeros
    picked = torch.zeros(21, 7).index_put_((numbers, at), padded[at, 1, at])
    counts = torch.zeros(7, 2).index_put_((at, numbers % 2), torch.ones(21), accumulate=True)
    expected = [padded[at, :, numbers % 4], picked[:, :5], padded[at, 0, :4].repeat_interleave(3, 1), counts[:5]]
    torch.testing.assert_close([each.cpu() for each in results], expected)


def test_a_paged_operand(device):
    body = """
        for i in tc.grid(1):
            acc = tc.zeros([16, N])
            for k in tc.tiles(K):
                acc += a[:, k] @ pages[table[k.index // 16], k.index % 16, 1, :]
            out[:, :] = acc
    """
    signature = "a: tc.Tensor[16, K], pages: tc.Tensor[M, 16, 2, N], table: tc.Tensor[M], out: tc.Tensor[16, N]"
    a, pages = torch.randint(-3, 4, (16, 200)).half(), torch.randint(-3, 4, (14, 16, 2, 64)).half()
    table, out = torch.randperm(14), torch.empty(16, 64, device=device)
    kernel(body, signature)(a.to(device), pages.to(device), table.to(device), out)
    assert torch.equal(out.cpu(), a.float() @ pages[table, :, 1].flatten(0, 1)[:200].float())


@pytest.mark.parametrize("offsets", [[0, 9, 9, 14], [3, 3, 3, 11, 12, 20, 20], [0, 40], [5], []], ids=str)
def test_a_ragged_grid_visits_each_tile_of_each_segment_once(offsets, device):
    body = """
        for n, (e, m) in tc.grid(2, tc.ragged(offsets, size=4)):
            out[n, m] += 100 * e + 10 * m.id + len(m)
            tc.atomic_add(visits[0], 1)
    """
    out, visits = torch.zeros(2, 20, device=device), torch.zeros(1, device=device)
    ragged = kernel(body, "offsets: tc.Tensor[K], out: tc.Tensor[2, M], visits: tc.Tensor[1]")
    ragged(torch.tensor(offsets, dtype=torch.int32, device=device), out, visits)
    expected, tiles = torch.zeros(40), 0
    for segment, (start, stop) in enumerate(zip(offsets, offsets[1:])):
        for number, first in enumerate(range(start, stop, 4)):
            rows = min(stop - first, 4)
            expected[first : first + rows], tiles = 100 * segment + 10 * number + rows, tiles + 1
    assert out.tolist() == [expected[:20].tolist()] * 2 and visits.item() == 2 * tiles


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("m, n in tc.grid(tc.ragged(at), 2)", "gives a segment's number and a tile"),
        ("e, m in tc.grid(tc.ragged(x))", "a tensor of integers with one axis"),
        ("e, m in tc.ragged(at)", "cannot loop over a tc.ragged"),
    ],
)
def test_a_misused_ragged_axis_is_refused_with_its_line(header, message):
    with pytest.raises(tilec.CompileError, match=message) as raised:
        kernel(f"for {header}:\n    pass", "x: tc.Tensor[M], at: tc.Tensor[M]")(torch.ones(2), torch.arange(2))
    assert raised.value.location.line == 6
