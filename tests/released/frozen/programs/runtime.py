import torch

import tilec

norms = tilec.load("examples/rms_norm.tile")  # also norms["rms_norm"], or `for kernel in norms`
x, weight = torch.randn(4, 96), torch.ones(96)
out = norms.rms_norm(x, weight, eps=1e-5)

with tilec.use_backend("triton"):
    torch.testing.assert_close(norms.rms_norm(x, weight, eps=1e-5), out)

def backward(grad, x, weight, eps, *, needs):
    scale = (x.square().mean(1, keepdim=True) + eps).rsqrt()
    unit, pulled = x * scale, grad * weight
    return {
        "x": scale * (pulled - unit * (pulled * unit).mean(1, keepdim=True)),
        "weight": (grad * unit).sum(0) if "weight" in needs else None,
    }


rms_norm = norms.rms_norm.with_backward(backward)
rms_norm(x, weight.requires_grad_()).sum().backward()
torch.testing.assert_close(weight.grad, rms_norm(x, torch.ones(96)).sum(0))

compiled = torch.compile(lambda x: rms_norm(x, weight) + 1, fullgraph=True, dynamic=True, backend="aot_eager")
torch.testing.assert_close(compiled(x), rms_norm(x, weight) + 1)
torch.library.opcheck(*rms_norm.as_operator(x, weight))  # the operator for this call, and its arguments
