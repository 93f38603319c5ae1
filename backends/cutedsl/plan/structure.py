"""The plan of one launch, which every pass takes and gives."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

from tilec.analysis.bounds import Bounds
from tilec.backends.cutedsl.plan.geometry import Geometry
from tilec.backends.cutedsl.plan.memory import LEAST_TMEM_COLUMNS, Access, SharedLayout, Slice
from tilec.backends.cutedsl.plan.pipelines import Pipeline
from tilec.backends.cutedsl.targets import Architecture, MmaAtom
from tilec.backends.summary import Loss
from tilec.ir import Block, Dot, Grid, Op, Value
from tilec.ir.walk import walk
from tilec.schedule import GridSchedule
from tilec.variant import ALIGNMENT, WORD, Variant


@dataclass(frozen=True)
class Role:
    """`copies` warp groups of `warps` warps, each of which runs `body`. Roles take a block's warps in order."""

    name: str
    warps: int
    body: Block
    copies: int = 1
    registers: int | None = None  # for each thread, if the roles reallocate registers by `setmaxnreg`
    barrier: int | None = None  # the first copy's named barrier, if it has several warps
    computes: bool = False  # it is the compute role, or has a share of that role's dots

    @property
    def all_warps(self) -> int:
        return self.warps * self.copies


@dataclass(frozen=True)
class Packing:
    """`count` of the plan's CTAs are launched as one block. Each has its own warps, memory and named barriers."""

    count: int = 1
    shared_bytes: int = 0  # from one CTA's shared memory to the next's
    barriers: int = 0  # from one CTA's named barriers to the next's


