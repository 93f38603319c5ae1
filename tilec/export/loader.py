"""Kernels that `tilec export` compiled. They need torch and apache-tvm-ffi, and neither tilec nor a compiler.

This file is copied into each export, whose `__init__.py` calls `load_kernels`.
"""

from __future__ import annotations

import inspect
import json
import math
import platform
import re
from collections.abc import Callable, Mapping
from functools import cache, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch.autograd import forward_ad

FORMAT = 1
MANIFEST = "manifest.json"

# The extensions of x86-64 and of AArch64 that a compiler may use unasked, by the start of their names in Linux.
_EXTENSIONS = re.compile(
    "abm|adx|apx|avx|bmi|cx16|f16c|fma|gfni|lahf|movbe|pni|popcnt|sse|ssse|tbm|xop"
    "|asimd|atomics|bf16|cssc|flagm|fphp|frint|i8mm|i?lrcpc|mops|sha3|sve"
)


@cache
def cpu_features() -> frozenset[str]:
    """The instruction set extensions of this machine's processor."""
    description = Path("/proc/cpuinfo").read_text(encoding="utf-8")
    listed = re.search(r"^(?:flags|Features)\s*:(.*)", description, re.MULTILINE)
    return frozenset(filter(_EXTENSIONS.match, listed[1].split() if listed else ()))


def spelled(constant: object) -> object:
    """A constant as the manifest holds it. A function is known by its name, such as "tc.silu"."""
    if constant is None or isinstance(constant, bool | int | float | str):
        return constant
    return getattr(constant, "__name__", None) or repr(constant)


def load_kernels(folder: Path, error: Callable[[str], Exception] = RuntimeError) -> dict[str, Callable[..., Any]]:
    try:
        manifest = json.loads((folder / MANIFEST).read_text(encoding="utf-8"))
        found = manifest["format"]
    except (OSError, ValueError, LookupError, TypeError) as cause:
        raise error(f"{folder} is not what `tilec export` writes: {cause!r}") from None
    if found != FORMAT:
        raise error(f"{folder} was exported in format {found}, and this loader reads format {FORMAT}; export it again")
    if manifest["host"] != platform.machine():
        raise error(f"{folder} was exported on {manifest['host']}, and this machine is {platform.machine()}")
    if missing := [name for name in manifest.get("cpu_features", ()) if name not in cpu_features()]:
        raise error(
            f"{folder} was exported for a processor with {', '.join(missing)}, which this one lacks; "
            "export it again on this kind of machine, or with CuTe DSL 4.9 or newer"
        )

    @cache
    def require_architecture(device: torch.device) -> None:
        nvidia = device.type == "cuda" and not torch.version.hip
        here = "sm_{}{}".format(*torch.cuda.get_device_capability(device)) if nvidia else device.type
        if here != manifest["arch"].rstrip("a"):
            raise error(f"{folder} was exported for {manifest['arch']}, and these tensors are on {here} ({device})")

    return {name: _kernel(folder, name, each, require_architecture) for name, each in manifest["kernels"].items()}


def _kernel(
    folder: Path, name: str, kernel: Mapping[str, Any], require_architecture: Callable[[torch.device], None]
) -> Callable[..., Any]:
    signature = inspect.Signature([_parameter(**each) for each in kernel["parameters"]])
    variants = [(each, _entry(folder, each)) for each in kernel["variants"]]

    @lru_cache(maxsize=1024)
    def nearest_first(shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> list[tuple[Any, Callable[..., Any]]]:
        def distance(variant: Mapping[str, Any]) -> float:
            pairs = (pair for key, shape in shapes for pair in zip(shape, variant["shapes"].get(key, ())))
            return sum(abs(math.log((ours + 1) / (theirs + 1))) for ours, theirs in pairs)

        return sorted(variants, key=lambda pair: distance(pair[0]))

    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        given = bound.arguments
        tensors = {key: value for key, value in given.items() if isinstance(value, torch.Tensor)}
        for key, tensor in tensors.items():
            require_architecture(tensor.device)
            if not _is_plain(tensor):
                raise ValueError(f"{name}: `{key}` must be a dense tensor that holds its own values")
            if tensor.requires_grad and torch.is_grad_enabled():
                raise ValueError(f"{name} has no backward pass, but `{key}` requires a gradient; use torch.no_grad()")
            if forward_ad.unpack_dual(tensor).tangent is not None:
                raise ValueError(f"{name} has no forward-mode derivative, but `{key}` has a tangent; detach it")
        refusals = []
        for variant, entry in nearest_first(tuple((key, tuple(each.shape)) for key, each in tensors.items())):
            try:
                for key, constant in variant["constants"].items():
                    if repr(spelled(given[key])) != repr(constant):
                        raise ValueError(f"{name}: {key} must be {constant!r}")
                return entry(*(given[key] for key in variant["arguments"]))
            except ValueError as refusal:  # a variant checks its arguments before it launches anything
                refusals.append(str(refusal))
        raise ValueError("\n  ".join(["no exported variant fits this call:", *dict.fromkeys(refusals)]))

    call.__name__ = call.__qualname__ = name
    call.__module__ = __name__.rpartition(".")[0]  # the export's package, where pickle will look for it
    vars(call)["__signature__"] = signature
    return call


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its values lie at its address, which is untrue of sparse tensors, lazy views and wrappers."""
    wrapper = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    transformed = torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return tensor.layout == torch.strided and not (wrapper or transformed or tensor.is_nested or tensor.is_neg())


def _parameter(name: str, keyword_only: bool, default: object = inspect.Parameter.empty) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY if keyword_only else inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Parameter(name, kind, default=default)


def _entry(folder: Path, variant: Mapping[str, Any]) -> Callable[..., Any]:
    """The variant's host code, which checks its arguments, with each launch bound to its shared library."""
    import tvm_ffi

    scope: dict[str, Any] = {}
    for variable, file in variant["launches"].items():
        library = tvm_ffi.load_module(str(folder.absolute() / file))
        scope[variable] = SimpleNamespace(library=library, run=library["launch"])
    path = folder / variant["host"]
    exec(compile(path.read_bytes(), path, "exec"), scope)
    return scope[variant["entry"]]  # type: ignore[no-any-return]
