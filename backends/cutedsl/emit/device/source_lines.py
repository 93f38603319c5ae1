"""Makes the machine code's line table point at the kernel's own source, for Nsight Compute and cuda-gdb."""

import linecache
import re
import sys
from collections.abc import Callable
from functools import cache
from types import FrameType
from typing import Any

from cutlass._mlir import ir

PTX_BLOCK_OFFSET = 3


@cache
def source_lines(module: str) -> dict[int, tuple[str, int]]:
    """The file and line that each line of a kernel came from, as the last `# file:line:` comment above it says."""
    found, place = {}, None
    for number, text in enumerate(linecache.getlines(module), 1):
        if comment := re.match(r" +# (.+?):(\d+): ", text):
            # The name becomes a string in the PTX, so it keeps only characters that need no escape there.
            place = re.sub(r"[^\w .+-]", "_", comment[1]), int(comment[2])
        elif text[0] not in " \n":
            place = None
        elif place:
            found[number] = place
    return found


def source_location(default: Any = None) -> Any:
    """The MLIR location for what is being traced: that of the kernel's statement which called the device function."""
    module = source_location.__code__.co_filename
    lines, offset = source_lines(module), 0
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if frame.f_code is ptx_block.__code__:
            offset = PTX_BLOCK_OFFSET
        if frame.f_code.co_filename == module and frame.f_lineno in lines:
            file, line = lines[frame.f_lineno]
            return ir.Location.file(file, max(1, line - offset), 0)
        frame = frame.f_back
    return default or ir.Location.current


def ptx_block(function: Callable[..., None], *arguments: Any) -> None:
    """Calls one of CuTe's functions that becomes several lines of inline PTX: an mbarrier's wait, or a wgmma.

    NVVM gives each of those lines the next line of the source. The instruction that takes the time is the fourth in
    both, so `source_location` starts them three lines early.
    """
    function(*arguments)
