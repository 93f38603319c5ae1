from unittest import mock

import torch

from tests.language.sources import from_tile, module, program_for
from tilec.backends import triton
from tilec.runtime.devices import target_named
from tilec.runtime.launchers import read_schedule
from tilec.variant import describe


def planned(body, signature, schedule="", arch="sm_90a", dtype=torch.float32, **shapes):
    """The variant and the schedule of a snippet, on contiguous tensors of these shapes."""
    tensors = {name: torch.empty(shape, dtype=dtype, device="meta") for name, shape in shapes.items()}
    program = program_for(from_tile(module(body, signature)), **tensors)
    variant = describe(program, list(tensors.values()), target_named(arch))
    sizes = {each.value.name: shapes[each.tensor.name][each.dim] for each in program.dimensions}
    return variant, triton.choose_schedule(variant, sizes, read_schedule(program, schedule))


def compile_text(*arguments, **keywords):
    """Triton's own forms of the first launch: "ttgir", "ptx" and so on."""
    from tilec.backends.triton.compiler import compile_launch

    variant, schedule = planned(*arguments, **keywords)
    emitted = triton.write_module(variant, schedule)
    return compile_launch(emitted, emitted.launches[0], variant.target).asm


def pipelined_ir(variant, schedule):
    """The TTGIR of the first launch. Stopping there saves the seconds that LLVM and ptxas take."""
    from triton.backends.nvidia.compiler import CUDABackend

    from tilec.backends.triton.compiler import compile_launch

    class Stopped(Exception):
        pass

    def stop(backend, ttgir, *_):
        raise Stopped(str(ttgir))

    emitted = triton.write_module(variant, schedule)
    with mock.patch.object(CUDABackend, "make_llir", stop):
        try:
            return compile_launch(emitted, emitted.launches[0], variant.target).asm["ttgir"]  # if Triton has it cached
        except Stopped as stopped:
            return stopped.args[0]
