"""8-bit integers, e8m0, bitcasts, packed tensors and the indices that repeat their scales."""

import pytest
import torch

import tilec
from tests.language.sources import kernel

BYTES = torch.arange(256, dtype=torch.uint8)
CODES = {
    tilec.u4: list(range(16)),
    tilec.i4: [*range(8), *range(-8, 0)],
    tilec.e2m1: [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)],
}


def unpacked(words, packed):
    data = words.view(torch.uint8).long()
    return torch.tensor(CODES[packed]).float()[torch.stack([data & 15, data >> 4], -1).flatten(-2)]


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8], ids=str)
def test_bytes_widen_exactly_and_wrap_when_stored(dtype, device):
    body = """
        for m in tc.grid(tc.tiles(M, size=512)):
            wide[m] = x[m] * 3
            out[0, m], out[1, m] = x[m] * 3, tc.round(x[m] / 2)
            out[2, m] = tc.where(m.index % 2 == 0, x[m], x[200])
    """
    x = BYTES.view(dtype)
    wide, out = torch.empty(256, device=device), torch.empty(3, 256, dtype=dtype, device=device)
    kernel(body, "x: tc.Tensor[M], wide: tc.Tensor[M], out: tc.Tensor[3, M]")(x.to(device), wide, out)
    assert torch.equal(wide.cpu(), x.float() * 3)
    assert torch.equal(out.cpu(), torch.stack([x * 3, (x / 2).round().to(dtype), x.where(BYTES % 2 == 0, x[200])]))


def test_e8m0_is_a_power_of_two(device):
    body = "for m in tc.grid(tc.tiles(M)):\n    wide[m], out[0, m], out[1, m] = x[m], x[m] * 1.4, x[m] * -0.75"
    x = BYTES[2:].view(torch.float8_e8m0fnu)
    wide, out = torch.empty(254, device=device), torch.empty(2, 254, dtype=x.dtype, device=device)
    kernel(body, "x: tc.Tensor[M], wide: tc.Tensor[M], out: tc.Tensor[2, M]")(x.to(device), wide, out)
    torch.testing.assert_close(wide.cpu(), x.float(), rtol=0, atol=0, equal_nan=True)
    assert out.view(torch.uint8).tolist() == [BYTES[2:].tolist()] * 2


def test_a_bitcast_keeps_the_bits(device):
    body = """
        for m in tc.grid(tc.tiles(M)):
            bits = tc.bitcast(x[m], tc.i32)
            out[0, m] = tc.bitcast((bits ^ 1 << 31).to(tc.i32), tc.f32)
            out[1, m] = tc.bitcast((bits >> 23).to(tc.u8), tc.e8m0)
            out[2, m] = tc.bitcast(x[m].to(tc.e5m2), tc.i8)
            out[3, m] = tc.bitcast(tc.bitcast(x[0], tc.i32), tc.f32)
    """
    x, out = torch.randn(50), torch.empty(4, 50, device=device)
    kernel(body, "x: tc.Tensor[M], out: tc.Tensor[4, M]")(x.to(device), out)
    expected = [-x, x.abs().log2().floor().exp2(), x.to(torch.float8_e5m2).view(torch.int8), x[0].expand(50)]
    assert torch.equal(out.cpu(), torch.stack(expected))


@pytest.mark.parametrize(
    ("packed", "words", "tiles"),
    [
        (tilec.u4, torch.uint8, "N, size=64"),
        (tilec.i4, torch.int32, "N, size=16"),
        (tilec.e2m1, torch.uint8, "N, size=96"),
        (tilec.i4, torch.uint8, "-3, N, size=64"),
    ],
    ids=str,
)
def test_packed_values_and_their_group_scales(packed, words, tiles, device):
    body = f"""
        values = w.view(packed)
        for m, n in tc.grid(tc.tiles(M, size=8), tc.tiles({tiles})):
            out[m, n] = values[m, n] * scales[m, n.index // 32] + values[0, 5]
    """
    signature = "w: tc.Tensor[M, K], scales: tc.Tensor[M, N // 32], out: tc.Tensor[M, N], packed: tc.Const"
    w, scales = torch.randint(0, 256, (11, 80), dtype=torch.uint8).view(words), torch.randint(1, 5, (11, 5)).half()
    out, values = torch.empty(11, 160, device=device), unpacked(w, packed)
    kernel(body, signature)(w.to(device), scales.to(device), out, packed)
    assert torch.equal(out.cpu(), values * scales.repeat_interleave(32, 1) + values[0, 5])


