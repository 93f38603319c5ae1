"""What a backend is given to compile, and what it must offer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

from tilec.ir import Program, Tensor
from tilec.schedule import Schedule

# Unless a variant is `wide`, every size and integer argument is smaller than this in magnitude.
NARROW_LIMIT = 2**30
ALIGNMENT = 16


@dataclass(frozen=True)
class Storage:
    """What a variant fixes about one tensor's memory."""

    unit_dim: int | None  # the axis whose stride is 1
    aligned: bool  # the address and every other stride are multiples of ALIGNMENT bytes
    broadcast: bool = False  # another axis, longer than 1, has stride 0


@dataclass(frozen=True)
class Target:
    """A GPU: its architecture ("sm_90a", "sm_80", "gfx942", ...) and the limits that planning needs."""

    arch: str = "sm_90a"
    multiprocessors: int = 132
    shared_bytes: int = 227 * 1024  # the most that one block may have


@dataclass(frozen=True, eq=False)
class Variant:
    """A checked program with all else that its code depends on, but for the schedule."""

    program: Program
    storage: Mapping[str, Storage]  # of each tensor argument, by name
    target: Target
    wide: bool = False

    def storage_of(self, tensor: Tensor) -> Storage:
        """An argument's storage, or what can be proved of a `tc.empty`."""
        raise NotImplementedError


@dataclass(frozen=True)
class Binary:
    """One launch, compiled."""

    name: str
    assembly: str  # PTX, or AMDGCN
    code: bytes  # a cubin, or an hsaco


class Backend(Protocol):
    """A module that turns variants into code. Only `load`'s result needs a device."""

    def choose_schedule(self, variant: Variant, sizes: Mapping[str, int], pinned: Schedule) -> Schedule:
        """`pinned`, completed by the cost model for these dimensions and integer arguments."""

    def emit(self, variant: Variant, schedule: Schedule) -> str:
        """A Python module that runs without tilec, or a `ScheduleError`."""

    def explain(self, variant: Variant, schedule: Schedule) -> str:
        """Every decision that was taken, for a person to read."""

    def binaries(self, variant: Variant, schedule: Schedule) -> list[Binary]:
        """Compiles for the variant's target, with no GPU."""

    def load(self, variant: Variant, schedule: Schedule) -> Callable[..., Any]:
        """`run(*arguments, empty=torch.empty)`, for the program's parameters, already checked."""
