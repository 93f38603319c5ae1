"""Whether two runs of a grid's accesses can reach the same element.

The question is turned round: given the element, which of the loops' iterations follow from it? In `x[b * H + h, t]`
all three do, so no other iteration reaches that element. A proof that is missed costs speed or leads to a refusal.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from tilec.autodiff.symbolic import ONE, ZERO, Facts, Indices, Poly
from tilec.ir import For, If, Index, Load, Map, Range, Span, Store, Value
from tilec.ir.walk import walk

Access = Load | Store


def offset_of(index: Index) -> Value:
    return index.offset if isinstance(index, Span) else index


def gathers(access: Access) -> bool:
    return any(offset_of(index).shape for index in access.indices)


def may_meet(facts: Facts, first: Access, second: Access, known: Indices = frozenset()) -> bool:
    """Whether two different runs, in the same iterations of the `known` ranges, can reach one element."""
    known = shared_iterations(facts, first, second, known)
    if first is second:
        return not known.issuperset(each.index for each in facts.nest(first))
    for (outer, arm), (other, other_arm) in zip(facts.paths[first], facts.paths[second]):
        if outer is other and isinstance(outer, If) and arm != other_arm and facts.sources(outer.condition) <= known:
            return False
    pairs = [(a, b) for a, b in zip(first.indices, second.indices) if not offset_of(a).shape + offset_of(b).shape]
    return not any(_ends_before(facts, *pair, known) or _ends_before(facts, *pair[::-1], known) for pair in pairs)


def shared_iterations(facts: Facts, first: Access, second: Access, known: Indices = frozenset()) -> Indices:
    """The ranges that must be in the same iteration if the two reach one element, given that the `known` ones are."""
    dims = zip(first.indices, second.indices, first.tensor.sizes, strict=True)
    alike = [(a, size) for a, b, size in dims if not offset_of(a).shape and _are_alike(facts, a, b)]
    known |= {index for index, each in facts.ranges.items() if _length(facts, each) == ONE and not facts.parents(each)}
    while found := frozenset(at for index, size in alike for at in _determined(facts, index, size, known)) - known:
        known |= found
    return known


def interval(facts: Facts, index: Index) -> tuple[Poly, Poly]:
    """The first element that an index reaches, and one that is past its last."""
    start = facts.poly(offset_of(index))
    return start, start + (facts.step(index.axis) if isinstance(index, Span) else 1)


def follows_its_tile(facts: Facts, index: Index) -> Range | None:
    """The loop whose tile, moved by some distance, is this index."""
    each = facts.axis_ranges.get(index.axis) if isinstance(index, Span) else None
    if each and each.index not in facts.sources(facts.poly(offset_of(index)) - each.index):
        return each
    return None


def is_partition(facts: Facts, each: Range, size: Value | None = None, known: Indices = frozenset()) -> bool:
    """Whether a loop's ranges are disjoint within `0:size`, over the iterations of its parents that are not `known`."""
    if _ranges_are_apart(facts, each, known):
        return True
    return any(size is None or facts.poly(size) == facts.poly(extent) for extent in stored_extents(facts, each))


def _ranges_are_apart(facts: Facts, each: Range, known: Indices) -> bool:
    """Whether each parent in turn moves the range by more than the parents that are left can."""
    start, stop = facts.poly(each.start), facts.poly(each.stop)
    waiting = [facts.ranges[index] for index in sorted(facts.parents(each) - known, key=facts.position.__getitem__)]
    for parent in waiting:
        parts = start.linear_in(parent.index)
        if not parts or not facts.parents(parent) | facts.sources(parts[0]) <= known:
            return False
        fixed = parts[0] * parent.index + parts[1] - _changing(facts, parts[1], known)
        start, stop = start - fixed, stop - fixed
        if not facts.at_least_zero(start) or not facts.at_least_zero(parts[0] * facts.step(parent) - stop):
            return False
    return True


