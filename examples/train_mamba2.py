"""Trains a small transformers Mamba-2 or Qwen3-Next twice from one start: as it is, and on tilec. The losses agree."""

import argparse
import copy
import inspect
from collections.abc import Iterator

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from tilec.kernels.transformers import switch

SHARED = {"vocab_size": 256, "hidden_size": 64, "num_hidden_layers": 2}
MODELS = {
    "mamba2": {"num_heads": 2, "head_dim": 64, "n_groups": 1, "state_size": 64, "chunk_size": 64},
    "qwen3_next": {
        "layer_types": ["linear_attention", "full_attention"], "mlp_only_layers": [0, 1], "intermediate_size": 128,
        "num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32, "linear_num_key_heads": 1,
        "linear_num_value_heads": 2, "linear_key_head_dim": 64, "linear_value_head_dim": 64,
    },
}  # fmt: skip


def losses(model: PreTrainedModel, steps: int, length: int) -> Iterator[float]:
    """The text is Python's own `argparse` module, a byte at a time."""
    text = torch.tensor(list(inspect.getsource(argparse).encode()), device=model.device)
    optimiser = torch.optim.AdamW(model.parameters(), lr=2e-3)
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        starts = torch.randint(len(text) - length, (2, 1), generator=generator)
        tokens = text[starts + torch.arange(length)]
        with torch.autocast(model.device.type, torch.bfloat16, enabled=model.device.type == "cuda"):
            loss = model(tokens, labels=tokens, use_cache=False).loss
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        yield loss.item()


def train(steps: int, length: int, model: str = "mamba2") -> Iterator[tuple[float, float]]:
    """The loss on transformers' own code and on tilec's, at each step."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(model, **SHARED, **MODELS[model])
    plain = AutoModelForCausalLM.from_config(config).to("cuda" if torch.cuda.is_available() else "cpu").train()
    ours = copy.deepcopy(plain)
    switch(ours)
    return zip(losses(plain, steps, length), losses(ours, steps, length))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--length", type=int, default=160)
    parser.add_argument("--model", choices=MODELS, default="mamba2")
    options = parser.parse_args()
    print("step  transformers   tilec")
    for step, (expected, loss) in enumerate(train(options.steps, options.length, options.model), start=1):
        if step == 1 or step % 20 == 0:
            print(f"{step:4}  {expected:12.4f}  {loss:6.4f}")
        if not abs(loss - expected) <= 0.03 * expected:
            raise SystemExit(f"at step {step} the losses part: {expected} and {loss}")
