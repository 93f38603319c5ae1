"""Layout inference: in which layouts each tile is computed, and which tiles also lie in shared memory.

A dot's result is anchored to its accumulator's layout, which passes forwards through elementwise arithmetic,
reductions and carried values. Any other tile has no anchor, and is computed afresh in each layout that a user asks
for, so demands pass backwards. Where neither decides, the widest memory access with the same axes does. A tile that
is wanted in another layout than its anchor goes through shared memory, so this never fails.

`assign_layouts` rewrites a role as this decides.
"""

from __future__ import annotations

from itertools import pairwise
from math import gcd, prod

from tilec.analysis.dataflow import invariant_operands, untransposed
from tilec.backends.cutedsl.passes.select_atoms import k_major_dims
from tilec.backends.cutedsl.plan import (
    Access,
    CopyAsync,
    LoadGlobal,
    LoadShared,
    MaskTail,
    Plan,
    Role,
    StoreGlobal,
    StoreShared,
)
from tilec.backends.cutedsl.plan.layout import Layout, digits, spread
from tilec.backends.cutedsl.plan.registers import parks_operands
from tilec.backends.cutedsl.plan.shifts import Stencil, stencils
from tilec.ir import Arrange, Axis, Block, Dot, Fold, For, If, Map, Op, Reduce, Reshape, Scan, Shape, Value, Window
from tilec.ir.walk import blocks, definitions, walk
from tilec.variant import ALIGNMENT, WORD

SECTOR_BYTES = 32
LEAST_GRAIN = 16  # elements; threads that repeated sooner would access memory in parts of sectors
FOLDED_VECTOR = 4  # elements across a fold. Each has its own totals to exchange, so a thread takes few.
MOST_UNPACKED = 8  # elements that one loaded element gives, and that are still kept in the thread that loaded it
LONG_STRIDED_VECTOR = 128  # elements
LONGEST_SHIFT = 4  # between loads that are worth sharing
SMALL_TILE = 512  # elements, below which scattered accesses cost less than a trip through shared memory


