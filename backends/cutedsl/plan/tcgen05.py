"""The operations on TMEM, and the tensor-core instructions that accumulate there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from tilec.backends.cutedsl.plan.memory import Buffer, View
from tilec.backends.cutedsl.plan.mma import TiledMma
from tilec.ir import Op, Value


@dataclass(frozen=True, eq=False)
class AllocateTmem(Op):
    """The role's first warp allocates TMEM, writes its address to `view`, and gives up the right to allocate more.

    If `paired`, both blocks of a pair do so together, and every other tcgen05 instruction must be paired too.
    """

    view: View
    columns: int
    paired: bool = False

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class RetrieveTmem(Op):
    """Reads the allocation's address, which the role's later operations use."""

    view: View
    ordered = True

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class FreeTmem(Op):
    """The role's first warp returns the allocation, as it must before the block exits."""

    columns: int
    paired: bool = False
    ordered = True


@dataclass(frozen=True, eq=False)
class LoadTmem(Op):
    """`result[i] = view[i + shift]`, and waits for it."""

    result: Value
    view: View
    shift: tuple[int, ...] = ()

    @property
    def reads(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class StoreTmem(Op):
    """`view[i + shift] = value[i]`, and waits for it."""

    view: View
    value: Value
    shift: tuple[int, ...] = ()

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.view.buffer,)


@dataclass(frozen=True, eq=False)
class Umma(Op):
    """One thread starts `accumulator = a @ b`, or `+=` if it `accumulates`. Only a `UmmaCommit` tells of its end.

    The views have the instruction's axes, even if it is swapped. If `paired`, the even block of a pair starts it
    for both. Each block has its own `a` and `accumulator`, and half of the columns of `b`.
    """

    accumulator: View
    a: View
    b: View
    accumulates: Value | bool
    tiled: TiledMma
    paired: bool = False

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.a.buffer, self.b.buffer

    @property
    def writes(self) -> tuple[Buffer]:
        return (self.accumulator.buffer,)


@dataclass(frozen=True, eq=False)
class TmemFence(Op):
    """`tcgen05.fence`: keeps a thread's work on TMEM "before" its next barrier, or "after" its last.

    After the wait for some dots, it lists the buffers that they read until then, which it `frees`.
    """

    side: Literal["before", "after"]
    frees: tuple[Buffer, ...] = ()
    ordered = True

    @property
    def reads(self) -> tuple[Buffer, ...]:
        return self.frees
