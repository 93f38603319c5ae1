"""What the assembler gave each thread of a compiled launch, which no estimate can tell for certain."""

from __future__ import annotations

import re
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tilec.variant import Binary

_CUDA_INFO = 0x70000000  # the type of a cubin's `.nv.info` sections
_SIZED_ATTRIBUTE = 4  # the format of an attribute that is followed by a value of its own size
_FRAME_SIZE, _REGISTER_COUNT = 0x11, 0x2F  # EIATTR_FRAME_SIZE and EIATTR_REGCOUNT
_FRAME_ALIGNMENT = 8
_CODE = 4  # the flag of a section of machine code
_OPCODE, _WGMMAS = 0xFFF, (0x9F0, 0xDF0, 0x9F1, 0xDF1, 0x9F3, 0xDF3)  # floats, integers and FP8; A in either place
_WGMMA_WAIT, _WAIT_BITS = 0x8000_0000_09C5, 0x8000_0000_0FFF  # WARPGROUP.DEPBAR


@dataclass(frozen=True)
class Resources:
    registers: int  # at the launch, before any `setmaxnreg`
    spilled: int  # bytes
    serialised: bool = False  # it waits for each of Hopper's dot instructions by itself, though the PTX does not


def resources_together(binaries: Iterable[Binary]) -> Resources:
    """Of a grid's launch and the one that merges its parts, if it has any."""
    first, *others = map(resources_of, binaries)
    return replace(first, spilled=first.spilled + sum(each.spilled for each in others))


def resources_of(binary: Binary) -> Resources:
    if ".amdgcn_target" in binary.assembly:
        registers, spills = (_amd_metadata(binary.assembly, key) for key in ("vgpr_count", "vgpr_spill_count"))
        return Resources(registers, 4 * spills)
    attributes = list(_function_attributes(binary.code))
    registers, frame = (max(n for key, n in attributes if key == each) for each in (_REGISTER_COUNT, _FRAME_SIZE))
    # An array that the PTX itself declares, such as the table of a sine's range reduction, is no spill.
    arrays = sum(map(int, re.findall(r"__local_depot\d+\[(\d+)\]", binary.assembly)))
    return Resources(registers, max(frame - arrays, 0) // _FRAME_ALIGNMENT * _FRAME_ALIGNMENT, _is_serialised(binary))


def _is_serialised(binary: Binary) -> bool:
    if binary.assembly.count("wgmma.mma_async") <= binary.assembly.count("wgmma.wait_group"):
        return False
    code = (binary.code[start:end] for _, flags, start, end in _sections(binary.code) if flags & _CODE)
    words = [low for section in code for (low,) in struct.iter_unpack("<Q8x", section)]
    waits = sum(word & _WAIT_BITS == _WGMMA_WAIT for word in words)
    return waits >= sum(word & _OPCODE in _WGMMAS for word in words) > 0


def _amd_metadata(assembly: str, key: str) -> int:
    return max(map(int, re.findall(rf"\.{key}:\s*(\d+)", assembly)))


def _sections(cubin: bytes) -> Iterator[tuple[int, int, int, int]]:
    """The type, flags, start and end of each. A cubin is a 64-bit ELF file."""
    (headers,) = struct.unpack_from("<Q", cubin, 0x28)
    header_size, count = struct.unpack_from("<HH", cubin, 0x3A)
    for section in range(count):
        kind, flags, start, size = struct.unpack_from("<4xIQ8xQQ", cubin, headers + section * header_size)
        yield kind, flags, start, start + size


def _function_attributes(cubin: bytes) -> Iterator[tuple[int, int]]:
    """The attributes whose value is a function's symbol and one number."""
    for kind, _, position, end in _sections(cubin):
        while kind == _CUDA_INFO and position < end:
            form, attribute, length = struct.unpack_from("<BBH", cubin, position)
            if form == _SIZED_ATTRIBUTE and length == 8:
                yield attribute, struct.unpack_from("<8xI", cubin, position)[0]
            position += 4 + (length if form == _SIZED_ATTRIBUTE else 0)
