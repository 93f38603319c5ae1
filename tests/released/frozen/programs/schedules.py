import torch

import tilec
from tilec import kernels

a, b = torch.randn(2, 64, 64).bfloat16()

with tilec.use_schedule("m=32 n=64 stages=3"):  # for every kernel that this thread calls inside
    kernels.matmul(a, b)

schedule = tilec.Schedule(tiles={"m": 32}, grids=(tilec.GridSchedule(stages=3),))
pinned = tilec.load("kernels/matmul.tile").matmul.with_schedule(schedule)  # for good; it takes text too
pinned(a, b)
