"""The whole layers against their token-by-token references."""

import math
from functools import partial

import pytest
import torch

import tilec
from tests.library.calls import assert_close
from tilec import kernels
from tilec.kernels import delta_rule, mixers, reference, segments
from tilec.kernels.delta_rule import gdn_prefill

POOLS = ("conv_states", "states")


def layer(kind, device, tokens, pool=5, dtype=torch.bfloat16, taps=4, sizes=None, **options):
    """Two groups or key heads, with the inputs as views of one projection. `kind` is mamba2, delta or kda."""
    normal = partial(torch.randn, device=device, dtype=dtype)
    heads, width, columns = sizes or ((2 if kind == "kda" else 4), 16, 32)
    inner, channels = heads * width, heads * width + 4 * columns
    widths = [channels, inner, *[max(heads, 4)] * 2]
    x, z, a, b = normal(tokens, sum(widths)).split(widths, dim=1)
    shared = {"z": z, "conv_weight": normal(channels, taps) / 2}
    if pool:
        shared["conv_states"] = normal(pool, taps - 1, channels).mT
        shared["states"] = torch.randn(pool, heads, width, columns, device=device)
    if kind == "mamba2":
        own = {"xBC": x, "dt": a, "conv_bias": normal(channels), "A": -torch.rand(heads, device=device), "groups": 2}
        own |= {"D": normal(heads), "dt_bias": normal(heads) - 3, "norm_weight": normal(inner)}
    else:
        gates = (heads, columns) if kind == "kda" else (heads,)
        own = {"qkv": x, "a": normal(tokens, *gates) if kind == "kda" else a, "b": b[:, :heads], "key_heads": 2}
        own |= {"A_log": normal(heads) - 3, "dt_bias": normal(math.prod(gates)), "norm_weight": normal(width)}
    for name in ("slots", "cu_seqlens", "has_initial_state", "token_mask"):
        if name in options:
            options[name] = torch.tensor(options[name], device=device)
    return shared | own | options


def mixer(module, arguments):
    return (module.mamba2_mixer if "xBC" in arguments else module.delta_mixer)(**arguments)


def check(arguments):
    copies = {name: arguments[name].clone() for name in POOLS if name in arguments}
    out = mixer(kernels, arguments)
    assert out.dtype == arguments["z"].dtype
    assert_close(out, mixer(reference, arguments | copies))
    if copies:
        assert torch.equal(arguments["conv_states"], copies["conv_states"])
        assert_close(arguments["states"], copies["states"], out.dtype)
    return out


@pytest.mark.parametrize(
    ("kind", "fuses", "piece"),
    [(kind, fuses, 256) for kind in ("mamba2", "delta") for fuses in (True, False)]
    + [("kda", True, 256), ("mamba2", True, 2**16)],
)
def test_a_decode_step(device, kind, fuses, piece, monkeypatch):
    monkeypatch.setattr(mixers, "_decode_form", lambda *_: (fuses, piece))
    arguments = layer(kind, device, 3, slots=[3, -1, 0], has_initial_state=[True, True, False])
    arguments["z"][1] = arguments["states"][0] = arguments["conv_states"][0] = math.nan
    assert not check(arguments)[1].any()


@pytest.mark.parametrize(
    ("multiprocessors", "blocks", "elements", "spreads"),
    [
        (132, 16, 65536, True),
        (132, 24, 65536, False),
        (132, 32, 32768, True),
        (26, 8, 65536, False),
        (132, 1, 2**17, False),
    ],
)
def test_clusters_decode_only_where_they_fit(multiprocessors, blocks, elements, spreads, monkeypatch):
    monkeypatch.setattr(mixers, "multiprocessors", lambda _: multiprocessors)
    monkeypatch.setattr(mixers, "suits_one_launch", lambda _: True)
    assert mixers._decode_form(blocks, elements, torch.device("cpu"))[0] == spreads


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "tokens", "heads", "width"),
    [("mamba2", 1, 16, 64), ("mamba2", 3, 12, 64), ("mamba2", 2, 8, 80), ("delta", 1, 4, 128), ("kda", 13, 2, 128)],
)
def test_a_small_decode_step_is_one_launch(kind, tokens, heads, width):
    if not segments.suits_one_launch(device := torch.device("cuda")):
        pytest.skip("needs CuTe DSL on Hopper")
    sequences = {"slots": [14, -1, *range(11)][:tokens], "has_initial_state": [n != 2 for n in range(tokens)]}
    arguments = layer(kind, device, tokens, pool=15, sizes=(heads, width, 128), **sequences)
    check(arguments)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        mixer(kernels, arguments)
    assert sum("_step" in event.name for event in profile.events() if event.device_type.name == "CUDA") == 1


