import torch

from tilec import kernels

x, weight = torch.randn(16, 256), torch.randn(64, 256)
x_scale, weight_scale = (each.abs().amax(1, keepdim=True) / 448 for each in (x, weight))
x8, weight8 = (x / x_scale).to(torch.float8_e4m3fn), (weight / weight_scale).to(torch.float8_e4m3fn)
y = kernels.scaled_matmul(x8, weight8.T, x_scale, weight_scale)
assert (y - x @ weight.T).norm() < 0.05 * y.norm()