class LayoutInference:
    def __init__(self, role: Role, plan: Plan, may_park: bool = True) -> None:
        body = role.body
        self.warps, self.plan, self.geometry = role.warps, plan, plan.geometry
        self.defined, self.k_major = definitions(body), k_major_dims(body, plan.architecture)
        ops = list(walk(body))
        self.reduced = {op.operand.shape[op.dim] for op in ops if isinstance(op, (Reduce, Scan))}
        self.grains = self.window_grains([op for op in ops if isinstance(op, Window)])
        self.folded = {op.operands[0].shape[op.dim] for op in ops if isinstance(op, Fold)}
        self.reduced |= self.folded
        self.has_dots = any(isinstance(op, Dot) for op in ops)
        shifted = () if self.has_dots else stencils(ops, self.defined, plan.bounds)
        self.shifted = {op.access.shape[each.dim] for each in shifted for op in each.shifts if _overlaps(each)}
        moves = [op for op in ops if isinstance(op, (LoadGlobal, StoreGlobal))]
        # The L1 joins the halves of a sector that two loads fetch, but each half of an atomic goes to the L2 alone.
        moves.sort(key=lambda op: self.has_dots or not (isinstance(op, StoreGlobal) and op.atomic))
        accesses = [(op.access.shape, op.access) for op in moves]
        accesses.sort(key=lambda pair: plan.contiguous(pair[1]) is None)  # A strided access is slow in any layout.
        accesses.sort(key=lambda pair: (-len(pair[0]), -prod(self.geometry.extents(pair[0]))))
        self.narrow = [each for _, each in accesses if each.tensor.dtype.itemsize < WORD and not self.has_dots]
        self.references: dict[Shape, Layout] = {}  # the best layout for the first access of each shape, largest first
        for shape, access in accesses:
            if shape and shape not in self.references:
                self.references[shape] = self.coalesced(access)

        self.refer_through([op for op in ops if isinstance(op, Reshape)])
        self.anchors: dict[Value, Layout] = {}
        self.products: dict[Shape, Layout] = {}
        self.carried: dict[Value, Layout] = {}
        known = -1
        while known < len(self.carried):  # an anchor may come round a loop
            known = len(self.carried)
            self.forwards(body)

        self.wanted: dict[Value, list[Layout]] = {}  # by users
        self.computed: dict[Value, list[Layout]] = {}  # by the defining operation; the others are converted
        self.shared: set[Value] = set()
        self.operand_layouts: dict[Op, Layout] = {}  # of the operand of a reduction, scan or store
        self.invariant = invariant_operands(body) if may_park else set()
        self.in_registers: set[Dot] = set()  # the dots whose A operand is
        self.backwards(body)

    def window_grains(self, windows: list[Window]) -> dict[Axis, int]:
        """For the axes of slices and joins, a length that divides where each part starts and ends.

        If the threads repeat at that length, a slice or a join only selects registers.
        """
        grains: dict[Axis, int] = {}
        for _ in windows:  # enough for a grain to pass along any chain
            before = dict(grains)
            for op in windows:
                axes = (op.operand.shape[op.dim], op.result.shape[op.dim])
                grain = gcd(op.offset, *(grains.get(axis, self.geometry.padded[axis]) for axis in axes))
                grains |= dict.fromkeys(axes, grain)
            if grains == before:
                break
        return {axis: grain for axis, grain in grains.items() if grain >= LEAST_GRAIN}

    def refer_through(self, reshapes: list[Reshape]) -> None:
        """A shape that no access has takes the layout of one that it is a reshape of, so that nothing moves."""
        for op in (*reshapes, *reversed(reshapes)):
            source, shape = op.operand.shape, op.result.shape
            repeated = self.references.get(source[: op.dim + 1] + source[op.dim + 2 :])
            if source in self.references:
                if layout := reshaped(op, self.references[source]):
                    self.references.setdefault(shape, layout)
            elif shape in self.references:
                if is_foldable(layout := before_reshape(op, self.references[shape])):
                    self.references[source] = layout
            elif repeated and not op.splits and op.inner.capacity <= MOST_UNPACKED:
                inner = digits((op.inner.capacity, 0))
                unpacked = Layout((*repeated.axes[: op.dim + 1], inner, *repeated.axes[op.dim + 1 :]))
                self.references |= {source: unpacked, shape: unpacked.merged(op.dim)}

    def coalesced(self, access: Access) -> Layout:
        shape, contiguous = access.shape, self.plan.contiguous(access)
        if contiguous is None:
            return self.spread(shape, len(shape) - 1, 1)
        return self.spread(shape, contiguous, self.vector(access), self.crossing(shape, contiguous))

    def crossing(self, shape: Shape, contiguous: int) -> tuple[int, int] | None:
        """The axis and the vector of an access to narrow elements that has these axes, and runs along another."""
        for other in self.narrow:
            dims, along = _positions(other.shape, shape), self.plan.contiguous(other)
            if dims and len(dims) == len(shape) and along is not None and dims[along] != contiguous:
                return dims[along], self.vector(other)
        return None

    def vector(self, access: Access) -> int:
        """The elements that a thread should move at once."""
        aligned = self.plan.variant.storage_of(access.tensor).aligned
        return ALIGNMENT // max(access.tensor.dtype.itemsize, 2) if aligned else 1

    def spread(self, shape: Shape, contiguous: int, vector: int, crossing: tuple[int, int] | None = None) -> Layout:
        reduced = [axis in self.reduced and not self.has_dots for axis in shape]
        extents = self.geometry.extents(shape)
        if self.folded.intersection(shape):
            return self.spread_for_folds(shape, contiguous, vector)
        grains = [self.grains.get(axis, extent) for axis, extent in zip(shape, extents, strict=True)]
        plain, repeating = (
            spread(sizes, contiguous, vector, self.warps, reduced, crossing) for sizes in (extents, grains)
        )
        for dim, extent in enumerate(extents):
            repeating = repeating.resized(dim, extent)
        is_as_good = repeating.holders == plain.holders and repeating.run(contiguous) >= plain.run(contiguous)
        shifted = [dim for dim, axis in enumerate(shape) if axis in self.shifted and dim != contiguous]
        return repeating if is_as_good and repeating != plain else _registers_first(plain, shifted)

    def spread_for_folds(self, shape: Shape, contiguous: int, vector: int) -> Layout:
        """A fold goes in order, so each thread takes consecutive elements, and exchanges one total for them all."""
        folded = [axis in self.folded for axis in shape]
        vector = vector if folded[contiguous] else gcd(vector, FOLDED_VECTOR)
        layout = spread(self.geometry.extents(shape), contiguous, vector, self.warps, folded)
        return _registers_first(layout, [dim for dim in range(len(shape)) if folded[dim] and dim != contiguous])

    def default(self, shape: Shape) -> Layout:
        for reference, layout in self.references.items():
            dims = _positions(shape, reference)
            if dims is not None and (len(shape) == len(reference) or not self.has_dots):
                return layout.select(dims)
        return self.spread(shape, len(shape) - 1, 4)

    def scatters(self, access: Access, layout: Layout) -> bool:
        """Whether a warp would use only a small part of each memory sector that it touches."""
        dim = self.plan.contiguous(access)
        if dim is None and len(layout.axes) == 1 and not self.has_dots:
            # Every warp would load the whole of a strided vector, and touch a line for each element or two.
            is_repeated = self.warps > 1 and not layout.crosses_warps(0)
            return is_repeated and layout.extents[0] >= LONG_STRIDED_VECTOR
        if dim is None or prod(layout.extents) <= SMALL_TILE or layout == self.coalesced(access):
            return False
        run = 1
        for digit in layout.axes[dim]:
            if digit.across_warps:
                break
            run *= digit.size
        in_lanes = self.has_dots and any(0 < digit.stride and not digit.across_warps for digit in layout.axes[dim])
        return not in_lanes and run * access.tensor.dtype.itemsize < SECTOR_BYTES and run < layout.extents[dim]

    def forwards(self, block: Block) -> None:
        for op in block:
            if isinstance(op, For):
                self.anchors |= {value: self.carried[value] for value in op.carried if value in self.carried}
            for inner in blocks(op):
                self.forwards(inner)
            if isinstance(op, Reduce) and op.operand not in self.anchors:
                self.reduce_beside_dot(op)
            match op:
                case Dot():
                    self.anchors[op.result] = self.products[op.result.shape] = self.geometry.accumulator(op)
                case Map():
                    self.inherit(op.result, *op.operands)
                case MaskTail() | Scan():
                    self.inherit(op.result, op.operand)
                case Fold() if anchors := [self.anchors[each] for each in op.operands if each in self.anchors]:
                    layout = anchors[0] if op.running else anchors[0].without(op.dim)
                    self.anchors |= {result: layout for result in op.results if result.shape}
                case Reshape() if op.operand in self.anchors and (changed := reshaped(op, self.anchors[op.operand])):
                    self.anchors[op.result] = changed
                case Reduce() if op.operand in self.anchors and op.result.shape:
                    self.anchors[op.result] = self.anchors[op.operand].without(op.dim)
                case Arrange() if op.operand in self.anchors and len(op.dims) == len(op.result.shape):
                    self.anchors[op.result] = self.anchors[op.operand].select(map(op.dims.index, range(len(op.dims))))
                case For():
                    for result, carried, yielded in zip(op.results, op.carried, op.yields, strict=True):
                        if yielded in self.anchors:
                            self.anchors[result] = self.carried.setdefault(carried, self.anchors[yielded])
                case If():
                    for values in zip(op.results, op.then_yields, op.otherwise_yields, strict=True):
                        self.inherit(*values)

    def reduce_beside_dot(self, op: Reduce) -> None:
        """Row sums of a tile that has a product's axes will meet that product, so they take its layout."""
        layout = self.products.get(op.operand.shape)
        if layout and not layout.crosses_warps(op.dim) and isinstance(self.defined.get(op.operand), (Map, MaskTail)):
            self.anchors[op.operand] = layout

    def inherit(self, result: Value, *sources: Value) -> None:
        if anchors := [self.anchors[source] for source in sources if source in self.anchors]:
            self.anchors[result] = anchors[0]

    def want(self, value: Value | None, layout: Layout) -> None:
        if value and value.shape and layout not in self.wanted.setdefault(value, []):
            self.wanted[value].append(layout)

    def natural(self, value: Value) -> Layout:
        return self.anchors.get(value) or (self.default(value.shape) if value.shape else Layout())

    def settle(self, value: Value, fixed: Layout | None) -> list[Layout]:
        """Gives the layouts that `value` is computed in, once the demands of all its users are known."""
        wanted = self.wanted.get(value, [])
        computed = self.computed[value] = [fixed] if fixed else wanted or [self.natural(value)]
        if any(layout not in computed for layout in wanted):
            self.shared.add(value)
        return computed

    def backwards(self, block: Block) -> None:
        for op in reversed(block):
            if isinstance(op, For):
                layouts = self.merge(op.results, op.initial, op.yields)
                self.backwards(op.body)
                for carried, layout in zip(op.carried, layouts, strict=True):
                    self.settle(carried, layout)
            elif isinstance(op, If):
                self.merge(op.results, op.then_yields, op.otherwise_yields)
                self.backwards(op.then + op.otherwise)
            else:
                self.demand(op)

    def merge(self, merged: tuple[Value, ...], *sources: tuple[Value, ...]) -> list[Layout]:
        """The results of a loop or a branch have one layout each, which all that is yielded for them must have."""
        layouts = [
            self.anchors.get(value) or self.summed(last) or (self.wanted.get(value) or [self.natural(value)])[0]
            for value, last in zip(merged, sources[-1], strict=True)
        ]
        for value, layout, *either in zip(merged, layouts, *sources, strict=True):
            self.settle(value, layout)
            for source in either:
                self.want(source, layout)
        return layouts

    def summed(self, value: Value) -> Layout | None:
        """The layout of a sum that is added into `value`. A running total keeps it until its loop ends."""
        op = self.defined.get(value)
        for term in op.operands if isinstance(op, Map) and op.function == "add" else ():
            if isinstance(sum_ := self.defined.get(term), Reduce) and term.shape:
                return self.natural(sum_.operand).without(sum_.dim)
        return None

    def demand(self, op: Op) -> None:
        match op:
            case Dot():
                self.demand_dot(op)
            case Reduce() | Scan():
                layout = self.operand_layouts[op] = self.natural(op.operand)
                self.want(op.operand, layout)
                self.settle(op.result, layout if isinstance(op, Scan) else layout.without(op.dim))
            case Fold():
                layout = self.natural(max(op.operands, key=self.anchors.__contains__))
                self.operand_layouts[op] = layout
                for operand, folded in zip(op.operands, op.results, strict=True):
                    self.want(operand, layout)
                    self.settle(folded, layout if op.running else layout.without(op.dim))
            case Reshape():
                for layout in self.settle(op.result, self.anchors.get(op.result)):
                    self.want(op.operand, before_reshape(op, layout))
            case StoreGlobal():
                layout = self.natural(op.value)
                if op.value not in self.anchors and self.scatters(op.access, layout):
                    layout = self.coalesced(op.access)
                self.operand_layouts[op] = layout
                self.want(op.value, layout)
                self.demand_indices(op.access, layout)
            case CopyAsync():
                self.demand_indices(op.access, op.layout)
            case StoreShared():
                self.operand_layouts[op] = self.natural(op.value)
                self.want(op.value, self.operand_layouts[op])
            case LoadGlobal() if op.result.shape:
                scattered = any(self.scatters(op.access, layout) for layout in self.wanted.get(op.result, ()))
                own = scattered or op.result not in self.wanted
                for layout in self.settle(op.result, self.coalesced(op.access) if own else None):
                    self.demand_indices(op.access, layout)
            case LoadShared():
                self.computed[op.result] = self.wanted.get(op.result, []) if op.result.shape else [Layout()]
            case Window():
                for layout in self.settle(op.result, None):
                    if source := self.window_source(op, layout):
                        self.want(op.operand, source)
                    else:
                        self.shared.add(op.operand)
            case Arrange():
                if op.result in self.shared and len(op.dims) == len(op.result.shape):
                    self.shared.add(op.operand)
                    self.computed[op.result] = self.wanted.get(op.result, [])
                else:
                    self.settle(op.result, None)
                for layout in self.computed[op.result]:
                    self.want(op.operand, layout.select(op.dims))
            case _ if (result := getattr(op, "result", None)) and result.shape:
                operands = op.operands if isinstance(op, Map) else (op.operand,) if isinstance(op, MaskTail) else ()
                for layout in self.settle(result, self.anchors.get(result)):
                    for operand in operands:
                        self.want(operand, layout)

    def window_source(self, op: Window, layout: Layout) -> Layout | None:
        """The operand's layout in which each thread already holds its part of the window, if there is one."""
        extent = self.geometry.padded[op.operand.shape[op.dim]]
        if gcd(op.offset, extent) % layout.period(op.dim):
            return None
        source = layout.resized(op.dim, extent)
        # A window can be taken in any layout. That takes more registers, but saves a cluster an exchange.
        saves_exchange = self.plan.spread > 1 and isinstance(self.defined.get(op.operand), Window)
        is_as_good = saves_exchange or source.holders >= self.natural(op.operand).holders
        return source if is_as_good and self.anchors.get(op.operand, source) == source else None

    def demand_indices(self, access: Access, layout: Layout) -> None:
        for index, dim in access.gathers:
            self.want(index.indices, layout.select([dim]))

    def demand_dot(self, dot: Dot) -> None:
        accumulator, operand = self.geometry.accumulator(dot), self.geometry.register_operand(dot)
        self.settle(dot.result, accumulator)
        self.want(dot.accumulator, accumulator)
        a, b = self.geometry.operands(dot)
        loaded = isinstance(self.defined.get(untransposed(a, self.defined)), (LoadGlobal, LoadShared))
        atom, is_invariant = self.plan.atoms[dot.result], (dot.result, a) in self.invariant
        needs_shared = atom.a_spaces == ("shared",) or (is_invariant and parks_operands(atom, self.warps))
        self.shared.add(b)
        if not needs_shared and not loaded and self.anchors.get(a, operand) == operand:
            self.in_registers.add(dot)
            self.want(a, operand)
        else:
            self.shared.add(a)