@dataclass(frozen=True)
class Plan:
    """One launch. It begins as one role that runs the grid's body in tile IR, and the passes fill in the rest.

    Every warp of a block runs the `prologue`, then its own role, then the `epilogue`.
    """

    grid: Grid
    options: GridSchedule
    variant: Variant
    bounds: Bounds
    architecture: Architecture
    roles: tuple[Role, ...]  # the compute role first

    atoms: Mapping[Value, MmaAtom] = field(default_factory=dict)  # by each dot's result
    ahead: frozenset[Value] = frozenset()  # the results of the dots that the role `lookahead` runs
    swapped: frozenset[Value] = frozenset()  # the results of the dots that are computed as `(b.T @ a.T).T`
    geometry: Geometry = Geometry()
    host: Block = ()  # scalars that the host computes for the launch
    blocks: Value | None = None  # how many are launched
    pipelines: tuple[Pipeline, ...] = ()
    shared: SharedLayout | None = None
    prologue: Block = ()
    epilogue: Block = ()
    packing: Packing = Packing()
    spread: int = 1  # the blocks of a cluster that act as one CTA, each with a share of its warps
    notes: tuple[str, ...] = ()  # the reasons for choices, for `tilec explain`
    losses: tuple[Loss, ...] = ()  # the fast paths that were not taken, with which `tilec explain` opens

    # Reading

    @property
    def compute(self) -> Role:
        return self.roles[0]

    @property
    def computing(self) -> tuple[Role, ...]:
        return tuple(role for role in self.roles if role.computes)

    @property
    def producers(self) -> tuple[Role, ...]:
        return tuple(role for role in self.roles if not role.computes)

    @property
    def ops(self) -> list[Op]:
        """Of every role, at any depth."""
        return [op for role in self.roles for op in walk(role.body)]

    @property
    def dots(self) -> list[Dot]:
        """Those that have yet to become instructions."""
        return [op for op in self.ops if isinstance(op, Dot)]

    @property
    def memory(self) -> SharedLayout:
        assert self.shared, "shared memory is not allocated yet"
        return self.shared

    @property
    def cluster(self) -> int:
        """The CTAs in a cluster."""
        return self.options.cluster_size // self.spread

    @property
    def resident(self) -> int:
        """How many CTAs are to share a multiprocessor."""
        return self.options.blocks or 1

    @property
    def warps(self) -> int:
        """Of one CTA, or of each block that it is spread over.

        `setmaxnreg` acts on whole warpgroups, so idle warps may fill up the last.
        """
        used = sum(role.all_warps for role in self.roles) // self.spread
        return -(-used // 4) * 4 if self.compute.registers else used

    def first_warp(self, name: str) -> int:
        position = [role.name for role in self.roles].index(name)
        return sum(role.all_warps for role in self.roles[:position])

    @property
    def uses_tmem(self) -> bool:
        return any(atom.accumulator == "tmem" for atom in self.atoms.values())

    @property
    def tmem_budget(self) -> int:
        return tmem_budget(self.architecture, self.resident)

    @property
    def shared_budget(self) -> int:
        return shared_budget(self.architecture, self.variant, self.resident)

    def contiguous(self, access: Access) -> int | None:
        """The axis of the tile whose elements are neighbours in memory."""
        unit = self.variant.storage_of(access.tensor).unit_dim
        return access.tiled.index(unit) if unit is not None and isinstance(access.indices[unit], Slice) else None

    def tma_obstacle(self, access: Access) -> str | None:
        """Why TMA cannot move this tile, if it cannot."""
        tensor, contiguous = access.tensor, self.contiguous(access)
        storage = self.variant.storage_of(tensor)
        slices = [index for index in access.indices if isinstance(index, Slice)]
        if len(slices) != 2 or len(access.tiled) != 2:
            return "it is not a matrix of consecutive rows and columns"
        if contiguous is None:
            return "neither of its axes has a stride of 1"
        rows, columns = slices[1 - contiguous], slices[contiguous]
        if not storage.aligned or storage.broadcast:
            return f"the address or a stride of {tensor.name} is not a positive multiple of {ALIGNMENT} bytes"
        if self.bounds.multiple(columns.offset) * tensor.dtype.itemsize % ALIGNMENT:
            return f"its first column is not known to lie at a multiple of {ALIGNMENT} bytes"
        if len(tensor.sizes) > 5 or self.variant.wide:
            return f"{tensor.name} has too many axes, or a size is too great for 32-bit coordinates"
        if not self.geometry.panel(tensor.dtype, (rows.axis, columns.axis)):
            return "its size or dtype fits no swizzle"
        return None

    def cp_async_obstacle(self, access: Access) -> str | None:
        """Why `cp.async` cannot move this tile, if it cannot."""
        tensor, contiguous = access.tensor, self.contiguous(access)
        if len(access.tiled) != 2:
            return "it is not a matrix"
        if contiguous is None:
            return "neither of its axes is a slice with a stride of 1"
        columns = access.indices[access.tiled[contiguous]]
        assert isinstance(columns, Slice)
        if self.alignment(access) < WORD:
            return f"its rows are not known to start at multiples of {WORD} bytes"
        if columns.low:
            return "its first column may be negative"
        if not self.geometry.panel(tensor.dtype, (access.shape[1 - contiguous], columns.axis)):
            return "its size or dtype fits no swizzle"
        return None

    def alignment(self, access: Access) -> int:
        """A number of bytes that divides the address of each row of a tile that is contiguous along some axis."""
        storage = self.variant.storage_of(access.tensor)
        assert storage.unit_dim is not None
        columns = access.indices[storage.unit_dim]
        assert isinstance(columns, Slice)
        return min(storage.alignment, self.bounds.multiple(columns.offset) * access.tensor.dtype.itemsize)

    # Rewriting

    def with_compute(self, body: Block) -> Plan:
        return replace(self, roles=(replace(self.compute, body=body), *self.roles[1:]))

    def map_roles(self, rewrite: Callable[[Role], Block]) -> Plan:
        return replace(self, roles=tuple(replace(role, body=rewrite(role)) for role in self.roles))

    def map_computing(self, rewrite: Callable[[Role], Block]) -> Plan:
        return self.map_roles(lambda role: rewrite(role) if role.computes else role.body)

    def with_pipelines(self, *added: Pipeline) -> Plan:
        return replace(self, pipelines=(*self.pipelines, *added))

    def with_losses(self, *added: Loss) -> Plan:
        return replace(self, losses=(*self.losses, *added))

    def with_notes(self, *added: str) -> Plan:
        return replace(self, notes=tuple(dict.fromkeys((*self.notes, *added))))


def shared_budget(architecture: Architecture, variant: Variant, resident: int) -> int:
    """The bytes of shared memory that each of `resident` CTAs can have."""
    reserved = architecture.reserved_shared_bytes
    return (variant.target.shared_bytes + reserved) // resident - reserved


def tmem_budget(architecture: Architecture, resident: int) -> int:
    """The columns of TMEM that each of `resident` CTAs can have."""
    return max(LEAST_TMEM_COLUMNS, architecture.tmem_columns >> (resident - 1).bit_length())
