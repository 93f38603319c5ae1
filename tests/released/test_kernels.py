"""The release's `.tile` files plan for both backends, and give the results that the release's interpreter gave."""

from pathlib import Path

import numpy
import pytest
import torch

import tilec

FROZEN = Path(__file__).parent / "frozen"
FILES = sorted(FROZEN.glob("*/*.tile"))
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def calls():
    """The arguments of each kernel. NumPy keeps the stream of `RandomState` the same in every release."""
    stream = numpy.random.RandomState(0)

    def normal(*shape):
        return torch.tensor(stream.standard_normal(shape), dtype=torch.float32, device=DEVICE)

    def fraction(*shape):
        return normal(*shape).sigmoid()

    def eight_bits(*shape):
        return normal(*shape).to(torch.float8_e4m3fn)

    def integers(*values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    def delta_rule(batch, length):
        return [normal(batch, length, 1, 16), normal(batch, length, 1, 16), normal(batch, length, 2, 4)]

    scan = [normal(1, 131, 2, 2), fraction(1, 131, 2), -fraction(2), normal(1, 131, 1, 2), normal(1, 131, 1, 2)]
    gates = [normal(3, 2), normal(3, 2), normal(2), normal(2)]
    return {
        "batched_matmul": [normal(2, 2, 3, 9), normal(2, 2, 9, 4)],
        "dual_gemm": [normal(5, 9), normal(14, 9)],
        "dual_gemm_backward": [normal(5, 7), normal(5, 9), normal(14, 9)],
        "experts": [normal(5, 9), normal(3, 4, 9), integers(4, 0, 0, 2, 1, 3), integers(0, 4, 4, 6)],
        "flash_attention": [normal(1, 2, 131, 2), normal(1, 1, 131, 2), normal(1, 1, 131, 2), 0.5],
        "gdn_decode": [*delta_rule(3, 1), *gates, normal(4, 2, 4, 16), integers(2, -1, 0), 0.25],
        "gdn_prefill": [*delta_rule(1, 70), -fraction(1, 70, 2), fraction(1, 70, 2), 0.25, normal(1, 2, 16, 4)],
        "mamba2": [*scan, 128, normal(2)],
        "mamba2_backward": [normal(1, 131, 2, 2), *scan, normal(2), None, fraction(2), normal(1, 2, 2, 2)],
        "matmul": [normal(5, 131), normal(131, 7)],
        "rms_norm": [normal(5, 9), normal(9)],
        "scaled_dual_gemm": [eight_bits(5, 16), eight_bits(8, 16), fraction(5), fraction(2, 4), tilec.silu, tilec.f32],
        "scaled_matmul": [eight_bits(5, 16), eight_bits(4, 16).T, fraction(5), fraction(4), normal(4), tilec.f32],
        "silu_gate_backward": [normal(1, 5, 2, 3), normal(1, 5, 2, 3), normal(1, 5, 2, 3)],
    }


def results(path):
    """Every tensor that the file's kernels return, by the name that it has in `results.npz`."""
    found = {}
    for kernel in tilec.load(path):
        returned = kernel(*calls()[kernel.__name__])
        for position, tensor in enumerate(returned if isinstance(returned, tuple) else [returned]):
            found[f"{path.stem}.{kernel.__name__}.{position}"] = tensor.cpu()
    return found


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_gives_the_same_results(path):
    with numpy.load(FROZEN / "results.npz") as recorded:
        expected = {name: torch.tensor(recorded[name]) for name in recorded if name.startswith(f"{path.stem}.")}
    torch.testing.assert_close(results(path), expected, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_file_compiles_to_source(path, backend, command):
    source = command("compile", path, "--backend", backend, "--arch", "sm_90a")
    defined = compile(source, path.name, "exec").co_names
    assert {kernel.__name__ for kernel in tilec.load(path)} <= set(defined)
