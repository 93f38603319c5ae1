import pytest
import torch

import tilec
from tests.library.calls import assert_close, check_scan, scan_arguments, sequence_ids
from tilec import kernels
from tilec.kernels import reference, scan


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(scan, "segment_length", lambda *_: 128)


def option(name, device):
    """For two sequences of 150 tokens, 4 heads of 32 and a state of 16."""

    def normal(*shape):
        return torch.randn(shape, device=device)

    return {
        "plain": {},
        "D": {"D": normal(4)},
        "D by channel": {"D": normal(4, 32)},
        "z": {"z": normal(2, 150, 4, 40).bfloat16()[..., :32]},
        "softplus": {"dt_bias": normal(4) - 3, "dt_softplus": True},
        "limit": {"dt_limit": (0.01, 0.03)},
        "states": {"initial_states": normal(2, 4, 32, 16), "return_final_states": True},
        "seq_idx": {"seq_idx": torch.cat([sequence_ids(b, device) for b in ([0, 37, 150], [0, 64, 128, 129, 150])])},
    }[name]


OPTIONS = ["plain", "D", "D by channel", "z", "softplus", "limit", "states", "seq_idx"]


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option(device, name):
    check_scan(scan_arguments(device, batch=2, **option(name, device)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_all_options_across_segments(device, short_segments, dtype):
    options = {key: value for name in OPTIONS for key, value in option(name, device).items()}
    assert check_scan(scan_arguments(device, batch=2, dtype=dtype, **options))[1].dtype == torch.float32


@pytest.mark.parametrize(("width", "state"), [(64, 128), (128, 64), (32, 256), (48, 24)])
def test_head_and_state_sizes(device, short_segments, width, state):
    check_scan(scan_arguments(device, length=300, heads=1, groups=1, width=width, state=state))


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 63), (1, 128), (1, 129), (0, 70), (1, 0)])
def test_lengths_and_empty_batches(device, short_segments, batch, length):
    initial = torch.randn(batch, 4, 32, 16, device=device)
    check_scan(scan_arguments(device, batch, length, initial_states=initial, return_final_states=True))


@pytest.mark.parametrize("restarting", [True, False])
def test_states_of_sequences_that_start_inside_chunks(device, short_segments, restarting):
    bounds = [0, 5, 5, 128, 131, 290, 300]
    arguments = scan_arguments(device, length=300, heads=2, return_final_states=True, return_varlen_states=True)
    arguments["cu_seqlens"] = torch.tensor(bounds, dtype=torch.int32, device=device)
    arguments["initial_states"] = torch.randn(1, 2, 32, 16, device=device)
    check_scan(arguments | {"seq_idx": sequence_ids(bounds, device) if restarting else None})


def test_two_halves_match_one_pass(device):
    arguments = scan_arguments(device, heads=2, seq_idx=sequence_ids([0, 20, 150], device), return_final_states=True)
    y, state = kernels.mamba_chunk_scan_combined(**arguments)
    halves, carried = [], None
    for tokens in (slice(0, 77), slice(77, 150)):
        half = {name: arguments[name][:, tokens] for name in ("x", "dt", "B", "C", "seq_idx")}
        part, carried = kernels.mamba_chunk_scan_combined(**arguments | half, initial_states=carried)
        halves.append(part)
    assert_close(torch.cat(halves, dim=1), y)
    assert_close(carried, state, torch.bfloat16)


def test_x_with_contiguous_tokens(device):
    check_scan(
        scan_arguments(device, length=136, x=torch.randn(1, 4, 32, 136, device=device).bfloat16().permute(0, 3, 1, 2))
    )


def test_unaligned_views_and_strided_gates(device):
    x = torch.randn(1, 150, 4 * 32 + 3, device=device).bfloat16()[..., 3:].unflatten(-1, (4, 32))
    gates = torch.rand(4, 3, device=device)
    check_scan(
        scan_arguments(device, x=x, A=-gates[:, 0].repeat_interleave(2)[::2], D=gates[:, 1], dt_bias=gates[:, 2])
    )


def test_rounding_in_a_strong_decay_does_not_overflow(device):
    """After a huge step, a running sum's rounding error is far more than `exp` can take."""
    arguments = scan_arguments(device, heads=2, return_final_states=True)
    arguments["dt"] = torch.rand(1, 150, 2, device=device) * torch.logspace(-3, 6, 150, device=device).roll(70)[:, None]
    arguments["A"] = torch.full((2,), -1e4, device=device)
    y, state = kernels.mamba_chunk_scan_combined(**arguments)
    assert y.isfinite().all() and state.isfinite().all()
    strong = scan_arguments(device, heads=2, A=torch.full((2,), -3000.0, device=device))
    check_scan(strong)


@pytest.mark.parametrize(("scans", "length"), [(1, 0), (1, 1), (32, 16384), (80, 8192), (640, 4096), (24, 262144)])
def test_segments_fill_the_gpu_with_a_small_workspace(monkeypatch, scans, length):
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: type("Card", (), {"multi_processor_count": 132}))
    span = scan.segment_length.__wrapped__(scans, length, torch.device("cuda"))
    assert span > 0 and span % 128 == 0
    if length > 1:
        assert 200 <= scans * -(-length // span) <= max(scans, 2 * 264)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 3}, "H % G == 0"),
        ({"return_varlen_states": True}, "needs cu_seqlens"),
        ({"batch": 2, "return_varlen_states": True, "cu_seqlens": torch.tensor([0, 150])}, "Batch == 1"),
        ({"D": torch.ones(5)}, "`D`"),
    ],
)
def test_bad_arguments_are_named(change, message):
    with pytest.raises(tilec.ArgumentError, match=message):
        kernels.mamba_chunk_scan_combined(**scan_arguments("cpu", **change))


@pytest.mark.parametrize(("restart", "poison"), [(100, torch.nan), (128, torch.inf), (170, torch.nan)])
def test_a_state_that_is_not_finite_ends_at_a_restart(device, short_segments, restart, poison):
    bounds = [0, restart, 280]
    arguments = scan_arguments(device, length=280, heads=1, groups=1, seq_idx=sequence_ids(bounds, device))
    arguments |= {"return_final_states": True, "return_varlen_states": True}
    arguments["cu_seqlens"] = torch.tensor(bounds, device=device)
    arguments["initial_states"] = torch.full((1, 1, 32, 16), poison, device=device)
    y, final, each_last = kernels.mamba_chunk_scan_combined(**arguments)
    expected_y, expected_final, _ = reference.mamba_chunk_scan_combined(**arguments)
    assert not y[:, :restart].isfinite().any() and not each_last[0].isfinite().any()
    assert_close(y[:, restart:], expected_y[:, restart:])
    assert_close(final, expected_final, torch.bfloat16)
    assert_close(each_last[1:], expected_final)
