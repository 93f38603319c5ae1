"""Arguments for the library's entry points, laid out as real callers pass them."""

from functools import partial

import torch

from tilec import kernels
from tilec.kernels import reference

# By norm. bf16 keeps 8 bits, and the scan rounds to it three times on the way to an output.
TOLERANCE = {torch.bfloat16: 6e-3, torch.float16: 8e-4, torch.float32: 2e-5}


def assert_close(result, expected, precision=None, label=""):
    """By norm, and by worst element against the largest."""
    assert result.shape == expected.shape
    if expected.numel():
        tolerance = TOLERANCE[precision or result.dtype]
        error = result.double() - expected.double()
        assert error.norm() <= tolerance * expected.double().norm(), label
        assert error.abs().max() <= 2 * tolerance * expected.abs().max(), label


def scan_arguments(device, batch=1, length=150, heads=4, groups=2, width=32, state=16, dtype=torch.bfloat16, **options):
    normal = partial(torch.randn, device=device, dtype=dtype)
    sizes = [heads * width, groups * state, groups * state]
    x, B, C = normal(batch, length, sum(sizes)).split(sizes, dim=-1)
    return {
        "x": x.unflatten(-1, (heads, width)),
        "dt": (torch.rand(batch, length, heads + 8, device=device) * 0.05).to(dtype)[..., 8:],
        "A": -torch.rand(heads, device=device) - 0.1,
        "B": B.unflatten(-1, (groups, state)),
        "C": C.unflatten(-1, (groups, state)),
        "chunk_size": 64,
        **options,
    }


def check_scan(arguments):
    results, expected = (each.mamba_chunk_scan_combined(**arguments) for each in (kernels, reference))
    assert type(results) is type(expected)
    pairs = zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    for result, want in pairs:
        assert_close(result, want, arguments["x"].dtype)
    return results


def sequence_ids(bounds, device):
    lengths = torch.tensor(bounds).diff()
    return torch.arange(len(lengths)).repeat_interleave(lengths)[None].to(device, torch.int32)


def by_head(tokens, width):
    """SGLang takes the second stride for the token's even when T = 1, and `unflatten` would not keep it."""
    return tokens.as_strided((*tokens.shape[:2], tokens.shape[2] // width, width), (*tokens.stride()[:2], width, 1))


def decode_arguments(device, batch=3, steps=1, heads=2, value_heads=4, keys=32, values=48, slots=5, **options):
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    sizes = [heads * keys, heads * keys, value_heads * values]
    q, k, v = normal(batch, steps, sum(sizes)).split(sizes, dim=-1)
    a, b = normal(batch * steps, 2 * value_heads).tensor_split(2, dim=-1)
    return {
        "A_log": torch.rand(value_heads, device=device) - 1,
        "a": a,
        "dt_bias": normal(value_heads),
        "softplus_beta": 1.0,
        "softplus_threshold": 20.0,
        "q": by_head(q, keys),
        "k": by_head(k, keys),
        "v": by_head(v, values),
        "b": b,
        "initial_state_source": torch.randn(slots, value_heads, values, keys, device=device),
        "initial_state_indices": torch.randperm(slots, device=device)[:batch].int(),
        "use_qk_l2norm_in_kernel": True,
        **options,
    }


WRITTEN = ("initial_state_source", "intermediate_states_buffer")


def check_decode(arguments, oracle=reference.fused_sigmoid_gating_delta_rule_update):
    copies = {name: arguments[name].clone() for name in WRITTEN if name in arguments}
    out = kernels.fused_sigmoid_gating_delta_rule_update(**arguments)
    assert out.dtype == arguments["q"].dtype
    assert_close(out, oracle(**arguments | copies))
    for name, expected in copies.items():
        assert_close(arguments[name], expected)
    return out


def prefill_arguments(device, batch=1, length=150, keys=32, values=48, dtype=torch.bfloat16, sequences=None, **options):
    """One key head and two value heads."""
    normal = partial(torch.randn, device=device)
    q, k, v = normal(batch, length, 2 * keys + 2 * values, dtype=dtype).split([keys, keys, 2 * values], dim=-1)
    return {
        "q": by_head(q, keys),
        "k": by_head(k, keys),
        "v": by_head(v, values),
        "g": torch.rand(batch, length, 2, device=device) * -0.05,
        "beta": torch.rand(batch, length, 2, device=device).to(dtype),
        "initial_state": normal(sequences or batch, 2, keys, values),
        "output_final_state": True,
        "use_qk_l2norm_in_kernel": True,
        **options,
    }


def check_prefill(arguments):
    results, expected = (each.chunk_gated_delta_rule(**arguments) for each in (kernels, reference))
    assert results[0].dtype == arguments["v"].dtype and (results[1] is None) == (expected[1] is None)
    for result, want in zip(results, expected):
        if want is not None:
            assert_close(result, want, arguments["v"].dtype)
    return results