@pytest.mark.parametrize("kind", ["mamba2", "delta", "kda"])
def test_a_packed_prefill_in_segments(device, kind, monkeypatch):
    """One sequence is cut in two, one is shorter than the window, one is empty, one is padding, and padding follows."""
    monkeypatch.setattr(mixers, "scan_span", lambda *_: 64)
    monkeypatch.setattr(mixers, "delta_span", lambda *_: 64)
    sequences = {"slots": [2, 4, 1, -1, 0], "has_initial_state": [True, True, True, True, False]}
    arguments = layer(kind, device, 175, cu_seqlens=[0, 2, 152, 152, 160, 170], dtype=torch.float16, **sequences)
    for name in {"xBC", "qkv", "z", "dt", "a", "b"} & arguments.keys():
        arguments[name][152:160] = arguments[name][170:] = math.nan
    arguments["states"][0] = arguments["conv_states"][0] = math.nan
    out = check(arguments)
    assert not out[152:160].any() and not out[170:].any()


@pytest.mark.parametrize("kind", ["delta", "kda"])
def test_a_packed_prefill_on_chip(device, kind, monkeypatch):
    monkeypatch.setattr(mixers, "solves_on_chip", lambda *_, **__: True)
    sequences = {"slots": [2, 4, 1, -1, 0], "has_initial_state": [True, True, True, True, False]}
    arguments = layer(kind, device, 175, cu_seqlens=[0, 2, 152, 152, 160, 170], **sequences)
    for name in ("qkv", "z", "a", "b"):
        arguments[name][152:160] = arguments[name][170:] = math.nan
    arguments["states"][0] = arguments["conv_states"][0] = math.nan
    out = check(arguments)
    assert not out[152:160].any() and not out[170:].any()


def test_a_large_state_is_scanned_in_halves(monkeypatch):
    monkeypatch.setattr(mixers, "fits_on_chip", lambda *_: False)
    check(layer("mamba2", "cpu", 9, cu_seqlens=[0, 4, 9], slots=[3, 1]))


OPTIONS = [
    ("mamba2", {"dt_limit": (0.03, 0.06), "norm_before_gate": True, "conv_bias": None, "taps": 2}),
    ("mamba2", {"norm_groups": 1, "token_mask": [0, 1, 1, 0, 1]}),
    ("mamba2", {"norm_weight": None, "pool": 0}),
    ("delta", {"gate": "sigmoid", "allow_neg_eigval": True, "taps": 3}),
    ("kda", {"lower_bound": -5.0}),
]


@pytest.mark.parametrize(("kind", "options"), OPTIONS, ids=str)
@pytest.mark.parametrize("bounds", [{}, {"cu_seqlens": [0, 4, 5]}], ids=["decode", "prefill"])
def test_each_option(kind, options, bounds):
    check(layer(kind, "cpu", 5, dtype=torch.float32, **options | bounds))


@pytest.mark.parametrize("kind", ["mamba2", "delta"])
def test_decode_continues_a_prefill_in_a_transposed_bf16_pool(kind):
    arguments = layer(kind, "cpu", 9, slots=[2], has_initial_state=[False])
    arguments["states"] = arguments["states"].bfloat16().mT.contiguous().mT
    whole = mixer(reference, layer_part(arguments, slice(9)) | {name: arguments[name].clone() for name in POOLS})
    mixer(kernels, layer_part(arguments, slice(8)))
    step = layer_part(arguments, slice(8, 9)) | {"cu_seqlens": None, "has_initial_state": None}
    assert_close(mixer(kernels, step), whole[8:])


def layer_part(arguments, tokens):
    part = {name: arguments[name][tokens] for name in {"xBC", "qkv", "z", "dt", "a", "b"} & arguments.keys()}
    return arguments | part | {"cu_seqlens": torch.tensor([0, len(part["z"])])}


