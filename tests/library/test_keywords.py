"""No keyword is dropped in silence, unless it only steers another library's kernels."""

import pytest
import torch

import tilec
from tests.library.calls import decode_arguments, prefill_arguments, scan_arguments
from tilec import kernels

PREFILL, DECODE, SCAN = "chunk_gated_delta_rule", "fused_sigmoid_gating_delta_rule_update", "mamba_chunk_scan_combined"
TENSOR = torch.zeros(1, dtype=torch.int32)


def arguments_of(name):
    torch.manual_seed(0)
    square, one = torch.randn(8, 8), torch.ones(1)
    small = square.to(torch.float8_e4m3fn)
    return {
        PREFILL: prefill_arguments("cpu", length=5),
        DECODE: decode_arguments("cpu"),
        SCAN: scan_arguments("cpu", length=5),
        "chunk_kda": prefill_arguments("cpu", length=5, g=-torch.rand(1, 5, 2, 32)),
        "selective_state_update": dict.fromkeys(["x", "dt", "A", "B", "C"], square) | {"state": torch.ones(8, 8, 8)},
        "matmul": {"a": square, "b": square},
        "dual_gemm": {"x": square, "gate_up_weight": square},
        "scaled_matmul": {"a": small, "b": small, "scale_a": one, "scale_b": one},
        "scaled_dual_gemm": {"x": small, "gate_up_weight": small, "x_scale": one, "weight_scale": one},
    }[name]


def call(name, **keywords):
    return getattr(kernels, name)(**arguments_of(name) | keywords)


@pytest.mark.parametrize("name", [name for name in kernels.__all__ if not name.endswith("_mixer")])  # no namesakes
def test_an_unknown_keyword_warns_at_the_callers_line(name):
    with pytest.warns(UserWarning, match=f"{name} ignores the unknown keyword `colour`") as caught:
        result = call(name, colour=3)
    assert [each.filename for each in caught] == [__file__]
    torch.testing.assert_close(result, call(name), rtol=0, atol=0)


def test_a_misspelt_keyword_gets_a_suggestion():
    with pytest.warns(UserWarning, match="did you mean `initial_state`"):
        call(PREFILL, initial_states=TENSOR)
    with pytest.raises(TypeError, match="did you mean `initial_states`"):
        call(SCAN, initial_state=TENSOR)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "keyword", "neutral", "active"),
    [
        (PREFILL, "initial_state_indices", None, TENSOR),
        (PREFILL, "inplace_update", False, True),
        (PREFILL, "out", None, TENSOR),
        (PREFILL, "track_state", None, TENSOR),
        (PREFILL, "core_attn_out", None, TENSOR),
        (PREFILL, "checkpoint_state", None, TENSOR),
        (PREFILL, "gate_domain", "log", "linear"),
        (DECODE, "lower_bound", None, 0.0),
        (DECODE, "cache_ring", False, True),
        (DECODE, "beta_scale", 1.0, 2.0),
        (SCAN, "out", None, TENSOR),
        (SCAN, "state_dtype", None, torch.float16),
        ("matmul", "out", None, TENSOR),
        ("dual_gemm", "bias", None, TENSOR),
        ("scaled_matmul", "scale_result", None, TENSOR),
        ("scaled_dual_gemm", "bias", None, TENSOR),
    ],
)
def test_a_peers_keyword_that_would_change_the_result_raises(name, keyword, neutral, active):
    call(name, **{keyword: neutral})
    with pytest.raises(NotImplementedError, match=f"`{keyword}` is not supported"):
        call(name, **{keyword: active})


@pytest.mark.filterwarnings("error")
def test_keywords_that_only_steer_a_peers_kernels_are_silent():
    torch.testing.assert_close(call(PREFILL, chunk_size=32, chunk_indices=TENSOR), call(PREFILL))
    torch.testing.assert_close(call(SCAN, chunk_offsets=TENSOR), call(SCAN))
    torch.testing.assert_close(call("scaled_matmul", use_fast_accum=True), call("scaled_matmul"))


def test_a_call_that_was_written_for_sglang_or_vllm_is_noticed():
    with pytest.warns(UserWarning, match="state_v_first=True"):
        call(PREFILL, chunk_offsets=TENSOR)
    q, k, v, g, beta, state, *_ = arguments_of(PREFILL).values()
    with pytest.raises(tilec.ArgumentError, match="output_final_state must be a bool"):
        kernels.chunk_gated_delta_rule(q, k, v, g, beta, None, state, TENSOR)


def test_a_warning_does_not_break_the_graph():
    compiled = torch.compile(lambda a: kernels.matmul(a, a, colour=3), backend="eager", fullgraph=True)
    with pytest.warns(UserWarning, match="unknown keyword `colour`"):
        assert torch.equal(compiled(torch.eye(4)), torch.eye(4))
