import torch

import tilec as tc
from tilec.backends import triton
from tilec.runtime.arguments import bind
from tilec.variant import Target, describe

N = tc.dims("N")


@tc.kernel
def chain(x: tc.Tensor[N]):
    first, second = tc.empty([N]), tc.empty([N])
    for n in tc.grid(tc.tiles(N)):
        first[n] = x[n] + 1
    for n in tc.grid(tc.tiles(N)):
        second[n] = first[n] * 2
    third = tc.empty([N])
    for n in tc.grid(tc.tiles(N)):
        third[n] = second[n] - x[n]
    return third


def test_a_workspace_is_released_before_the_next_is_allocated(device):
    x = torch.arange(5.0, device=device)
    assert torch.equal(chain(x), x + 2)
    call = bind(chain.definition, {"x": x})
    variant = describe(call.program, call.arguments, Target())
    source = triton.emit(variant, triton.choose_schedule(variant, call.sizes, tc.Schedule()))
    assert source.index("second = empty(") < source.index("del first\n") < source.index("third = empty(")