@pytest.mark.parametrize(
    ("group", "depth", "dtype"), [(32, 416, torch.bfloat16), (128, 384, torch.bfloat16), (128, 384, torch.float16)]
)
def test_a_product_with_packed_weights(group, depth, dtype, device):
    body = """
        out, values = tc.empty([M, N]), w.view(tc.i4)
        tc.require(K % group == 0)
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.zeros([m, n])
            for k in tc.tiles(K):
                acc += a[m, k] @ (values[n, k] * scales[n, k.index // group]).to(a.dtype).T
            out[m, n] = acc
        return out
    """
    signature = "a: tc.Tensor[M, K], w: tc.Tensor[N, K // 2], scales: tc.Tensor[N, Groups], group: tc.Const"
    a, w = torch.randint(-2, 3, (5, depth)).to(dtype), torch.randint(0, 256, (72, depth // 2), dtype=torch.uint8)
    scales = (1 + torch.rand(72, depth // group)).to(dtype)
    out = kernel(body, signature, 'Groups = tc.dims("Groups")')(a.to(device), w.to(device), scales.to(device), group)
    weights = (unpacked(w, tilec.i4) * scales.repeat_interleave(group, 1)).to(dtype)
    assert torch.equal(out.cpu(), a.float() @ weights.float().T)


def philox(key, low, high):
    for _ in range(10):
        product = low * 0xD256D193
        low, high, key = product >> 32 ^ key ^ high, product % 2**32, (key + 0x9E3779B9) % 2**32
    return low, high


def test_random_numbers_are_philox_at_any_tile_size(device):
    assert philox(0, 0, 0) == (0xFF1DAE59, 0x6CD10DF2)  # the known answer that its authors publish
    body = "for m in tc.grid(tc.tiles(M)):\n    out[m] = tc.rand(seed, m.index * (2**27 + 1))"
    draw, out = kernel(body, "out: tc.Tensor[M], seed: int"), torch.empty(2, 100, device=device)
    draw(out[0], 12345)
    draw.with_schedule("m=16")(out[1], 12345)
    words = (philox(12345, i // 2 % 2**32, i >> 33)[i % 2] for i in range(0, 100 * (2**27 + 1), 2**27 + 1))
    assert out.tolist() == [[(word >> 8) / 2**24 for word in words]] * 2


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("y = w[m].to(tc.u4)", "no tile or tensor is of u4"),
        ("y = x.view(tc.u4)", "not a tensor of integers"),
        ("y = w.view(tc.f32)", "takes tc.u4, tc.i4 or tc.e2m1"),
        ("w.view(tc.u4)[m] = 1", "can only be loaded"),
        ("y = tc.bitcast(w[m] + 1, tc.f32)", "cannot make f32 of i64"),
        ("y = tc.full([m], 256, tc.u8)", "256 does not fit in u8"),
        ("y = tc.rand(1, x[m])", "must be an integer"),
    ],
)
def test_a_misused_dtype_is_refused_with_its_line(line, message):
    with pytest.raises(tilec.CompileError, match=message) as raised:
        kernel(f"for m in tc.grid(tc.tiles(M)):\n    {line}", "x: tc.Tensor[M], w: tc.Tensor[M]")(BYTES.float(), BYTES)
    assert raised.value.location.line == 7


@pytest.mark.parametrize(("rows", "columns", "along_depth"), [(70, 40, True), (130, 144, True), (70, 48, False)])
def test_a_product_of_bytes_is_exact(rows, columns, along_depth, device):
    body = """
        out = tc.empty([M, N], tc.i32)
        for m, n in tc.grid(tc.tiles(M), tc.tiles(N)):
            acc = tc.full([m, n], 3, tc.i32)
            for k in tc.tiles(K):
                acc += a[m, k] @ b[k, n]
            out[m, n] = acc
        return out
    """
    a, b = (torch.randint(-128, 128, shape, dtype=torch.int8) for shape in ((rows, 1200), (columns, 1200)))
    a[0], b[0], a[0, 0], b[0, 0] = -128, -128, 2, 1  # a sum that no f32 holds
    b = b.T if along_depth else b.T.contiguous()
    out = kernel(body, "a: tc.Tensor[M, K], b: tc.Tensor[K, N]")(a.to(device), b.to(device))
    assert torch.equal(out.cpu(), a.int() @ b.int() + 3)
