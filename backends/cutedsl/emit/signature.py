"""What a launch's kernel and host function take."""

from __future__ import annotations

from collections.abc import Collection

from tilec.backends.cutedsl import plan as p
from tilec.backends.cutedsl.emit.printer import Printer
from tilec.ir import Tensor, Value
from tilec.ir.walk import definitions, free_values


class Signature:
    """The kernel takes `tensors` that its threads address, TMA's tensor `maps`, and `scalars`.

    The host function makes those from its `parameters`.
    """

    def __init__(self, plan: p.Plan, constants: Collection[Value]) -> None:
        ops = plan.ops
        by_threads = (p.LoadGlobal, p.StoreGlobal, p.CopyToGlobal, p.CopyAsync)
        accesses = [op.access for op in ops if isinstance(op, by_threads)]
        self.tensors = list(dict.fromkeys(access.tensor for access in accesses))

        maps = [op.map for op in ops if isinstance(op, (p.TmaLoad, p.TmaStore))]
        maps += [op.partial.map for op in ops if isinstance(op, p.TmaLoad) and op.partial]
        self.maps = list(dict.fromkeys(maps))

        body = (*plan.prologue, *(op for role in plan.roles for op in role.body))
        self.scalars = [value for value in free_values(body) if value not in constants]

        known = {*constants, *definitions(plan.host)}
        given = [value for value in (*free_values(plan.host), *self.scalars) if value not in known]
        tensors = [*self.tensors, *(each.tensor for each in self.maps)]
        self.parameters: list[Tensor | Value] = list(dict.fromkeys([*tensors, *given]))

    def reserve_names(self, printer: Printer) -> None:
        """The arguments are named first, so that they keep the names that the user gave them."""
        for item in self.parameters:
            name_of(item, printer)
        for each in self.maps:
            has_others = sum(other.tensor is each.tensor for other in self.maps) > 1
            box = f"_{each.rows}x{each.panel}" if has_others else ""
            printer.names.of(each, f"{each.tensor.name}_map{box}")

    def kernel_arguments(self, printer: Printer) -> list[str]:
        return [*map(printer.names.of, (*self.tensors, *self.maps)), *map(printer.text, self.scalars)]


def name_of(item: Tensor | Value, printer: Printer) -> str:
    return printer.names.of(item) if isinstance(item, Tensor) else printer.text(item)
