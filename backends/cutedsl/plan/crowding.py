"""Finds the epilogues that would not fit in the registers beside their accumulator, unless they go by subtiles."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tilec.analysis.dataflow import closure
from tilec.backends.cutedsl.plan.memory import Access, Slice
from tilec.backends.cutedsl.plan.operations import LoadGlobal, StoreGlobal, StoreShared
from tilec.backends.cutedsl.plan.registers import ADDRESS_REGISTERS, most_registers, registers_of
from tilec.backends.cutedsl.plan.structure import Plan
from tilec.ir import Arrange, Block, Map, Op, Value
from tilec.ir.walk import blocks, users, uses, walk, written

CROWDED_ELEMENTS = 32  # that a thread holds of one subtile. The loads of two subtiles are in flight.
SMALL_LOAD = 16  # registers, of which cutting would free too few to be worth its latency
LONG_CHAIN = 24  # operations on matrices, from which ptxas no longer finishes a few elements at a time

Store = StoreGlobal | StoreShared


def crowded_values(plan: Plan) -> set[Value]:
    """The loads and elementwise results to make a subtile at a time. They go into stored matrices and nothing else."""
    if not plan.atoms:  # a grid with no dots wants all its loads in flight, and its tiles are sized for that
        return set()
    body, room = plan.compute.body, most_registers(plan.architecture, plan.options)
    readers, found = users(body), set()
    for block in (body, *(inner for op in walk(body) for inner in blocks(op))):
        stores = [op for op in block if isinstance(op, Store) and len(op.value.shape) == 2]
        makers = _only_stored(block, stores, readers)
        operands = {value: uses(op) for value, op in makers.items() if not isinstance(op, LoadGlobal)}
        sources = {op: {value for value in closure([op.value], operands) if value.shape} for op in stores}
        large = [op for op in makers.values() if isinstance(op, LoadGlobal) and registers_of(op.result) > SMALL_LOAD]
        movable = {op.result for op in large if _may_wait(op, [s for s in stores if op.result in sources[s]], block)}
        for needed in sources.values():
            ops, loads = [makers[value] for value in needed if value in makers], needed & movable
            held = sum(registers_of(value) for value in needed if value not in operands)
            is_long = sum(isinstance(op, Map) and len(op.result.shape) == 2 for op in ops) >= LONG_CHAIN
            if is_long or (loads and held + _working_registers(ops) > room):
                found |= loads | (needed & operands.keys())
        for needed in sources.values():  # a load that one result still took whole would free no register
            if needed & movable & found:
                found |= needed & operands.keys()
    return found


def _only_stored(block: Block, stores: Sequence[Store], readers: Mapping[Value, list[Op]]) -> dict[Value, Op]:
    """The tiles that reach only these stores, and those by elementwise operations alone. Each with what makes it."""
    makers: dict[Value, Op] = {}
    epilogue: set[Op] = set(stores)
    for op in reversed(block):
        if isinstance(op, (Map, Arrange, LoadGlobal)) and epilogue.issuperset(readers.get(op.result, ())):
            if op.result.shape:
                makers[op.result] = op
                epilogue.update([] if isinstance(op, LoadGlobal) else [op])
    return makers


def _working_registers(epilogue: Sequence[Op]) -> int:
    """Beside the inputs. A matrix's addresses, or a function with temporaries such as an activation, take more."""

    def is_heavy(op: Op) -> bool:
        if isinstance(op, Map):
            return op.function not in ("add", "sub", "mul", "cast")
        return isinstance(op, LoadGlobal) and len(op.result.shape) > 1

    return ADDRESS_REGISTERS * (2 if any(map(is_heavy, epilogue)) else 1)


def _may_wait(load: LoadGlobal, stores: Sequence[Store], block: Block) -> bool:
    """Whether a load gives the same if it is made among each store's subtiles. The last may update it in place."""
    if not stores:
        return False
    last = stores[-1]
    is_in_place = isinstance(last, StoreGlobal) and _same_elements(last.access, load.access)
    return load.access.tensor not in written(block[block.index(load) : block.index(last) + (not is_in_place)])


def _same_elements(first: Access, second: Access) -> bool:
    def places(access: Access) -> list[object]:
        return [(index.offset, index.axis) if isinstance(index, Slice) else index for index in access.indices]

    is_square = len(set(first.shape)) < len(first.shape)  # and so may be transposed on the way
    return first.tensor is second.tensor and places(first) == places(second) and not first.gathers and not is_square
