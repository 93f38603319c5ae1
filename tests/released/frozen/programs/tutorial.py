import torch

import tilec as tc

Rows, Vocab = tc.dims("Rows Vocab")


@tc.kernel
@tc.example(Rows=4096, Vocab=32000, dtype=tc.bf16)
def log_softmax(x: tc.Tensor[Rows, Vocab], temperature: float = 1.0):
    out = tc.empty([Rows, Vocab], x.dtype)
    for r in tc.grid(tc.tiles(Rows)):
        top, total = tc.full([r], -1e30), tc.zeros([r])
        for v in tc.tiles(Vocab):
            scores = x[r, v] / temperature
            new = tc.maximum(top, tc.max(scores, axis=1))
            total = total * tc.exp(top - new) + tc.sum(tc.exp(scores - new[:, None]), axis=1)
            top = new
        for w in tc.tiles(Vocab):
            out[r, w] = x[r, w] / temperature - (top + tc.log(total))[:, None]
    return out

x = torch.randn(5, 300)
torch.testing.assert_close(log_softmax(x, temperature=2.0), torch.log_softmax(x / 2, dim=1))

def backward(grad, temperature, *, result):
    return {"x": (grad - result.exp() * grad.sum(1, keepdim=True)) / temperature}


log_softmax = log_softmax.with_backward(backward)

x.requires_grad_()
ours, theirs = (torch.autograd.grad(y[:, 0].sum(), x) for y in (log_softmax(x), x.log_softmax(1)))
torch.testing.assert_close(ours, theirs)
