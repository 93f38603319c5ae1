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
