import pytest
import torch

import tilec
from tests.library.calls import assert_close, check_decode, decode_arguments
from tilec import kernels


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"keys": 128, "values": 128, "heads": 1, "value_heads": 2},
        {"keys": 24, "values": 37},
        {"use_qk_l2norm_in_kernel": False, "scale": 0.3},
        {"softplus_beta": 2.0, "softplus_threshold": 1.0},
        {"steps": 3},
        {"batch": 0},
    ],
    ids=str,
)
def test_each_option(device, options):
    check_decode(decode_arguments(device, **options))


@pytest.mark.parametrize("layout", ["bf16", "transposed", "padded", "unaligned"])
def test_pools(device, layout):
    size = 4 * 48 * 32
    buffer = torch.randn(5, size + 8, device=device)
    pool = {
        "bf16": buffer[:, :size].bfloat16().view(5, 4, 48, 32),
        "transposed": buffer[:, :size].contiguous().view(5, 4, 32, 48).mT,
        "padded": buffer[:, :size].view(5, 4, 48, 32),
        "unaligned": buffer[:, 1 : size + 1].view(5, 4, 48, 32),
    }[layout]
    padding = buffer[:, size + 1 :].clone()
    check_decode(decode_arguments(device, initial_state_source=pool))
    assert torch.equal(buffer[:, size + 1 :], padding)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_padding_gives_zero_and_touches_nothing(device, dtype):
    buffer = torch.randn(7, 4, 48, 32, device=device)
    before = buffer.clone()
    indices = torch.tensor([-1, 2, -2], dtype=dtype, device=device)
    out = check_decode(decode_arguments(device, initial_state_source=buffer[2:], initial_state_indices=indices))
    assert not out[[0, 2]].any()
    assert (buffer != before).flatten(1).any(1).tolist() == [False] * 4 + [True] + [False] * 2


def test_strided_gates(device):
    gates = torch.randn(3, 1, 4, 2, device=device).bfloat16()
    heads = torch.randn(4, 2, device=device)
    indices = torch.tensor([4, 9, 0, 9, 2, 9], device=device)[::2]
    options = {"a": gates[..., 0], "b": gates[..., 1], "A_log": heads[:, 0], "dt_bias": heads[:, 1]}
    check_decode(decode_arguments(device, initial_state_indices=indices, **options))


def test_packed_sequences_and_trailing_padding(device):
    bounds = torch.tensor([0, 2, 2, 5, 6], dtype=torch.int32, device=device)
    indices = torch.tensor([3, 0, 1, -1], device=device)
    out = check_decode(decode_arguments(device, batch=1, steps=8, cu_seqlens=bounds, initial_state_indices=indices))
    assert not out[0, 5:].any()


@pytest.mark.parametrize("rows", [None, [3, -1, 0, 1]])
def test_speculative_decoding_keeps_the_pool_and_each_draft(device, rows):
    drafts = torch.zeros(4, 3, 4, 48, 32, device=device)
    arguments = decode_arguments(device, steps=2, disable_state_update=True, intermediate_states_buffer=drafts)
    if rows:
        arguments["intermediate_state_indices"] = torch.tensor(rows, dtype=torch.int32, device=device)
    pool = arguments["initial_state_source"]
    before = pool.clone()
    check_decode(arguments)
    assert torch.equal(pool, before)
    kernels.fused_sigmoid_gating_delta_rule_update(**arguments | {"disable_state_update": False})
    assert_close(pool[arguments["initial_state_indices"][0]], drafts[rows[0] if rows else 0, 1])


def test_draft_trees_are_refused():
    with pytest.raises(NotImplementedError, match="draft trees"):
        kernels.fused_sigmoid_gating_delta_rule_update(
            **decode_arguments("cpu"), retrieve_parent_token=torch.zeros(3, 1)
        )


def test_a_chain_of_drafts_can_be_replayed_from_its_tuples(device):
    shapes = {"u_states_buffer": [48], "k_states_buffer": [32], "g_states_buffer": []}
    buffers = {name: torch.zeros(3, 2, 4, *shape, device=device) for name, shape in shapes.items()}
    arguments = decode_arguments(device, steps=2)
    pool, slots = arguments["initial_state_source"], arguments["initial_state_indices"].long()
    state = pool[slots]
    with tilec.use_schedule("j=16"):
        kernels.fused_sigmoid_gating_delta_rule_update(**arguments, **buffers)
    for u, k, g in zip(*(buffer.unbind(1) for buffer in buffers.values())):
        state = state * g.exp()[..., None, None] + u[..., None] * k[..., None, :]
    assert_close(state, pool[slots])
