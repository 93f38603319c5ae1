"""Hands an emitted module to Triton: to compile it for a target with no GPU, or to run it."""

from __future__ import annotations

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.runtime.errors import OutOfResources

from tilec.backends.triton.cpu import LANGUAGE_LOCK, interpreted
from tilec.backends.triton.hazards import find_hazard
from tilec.backends.triton.module import Launch, Module
from tilec.backends.triton.targets import lanes_of
from tilec.cache import module_from_source
from tilec.errors import BackendError, ScheduleError
from tilec.variant import ALIGNMENT, Binary, Target

_SMALLER = "use smaller tiles or fewer stages"


def compile_module(module: Module, target: Target) -> list[Binary]:
    return [checked_binary(module, launch, target) for launch in module.launches]


def checked_binary(module: Module, launch: Launch, target: Target) -> Binary:
    kernel = compile_launch(module, launch, target)
    if (shared := kernel.metadata.shared) > target.shared_bytes:
        message = f"this grid needs {shared} bytes of shared memory, and {target.arch} has {target.shared_bytes}"
        raise ScheduleError(message, launch.plan.grid.location, _SMALLER)
    _refuse_hazard(kernel, launch)
    return binary_of(kernel, launch)


def binary_of(kernel: Any, launch: Launch) -> Binary:
    assembly, code = ("ptx", "cubin") if "cubin" in kernel.asm else ("amdgcn", "hsaco")
    return Binary(launch.name, kernel.asm[assembly], kernel.asm[code])


def _refuse_hazard(kernel: Any, launch: Launch) -> None:
    forms = getattr(kernel, "asm", {})  # Triton can be told to keep only the binary
    if launch.plan.capability and "ttgir" in forms and (tile := find_hazard(forms["ttgir"])):
        message = f"Triton {triton.__version__} would refill the shared memory of `{tile}` while it is still being read"
        hint = "pin `stages=1`, and please report this kernel, as tilec should have avoided that"
        raise BackendError(message, launch.plan.grid.location, hint)


def _check_when_compiled(function: Any, launch: Launch) -> None:
    """A launch compiles the kernel again for each new specialisation, and each of those must be checked."""
    if not isinstance(function, triton.JITFunction) or hasattr(function, "unchecked_compile"):
        return
    function.unchecked_compile = unchecked = function._do_compile

    def checked_compile(*arguments: Any, **keywords: Any) -> Any:
        kernel = unchecked(*arguments, **keywords)
        try:
            _refuse_hazard(kernel, launch)
        except BackendError:
            function.device_caches.clear()  # or the next call would launch it
            raise
        return kernel

    function._do_compile = checked_compile


def compile_launch(module: Module, launch: Launch, target: Target) -> Any:
    """Triton's compiled kernel, as a launch whose rows are multiples of 16 bytes would get it."""
    function = getattr(module_from_source(module.source), launch.name)
    signature = {p.name: p.signature for p in launch.parameters}
    constexprs = {p.name: p.usual for p in launch.parameters if p.usual is not None}
    aligned = {
        (position,): [["tt.divisibility", ALIGNMENT]] for position, p in enumerate(launch.parameters) if p.aligned
    }
    if not triton.__version__.startswith("3.6."):  # as a launch lists them, so that the two share a cache entry
        aligned |= {(position,): [] for position, p in enumerate(launch.parameters) if p.usual is not None}
    options = launch.plan.launch_options()
    with LANGUAGE_LOCK, getattr(function, "assembler", nullcontext)():
        return triton.compile(ASTSource(function, signature, constexprs, aligned), _gpu_target(target), options)


def _gpu_target(target: Target) -> GPUTarget:
    if found := re.fullmatch(r"sm_(\d+)[af]?", target.arch):
        return GPUTarget("cuda", int(found[1]), 32)
    if re.fullmatch(r"gfx[0-9a-f]+", target.arch):
        return GPUTarget("hip", target.arch, lanes_of(target))
    raise BackendError(
        f"Triton has no target {target.arch!r}", hint="name one such as sm_80, sm_90a, sm_100a or gfx942"
    )


def load_module(module: Module) -> Callable[..., Any]:
    loaded = module_from_source(module.source)
    for launch in module.launches:
        _check_when_compiled(getattr(loaded, launch.name), launch)
    on_gpu = loaded.launch
    on_cpu = cache(lambda: interpreted(loaded, [launch.name for launch in module.launches]))

    def run(*arguments: Any, empty: Callable[..., torch.Tensor] = torch.empty) -> Any:
        first = arguments[module.first_tensor] if module.first_tensor is not None else None
        if not (torch.cuda.is_available() if first is None else first.is_cuda):
            return on_cpu()(*arguments, empty=empty)
        try:
            if first is None or first.get_device() == torch.cuda.current_device():
                return on_gpu(*arguments, empty=empty)
            with torch.cuda.device(first.device):  # Triton launches on the current device
                return on_gpu(*arguments, empty=empty)
        except OutOfResources as error:
            message = f"the schedule needs {error.required} of {error.name}, and this GPU has {error.limit}"
            raise ScheduleError(message, hint=_SMALLER) from None

    return run
