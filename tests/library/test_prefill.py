import pytest
import torch

import tilec
from tests.library.calls import assert_close, check_prefill, decode_arguments, prefill_arguments
from tilec import kernels
from tilec.kernels import delta_rule, reference, segments


def test_a_models_heads_with_no_states(device):
    check_prefill(prefill_arguments(device, keys=128, values=128, initial_state=None, output_final_state=False))


@pytest.mark.parametrize(("batch", "length"), [(2, 130), (1, 1), (1, 64), (0, 70), (1, 0)])
def test_lengths_and_empty_batches(device, batch, length):
    assert check_prefill(prefill_arguments(device, batch, length))[1].dtype == torch.float32


def test_raw_keys_and_gates_in_the_kernel(device):
    arguments = prefill_arguments(device, length=70, dtype=torch.float32, use_qk_l2norm_in_kernel=False, scale=0.3)
    arguments["k"].mul_(0.15)
    arguments |= {name: torch.randn(1, 70, 2, device=device) for name in ("g", "beta")}
    arguments |= {name: torch.randn(2, device=device) - 2 for name in ("A_log", "dt_bias")}
    switches = ("use_gate_in_kernel", "use_beta_sigmoid_in_kernel", "allow_neg_eigval")
    check_prefill(arguments | dict.fromkeys(switches, True))


@pytest.mark.parametrize("bounds", [[0, 5, 5, 133, 197, 200], [0, 64, 65, 130, 130, 130]])
def test_packed_sequences_and_trailing_padding(device, bounds):
    cu_seqlens = torch.tensor(bounds, device=device)
    out, _ = check_prefill(
        prefill_arguments(device, length=200, dtype=torch.float16, sequences=5, cu_seqlens=cu_seqlens)
    )
    assert not out[0, bounds[-1] :].any()


def test_a_sequence_does_not_catch_its_neighbours_nan(device):
    cu_seqlens = torch.tensor([0, 5, 5, 133, 197, 200], device=device)
    arguments = prefill_arguments(device, length=200, dtype=torch.float16, sequences=5, cu_seqlens=cu_seqlens)
    out, final = kernels.chunk_gated_delta_rule(**arguments)
    for name in ("q", "k", "v", "g", "beta"):
        arguments[name][0, 5:133] = torch.nan
    spoilt_out, spoilt_final = kernels.chunk_gated_delta_rule(**arguments)
    assert torch.equal(spoilt_out[0, :5], out[0, :5]) and torch.equal(spoilt_out[0, 133:], out[0, 133:])
    assert torch.equal(spoilt_final[[0, 1, 3, 4]], final[[0, 1, 3, 4]])


def test_alike_keys_and_strong_decay(device):
    """With equal keys and nothing forgotten, the powers of a chunk's system reach 10**17 and its inverse stays at 1."""
    arguments = prefill_arguments(device, length=128)
    arguments["k"].mul_(0.05).add_(torch.randn(32, device=device))
    check_prefill(arguments | {"g": torch.zeros_like(arguments["g"]), "beta": arguments["beta"] / 10 + 0.9})
    check_prefill(arguments | {"g": arguments["g"] * 2000})


def test_a_gate_of_exactly_zero_forgets_the_state(device):
    arguments = prefill_arguments(device, length=128)
    arguments["g"][:, [0, 40, 41, 127]] = -torch.inf
    assert all(each.isfinite().all() for each in check_prefill(arguments))


