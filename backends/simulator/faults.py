"""What the simulator reports."""

from __future__ import annotations

from tilec.errors import BackendError, Location
from tilec.ir import Op

DEADLOCK = "deadlock"
EARLY_READ = "read before arrival"
OVERWRITE = "overwrite before release"
NO_FENCE = "missing fence"
NO_SYNC = "missing sync"
BARRIER = "misused barrier"
OUT_OF_BOUNDS = "access out of bounds"
ILLEGAL = "illegal instruction"
UNFINISHED = "unfinished at exit"


class Fault(BackendError):
    """A plan would hang, race or trap on a GPU. Its message starts with its kind."""

    @property
    def kind(self) -> str:
        return self.message.partition(":")[0]


def fault(kind: str, text: str, location: Location | None = None) -> Fault:
    """A warp group that is running adds its own location."""
    return Fault(f"{kind}: {text}", location)


def require(condition: object, kind: str, text: str) -> None:
    if not condition:
        raise fault(kind, text)


def describe(op: Op) -> str:
    return type(op).__name__ + (f" of line {op.location.line}" if op.location.line else "")
