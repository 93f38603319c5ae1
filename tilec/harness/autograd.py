"""The reference for gradients: torch's autograd, through the interpreter in float64. It does not use `derive`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from tilec.interpreter import Machine, Sample, Step, tile_sizes_of
from tilec.ir import I64, Custom, Detach, Empty, Fold, Load, Map, Op, Program, Store, Tensor, Value
from tilec.ir.functions import FUNCTIONS
from tilec.ir.tensors import fold


def reference_gradients(
    program: Program,
    arguments: Sequence[Any],
    wanted: Sequence[str],
    incoming: Mapping[str, torch.Tensor],
    tiles: Mapping[str, int],
) -> dict[str, torch.Tensor]:
    """`incoming` has the gradients of results, by name. A NaN is one that autograd made of `0 * inf`, or a real one."""
    named = {
        each.name: value.detach().double() if isinstance(each, Tensor) and each.dtype.kind == "float" else value
        for each, value in zip(program.parameters, arguments, strict=True)
    }
    machine = _Recording(program, list(named.values()), tile_sizes_of(program, tiles), True, torch.zeros)
    machine.wanted = set(wanted)
    found = {name: torch.zeros(named[name].shape, dtype=torch.float64) for name in wanted}
    with torch.enable_grad():
        machine.run(Sample({}))
        results = [
            each for each in program.new_results if each.name in incoming and machine.tensors[each].requires_grad
        ]
        if results:
            torch.autograd.backward([machine.tensors[r] for r in results], [incoming[r.name].double() for r in results])
    for name, at, tile in machine.leaves:
        if tile.grad is not None:
            found[name].put_(at[at > 0] - 1, tile.grad[at > 0], accumulate=True)
    return found


class _Recording(Machine):
    """Keeps float scalars as tensors, and makes a new tensor at each store, so that autograd sees every step."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.wanted: set[str] = set()
        # Each tile of an argument is a leaf, as autograd would make a whole tensor of zeros for each load.
        self.leaves: list[tuple[str, torch.Tensor, torch.Tensor]] = []
        self.numbered: dict[Tensor, Tensor] = {}
        self.ties: dict[Tensor, torch.Tensor] = {}

    def prepare(self, op: Op) -> Step:
        if isinstance(op, Detach):
            operand, slot = self.as_tensor(op.operand), self.slot(op.result)
            return lambda: self.values.__setitem__(slot, operand().detach())
        return self.custom(op) if isinstance(op, Custom) else super().prepare(op)

    def as_tensor(self, value: Value) -> Callable[[], torch.Tensor]:
        slot, dtype = self.slot(value), self.dtype(value.dtype)
        return lambda: torch.as_tensor(self.values[slot], dtype=dtype, device=self.device)

    def expression(self, op: Op) -> Callable[[], Any]:
        result = op.result  # type: ignore[attr-defined]
        if (
            isinstance(op, Map)
            and op.function != "bitcast"
            and any(operand.dtype.kind == "float" for operand in op.operands)
        ):
            return self.float_map(op)
        if hasattr(op, "dim") and not result.shape and result.dtype.kind == "float":
            operand, function = self.as_tensor(op.operand), self.along_axis(op)  # type: ignore[attr-defined, arg-type]
            return lambda: function(operand())
        return super().expression(op)

    def fold(self, op: Fold) -> Step:
        read, slots = self.reader(op.operands), [self.slot(result) for result in op.results]

        def run() -> None:
            for slot, tile in zip(slots, fold(op, read(), lambda tile, dtype: self.conversion(dtype)(tile))):
                self.values[slot] = tile if tile.ndim or tile.is_floating_point() else tile.item()

        return run

    def float_map(self, op: Map) -> Callable[[], Any]:
        function: Callable[..., torch.Tensor] = FUNCTIONS[op.function].tensor
        if op.function == "cast":
            function = self.conversion(op.result.dtype)
        sources = [self.stretches(operand) for operand in op.operands]
        if op.function in ("maximum", "minimum") and len(set(sources)) == 2:
            bound, end = sources.index(max(sources)), "min" if op.function == "maximum" else "max"
            function = lambda *pair: pair[1 - bound].clamp(**{end: pair[bound]})  # noqa: E731
        operands, shape = [self.as_tensor(operand) for operand in op.operands], self.reader(op.result.shape)
        if op.result.shape or op.result.dtype.kind == "float":
            return lambda: function(*[operand() for operand in operands]).expand(shape())
        return lambda: function(*[operand() for operand in operands]).item()

    def stretches(self, value: Value) -> int:
        """0 for a tile, 1 for a grid's scalar and 2 for a constant. Against the larger, a tie passes as in clamp."""
        return 0 if value.shape else 2 if value in self.constants or value in self.program.parameters else 1

    def places(self, op: Load | Store) -> Callable[[], torch.Tensor]:
        """For each element of an access, one more than its place in the tensor, or 0 if it is out of range."""
        if op.tensor not in self.numbered:
            self.numbered[op.tensor] = replace(op.tensor, dtype=I64)
            like = self.tensors[op.tensor]
            numbers = torch.arange(1, like.numel() + 1, device=self.device)
            self.tensors[self.numbered[op.tensor]] = numbers.view(like.shape)
        tile = op.result if isinstance(op, Load) else op.value
        load = super().load(Load(replace(tile, dtype=I64), self.numbered[op.tensor], op.indices))
        return lambda: torch.as_tensor(load(), device=self.device)

    def load(self, op: Load) -> Callable[[], Any]:
        if op.tensor.dtype.kind != "float":
            return super().load(op)
        places = self.places(op)

        def compute() -> torch.Tensor:
            at, tensor = places(), self.tensors[op.tensor]
            tile = torch.where(at > 0, tensor.take(at - 1), 0.0) if tensor.numel() else tensor.new_zeros(at.shape)
            if op.tensor.name in self.wanted:
                self.leaves.append((op.tensor.name, at, tile.requires_grad_()))
            return tile

        return compute

    def allocate(self, op: Empty) -> None:
        super().allocate(op)
        self.ties[op.tensor] = torch.zeros(self.tensors[op.tensor].shape, device=self.device)

    def store(self, op: Store) -> Step:
        if op.tensor.dtype.kind != "float":
            return super().store(op)
        places, value = self.places(op), self.as_tensor(op.value)

        def run() -> None:
            at, old = places(), self.tensors[op.tensor]
            inside, offered = at[at > 0] - 1, value()[at > 0]
            if op.atomic in (None, "add"):
                new = old.flatten().index_put((inside,), offered, accumulate=bool(op.atomic))
            else:
                new = self.extreme(op, old.flatten(), inside, offered)
            self.tensors[op.tensor] = new.view(old.shape)

        return run

    def extreme(self, op: Store, old: torch.Tensor, at: torch.Tensor, offered: torch.Tensor) -> torch.Tensor:
        """The value is the extreme, and its gradient goes in equal shares to the offers that have attained it."""
        best = old.detach().scatter_reduce(0, at, offered.detach(), f"a{op.atomic}")
        earlier, wins = torch.where(old == best, self.ties[op.tensor].flatten(), 0), offered == best[at]
        self.ties[op.tensor] = count = earlier.index_add(0, at, wins.float())
        change = torch.where(earlier > 0, (old - best) * earlier, 0).index_add(
            0, at, torch.where(wins, offered - best[at], 0)
        )
        return best + change / count.clamp(min=1)

    def custom(self, op: Custom) -> Step:
        """A rule is part of what the kernel means, so it is run and not judged. It is linear in its gradients."""
        rule, slot = op.rule, self.slot(op.result)
        read, lengths = self.reader((*op.outputs, *op.inputs)), self.reader(op.axes)
        body = self.block(rule.body)
        slots = [*map(self.slot, rule.parameters), *map(self.slot, rule.axes), *map(self.slot, rule.incoming)]
        floats = [at for at, gradient in enumerate(rule.gradients) if gradient]
        inputs = [self.as_tensor(op.inputs[at]) for at in floats]
        outputs = [self.as_tensor(output) for output in op.outputs]
        gradients = [self.as_tensor(gradient) for gradient in rule.gradients if gradient]

        def run() -> None:
            bound, zeros = [*read(), *lengths()], [torch.zeros_like(output()) for output in outputs]

            def backward(gradient: torch.Tensor) -> list[torch.Tensor]:
                incoming = [gradient if at == op.position else zero for at, zero in enumerate(zeros)]
                for own, value in zip(slots, (*bound, *incoming), strict=True):
                    self.values[own] = value
                body()
                return [each() for each in gradients]

            self.values[slot] = _Ruled.apply(backward, outputs[op.position]().detach(), *(each() for each in inputs))

        return run


class _Ruled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backward: Callable[..., Any], output: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.rule = backward
        return output.clone()

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> Any:
        return None, None, *ctx.rule(gradient)
