"""Builds kernels from snippets, and checks and runs them with nothing but the interpreter."""

import textwrap

import torch

import tilec
from tilec.interpreter import interpret
from tilec.ir import DTYPES
from tilec.ir.functions import torch_dtype
from tilec.language import bind_sizes, check, from_function, load_text
from tilec.passes import tilings

HEADER = 'import tilec as tc\nM, N, K = tc.dims("M N K")\n'
DTYPE_OF = {torch_dtype(dtype): dtype for dtype in DTYPES}


def module(body, signature, helpers=""):
    body = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
    return f"{HEADER}{textwrap.dedent(helpers)}\n@tc.kernel\ndef kernel({signature}):\n{body}\n"


def from_tile(text):
    return load_text(text, "test.tile")["kernel"]


def kernel(body, signature, helpers=""):
    """A kernel to call, on whichever backend is selected."""
    return tilec.Kernel(from_tile(module(body, signature, helpers)))


def from_python(text, folder):
    """The same text as a Python module, without the runtime that `tc.kernel` would bring in."""
    path = folder / "test_module.py"
    path.write_text(text.replace("@tc.kernel", "@from_function"), encoding="utf-8")
    scope = {"from_function": from_function}
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec", dont_inherit=True), scope)
    return scope["kernel"]


def program_for(definition, /, **arguments):
    tensors = {name: item for name, item in arguments.items() if isinstance(item, torch.Tensor)}
    sizes = bind_sizes(definition, {name: tuple(tensor.shape) for name, tensor in tensors.items()})
    constants = {name: item for name, item in arguments.items() if name not in tensors}
    return check(definition, {name: DTYPE_OF[tensor.dtype] for name, tensor in tensors.items()}, constants, sizes)


def run(definition, tiles=None, **arguments):
    program = program_for(definition, **arguments)
    tiles = tiles or {tiling.name: tiling.fixed or 4 for tiling in tilings(program)}
    return interpret(program, [arguments[parameter.name] for parameter in program.parameters], tiles)
