import torch
import tilec

matmul = tilec.load("kernels/matmul.tile").matmul
a, b = torch.randn(200, 136).bfloat16(), torch.randn(136, 264).bfloat16()
with tilec.use_backend("simulator"), tilec.use_schedule("m=64 n=64 pingpong=true"):
    out = matmul(a, b)
