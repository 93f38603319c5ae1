"""Finds what an epilogue loads that would not fit beside its accumulator, and can be loaded a subtile at a time."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilec.analysis.dataflow import closure
from tilec.backends.cutedsl.plan.memory import Access, Slice
from tilec.backends.cutedsl.plan.operations import LoadGlobal, StoreGlobal, StoreShared
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, most_registers, registers_of
from tilec.backends.cutedsl.plan.structure import Plan
from tilec.ir import Arrange, Block, Map, Op
from tilec.ir.walk import blocks, definitions, results, users, uses, walk, written

LOADED_ELEMENTS = 32  # that a thread holds of one subtile of such a load. Two subtiles are in flight.
SMALL_LOAD = 16  # registers, of which cutting would free too few to be worth its latency


def crowding_loads(plan: Plan) -> set[LoadGlobal]:
    """Each goes into one stored matrix, by elementwise arithmetic, and into nothing else."""
    if not plan.atoms:  # a grid with no dots wants all its loads in flight, and its tiles are sized for that
        return set()
    body, room = plan.compute.body, most_registers(plan.architecture, plan.options)
    defined, readers = definitions(body), users(body)
    operands = {value: uses(op) for value, op in defined.items() if isinstance(op, (Map, Arrange))}
    stores = [op for op in walk(body) if isinstance(op, (StoreGlobal, StoreShared)) and len(op.value.shape) == 2]
    found = set()
    for stored in {op.value for op in stores}:
        needed = closure([stored], operands)
        inputs = [value for value in needed if value.shape and value not in operands]
        if sum(map(registers_of, inputs)) + _working_registers(defined.get(value) for value in needed) <= room:
            continue
        own = [op for op in stores if op.value is stored]
        epilogue = {*own, *(defined[value] for value in needed if value in operands)}
        made_from = {value: [result for op in readers[value] for result in results(op)] for value in needed}
        for value in inputs:
            if isinstance(load := defined[value], LoadGlobal) and registers_of(value) > SMALL_LOAD:
                is_private = all(epilogue.issuperset(readers.get(each, ())) for each in closure([value], made_from))
                if is_private and _may_wait(load, own, body):
                    found.add(load)
    return found


def _working_registers(epilogue: Iterable[Op | None]) -> int:
    """Beside the inputs. A matrix's addresses, or a function with temporaries such as an activation, take more."""

    def is_heavy(op: Op | None) -> bool:
        if isinstance(op, Map):
            return bool(op.result.shape) and op.function not in ("add", "sub", "mul", "cast")
        return isinstance(op, LoadGlobal) and len(op.result.shape) > 1

    return ADDRESS_REGISTERS * (2 if any(map(is_heavy, epilogue)) else 1)


def _may_wait(load: LoadGlobal, stores: Sequence[Op], body: Block) -> bool:
    """Whether a load gives the same if its subtiles are made among the stores', which may update it in place."""
    every_block = (body, *(inner for op in walk(body) for inner in blocks(op)))
    block = next(each for each in every_block if load in each)
    if not all(store in block for store in stores):
        return False
    between = block[block.index(load) : block.index(stores[-1]) + 1]
    in_place = [op for op in stores if isinstance(op, StoreGlobal) and _same_elements(op.access, load.access)]
    return load.access.tensor not in written(tuple(op for op in between if op not in in_place))


def _same_elements(first: Access, second: Access) -> bool:
    def places(access: Access) -> list[object]:
        return [(index.offset, index.axis) if isinstance(index, Slice) else index for index in access.indices]

    is_square = len(set(first.shape)) < len(first.shape)  # and so may be transposed on the way
    return first.tensor is second.tensor and places(first) == places(second) and not first.gathers and not is_square
