"""Whether a grid's stores reach every element of a tensor, which then needs no zeros first."""

from __future__ import annotations

from collections.abc import Iterator

from tilec.autodiff.overlap import follows_its_tile, interval, offset_of
from tilec.autodiff.symbolic import ONE, ZERO, Facts, Poly
from tilec.ir import If, Map, Range, Span, Store, Value


def covers(facts: Facts, stores: list[Store]) -> bool:
    """Whether the stores, which never meet, reach every element: their boxes lie end to end along one axis."""
    sizes = [facts.poly(size) for size in stores[0].tensor.sizes]
    boxes = [box for store in stores if (box := list(_box(facts, store))) and len(box) == len(sizes)]
    for dim, size in enumerate(sizes):
        whole = [(ZERO, each) for each in sizes]
        spans = [box[dim] for box in boxes if box[:dim] + box[dim + 1 :] == whole[:dim] + whole[dim + 1 :]]
        reached = ZERO
        while following := [span for span in spans if span[0] == reached]:
            spans.remove(following[0])
            reached = following[0][1]
        if reached == size:
            return True
    return False


def _box(facts: Facts, store: Store) -> Iterator[tuple[Poly, Poly]]:
    """The elements that a store reaches along each axis. It ends early if they are not a box."""
    nest = {each.index: each for each in facts.nest(store)}
    if any(isinstance(outer, If) for outer, _ in facts.paths[store]):
        return
    spans = []
    for index, size in zip(store.indices, store.tensor.sizes, strict=True):
        start, stop = interval(facts, index)
        tile, is_whole = follows_its_tile(facts, index), not isinstance(index, Span) or not index.axis.tiling
        moving = [nest.pop(source, None) for source in facts.sources(start)]
        if not moving and is_whole:
            spans.append((start, stop))
            continue
        if tile and facts.parents(tile):
            moving += [nest.pop(parent, None) for parent in facts.parents(tile)]
            if not all(moving) or offset_of(index) is not tile.index or not _walks_in_segments(facts, tile, size):
                return
            spans.append((ZERO, facts.poly(size)))
            continue
        each = moving[0] if len(moving) == 1 else None
        parts = each and start.linear_in(each.index)
        if not each or not parts or facts.sources(parts[1]) or facts.parents(each):
            return
        if not (each == tile or (is_whole and not each.axis and parts[0] == stop - start)):
            return
        spans.append((parts[0] * facts.poly(each.start) + parts[1], parts[0] * facts.poly(each.stop) + parts[1]))
    if all(facts.poly(each.stop) - facts.poly(each.start) == ONE for each in nest.values()):
        yield from spans


def _walks_in_segments(facts: Facts, tile: Range, size: Value) -> bool:
    """Whether its ranges together reach all of `0:size`, as those of `tiles(s * span, minimum((s + 1) * span, L))` may.

    Each parent in turn, from the one with the shortest segments, must lay them end to end.
    """
    start, stops = facts.poly(tile.start), list(_least_of(facts, tile.stop))
    waiting = [facts.ranges[index] for index in facts.parents(tile)]
    while waiting:
        joined = next(((each, found) for each in waiting if (found := _joined(facts, each, start, stops))), None)
        if not joined:
            return False
        parent, (start, stops) = joined
        waiting.remove(parent)
    return start == ZERO and all(facts.at_least_zero_on_host(stop - size) for stop in stops)


def _joined(facts: Facts, parent: Range, start: Poly, stops: list[Poly]) -> tuple[Poly, list[Poly]] | None:
    """A range that the segments reach over all of a parent's iterations. Each ends at the least of its `stops`."""
    parts = start.linear_in(parent.index)
    if parent.axis or facts.parents(parent) or not parts or not facts.is_positive(parts[0]):
        return None
    length, base = parts
    moving = [stop for stop in stops if parent.index in facts.sources(stop)]
    if parent.index in facts.sources(base) or not all(facts.at_least_zero_on_host(s - start - length) for s in moving):
        return None
    last = base + length * facts.poly(parent.stop)
    return base + length * facts.poly(parent.start), [last, *(stop for stop in stops if stop not in moving)]


def _least_of(facts: Facts, value: Value) -> Iterator[Poly]:
    op = facts.definition(value)
    if isinstance(op, Map) and op.function == "minimum":
        for operand in op.operands:
            yield from _least_of(facts, operand)
    else:
        yield facts.poly(value)
