"""Compiling a launch for TVM-FFI, and the start and end of a block."""

from typing import Any

import cutlass
import cutlass.cute as cute
from cutlass import Int8, Int32, Int64
from cutlass._mlir_helpers.op import loc_transform

from tilec.backends.cutedsl.emit.device.memory import Global
from tilec.backends.cutedsl.emit.device.roles import WarpGroup
from tilec.backends.cutedsl.emit.device.scalars import Scalar, shared_pointer
from tilec.backends.cutedsl.emit.device.source_lines import source_location
from tilec.backends.cutedsl.emit.device.tiles import when


class Launch:
    """A host function, compiled when it is first called. It runs on torch's current stream.

    A parameter is a scalar's type, or a tensor's (type, rank).
    """

    def __init__(self, function: Any, arch: str, *parameters: Any) -> None:
        self.function, self.arch, self.parameters = function, arch, parameters

    def compile(self, options: str = "") -> Any:
        def stand_in(dtype: Any, rank: int) -> Any:
            shape, strides = (tuple(cute.sym_int64() for _ in range(rank)) for _ in range(2))
            return cute.runtime.make_fake_tensor(dtype, shape, strides)

        arguments = [stand_in(*each) if isinstance(each, tuple) else each(0) for each in self.parameters]
        stream = cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)
        if not cutlass.__version__.startswith("4.8."):  # later releases warn unless told how `%` is to round
            options += " --divmod-semantics=legacy"
        options = f"--enable-tvm-ffi --generate-line-info --gpu-arch {self.arch} {options}"
        with loc_transform(source_location):
            return cute.compile(self.function, *arguments, stream, options=options)

    def run(self, *arguments: Any) -> None:
        self.run = self.compile()  # type: ignore[method-assign]
        self.run(*arguments)


def global_tensor(tensor: Any, dtype: Any, unit_dim: int | None) -> Global:
    return Global(dtype, Int64(tensor.iterator.toint()), tuple(map(Int64, tensor.stride)), unit_dim)


def shared_memory(clustered: bool = False) -> Scalar:
    """The address has the block's rank in its top byte, which ptxas would read anew at the head of every loop.

    It does not once that byte is masked off, as it may be outside a cluster, or has been through a shuffle.
    """
    address = Int32(cute.arch.get_dyn_smem(Int8, alignment=1024).toint())
    return cute.arch.make_warp_uniform(address) if clustered else address & 0xFFFFFF


def warp_index() -> Scalar:
    """The shift comes last. Otherwise ptxas drops the shuffle, and then expects a branch on the role to diverge."""
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[0]) >> 5


def packed_index() -> Scalar:
    return cute.arch.make_warp_uniform(cute.arch.thread_idx()[1])


def join_role(warp: Scalar, first: int, warps: int, copies: int = 1, barrier: Scalar = 0) -> tuple[WarpGroup, Scalar]:
    """This thread's warp group among the role's, whose warps begin at `first`, and the warp group's number."""
    copy = (warp - first) // warps if copies > 1 else Int32(0)
    first = first + copy * warps
    return WarpGroup(warp - first, first * 32, warps * 32, barrier + copy), copy


def join_cluster(warp: Scalar, *mailboxes: Scalar, warps: int, blocks: int) -> tuple[WarpGroup, Scalar]:
    """Likewise where the warps of a whole cluster are one role. No block can be written to until it has started."""
    if mailboxes:
        with when(cute.arch.thread_idx()[0] == 0):
            for mailbox in mailboxes:
                cute.arch.mbarrier_init(shared_pointer(Int64, mailbox, 8), 1)
            cute.arch.mbarrier_init_fence()
    sync_cluster()
    earlier = cute.arch.make_warp_uniform(cute.arch.block_idx_in_cluster()) * warps
    return WarpGroup(warp + earlier, earlier * -32, blocks * warps * 32, 0, blocks), Int32(0)


def sync_cluster() -> None:
    cute.arch.cluster_arrive_relaxed()
    cute.arch.cluster_wait()
