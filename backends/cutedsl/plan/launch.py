"""The operations that concern a whole block, its cluster or the neighbouring launches."""

from __future__ import annotations

from dataclasses import dataclass

from tilec.backends.cutedsl.plan.memory import Buffer, View
from tilec.ir import For, Op, Value

RESPONSE_BYTES = 16  # of cluster launch control


@dataclass(frozen=True, eq=False)
class InitBarriers(Op):
    """One thread initialises every pipeline's mbarriers. No other may use them before a `BlockSync`."""

    ordered = True


@dataclass(frozen=True, eq=False)
class BlockSync(Op):
    """A barrier among all threads of the block, or of its `cluster`.

    The cluster's is relaxed. It publishes the mbarriers' initialisation, and orders no other access to memory.
    """

    cluster: bool = False
    ordered = True


@dataclass(frozen=True, eq=False)
class GridDependencyWait(Op):
    """`griddepcontrol.wait`: under programmatic dependent launch, no tensor may be touched before this."""

    ordered = True


@dataclass(frozen=True, eq=False)
class LaunchDependents(Op):
    """`griddepcontrol.launch_dependents`: the next kernel may start once every block has come here."""

    ordered = True


@dataclass(frozen=True, eq=False, kw_only=True)
class WorkLoop(For):
    """A loop over work items whose next index is `following`, which its body defines. It ends at `range.stop`.

    `launch_control` supplies `following`.
    """

    following: Value | None = None


@dataclass(frozen=True, eq=False)
class TryCancel(Op):
    """Tries to cancel a cluster that has not started. The response fills the stage in every block of this one."""

    view: View

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class QueryCancel(Op):
    """The number of the cluster that was cancelled, or `default` if none was left."""

    result: Value
    view: View
    default: Value
    ordered = True

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.view.buffer,)
