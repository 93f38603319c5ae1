"""Switched models against transformers' own torch code."""

import copy

import pytest
import torch

import tilec
from tilec.harness import bench
from tilec.kernels.benchmarks import models
from tilec.kernels.transformers import restore, switch
from tilec.runtime.devices import automatic_backend, default_device
from tilec.runtime.kernel import substituting

transformers = pytest.importorskip("transformers")

DEVICE = default_device()
SMALL = {"vocab_size": 50, "hidden_size": 32, "num_hidden_layers": 2, "pad_token_id": 0, "initializer_range": 0.2}
ATTENDING = SMALL | {"intermediate_size": 48, "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 16}
FAMILIES = {
    "mamba2": (SMALL | {"num_heads": 4, "head_dim": 16, "n_groups": 2, "state_size": 24, "chunk_size": 8}, {"mamba2"}),
    "qwen3_next": (
        ATTENDING
        | {"layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1]}
        | {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
        | {"linear_key_head_dim": 16, "linear_value_head_dim": 24},
        {"gdn_prefill", "gdn_decode", "dual_gemm"},
    ),
    "llama": (ATTENDING, {"dual_gemm"}),
    "gemma3_text": (ATTENDING, {"dual_gemm"}),
}


def small(family, **changes):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family][0] | changes)
    return transformers.AutoModelForCausalLM.from_config(config).to(DEVICE).eval()


def tokens(rows=2, length=21):
    return torch.randint(3, 50, (rows, length), generator=torch.Generator().manual_seed(1)).to(DEVICE)


def generated(model, prompt, steps):
    """The greedy tokens and each step's logits, with the kernels that made them."""
    called = set()
    options = {"do_sample": False, "output_logits": True, "return_dict_in_generate": True, "min_new_tokens": steps}
    with substituting(lambda call: called.add(call.definition.name)):
        out = model.generate(prompt, attention_mask=(prompt != 0).long(), max_new_tokens=steps, **options)
    return (out.sequences, torch.stack(out.logits)), called


def assert_close(ours, theirs):
    # On a GPU, the packages that transformers would use multiply f32 matrices as tf32.
    tolerance = 1e-2 if DEVICE.type == "cuda" else 1e-4
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_generation_is_the_same_and_restoring_undoes_the_switch(family):
    model, prompt = small(family), tokens()
    prompt[0, :5] = 0  # padding
    twin, (expected, _) = copy.deepcopy(model), generated(model, prompt, 4)
    assert switch(model) == switch(model) != []
    result, called = generated(model, prompt, 4)
    assert called == FAMILIES[family][1]
    assert_close(result, expected)
    assert not generated(twin, prompt, 2)[1]
    restore(model)
    result, called = generated(model, prompt, 4)
    assert not called and torch.equal(result[1], expected[1])


@pytest.mark.parametrize("family", ["mamba2", "llama"])
def test_training_gives_the_same_gradients(family):
    def gradients():
        return torch.autograd.grad(model(tokens(), labels=tokens(), use_cache=False).loss, list(model.parameters()))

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
    assert set(called) == FAMILIES[family][1]


@torch.no_grad()
def test_packed_weights_follow_copies_and_updates_and_are_saved(tmp_path):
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
    assert called == {"dual_gemm"} and "Paris" in tokenizer.decode(result[0][0, prompt.shape[1] :])
    assert_close(result, expected)


@pytest.mark.parametrize(("family", "length"), [("mamba2", 1), ("qwen3_next", 1), ("llama", 9)])
def test_the_benchmarks_step_matches_the_usual_one(family, length):
    case = models.case("small", FAMILIES[family][0] | {"model_type": family, "initializer_range": 0.02}, 2, length)
    (ours,) = bench.contenders(case, [automatic_backend(DEVICE)], peers=[])
    entry = bench.check(case, ours, bench.expected_outputs(case, DEVICE), DEVICE)
    assert not entry.problem and 0 < entry.error < 0.01