def before_reshape(op: Reshape, layout: Layout) -> Layout:
    """The operand's layout that gives the result this one."""
    return layout.merged(op.dim) if op.splits else layout.split(op.dim, op.inner.capacity)


def reshaped(op: Reshape, layout: Layout) -> Layout | None:
    """The result's layout if the operand has this one, unless it could not be reduced."""
    result = layout.split(op.dim, op.inner.capacity) if op.splits else layout.merged(op.dim)
    return result if is_foldable(result) else None


def is_foldable(layout: Layout) -> bool:
    """The warps exchange their totals once, so only one digit of an axis may count them."""
    return all(sum(digit.across_warps for digit in axis) <= 1 for axis in layout.axes)


def _overlaps(stencil: Stencil) -> bool:
    """Whether two of its loads are so near that a thread with consecutive elements would load some twice."""
    return any(0 < after - before <= LONGEST_SHIFT for before, after in pairwise(sorted(stencil.shifts.values())))


def _registers_first(layout: Layout, dims: list[int]) -> Layout:
    """With consecutive elements of these axes in each thread."""
    ordered = (digits(*sorted(axis, key=lambda digit: bool(digit.stride))) for axis in layout.axes)
    return Layout(tuple(new if dim in dims else layout.axes[dim] for dim, new in enumerate(ordered)))


def _positions(shape: Shape, reference: Shape) -> list[int] | None:
    """Where each axis of `shape` is in `reference`, if they all are."""
    left: list[Axis | None] = list(reference)
    dims = []
    for axis in shape:
        if axis not in left:
            return None
        dims.append(left.index(axis))
        left[dims[-1]] = None
    return dims