def stored_extents(facts: Facts, each: Range) -> Iterator[Value]:
    """Sizes within which the loop's ranges are disjoint, because the forward pass would otherwise race."""
    loop, parents = facts.defined[each.index], facts.parents(each)
    if not isinstance(loop, For) or not parents <= facts.own or _is_guarded(facts, loop, parents):
        return
    for op in walk(loop.body):
        between = [outer for outer, _ in facts.paths[op][len(facts.paths[loop]) + 1 :]]
        is_store = isinstance(op, Store) and not op.atomic
        if not is_store and not (isinstance(op, Load) and op.tensor.name in facts.draft.mirrors):
            continue
        if any(isinstance(outer, If) or facts.parents(outer.range) & {*parents, each.index} for outer in between):
            continue
        assert isinstance(op, (Load, Store))
        own: Index = Span(each.index, each.axis) if each.axis else each.index
        others = [offset_of(index) for index in op.indices if index != own]
        if own in op.indices and not any(facts.sources(other) & {*parents, each.index} for other in others):
            yield op.tensor.sizes[op.indices.index(own)]


def _is_guarded(facts: Facts, loop: For, parents: Indices) -> bool:
    """Whether something around the loop may skip it in some iterations of its parents."""
    around = (outer for outer, _ in facts.paths[loop])
    return any(isinstance(outer, If) or facts.parents(outer.range) & parents for outer in around)


def _length(facts: Facts, each: Range) -> Poly:
    return facts.poly(each.stop) - facts.poly(each.start)


def _are_alike(facts: Facts, first: Index, second: Index) -> bool:
    axes = [index.axis if isinstance(index, Span) else None for index in (first, second)]
    whole = all(axis and not axis.tiling for axis in axes)
    same_axes = axes[0] == axes[1] or (whole and len({axis and axis.size for axis in axes}) == 1)
    return same_axes and facts.poly(offset_of(first)) == facts.poly(offset_of(second))


def _determined(facts: Facts, index: Index, size: Value, known: Indices) -> Iterable[Value]:
    """The ranges whose iterations follow from the position along one axis of a tensor."""
    start, stop = interval(facts, index)
    tile = follows_its_tile(facts, index)
    if tile and tile.index not in known:  # its index then stands for any position in its range
        stop = start + 1
    unknown = _changing(facts, start, known)
    for atom in unknown.atoms:
        each = facts.ranges.get(atom) or _numbered(facts, atom, known)
        if not each or each.index in known or not (parts := unknown.linear_in(atom)):
            continue
        sign = 1 if facts.at_least_zero(parts[0] - 1) or parts[1] != ZERO or stop - start != ONE else -1
        stride, lower = parts[0] * sign, parts[1]
        fits = facts.at_least_zero(lower) and facts.at_least_zero(stride - lower - (stop - start))
        if not fits or not facts.sources(stride) <= known:
            continue
        if start == Poly.of(each.index) and is_partition(facts, each, size, known) and (each is tile or not each.axis):
            yield from (each.index, *facts.parents(each))
        elif each is not tile or facts.sources(each.start) <= known:
            yield each.index


def _changing(facts: Facts, poly: Poly, known: Indices) -> Poly:
    """The terms that change with a range that is not known."""
    return Poly({p: n for p, n in poly.terms.items() if not all(facts.sources(atom) <= known for atom in p)})


def _numbered(facts: Facts, atom: Value, known: Indices) -> Range | None:
    """The range whose iterations `atom` counts, as `t.id` does."""
    op = facts.definition(atom)
    if not isinstance(op, Map) or op.function != "floordiv":
        return None
    distance, step = map(facts.poly, op.operands)
    for each in (facts.ranges[part] for part in distance.atoms if part in facts.ranges):
        if step == facts.step(each) and facts.sources(distance - each.index) | facts.sources(each.start) <= known:
            return each
    return None


def _ends_before(facts: Facts, first: Index, second: Index, known: Indices) -> bool:
    start, stop = interval(facts, first)
    ends = [stop]
    if tile := follows_its_tile(facts, first):
        ends.append(start - tile.index + facts.poly(tile.stop))
    begin = facts.poly(offset_of(second))
    choices = (choice for end in ends for choice in facts.upper(end, keep=known))
    return any(all(facts.at_least_zero(begin - bound) for bound in choice) for choice in choices)
