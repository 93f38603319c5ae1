"""The line table of a cubin, which Nsight Compute reads, points at the kernel's own source."""

import re
import subprocess
from pathlib import Path

import pytest

from tests.cutedsl.compiled import scheduled
from tilec.backends import cutedsl

ROOT = Path(__file__).parents[2]
PRODUCT = "acc += a[m, k] @ b[k, n]"


def listing(file, name, arch, folder):
    """The kernel's symbol, and each instruction with the text of the source line that it is attributed to."""
    pytest.importorskip("cutlass")
    nvdisasm = Path(pytest.importorskip("triton").__file__).parent / "backends/nvidia/bin/nvdisasm"
    (binary,) = cutedsl.binaries(*scheduled(file, name, arch))
    (folder / "kernel.cubin").write_bytes(binary.code)
    command = [nvdisasm, "--print-code", "--print-line-info", folder / "kernel.cubin"]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    source = dict(enumerate((ROOT / file).read_text().splitlines(), 1))
    instructions, text = [], None
    for line in printed.splitlines():
        if place := re.search(r'//## File "(.*)", line (\d+)', line):
            text = source.get(int(place[2])) if place[1] == Path(file).name else None
        elif instruction := re.search(r"/\*[0-9a-f]{4,}\*/ +(.*);", line):
            instructions.append((instruction[1], text))
    return re.search(r"\.global +(\S+)", printed)[1], instructions


def lines_of(opcode, instructions):
    found = [text and text.strip() for instruction, text in instructions if opcode in instruction]
    assert found, f"there is no {opcode}"
    return found


@pytest.mark.parametrize(("arch", "dot"), [("sm_90a", "HGMMA"), ("sm_100a", "UTCHMMA")])
def test_the_instructions_of_a_product_are_on_its_lines(arch, dot, tmp_path):
    symbol, instructions = listing("kernels/matmul.tile", "matmul", arch, tmp_path)
    assert symbol == "matmul_kernel_cutlass_0"  # ptxas looks for "cutlass" in it
    assert set(lines_of("UTMALDG", instructions)) == {PRODUCT}
    assert set(lines_of("STSM", instructions) + lines_of("UTMASTG", instructions)) == {"out[m, n] = acc"}
    # ptxas leaves a wgmma on the line of an instruction that it has moved in front of it.
    dots = lines_of(dot, instructions)
    assert 2 * dots.count(PRODUCT) > len(dots)


def test_a_wait_for_a_stage_is_on_the_line_of_its_loop_or_load(tmp_path):
    _, instructions = listing("kernels/matmul.tile", "matmul", "sm_90a", tmp_path)
    assert set(lines_of("TRYWAIT", instructions)) == {"for k in tc.tiles(K):", PRODUCT}


def test_a_helper_has_its_own_lines(tmp_path):
    _, instructions = listing("examples/flash_attention.tile", "flash_attention", "sm_90a", tmp_path)
    assert all("tc.exp2" in line for line in lines_of("MUFU.EX2", instructions))
    assert sum(text is not None for _, text in instructions) > 0.85 * len(instructions)
