import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tilec.kernels.transformers import restore, switch

model = LlamaForCausalLM(LlamaConfig(vocab_size=99, hidden_size=64, intermediate_size=96, num_hidden_layers=1))
assert switch(model) == ["model.layers.0.mlp"]
logits = model(torch.tensor([[1, 2, 3]])).logits
restore(model)