@pytest.mark.parametrize("kind", ["mamba2", "delta"])
@pytest.mark.parametrize("bounds", [{}, {"cu_seqlens": [0, 1, 3]}], ids=["decode", "prefill"])
def test_a_mixer_compiles_whole(kind, bounds):
    arguments = layer(kind, "cpu", 3, **bounds)
    copies = {name: arguments[name].clone() for name in POOLS}
    compiled = torch.compile(partial(mixer, kernels), fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(arguments), mixer(kernels, arguments | copies))
    assert all(torch.equal(arguments[name], copies[name]) for name in POOLS)


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("mamba2", {"groups": 3}, r"dt's heads \(4\) cannot be shared evenly among groups \(3\)"),
        ("mamba2", {"states": torch.zeros(5, 4, 32, 16)}, r"states must be a tensor of shape \[5, 4, 16, 32\]"),
        ("mamba2", {"norm_weight": torch.zeros(64).double()}, "norm_weight must be f32, bf16 or f16"),
        ("mamba2", {"states": None}, "given together"),
        ("mamba2", {"cu_seqlens": torch.arange(7)}, "a slot for each of 6 sequences"),
        ("mamba2", {"slots": torch.zeros(2)}, "slots must be"),
        ("mamba2", {"z": torch.zeros(1, 6, 64)}, "z must be a tensor with 2 dimensions"),
        ("delta", {"max_seqlen": torch.tensor(4)}, "max_seqlen must be an int"),
        ("delta", {"gate": "relu"}, "gate must be one of"),
        ("delta", {"lower_bound": -5.0}, "is for KDA"),
        ("kda", {"dt_bias": torch.zeros(2)}, r"dt_bias must be a tensor of shape \[2, 32\]"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(kind, change, message):
    arguments = layer(kind, "cpu", 6, cu_seqlens=[0, 2, 6])
    before = arguments["conv_states"].clone()
    with pytest.raises(tilec.ArgumentError, match=message):
        mixer(kernels, arguments | change)
    assert torch.equal(arguments["conv_states"], before)


def kda_arguments(device, decay, length=100, dtype=torch.bfloat16, **options):
    q, k, v = torch.randn(1, length, 4, 32, device=device, dtype=dtype).split([1, 1, 2], dim=2)
    arguments = {"q": q, "k": k, "v": v, "g": decay * torch.rand(1, length, 2, 32, device=device) ** 4}
    arguments |= {"beta": torch.rand(1, length, 2, device=device), "use_qk_l2norm_in_kernel": True}
    return arguments | {"initial_state": torch.randn(1, 2, 32, 32, device=device), "output_final_state": True} | options


def check_kda(arguments):
    for result, expected in zip(kernels.chunk_kda(**arguments), reference.chunk_kda(**arguments), strict=True):
        assert_close(result, expected, arguments["v"].dtype)


@pytest.fixture(params=[False, True], ids=["two launches", "on chip"])
def on_chip(request, monkeypatch):
    monkeypatch.setattr(delta_rule, "solves_on_chip", lambda k, v, *_, **__: request.param)
    return request.param


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_kda_is_right_under_any_decay(dtype, device, on_chip):
    if on_chip and dtype != torch.bfloat16:
        pytest.skip("only bf16 is solved on chip")
    for decay in (0.0, -0.1, -6.0, -30.0, -1e6):
        arguments = kda_arguments(device, decay, dtype=dtype)
        arguments["g"][0, 70, 0, :5] = -math.inf
        check_kda(arguments)


@pytest.mark.parametrize("size", [1e-12, 1e12])
def test_kda_keeps_the_range_of_values_where_the_state_takes_half_of_the_decay(size, on_chip):
    arguments = kda_arguments("cpu", -6.0)
    scaled = {name: arguments[name] * size for name in ("v", "initial_state")}
    for result, expected in zip(kernels.chunk_kda(**arguments | scaled), reference.chunk_kda(**arguments), strict=True):
        assert_close((result / size).to(result.dtype), expected, torch.bfloat16)


def test_kda_with_its_gates_in_the_kernel(on_chip):
    gates = {"use_gate_in_kernel": True, "dt_bias": torch.randn(64), "use_beta_sigmoid_in_kernel": True}
    check_kda(kda_arguments("cpu", 1.0, state_v_first=True, **gates))
    check_kda(kda_arguments("cpu", 1.0, A_log=torch.randn(2), lower_bound=-1.0, **gates))
    arguments = kda_arguments("cpu", -1.0, use_qk_l2norm_in_kernel=False, scale=0.3)
    check_kda(arguments | {"k": arguments["k"] / 6})


@pytest.mark.parametrize("name", ["chunk_kda", "chunk_gated_delta_rule"])
def test_bounds_that_are_no_tensor_are_named(name):
    arguments = kda_arguments("cpu", -1.0, cu_seqlens=[0, 100])
    gates = arguments["g"] if name == "chunk_kda" else arguments["g"][..., 0]
    with pytest.raises(tilec.ArgumentError, match="cu_seqlens"):
        getattr(kernels, name)(**arguments | {"g": gates})


def test_a_snapshot_is_the_state_before_a_chunk(device):
    arguments = kda_arguments(device, -0.1, length=140)
    inputs = [arguments[name] for name in ("q", "k", "v")] + [arguments["g"][..., 0], arguments["beta"]]
    states, snapshots = torch.zeros(2, 2, 2, 32, 32, device=device)
    bounds, chunks = torch.tensor([0, 70, 140], device=device), torch.tensor([-1, 1], device=device)
    gdn_prefill(
        *inputs, 1.0, None, bounds, keep_final=False, states=states, snapshots=snapshots, snapshot_chunks=chunks
    )
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True, "state_v_first": True}
    _, expected = reference.chunk_gated_delta_rule(*(each[:, 70:134] for each in inputs), **options)
    assert_close(snapshots[1:], expected, torch.bfloat16)
    assert not snapshots[0].any()


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mamba2", {"norm_before_gate": True, "token_mask": [1, 0] * 20}),
        ("mamba2", {"norm_weight": None, "conv_bias": None, "taps": 2}),
        ("delta", {"gate": "sigmoid"}),
    ],
    ids=["norm first", "no norm", "delta"],
)
def test_each_options_gradients(kind, options):
    check_gradients(layer(kind, "cpu", 40, pool=0, dtype=torch.float32, cu_seqlens=[0, 2, 19, 37], **options))


