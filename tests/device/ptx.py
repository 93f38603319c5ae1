"""Reads each `tcgen05.mma` out of PTX, and decodes it by the tables in the PTX ISA's section on tcgen05."""

import operator
import re
from dataclasses import dataclass

import numpy as np

SHARED_BASE = 1024  # where dynamic shared memory is taken to begin
TMEM_BASE = 32  # what every load is taken to give; the only one that an instruction needs is the allocation's address

ARITHMETIC = {
    "mov": lambda a: a,
    "cvt": lambda a: a,
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "mad": lambda a, b, c: a * b + c,
    "shl": operator.lshift,
    "shr": operator.rshift,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "bfe": lambda a, first, count: a >> first & (1 << count) - 1,
    "selp": lambda a, b, condition: a if condition else b,
    "shfl": lambda a, *_: a,
}

# Each field's first bit and length. Every other bit must be 0: they ask for sparsity, saturation, negation or shifts.
INSTRUCTION_FIELDS = {
    "d_type": (4, 2), "a_type": (7, 3), "b_type": (10, 3), "transpose_a": (15, 1), "transpose_b": (16, 1),
    "n": (17, 6), "m": (24, 5),
}  # fmt: skip
# The other bits give a base offset for a swizzle that is not aligned, or make the leading offset absolute.
MATRIX_FIELDS = {"start": (0, 14), "leading": (16, 14), "stride": (32, 14), "fixed": (46, 3), "swizzle": (61, 3)}
SWIZZLE_BYTES = {0: 16, 6: 32, 4: 64, 2: 128}
OPERAND_TYPES = {"f16": {0: "f16", 1: "bf16"}, "f8f6f4": {0: "e4m3", 1: "e5m2"}}
ITEMSIZES = {"f16": 2, "f8f6f4": 1}
DEPTH_BYTES = 32
F32 = 1


@dataclass(frozen=True)
class Instruction:
    """One `tcgen05.mma`. `a` is an address in TMEM or a matrix descriptor. `accumulates` is None unless constant."""

    kind: str
    blocks: int
    d: int
    a: int
    a_in_tmem: bool
    b: int
    descriptor: int
    accumulates: bool | None


class Registers:
    """Evaluates a register from its definition. One with several is a pipeline's stage, which a loop carries."""

    def __init__(self, ptx, stage):
        self.stage, self.definitions = stage, {}
        form = r"^\s*(?!tcgen05)([a-z][\w.:]*)\s+\{?(%\w+)\}?(?:\|%\w+)?,\s*([^;]*);"
        for opcode, target, operands in re.findall(form, ptx, re.MULTILINE):
            self.definitions.setdefault(target, []).append((opcode.split("."), operands.split(", ")))

    def value(self, operand):
        if not operand.startswith("%"):
            return SHARED_BASE if "shmem" in operand else int(operand, 0)
        ((name, *modifiers), operands), *others = self.definitions[operand]
        if others:
            return self.stage
        if name == "ld":
            return TMEM_BASE
        if name == "setp":
            return getattr(operator, modifiers[0])(*map(self.value, operands))
        return ARITHMETIC[name](*map(self.value, operands))

    def constant(self, predicate):
        (opcode, operands), *others = self.definitions[predicate]
        return None if others or opcode[0] != "mov" or "%" in operands[0] else int(operands[0]) != 0


def instructions(ptx, stage):
    registers, found = Registers(ptx, stage), []
    form = r"tcgen05\.mma\.cta_group::(\d)\.kind::(\w+)\S*\s+\[(\S+)\], (\S+), (\S+), (\S+), \{(.*)\}, (%\w+);"
    for blocks, kind, d, a, b, descriptor, disabled_lanes, accumulates in re.findall(form, ptx):
        assert not any(map(registers.value, disabled_lanes.split(", ")))
        d, first, b, descriptor = (registers.value(each.strip("[]")) % 2**64 for each in (d, a, b, descriptor))
        in_tmem = a.startswith("[")
        found.append(Instruction(kind, int(blocks), d, first, in_tmem, b, descriptor, registers.constant(accumulates)))
    assert len(found) == ptx.count("tcgen05.mma")
    return found


def decode(word, table):
    fields = {name: word >> first & (1 << length) - 1 for name, (first, length) in table.items()}
    assert word == sum(fields[name] << first for name, (first, _) in table.items()), "a reserved bit is set"
    return fields


def matrix_addresses(descriptor, rows, itemsize, transposed):
    """`[i, k]` is the address from which an instruction reads element `k` of row `i` of A, or of column `i` of B."""
    fields = decode(descriptor, MATRIX_FIELDS)
    assert fields["fixed"] == 1 and fields["swizzle"] in SWIZZLE_BYTES
    start, leading, stride = (fields[name] << 4 for name in ("start", "leading", "stride"))
    width = SWIZZLE_BYTES[fields["swizzle"]]
    i, k = np.indices((rows, DEPTH_BYTES // itemsize))
    # The canonical layouts. An atom is eight lines of `width` bytes, which run along the major axis.
    line, byte = (k, i * itemsize) if transposed else (i, k * itemsize)
    next_lines, next_bytes = (leading, stride) if transposed and width == 16 else (stride, leading)
    address = start + line // 8 * next_lines + byte // width * next_bytes + line % 8 * width + byte % width
    chunks = width // 16
    return address ^ (address >> 7) % chunks << 4
