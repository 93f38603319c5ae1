"""Reverse mode: the grids run again to fill tapes, and then their transposes run from the last to the first.

    grid %m:                                  grid %m:                         grid %m:
      %r = for %k with %s = 0:                  for %k with %s = 0:              %dr = load grad[%m]
        %x = load x[%m, %k]           ->          store tape[%m, %k], %s         for %k reversed with %ds = %dr:
        yield f(%s, %x)                           ...                              %s = load tape[%m, %k]
      store out[%m], %r                                                            ...
                                                                                   atomic_add dx[%m, %k], %dx

It is naive on purpose. Every carried value gets a tape, every block is computed again before its transpose, and every
load becomes an atomic. Dead code then goes, and later steps give the work a better shape.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from tilec.autodiff.activity import Activity
from tilec.autodiff.draft import Draft, NotDifferentiable, fresh_name
from tilec.autodiff.folds import transpose_fold
from tilec.autodiff.overlap import gathers, may_meet, shared_iterations
from tilec.autodiff.rules import Transposer
from tilec.autodiff.symbolic import Facts
from tilec.autodiff.tapes import Tape, Tapes
from tilec.errors import Location
from tilec.ir import (
    F16,
    F32,
    Block,
    Custom,
    Detach,
    Dot,
    DType,
    Fold,
    For,
    Grid,
    If,
    Load,
    Map,
    Op,
    Store,
    Tensor,
    Value,
)
from tilec.ir.builder import Builder
from tilec.ir.walk import blocks, definitions, expand, map_blocks, results, uses, walk, written

REPLAY = "replayed"  # names the index of a loop that finds carried values again
_IN_A_LATER_GRID = "store to a new tensor, or attach a backward with `with_backward`"


@dataclass
class Reversal:
    """What `reverse` adds to a draft."""

    sweeps: list[Grid] = field(default_factory=list)  # the kernel's own grids, with stores to tapes
    preparation: dict[Grid, list[Grid]] = field(default_factory=dict)  # what must run before each of them
    transposes: list[Grid] = field(default_factory=list)
    incoming: dict[Tensor, Tensor] = field(default_factory=dict)  # the gradient of each result that needs one
    gradients: dict[Tensor, Tensor] = field(default_factory=dict)
    totals: list[Tensor] = field(default_factory=list)  # the tapes of loops' results, which are small
    workspaces: list[Tensor] = field(default_factory=list)  # what the kernel itself allocates and loads
    narrow: dict[str, DType] = field(default_factory=dict)  # by name, the dtype to which a gradient may be rounded
    replays: dict[Location, str] = field(default_factory=dict)  # why a loop may have to run again
    refusals: dict[str, NotDifferentiable] = field(default_factory=dict)  # raised if the tensor of that name is read


def reverse(draft: Draft, wanted: list[Tensor]) -> Reversal:
    """`draft` is tidy. It gains tensors and scalars, and its grids stay as they are."""
    activity, found = Activity(draft, wanted), Reversal()
    loaded = {op.tensor for op in walk(draft.grids) if isinstance(op, Load)}
    found.workspaces = [tensor for tensor in draft.allocations if tensor in loaded]
    visible = (*draft.parameters, *draft.returns)
    scaled = any(isinstance(tensor, Tensor) and tensor.dtype == F16 for tensor in visible)
    grids = [_GridReverser(draft, position, activity, found, scaled) for position in range(len(draft.grids))]
    changed = {op.tensor for grid in grids for op in grid.overwrites}
    changed |= {op.tensor for op in walk(draft.grids) if isinstance(op, Load) and op.result in activity.active}
    merged = {op.tensor for op in walk(draft.grids) if isinstance(op, Store) and op.atomic}

    for tensor in (*wanted, *(tensor for tensor in draft.allocations if tensor in activity.active)):
        location = draft.allocations[tensor].location if tensor in draft.allocations else draft.program.location
        if tensor in draft.returns:
            incoming = Tensor(fresh_name(f"grad_{tensor.name}", draft.names), tensor.dtype, tensor.sizes)
            found.incoming[tensor] = found.gradients[tensor] = incoming
        if tensor not in draft.returns or tensor in changed:
            fill = None if tensor in draft.returns else draft.host.const(0.0, F32)
            dtype = tensor.dtype if tensor in draft.returns and tensor not in loaded else F32
            gradient = found.gradients[tensor] = draft.allocate(f"d{tensor.name}", dtype, tensor.sizes, location, fill)
            found.narrow[gradient.name] = Transposer(activity, {}, scaled).gradient_dtype(tensor.dtype)
            if tensor in draft.returns:
                found.transposes.append(draft.copying(found.incoming[tensor], gradient, location))
        if tensor in draft.allocations and tensor not in merged:
            draft.mirrors.add(found.gradients[tensor].name)

    for grid in grids:
        found.sweeps.append(grid.sweep())
        found.preparation[found.sweeps[-1]] = grid.tapes.preparation
    for grid in reversed(grids):
        found.transposes += grid.transposes()
    return found


def without_steering(block: Block) -> Block:
    """`tc.detach` and custom rules have done their work, so each becomes a cast that changes nothing."""
    return expand(
        block,
        lambda op: [
            Map(op.result, "cast", (op.operand,), location=op.location) if isinstance(op, (Detach, Custom)) else op
        ],
    )


@dataclass(frozen=True)
class _Extreme:
    """What finds the winners of an `atomic_max` or `atomic_min`."""

    best: Tensor
    ties: Tensor


class _GridReverser:
    def __init__(self, draft: Draft, position: int, activity: Activity, found: Reversal, scaled: bool) -> None:
        self.draft, self.grid, self.found = draft, draft.grids[position], found
        self.activity, self.active, self.scaled = activity, activity.active, scaled
        self.facts = Facts(draft, self.grid)
        self.tapes = Tapes(self.facts)
        self.taped: dict[Value, Tape] = {}
        self.slots: dict[For, Value] = {}  # of the tapes of a loop that may have more iterations than that
        self.extremes: dict[Tensor, _Extreme] = {}
        self.offered: dict[Store, Tape] = {}
        self.unstable = set(written(tuple(draft.grids[position:])))  # so a load cannot simply be done again
        self.earlier = set(written(tuple(draft.grids[:position])))
        self.accesses = [op for op in walk(self.grid.body) if isinstance(op, (Load, Store))]
        stores = [op for op in self.accesses if isinstance(op, Store) and not op.atomic and op.tensor in self.active]
        self.overwrites = [store for store in stores if self._may_overwrite(store, stores)]

    def _may_overwrite(self, store: Store, stores: list[Store]) -> bool:
        """Different iterations of a grid never write one element, so only the runs within one are compared."""
        apart = self.facts.own | {index for index, each in self.facts.ranges.items() if each.independent}
        others = (other for other in stores if other.tensor is store.tensor)
        return store.tensor in self.earlier or any(may_meet(self.facts, store, op, apart) for op in others)

    def sweep(self) -> Grid:
        return replace(self.grid, body=self._taping(self.grid.body))

    def _taping(self, block: Block) -> Block:
        build = Builder()
        for op in block:
            build.location, nest = op.location, self.facts.nest(op)
            taping = map_blocks(op, self._taping)
            if isinstance(op, For) and isinstance(taping, For):
                taping = replace(taping, body=(*self._tape_carried(op), *taping.body))
            build.emit(taping)
            is_total = isinstance(op, For) and nest == self.grid.ranges
            if is_total or (isinstance(op, Load) and op.tensor in self.unstable and self.tapes.can_hold(nest)):
                for value in results(op):
                    self.taped[value] = self.tapes.make(value, nest, op.location)
                    self.taped[value].store(build, value)
                    self.found.totals += [self.taped[value].tensor] if is_total else []
            elif isinstance(op, Store) and op.atomic in ("max", "min") and op.value in self.active:
                self._tape_offer(build, op)
        return build.finish()

    def _tape_carried(self, loop: For) -> Block:
        """A loop with no known bound gets the slots that are likely to do. Its stores beyond them are dropped."""
        build, nest, innermost = Builder(loop.location), self.facts.nest(loop), None
        if self.tapes.can_hold((*nest, loop.range)):
            nest = (*nest, loop.range)
        elif self.tapes.can_hold(nest) and (slots := self.tapes.likely_iterations(loop)):
            self.slots[loop] = slots
            innermost = slots, lambda build: self._ordinal(build, loop)
        else:
            return ()
        for value in loop.carried:
            tape = self.tapes.make(value, nest, loop.location, is_state=True, innermost=innermost)
            tape.store(build, value)
            if innermost:
                at = tape.indexers.index(innermost[1])
                clamped = (*tape.indexers[:at], lambda build: self._slot(build, loop), *tape.indexers[at + 1 :])
                tape = replace(tape, indexers=clamped)
            self.taped[value] = tape
        return build.finish()

    def _ordinal(self, build: Builder, loop: For) -> Value:
        """How many iterations come before this one."""
        number = self.tapes.number(build, loop.range)
        if not loop.range.reverse:
            return number
        return build.map("sub", build.map("sub", self.draft.count(build, loop.range), 1), number)

    def _slot(self, build: Builder, loop: For) -> Value:
        """The last iteration, up to this one, whose carried values are known."""
        return build.map("minimum", self._ordinal(build, loop), build.map("sub", self.slots.get(loop, 1), 1))

    def _tape_offer(self, build: Builder, store: Store) -> None:
        """A value that is computed again may round differently, and would then not equal the extreme."""
        tensor, nest = store.tensor, self.facts.nest(store)
        if tensor in self.earlier or not self.tapes.can_hold(nest):
            cause = (
                "an earlier grid also writes it" if tensor in self.earlier else "a loop around it has no known bound"
            )
            message = f"no gradient is derived for tc.atomic_{store.atomic} into `{tensor.name}`, because {cause}"
            raise NotDifferentiable(message, store.location, "tc.detach its value, or use a tensor from tc.full")
        if tensor not in self.extremes:
            fills = {"best": self.draft.allocations[tensor].fill, "ties": self.draft.host.const(0.0, F32)}
            made = (self.draft.allocate(name, F32, tensor.sizes, store.location, fill) for name, fill in fills.items())
            self.extremes[tensor] = _Extreme(*made)
        build.emit(replace(store, tensor=self.extremes[tensor].best))
        self.offered[store] = self.tapes.make(store.value, nest, store.location)
        self.offered[store].store(build, store.value)

    def _load_like(self, build: Builder, access: Load | Store, tensor: Tensor) -> Value:
        shape = (access.result if isinstance(access, Load) else access.value).shape
        return build.cast(
            build.define(Load(Value(tensor.dtype, shape), tensor, access.indices, location=access.location)), F32
        )

    def _wins(self, build: Builder, store: Store) -> Value:
        offer = self.offered[store].load(build, replace(store.value))
        return build.map("eq", offer, self._load_like(build, store, self.extremes[store.tensor].best))

    def _count_ties(self, store: Store) -> Iterable[Op]:
        build = Builder(store.location)
        if store in self.offered:
            one = build.map("where", self._wins(build, store), 1.0, 0.0)
            build.emit(replace(store, tensor=self.extremes[store.tensor].ties, value=one, atomic="add"))
        return build.finish()

    def _again(self, block: Block, at_store: Callable[[Store], Iterable[Op]] | None = None) -> Block:
        """Defines the values of `block` as the forward pass had them, and stores nothing."""
        build = Builder()
        for op in block:
            build.location = op.location
            if isinstance(op, Store):
                build.ops += at_store(op) if at_store else ()
            elif results(op) and results(op)[0] in self.taped and not (at_store and blocks(op)):
                for value in results(op):
                    self.taped[value].load(build, value)
            elif isinstance(op, Load) and op.tensor in self.unstable:
                build.emit(replace(op, tensor=self._lost(op)))
            else:
                build.emit(map_blocks(op, lambda inner: self._again(inner, at_store)))
        return build.finish()

    def _lost(self, load: Load) -> Tensor:
        tensor = self.draft.allocate("lost", load.tensor.dtype, load.tensor.sizes, load.location)
        self.found.refusals[tensor.name] = NotDifferentiable(
            f"the gradient needs this tile of `{load.tensor.name}`, which is overwritten later, "
            "and it cannot be saved because a loop around it has no known bound",
            load.location,
            "bound the loop with tc.minimum, or store to a new tensor",
        )
        return tensor

    def transposes(self) -> list[Grid]:
        counting = [replace(self.grid, body=self._again(self.grid.body, self._count_ties))] if self.extremes else []
        scope = self._scope(self.grid)
        self._transpose(self.grid.body, scope)
        return [*counting, replace(self.grid, body=scope.build.finish())]

    def _scope(self, op: Op) -> Transposer:
        scope = Transposer(self.activity, self.facts.defined, self.scaled)
        scope.build.location = op.location
        return scope

    def _transpose(self, block: Block, scope: Transposer) -> None:
        scope.build.ops += self._again(block)
        self._backwards(block, scope)

    def _backwards(self, block: Block, scope: Transposer) -> None:
        for op in reversed(block):
            scope.build.location = op.location
            match op:
                case Store() if op.tensor in self.active:
                    self._store(op, scope)
                case Load() if op.result in scope.pending:
                    self._load(op, scope)
                case For():
                    self._loop(op, scope)
                case If():
                    self._branch(op, scope)
                case Fold():
                    transpose_fold(op, scope)
                case Custom():
                    scope.custom([each for each in block if isinstance(each, Custom) and each.rule is op.rule])
                case _:
                    scope.transpose(op)

    def _store(self, op: Store, scope: Transposer) -> None:
        build, tensor = scope.build, self.found.gradients[op.tensor]
        gradient = self._load_like(build, op, tensor)
        if op in self.offered:
            share = build.map("div", gradient, self._load_like(build, op, self.extremes[op.tensor].ties))
            inside = build.map("ne", gradient, 0.0)  # out of range, the count of ties is zero too
            gradient = build.map("where", build.map("and", self._wins(build, op), inside), share, 0.0)
        elif op.atomic in ("max", "min") and op.tensor in self.earlier:
            message = f"no gradient is derived through tc.atomic_{op.atomic} into `{op.tensor.name}`, "
            raise NotDifferentiable(message + "because an earlier grid also writes it", op.location, _IN_A_LATER_GRID)
        scope.give(op.value, gradient)
        if op in self.overwrites:
            zeros = build.cast(scope.take(replace(op.value)), tensor.dtype)
            build.emit(replace(op, tensor=tensor, value=zeros))

    def _load(self, op: Load, scope: Transposer) -> None:
        build, tensor = scope.build, self.found.gradients[op.tensor]
        gradient = scope.take(op.result)
        if op.tensor not in self.facts.written:
            build.emit(Store(tensor, op.indices, gradient, "add", location=op.location))
            return
        if not self._is_private(op):
            message = (
                f"no gradient is derived for this load, because its grid also writes `{op.tensor.name}` "
                "and other iterations may load the same elements"
            )
            raise NotDifferentiable(message, op.location, _IN_A_LATER_GRID)
        total = build.map("add", self._load_like(build, op, tensor), gradient)
        build.emit(Store(tensor, op.indices, total, location=op.location))

    def _is_private(self, load: Load) -> bool:
        """Whether no other iteration of the grid loads its elements, so that their gradients need no atomics."""
        facts, others = self.facts, [op for op in self.accesses if op.tensor is load.tensor]
        for store in (op for op in others if isinstance(op, Store) and op.indices == load.indices):
            if facts.paths[store] == facts.paths[load][: len(facts.paths[store])]:
                return True
        return not gathers(load) and all(
            facts.own <= shared_iterations(facts, load, op) for op in others if isinstance(op, Load)
        )

    def _matters(self, op: For | If, scope: Transposer) -> bool:
        return any(result in scope.pending for result in op.results) or bool(self.active.intersection(written((op,))))

    def _branch(self, op: If, scope: Transposer) -> None:
        if not self._matters(op, scope):
            return
        incoming = {at: scope.take(result) for at, result in enumerate(op.results) if result in scope.pending}
        arms = [self._scope(op), self._scope(op)]
        for arm, block, yields in zip(arms, blocks(op), (op.then_yields, op.otherwise_yields)):
            arm.build.ops += self._again(block)
            for at, gradient in incoming.items():
                arm.give(yields[at], gradient)
            self._backwards(block, arm)
        outer = list(arms[0].pending | arms[1].pending)
        then_yields, otherwise_yields = (tuple(map(arm.take, outer)) for arm in arms)
        gradients = tuple(map(_gradient_like, outer))
        then, otherwise = (arm.build.finish() for arm in arms)
        scope.build.emit(
            If(gradients, op.condition, then, then_yields, otherwise, otherwise_yields, location=op.location)
        )
        for value, gradient in zip(outer, gradients):
            scope.give(value, gradient)

    def _loop(self, op: For, scope: Transposer) -> None:
        if not self._matters(op, scope):
            return
        inner, live = self._scope(op), [at for at, value in enumerate(op.carried) if value in self.active]
        self._restore_carried(op, inner.build)
        inner.build.ops += self._again(op.body)
        carried = [_gradient_like(op.carried[at]) for at in live]
        for at, gradient in zip(live, carried):
            inner.give(op.yields[at], gradient)
        self._backwards(op.body, inner)
        yields = [inner.take(op.carried[at]) for at in live]
        if yields != carried:
            self._finish_cheap_gradients(inner)

        initial, outer = [scope.take(op.results[at]) for at in live], list(inner.pending)
        for value in outer:
            initial.append(scope.take(value))
            carried.append(_gradient_like(value))
            yields.append(inner.build.map("add", carried[-1], inner.take(value)))
        gradients = tuple(map(replace, carried))
        over = replace(op.range, reverse=not op.range.reverse)
        loop = For(gradients, over, tuple(initial), tuple(carried), inner.build.finish(), tuple(yields))
        scope.build.emit(replace(loop, location=op.location))
        for value, gradient in zip((*(op.initial[at] for at in live), *outer), gradients, strict=True):
            scope.give(value, gradient)

    def _restore_carried(self, op: For, build: Builder) -> None:
        """From the tape, or else by running the iterations since the last one that is known."""
        is_taped = all(value in self.taped for value in op.carried)
        known = tuple(self.taped[value].load(build, value) for value in op.carried) if is_taped else op.initial
        if is_taped and op not in self.slots:
            return
        each, step, slot = op.range, self.draft.step(op.range), self._slot(build, op)
        if each.reverse:
            unknown = build.map("mul", build.map("sub", self.draft.count(build, each), slot), step)
            stop = build.map("minimum", build.map("add", each.start, unknown), each.stop)
            since = replace(each, start=build.map("add", each.index, step), stop=stop)
        else:
            since = replace(each, start=build.map("add", each.start, build.map("mul", slot, step)), stop=each.index)
        since = replace(since, index=replace(each.index, name=REPLAY))
        body = (Map(each.index, "cast", (since.index,), location=op.location), *self._again(op.body))
        build.emit(replace(op, results=op.carried, range=since, initial=known, body=body))
        reach = "past the end of the tensor that it walks" if is_taped else "of it"
        self.found.replays[op.location] = (
            f"this loop has no known bound, so for each iteration {reach} the backward runs earlier ones again; "
            "bound it, and any loop around it, with tc.minimum"
        )

    def _finish_cheap_gradients(self, inner: Transposer) -> None:
        """Takes the gradients of tiles from before a recurrence back to their loads, within each iteration.

        Summing them would make the recurrence carry them, and wait for all that they depend on.
        """
        cheap: dict[Value, Op] = {}
        for value, op in definitions(self.grid.body).items():
            if isinstance(op, Load):
                is_cheap = op.tensor not in self.facts.written
            else:
                is_cheap = not blocks(op) and not isinstance(op, (Dot, Custom))
            if is_cheap and all(used in cheap for used in uses(op) if used in self.active):
                cheap[value] = op
        self._backwards(tuple(dict.fromkeys(cheap.values())), inner)


def _gradient_like(value: Value) -> Value:
    return Value(F32, value.shape, f"d{value.name}" if value.name else "")