@pytest.mark.parametrize("v_first", [False, True])
def test_decode_continues_from_the_final_state(device, v_first):
    whole = decode_arguments(device, batch=1, steps=70, heads=1, value_heads=2, slots=1)
    tokens = {name: whole[name] for name in "qkv"} | {"g": whole["a"][None], "beta": whole["b"][None]}
    pool = whole["initial_state_source"]
    options = {"A_log": whole["A_log"] - 2, "dt_bias": whole["dt_bias"], "use_qk_l2norm_in_kernel": True}

    def prefill(stop):
        return kernels.chunk_gated_delta_rule(
            **{name: each[:, :stop] for name, each in tokens.items()}, **options,
            initial_state=pool if v_first else pool.mT, state_v_first=v_first, output_final_state=True,
            use_gate_in_kernel=True, use_beta_sigmoid_in_kernel=True,
        )  # fmt: skip

    (out, final), (_, state) = prefill(70), prefill(67)
    rest = {name: whole[name][:, 67:] for name in "qkv"} | {name: whole[name][67:] for name in "ab"}
    rest["initial_state_source"] = state if v_first else state.mT
    assert_close(kernels.fused_sigmoid_gating_delta_rule_update(**whole | rest | options), out[:, 67:])
    assert_close(state, final, torch.bfloat16)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"sequences": 3}, tilec.ArgumentError, "Seqs == Batch"),
        ({"batch": 2, "cu_seqlens": torch.tensor([0, 9, 20])}, tilec.ArgumentError, "Batch == 1"),
        ({"state_v_first": True}, tilec.ArgumentError, "`initial_state`"),
        ({"use_gate_in_kernel": True}, tilec.ArgumentError, "needs A_log"),
        ({"allow_neg_eigval": True}, tilec.ArgumentError, "needs use_beta_sigmoid"),
        ({"return_intermediate_states": True}, NotImplementedError, "not supported"),
    ],
)
def test_bad_arguments_are_named(change, error, message):
    with pytest.raises(error, match=message):
        kernels.chunk_gated_delta_rule(**prefill_arguments("cpu", **change))


def test_a_full_batch_solves_its_chunks_on_chip(device, monkeypatch):
    monkeypatch.setattr(delta_rule, "solves_on_chip", lambda *_, **__: True)
    check_prefill(prefill_arguments(device, batch=2, length=70))


def test_the_options_on_chip(monkeypatch):
    monkeypatch.setattr(delta_rule, "solves_on_chip", lambda *_, **__: True)
    gates = {"use_gate_in_kernel": True, "A_log": torch.randn(2) - 2, "use_beta_sigmoid_in_kernel": True}
    arguments = prefill_arguments("cpu", use_qk_l2norm_in_kernel=False, initial_state=None, state_v_first=True, **gates)
    check_prefill(arguments | {"k": arguments["k"] / 6})


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_a_batch_is_solved_on_chip_only_where_that_is_faster(compiled):
    def chosen(heads, longest=8, is_kda=False):
        v = torch.empty(1, 8, heads, 128, dtype=torch.bfloat16, device="cuda")
        torch.compiler.reset()
        ask = torch.compile(segments.solves_on_chip, backend="eager", fullgraph=True)
        return (ask if compiled else segments.solves_on_chip)(v, v, 1, longest, is_kda=is_kda)

    full, is_hopper = segments.multiprocessors(torch.device("cuda")), torch.cuda.get_device_capability() == (9, 0)
    with tilec.use_backend("cutedsl"):
        assert [chosen(full), chosen(full + 8), chosen(2 * full - 8)] == [is_hopper, False, is_hopper]
        assert not chosen(full, longest=16) and not chosen(full, longest=None)
        assert [chosen(waves * full, is_kda=True) for waves in (4, 8)] == [False, is_hopper]
        with tilec.use_schedule("1.stages=2"):
            assert not chosen(full)
    with tilec.use_backend("triton"):
        assert not chosen(full)


def test_the_hosts_lengths_let_packed_sequences_be_solved_on_chip(device, monkeypatch):
    asked, bounds = [], torch.tensor([0, 70, 70, 150])
    monkeypatch.setattr(delta_rule, "solves_on_chip", lambda k, v, *lengths, **_: asked.append(lengths[:2]) or True)
    arguments = prefill_arguments(device, sequences=3, cu_seqlens=bounds.to(device))
    results = kernels.chunk_gated_delta_rule(**arguments, cu_seqlens_cpu=bounds)
    for result, expected in zip(results, reference.chunk_gated_delta_rule(**arguments)):
        assert_close(result, expected, torch.bfloat16)
    assert asked == [(3, 80)]