def test_a_call_without_pools_has_gradients(device):
    check_gradients(layer("mamba2", device, 40, pool=0, dtype=torch.float32, cu_seqlens=[0, 2, 2, 37]))


def test_a_call_with_pools_has_none():
    arguments = layer("mamba2", "cpu", 4, cu_seqlens=[0, 4])
    arguments["conv_weight"].requires_grad_()
    with pytest.raises(tilec.TilecError, match="writes"):
        mixer(kernels, arguments).sum().backward()


def check_gradients(arguments):
    leaves = [x.requires_grad_() for x in arguments.values() if torch.is_tensor(x) and x.is_floating_point()]
    weights = torch.randn_like(arguments["z"])
    ours, theirs = (
        torch.autograd.grad((mixer(each, arguments) * weights).sum(), leaves) for each in (kernels, reference)
    )
    for result, expected in zip(ours, theirs, strict=True):
        assert_close(result, expected)


def test_segments_keep_a_history_that_never_decays(monkeypatch):
    monkeypatch.setattr(segments, "multiprocessors", lambda _: 12)
    monkeypatch.setattr(segments, "_LEAST_DELTA_TOKENS", 0)
    monkeypatch.setattr(segments, "_LEAST_DELTA_SPAN", 64)
    arguments = kda_arguments("cpu", 0.0, length=200, dtype=torch.float32)
    arguments = {name: torch.cat([x, x.flip(1)]) if torch.is_tensor(x) else x for name, x in arguments.items()}
    arguments |= {"g": arguments["g"][..., 0], "beta": arguments["beta"] / 8}
    assert segments.delta_span(arguments["v"]) == 66
    for ours, theirs in zip(*(each.chunk_gated_delta_rule(**arguments) for each in (kernels, reference)), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("tied", [True, False])
def test_selective_state_update(device, tied):
    normal = partial(torch.randn, device=device)
    rows = 1 if tied else 24
    state, indices = normal(4, 4, 24, 16), torch.tensor([2, -1, 0], device=device)
    dt, dt_bias = normal(3, 4, rows).expand(3, 4, 24), normal(4, rows).expand(4, 24)
    A = (-normal(4, rows, 1 if tied else 16).abs()).expand(4, 24, 16)
    arguments = (normal(3, 4, 24), dt, A, *normal(2, 3, 2, 16), normal(4, 24), normal(3, 4, 24), dt_bias, True, indices)
    expected = state.clone()
    assert_close(
        kernels.selective_state_update(state, *arguments), reference.selective_state_update(expected, *arguments)
    )
    assert_close(state, expected)


def test_selective_state_update_without_heads():
    state, x, dt, A, (B, C) = (
        torch.randn(2, 8, 4),
        torch.randn(2, 8),
        torch.rand(2, 8),
        -torch.rand(8, 4),
        torch.randn(2, 2, 4),
    )
    expected = state * torch.exp(dt[..., None] * A) + (dt * x)[..., None] * B[:, None]
    assert_close(kernels.selective_state_update(state, x, dt, A, B, C), (expected * C[:, None]).sum(2))
    assert_close(state, expected)
    with pytest.raises(NotImplementedError, match="`out`"):
        kernels.selective_state_update(state, x, dt, A, B, C, out=x)
