"""A grid's integers as polynomials, and bounds on them in terms of the host's scalars.

`tc.tiles(s * span, tc.minimum((s + 1) * span, L))` has a length of at most `span`: the minimum is at most its first
operand, and the rest cancels. `analysis.bounds` has numeric intervals, which cannot say that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import reduce

from tilec.analysis.dataflow import closure
from tilec.autodiff.draft import Draft
from tilec.ir import I64, Axis, Block, Const, For, Grid, If, Load, Map, Op, Range, TileSize, Value
from tilec.ir.walk import blocks, defines, definitions, expand, free_values, ranges, results, uses, walk, written

Indices = frozenset[Value]  # of ranges
Path = tuple[tuple[For | If, int], ...]  # the loops and branches around an operation, each with the block's number

_ORDERS = {"ge": (1, 0), "gt": (1, 1), "le": (-1, 0), "lt": (-1, 1)}  # each holds if sign * (a - b) >= gap
_MOST_CHOICES, _MOST_STEPS, _MOST_TERMS = 6, 12, 32


@dataclass(frozen=True)
class Poly:
    """The coefficient of each product of values."""

    terms: Mapping[tuple[Value, ...], int]

    @staticmethod
    def of(item: Poly | Value | int) -> Poly:
        if isinstance(item, Poly):
            return item
        return Poly({(item,): 1} if isinstance(item, Value) else {(): item} if item else {})

    def __add__(self, other: Poly | Value | int) -> Poly:
        terms = dict(self.terms)
        for product, factor in Poly.of(other).terms.items():
            terms[product] = terms.get(product, 0) + factor
        return Poly({product: factor for product, factor in terms.items() if factor})

    def __sub__(self, other: Poly | Value | int) -> Poly:
        return self + Poly.of(other) * -1

    def __mul__(self, other: Poly | Value | int) -> Poly:
        pairs = itertools.product(self.terms.items(), Poly.of(other).terms.items())
        return sum((Poly({tuple(sorted(p + q, key=id)): a * b}) for (p, a), (q, b) in pairs), Poly({}))

    @property
    def atoms(self) -> list[Value]:
        return list(dict.fromkeys(atom for product in self.terms for atom in product))

    def linear_in(self, atom: Value) -> tuple[Poly, Poly] | None:
        """The factor of `atom`, and the rest."""
        if any(product.count(atom) > 1 for product in self.terms):
            return None
        factor = {tuple(a for a in p if a is not atom): n for p, n in self.terms.items() if atom in p}
        return Poly(factor), Poly({p: n for p, n in self.terms.items() if atom not in p})


ZERO, ONE = Poly.of(0), Poly.of(1)
Choices = list[list[Poly]]  # each is a bound by itself, which is the loosest of its polynomials


class Facts:
    """What follows from the text of one grid of a tidy draft."""

    def __init__(self, draft: Draft, grid: Grid) -> None:
        self.draft, self.grid = draft, grid
        self.defined, self.written = definitions((grid,)), set(written(grid.body))
        self.position = {value: position for position, value in enumerate(self.defined)}
        self.ranges = {each.index: each for op in walk((grid,)) for each in ranges(op)}
        self.axis_ranges = {each.axis: each for each in self.ranges.values() if each.axis}
        self.own = frozenset(each.index for each in grid.ranges)
        self.paths: dict[Op, Path] = {}
        self._sources: dict[Value, Indices] = {index: frozenset([index]) for index in self.ranges}
        self._polys: dict[Value, Poly] = {}
        self._host: dict[Value, tuple[int, Op]] = {}
        self._record(grid.body, ())

    def _record(self, block: Block, path: Path) -> None:
        for op in block:
            self.paths[op] = path
            inputs = [*free_values((op,)), *uses(op)] if blocks(op) else uses(op)
            found = frozenset().union(*map(self.sources, inputs))
            inner = list(walk((op,)))
            axes = {axis for each in inner for value in defines(each) for axis in value.shape}
            if any(self.written.intersection(each.reads) for each in inner):
                found |= {each.index for each in self.nest(op)}
            found |= {each.index for each in self.nest(op) if each.axis in axes}
            self._sources |= dict.fromkeys(results(op), found)
            if isinstance(op, For):
                self._sources |= dict.fromkeys(op.carried, found | {op.range.index})
            for number, body in enumerate(blocks(op)):
                self._record(body, (*path, (op, number)))  # type: ignore[arg-type]

    def nest(self, op: Op) -> tuple[Range, ...]:
        """The ranges around an operation, outermost first."""
        return (*self.grid.ranges, *(outer.range for outer, _ in self.paths[op] if isinstance(outer, For)))

    def sources(self, item: Value | Poly) -> Indices:
        """The ranges with whose iterations it may change."""
        if isinstance(item, Poly):
            return frozenset().union(*map(self.sources, item.atoms))
        return self._sources.get(item, frozenset())

    def parents(self, each: Range) -> Indices:
        return self.sources(each.start) | self.sources(each.stop)

    def is_loaded(self, value: Value) -> bool:
        operands = {result: op.operands for result, op in self.defined.items() if isinstance(op, Map)}
        return any(isinstance(self.defined.get(each), Load) for each in closure([value], operands))

    def on_host(self, *values: Value) -> bool:
        return not any(value in self.defined for value in values)

    def definition(self, value: Value) -> Op | None:
        if value in self.defined:
            return self.defined[value]
        for position, op in enumerate(self.draft.host.ops[len(self._host) :], start=len(self._host)):
            self._host[results(op)[0]] = position, op
        return self._host[value][1] if value in self._host else None

    def poly(self, value: Value) -> Poly:
        if value not in self._polys:
            op, found = self.definition(value), Poly.of(value)
            if isinstance(op, Const):
                found = Poly.of(int(op.value))
            elif isinstance(op, Map) and value.dtype == I64 and op.function in ("add", "sub", "mul", "neg"):
                first, last = self.poly(op.operands[0]), self.poly(op.operands[-1])
                whole = {"add": first + last, "sub": first - last, "mul": first * last, "neg": first * -1}[op.function]
                found = whole if sum(len(product) + 1 for product in whole.terms) <= _MOST_TERMS else found
            self._polys[value] = found
        return self._polys[value]

    def step(self, each: Range | Axis) -> Poly:
        return self.poly(self.draft.step(each))

    def at_least_zero(self, poly: Poly, steps: int = _MOST_STEPS) -> bool:
        """Whether that can be proved."""
        choices = self.upper(poly * -1, steps=steps)
        return any(all(self._is_natural(bound * -1) for bound in choice) for choice in choices)

    def at_least_zero_on_host(self, poly: Poly) -> bool:
        """The same of the host's scalars, knowing that `a // d * d > a - d` and that `maximum(a, b) >= a`."""
        if not self.on_host(*poly.atoms):
            return False
        for atom in poly.atoms:
            op, parts = self.definition(atom), poly.linear_in(atom)
            if not isinstance(op, Map) or not parts or atom.dtype != I64:
                continue
            (factor, rest), operands = parts, [self.poly(operand) for operand in op.operands]
            if op.function == "floordiv" and factor == operands[1] and self.is_positive(factor):
                return self.at_least_zero_on_host(rest + operands[0] - factor + 1)
            if op.function == "maximum" and factor == ONE:
                return any(self.at_least_zero_on_host(rest + operand) for operand in operands)
        return self._is_natural(poly)

    def is_positive(self, poly: Poly) -> bool:
        """Whether it is a positive constant, a tile size, or a scalar that the kernel requires to be positive."""
        known = [Poly.of(atom) for atom in poly.atoms if self._is_positive(atom)]
        conditions = [each.condition for each in self.draft.requirements]
        while conditions:
            op = self.definition(conditions.pop())
            if isinstance(op, Map) and op.function == "and":
                conditions += op.operands
            elif isinstance(op, Map) and op.function in _ORDERS and op.operands[0].dtype == I64:
                sign, gap = _ORDERS[op.function]
                known.append((self.poly(op.operands[0]) - self.poly(op.operands[1])) * sign - gap + 1)
        return any(self._is_natural(poly - each) for each in (ONE, *known))

    def host_bound(self, poly: Poly) -> Value | None:
        """A new scalar of the host that `poly` never exceeds."""
        host = self.draft.host
        choices = [reduce(lambda a, b: host.map("maximum", a, b), map(self.emit, each)) for each in self.upper(poly)]
        return reduce(lambda a, b: host.map("minimum", a, b), choices) if choices else None

    def emit(self, poly: Poly) -> Value:
        """Computes a polynomial of host scalars on the host."""
        host = self.draft.host
        total = host.const(0, I64)
        for product, factor in poly.terms.items():
            term = host.const(factor, I64)
            for atom in sorted(product, key=lambda atom: (self._host.get(atom, (-1,))[0], atom.name)):
                term = host.map("mul", term, atom)
            total = host.map("add", total, term)
        return total

    def upper(self, poly: Poly, keep: Indices | None = None, steps: int = _MOST_STEPS) -> Choices:
        """Upper bounds in terms of the host's scalars, and of those that change only with the ranges in `keep`."""
        inner = [atom for atom in poly.atoms if atom in self.defined and not (keep and self.sources(atom) <= keep)]
        if not inner:
            return [[poly]]
        atom = max(inner, key=self.position.__getitem__)
        if not steps or not (parts := poly.linear_in(atom)):
            return []
        factor, rest = parts
        rises = self.at_least_zero(factor, steps // 2)
        if not rises and not self.at_least_zero(factor * -1, steps // 2):
            return []
        found: Choices = []
        for limits in self._limits(atom, rises, steps):
            each = [self.upper(factor * limit + rest, keep, steps - 1) for limit in limits]
            found += [sum(picked, []) for picked in itertools.islice(itertools.product(*each), _MOST_CHOICES)]
        return found[:_MOST_CHOICES]

    def _limits(self, atom: Value, above: bool, steps: int) -> Iterator[list[Poly]]:
        if each := self.ranges.get(atom):
            yield [self.poly(each.stop) - 1 if above else self.poly(each.start)]
            return
        op = self.defined[atom]
        if not isinstance(op, Map) or op.operands[-1].dtype != I64:
            return
        operands = [self.poly(operand) for operand in op.operands[op.function == "where" :]]
        if op.function == ("minimum" if above else "maximum"):
            yield from ([operand] for operand in operands)
        elif op.function in ("minimum", "maximum", "where"):
            yield operands
        elif op.function == "mod" and self._is_positive(op.operands[1]):
            yield [operands[1] - 1 if above else ZERO]
        elif op.function == "floordiv" and self._is_positive(op.operands[1]):
            if above and (most := self.host_bound(operands[0])):
                yield [Poly.of(self.draft.host.map("floordiv", most, op.operands[1]))]
            elif not above and self.at_least_zero(operands[0], steps - 1):
                yield [ZERO]

    def _is_positive(self, value: Value) -> bool:
        op = self.definition(value)
        return self.on_host(value) and (isinstance(op, TileSize) or (isinstance(op, Const) and op.value > 0))

    def _is_natural(self, poly: Poly) -> bool:
        """Whether a polynomial of host scalars is plainly not negative."""
        return all(n > 0 and all(map(self._is_natural_atom, product)) for product, n in poly.terms.items())

    def _is_natural_atom(self, atom: Value) -> bool:
        op = self.definition(atom)
        if isinstance(op, Map) and op.function in ("minimum", "maximum", "floordiv"):
            signs = (self._is_natural(self.poly(operand)) for operand in op.operands)
            return any(signs) if op.function == "maximum" else all(signs)
        return isinstance(op, TileSize) or any(atom is each.value for each in self.draft.program.dimensions)


def decide_comparisons(draft: Draft) -> None:
    """Folds the comparisons that ranges settle. The host then knows a bound like `where(i >= 0, T, 0)`."""
    for position, grid in enumerate(draft.grids):
        facts = Facts(draft, grid)

        def decided(op: Op, facts: Facts = facts) -> list[Op]:
            if not isinstance(op, Map) or op.function not in _ORDERS or op.result.shape or op.operands[0].dtype != I64:
                return [op]
            sign, gap = _ORDERS[op.function]
            margin = (facts.poly(op.operands[0]) - facts.poly(op.operands[1])) * sign - gap
            for holds, claim in ((True, margin), (False, margin * -1 - 1)):
                if facts.at_least_zero(claim):
                    return [Const(op.result, holds, location=op.location)]
            return [op]

        draft.grids[position] = replace(grid, body=expand(grid.body, decided))
