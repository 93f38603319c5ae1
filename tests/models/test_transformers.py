"""Switched models against transformers' own torch code."""

import copy

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import tilec
from tilec import kernels
from tilec.harness import bench
from tilec.kernels.benchmarks import models
from tilec.kernels.transformers import restore, switch
from tilec.runtime.devices import automatic_backend, default_device
from tilec.runtime.kernel import substituting

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

DEVICE = default_device()
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "initializer_range": 0.2}
ATTENDING = SMALL | {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
HYBRID = ATTENDING | {"layer_types": ["linear_attention", "full_attention"]}
DELTA = HYBRID | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
DELTA |= {"linear_key_head_dim": 16, "linear_value_head_dim": 24}
MAMBA = ATTENDING | {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_n_groups": 2, "mamba_d_state": 24}
MAMBA |= {"mamba_chunk_size": 8}
EXPERTS = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
INDEXER |= {"indexer_budget": 8, "indexer_compress_ratio": 2}
SCANS = {"causal_conv", "mamba2_packed", "real_tokens", "gated_norm", "mamba2_step"}
RULES = {"causal_conv", "gdn_prefill", "real_tokens", "gated_norm", "delta_step"}
MLP = {"dual_gemm_apart"}
FAMILIES = {
    "mamba2": (SMALL | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 24, "chunk_size": 8}, SCANS),
    "bamba": (MAMBA | {"attn_layer_indices": [1]}, SCANS),
    "falcon_h1": (MAMBA | {"mamba_d_ssm": 64, "mamba_rms_norm": True, "ssm_in_multiplier": 0.5}, SCANS),
    "granitemoehybrid": (MAMBA | HYBRID | {"num_local_experts": 0, "shared_intermediate_size": 8}, SCANS),
    "nemotron_h": (
        ATTENDING
        | {"layers_block_type": ["mamba", "attention"], "mamba_num_heads": 4, "mamba_head_dim": 16}
        | {"n_groups": 2, "ssm_state_size": 24, "chunk_size": 8},
        SCANS,
    ),
    "zamba2": (
        SMALL
        | {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_ngroups": 2, "mamba_d_state": 24}
        | {"num_attention_heads": 2, "chunk_size": 8, "intermediate_size": 16},
        SCANS,
    ),
    "qwen3_next": (DELTA | {"mlp_only_layers": [0, 1]}, RULES | MLP),
    "qwen3_5_text": (DELTA, RULES | MLP),
    "qwen3_5_moe_text": (DELTA | EXPERTS, RULES),
    "qwen4_text": (DELTA | {"output_gate_type": "sigmoid"}, RULES),
    "qwen4_moe_text": (DELTA | EXPERTS, RULES),
    "qwen4_exp_text": (DELTA | EXPERTS | INDEXER, RULES),
    "olmo_hybrid": (DELTA | {"eos_token_id": 1}, RULES),
    "kimi_linear": (
        HYBRID
        | {"linear_num_heads": 2, "linear_head_dim": 16, "num_key_value_heads": 2, "mlp_layer_types": ["dense"] * 2},
        RULES - {"gdn_prefill"} | {"kda_prefill"},
    ),
    "llama": (ATTENDING, MLP),
    "gemma3_text": (ATTENDING, MLP),
}
RECURRENT = [family for family, (_, called) in FAMILIES.items() if called != MLP]


def small(family, **changes):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this release of transformers has no {family}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()
    if family == "falcon_h1":
        for layer in model.model.layers:
            layer.mamba.norm.register_forward_hook(token_by_token)
    return model


def token_by_token(norm, inputs, _):
    """In transformers 5.17 this norm drops the axis of a single token, and a decode step then mixes a batch's rows."""
    return norm.forward(*(each.flatten(0, -2) for each in inputs)).view(inputs[0].shape)


def tokens(rows=2, length=21):
    return torch.randint(3, 50, (rows, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def generated(model, prompt, steps, **more):
    """The greedy tokens and each step's logits, with the kernels that made them."""
    called = set()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "min_new_tokens": steps}
    with substituting(lambda call: called.add(call.definition.name)):
        out = model.generate(prompt, attention_mask=(prompt != 0).long(), max_new_tokens=steps, **options | more)
    return (out.sequences, torch.stack(out.logits)), called


def assert_close(ours, theirs):
    # On a GPU, the packages that transformers would use multiply f32 matrices as tf32.
    tolerance = 1e-2 if DEVICE.type == "cuda" else 1e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_is_the_same_and_restoring_undoes_the_switch(family):
    model, prompt = small(family), tokens()
    prompt[0, :5] = 0  # padding
    twin, (expected, _) = copy.deepcopy(model), generated(model, prompt, 3)
    assert switch(model) == switch(model) != []
    result, called = generated(model, prompt, 3)
    assert called == FAMILIES[family][1]
    assert_close(result, expected)
    assert not generated(twin, prompt, 2)[1]
    restore(model)
    result, called = generated(model, prompt, 3)
    assert not called and torch.equal(result[1], expected[1])


def first_mixer(model):
    return next(module for module in model.modules() if hasattr(module, "conv1d") and hasattr(module, "layer_idx"))


def hidden(rows, length):
    return torch.randn(rows, length, 32, generator=torch.Generator().manual_seed(2)).to(DEVICE)


@pytest.mark.parametrize("family", RECURRENT)
def test_beam_search_is_the_same(family):
    model, prompt = small(family), tokens(1, 6)
    expected, _ = generated(model, prompt, 3, num_beams=2)
    switch(model)
    assert_close(generated(model, prompt, 3, num_beams=2)[0], expected)


@pytest.mark.parametrize("family", RECURRENT)
@torch.no_grad()
def test_packed_sequences_and_prefill_in_chunks(family):
    model, h = small(family), hidden(1, 15)
    mixer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
    first, second = mixer(h[:, :7]), mixer(h[:, 7:])
    switch(model)
    bounds = torch.tensor([0, 7, 9], dtype=torch.int32, device=DEVICE)
    assert_close(mixer(h[:, :9], cache_params=cache, cu_seq_lens_q=bounds), torch.cat([first, second[:, :2]], dim=1))
    assert_close(mixer(h[:, 9:13], cache_params=cache), second[:, 2:6])
    restore(model)  # transformers' own code goes on from the same cache.
    assert_close(mixer(h[:, 13:], cache), second[:, 6:])


@torch.no_grad()
def test_seq_idx_parts_the_sequences_of_each_row():
    model, h = small("mamba2"), hidden(2, 9)
    mixer, seq_idx = first_mixer(model), torch.tensor([[0] * 4 + [1] * 5, [1] * 9], device=DEVICE)
    expected = torch.cat([torch.cat([mixer(h[:1, :4]), mixer(h[:1, 4:])], dim=1), mixer(h[1:])])
    switch(model)
    assert_close(mixer(h, seq_idx=seq_idx), expected)


@pytest.mark.parametrize("options", [{"mamba_rms_norm": False}, {"mamba_norm_before_gate": False}], ids=str)
@torch.no_grad()
def test_falcons_other_norms(options):
    model = small("falcon_h1", **options)
    expected = first_mixer(model)(hidden(1, 5))
    switch(model)
    assert_close(first_mixer(model)(hidden(1, 5)), expected)


@pytest.mark.parametrize("family", ["mamba2", "qwen3_5_text"])
@torch.no_grad()
def test_a_cache_that_records_can_be_rolled_back(family):
    model, h = small(family), hidden(2, 9)
    mixer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
    if not hasattr(cache, "get_recurrent_states_to_keep"):
        pytest.skip("this release of transformers cannot roll a state back")
    expected = mixer(h)
    switch(model)
    cache.layers[0].activate_past_recording(3)
    assert_close(mixer(h[:, :2], cache), expected[:, :2])
    assert_close(mixer(h[:, 2:8], cache), expected[:, 2:8])
    cache.layers[0].crop(-3)
    assert_close(mixer(h[:, 5:6], cache), expected[:, 5:6])
    assert_close(mixer(h[:, 6:], cache), expected[:, 6:])
    assert cache.layers[0].get_seq_length() == 9


def test_decode_runs_without_no_grad():
    model, h = small("mamba2"), hidden(2, 6)
    mixer, cache = first_mixer(model), transformers.DynamicCache(config=model.config)
    expected = mixer(h)
    switch(model)
    assert_close(torch.cat([mixer(part, cache) for part in h.split([4, 1, 1], dim=1)], dim=1), expected)


@pytest.mark.parametrize(
    ("family", "use_cache"), [("mamba2", False), ("mamba2", True), ("qwen3_next", False), ("llama", False)]
)
def test_training_gives_the_same_gradients(family, use_cache):
    def gradients():
        loss = model(tokens(), labels=tokens(), use_cache=use_cache).loss
        return torch.autograd.grad(loss, list(model.parameters()))

    model = small(family).train()
    expected = gradients()
    switch(model)
    assert_close(gradients(), expected)


@pytest.mark.parametrize("family", ["mamba2", "llama"])
@torch.no_grad()
def test_a_switched_model_compiles_whole(family):
    model = small(family, num_hidden_layers=1)
    expected = model(tokens(), use_cache=False).logits
    switch(model.double())
    model.float().load_state_dict(small(family, num_hidden_layers=1).state_dict())
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    called = []
    with substituting(lambda call: called.append(call.definition.name)):
        assert_close(compiled(tokens(), use_cache=False).logits, expected)
    assert set(called) == FAMILIES[family][1] - {"mamba2_step"}
    model.load_state_dict({name: 2 * weight for name, weight in model.state_dict().items()}, assign=True)
    assert_close(compiled(tokens(), use_cache=False).logits, model(tokens()).logits)


@torch.no_grad()
def test_weights_follow_copies_and_updates_and_are_saved(tmp_path):
    model = small("llama")
    switch(model)
    model = copy.deepcopy(model)
    for _ in range(2):
        model.model.layers[0].mlp.up_proj.weight.mul_(3)
        ours = model(tokens()).logits
    model.save_pretrained(tmp_path)
    assert_close(ours, type(model).from_pretrained(tmp_path).to(DEVICE)(tokens()).logits)
    with torch.autocast(DEVICE.type, dtype=torch.bfloat16):
        assert model.model.layers[0].mlp(torch.ones(3, 32, dtype=torch.bfloat16, device=DEVICE)).dtype == torch.bfloat16


@torch.no_grad()
def test_a_switched_model_is_saved_whole_and_lets_old_weights_go(tmp_path):
    model = small("qwen3_5_text")
    switch(model)
    expected = model(tokens(1, 5)).logits
    safetensors.save_model(model, tmp_path / "model.safetensors")
    torch.save(model, tmp_path / "model.pt")
    loaded = torch.load(tmp_path / "model.pt", weights_only=False)
    assert torch.equal(loaded(tokens(1, 5)).logits, expected) and generated(loaded, tokens(1, 5), 1)[1]
    old = StorageWeakRef(model.model.layers[0].mlp.up_proj.weight.untyped_storage())
    model.bfloat16()
    assert old.expired()


def test_what_cannot_be_switched_is_named():
    with pytest.warns(UserWarning, match="have a bias"), pytest.raises(tilec.ArgumentError, match="no layer"):
        switch(small("llama", mlp_bias=True))
    with pytest.raises(tilec.ArgumentError, match="offloaded"):
        switch(small("llama").to("meta"))
    model = small("llama")
    switch(model)
    mlp = model.model.layers[0].mlp
    mlp.up_proj = torch.nn.Sequential(mlp.up_proj)
    with pytest.raises(tilec.TilecError, match="replaced after"):
        model(tokens())


def test_a_pretrained_model_says_the_same():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)
    except OSError as error:
        pytest.skip(f"cannot download {name}: {error}")
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt").input_ids.to(DEVICE)
    expected, _ = generated(model, prompt, 7)
    assert len(switch(model)) == 30
    with tilec.use_schedule("n=768 k=576" if DEVICE.type == "cpu" else None):  # large tiles interpret faster
        result, called = generated(model, prompt, 7)
    assert called == MLP and "Paris" in tokenizer.decode(result[0][0, prompt.shape[1] :])
    assert_close(result, expected)


@pytest.mark.parametrize(("family", "length"), [("mamba2", 1), ("qwen3_next", 1), ("llama", 9), ("mamba2", 9)])
def test_the_benchmarks_step_matches_the_usual_one(family, length):
    make = models.layer_case if (family, length) == ("mamba2", 9) else models.case
    case = make("small", FAMILIES[family][0] | {"model_type": family, "initializer_range": 0.02}, 2, length)
    (ours,) = bench.contenders(case, [automatic_backend(DEVICE)], peers=[])
    entry = bench.check(case, ours, bench.expected_outputs(case, DEVICE), DEVICE)
    assert not entry.problem and 0 < entry.error < 0.01


def test_the_benchmark_tells_a_deep_models_rounding_from_a_fault(monkeypatch):
    settings = FAMILIES["mamba2"][0] | {"model_type": "mamba2", "num_hidden_layers": 6, "initializer_range": 0.9}
    case, mixer = models.case("deep", settings, 12, 1), kernels.mamba2_mixer
    (ours,) = bench.contenders(case, [automatic_backend(DEVICE)], peers=[])
    expected = bench.expected_outputs(case, DEVICE)
    assert expected.outputs[0].dtype == torch.float32 and bench.TOLERANCE < expected.tolerance < 0.25
    assert not bench.accuracy(case.rounded(bench.seeded_inputs(case, DEVICE)), expected)[1]
    monkeypatch.setattr(kernels, "mamba2_mixer", lambda *, A, **others: mixer(A=8 * A, **others))
    assert bench.check(case, ours, expected, DEVICE).problem.startswith("wrong")
