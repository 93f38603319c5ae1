"""What a device is, and which backends can run on it."""

from __future__ import annotations

import importlib
import importlib.util
import re
import warnings
from functools import cache
from pathlib import Path
from typing import cast

import torch

from tilec.cache import cache_root, compiler_digest, replacing
from tilec.errors import BackendError
from tilec.variant import Backend, Target

# The module that each backend imports, and the package that brings it.
_NEEDS = {"cutedsl": ("cutlass", "nvidia-cutlass-dsl"), "triton": ("triton", "triton")}
# The compute capabilities that CuTe DSL serves. Their own instructions need the "a" suffix, as in sm_90a.
_ARCH_SPECIFIC = (90, 100, 103)
UNPROVEN = ("sm_100a", "sm_103a")  # compiled and simulated by the tests, and never run

# The usual card of each architecture, for compiling where there is none: multiprocessors, KiB of shared memory.
_USUAL_CARDS = {
    "sm_80": (108, 163),
    "sm_90a": (132, 227),
    "sm_100a": (148, 227),
    "sm_103a": (148, 227),
    "gfx942": (304, 64),
    "gfx950": (256, 160),
}
# Those that Triton or CuTe DSL can compile for. The local GPU's is accepted too, whatever it is.
_ARCHITECTURES = """
    sm_70 sm_72 sm_75 sm_80 sm_86 sm_87 sm_88 sm_89 sm_90a sm_100a sm_101 sm_103a sm_107 sm_110 sm_120 sm_121
    gfx906 gfx908 gfx90a gfx942 gfx950 gfx1030 gfx1100 gfx1101 gfx1102 gfx1103 gfx1150 gfx1151 gfx1152 gfx1153
    gfx1200 gfx1201 gfx1250
""".split()


@cache
def target_of(device: torch.device) -> Target:
    """A CPU stands in for the default GPU, which is what the simulator and Triton's interpreter imitate."""
    if device.type != "cuda":
        return Target()
    if torch.version.hip:
        card = torch.cuda.get_device_properties(device)
        return Target(card.gcnArchName.partition(":")[0], card.multi_processor_count, card.shared_memory_per_block)
    major, minor, multiprocessors, shared_bytes = _driver_attributes(device.index or 0)
    return Target(_arch_name(10 * major + minor), multiprocessors, shared_bytes)


def target_named(arch: str | None) -> Target:
    """The local GPU if it has this architecture or none is named, else the usual card that has it."""
    local = target_of(default_device())
    if arch is None:
        return local
    if nvidia := re.fullmatch(r"sm_(\d{2,3})a?", arch):
        arch = _arch_name(int(nvidia[1]))
    if arch not in (*_ARCHITECTURES, local.arch):
        raise BackendError(f"{arch!r} is not an architecture that tilec knows", hint=f"use {', '.join(_ARCHITECTURES)}")
    multiprocessors, kibibytes = _USUAL_CARDS.get(arch, (84, 99 if nvidia else 64))
    return local if local.arch == arch else Target(arch, multiprocessors, kibibytes * 1024)


def default_device() -> torch.device:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else torch.device("cpu")


def automatic_backend(device: torch.device) -> str:
    if device.type != "cuda":
        return "interpreter"
    if why_unavailable("cutedsl", device):
        return "triton"
    arch = target_of(device).arch
    if arch in UNPROVEN and not _verified_marker(arch).exists():
        _warn_unproven(arch)
        return "triton"
    return "cutedsl"


def record_verdict(arch: str, passed: bool) -> None:
    """Whether the CuTe DSL backend, as it is now, has passed `tilec verify` on a card of an unproven architecture."""
    if passed:
        with replacing(_verified_marker(arch)) as draft:
            draft.touch()
    else:
        _verified_marker(arch).unlink(missing_ok=True)


def fastest_backend(target: Target) -> str:
    return "cutedsl" if target.arch == "sm_90a" else "triton"


def why_unavailable(name: str, device: torch.device) -> str | None:
    """Why a backend cannot run tensors on this device, or None if it can."""
    if name == "interpreter":
        return None
    if name == "cutedsl" and (device.type != "cuda" or torch.version.hip):
        return f"it needs tensors on an NVIDIA GPU, and these are on {device}"
    if name == "cutedsl" and (arch := target_of(device).arch) not in map(_arch_name, _ARCH_SPECIFIC):
        return f"it needs a Hopper or Blackwell data-centre GPU, and this one is {arch}"
    if name == "simulator" and device.type != "cpu":
        return f"it needs tensors on the CPU, and these are on {device}"
    if device.type not in ("cpu", "cuda"):
        return f"it does not support {device.type} tensors"
    try:
        module = backend_module(name)
    except BackendError as error:
        return error.message
    return module.unavailable(device) if hasattr(module, "unavailable") else None


def backend_module(name: str) -> Backend:
    module, package = _NEEDS.get(name, ("tilec", "tilec"))
    if importlib.util.find_spec(module) is None:
        raise BackendError(f"the {name} backend needs the package {package}, which is not installed")
    try:
        return cast(Backend, importlib.import_module(f"tilec.backends.{name}"))
    except ModuleNotFoundError as error:
        raise BackendError(f"the {name} backend needs the module {error.name}, which is not installed") from error


def _verified_marker(arch: str) -> Path:
    """The file that exists once `tilec verify` has passed on this architecture with this compiler."""
    return cache_root() / "verified" / f"{arch}-{compiler_digest()[:16]}"


@cache
def _warn_unproven(arch: str) -> None:
    warnings.warn(
        f"tilec is using Triton, because its CuTe DSL backend is not yet proven on {arch}. Once `tilec verify` has"
        " passed here on a kernel with a dot, CuTe DSL is the default. TILEC_BACKEND=cutedsl names it now.",
        stacklevel=1,
    )


def _arch_name(capability: int) -> str:
    suffix = "a" if capability in _ARCH_SPECIFIC else ""
    return f"sm_{capability}{suffix}"


def _driver_attributes(index: int) -> list[int]:
    try:
        from cuda.bindings import driver
    except ModuleNotFoundError as error:
        raise BackendError("reading a GPU's limits needs the package cuda-python, which is not installed") from error

    def checked(status: driver.CUresult, value: int = 0) -> int:
        if status != driver.CUresult.CUDA_SUCCESS:
            raise BackendError(f"the CUDA driver could not describe device {index}: {status.name}")
        return value

    checked(*driver.cuInit(0))
    handle = checked(*driver.cuDeviceGet(index))
    attributes = (
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT,
        driver.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
    )
    return [int(checked(*driver.cuDeviceGetAttribute(attribute, handle))) for attribute in attributes]
