"""The library as a server calls it: compiled, captured, on side streams and from several threads."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import copy_context

import pytest
import torch

import tilec
from tests.runtime.samples import affine
from tilec.backends import simulator
from tilec.harness import bench
from tilec.kernels.benchmarks import delta_rule, gemm, scan
from tilec.runtime import compile_cache
from tilec.runtime.devices import default_device
from tilec.runtime.guards import as_tuple
from tilec.runtime.kernel import KERNELS, substituting

DEVICE = default_device()
CASES = {
    "matmul": lambda size: gemm._matmul_case(size, 72, 40),
    "dual_gemm": lambda size: gemm._gated_case(size, 64, 40, "bf16"),
    "scan": lambda size: scan.case(scan.Shape(size, 20 * size, 4, 2, 32, 16, "states")),
    "decode": delta_rule.case,
}
every_case = pytest.mark.parametrize("name", CASES)
on_gpu = pytest.mark.parametrize("device", ["triton", "cutedsl"], indirect=True)


def assert_right(case, outputs):
    assert not bench.accuracy(outputs, bench.expected_outputs(case, DEVICE))[1]


@every_case
@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_serves_every_batch(name, backend):
    torch.compiler.reset()
    ours = CASES[name](3).ours
    compiled = torch.compile(lambda inputs: ours(inputs)(), backend=backend, fullgraph=True, dynamic=True)
    for size, stance in ((3, "default"), (5, "fail_on_recompile")):
        case = CASES[name](size)
        with torch.compiler.set_stance(stance):
            outputs = compiled(bench.seeded_inputs(case, DEVICE))
        assert_right(case, outputs)


@every_case
def test_opcheck(name):
    case, calls = CASES[name](2), []
    with substituting(calls.append):
        case.ours(case.make(DEVICE))()
    (call,) = calls
    kernel = next(each for each in KERNELS.values() if each.definition is call.definition)
    assert set(torch.library.opcheck(*kernel.as_operator(**call.named)).values()) == {"SUCCESS"}


def test_threads_share_a_first_call(device):
    kernel = affine.with_schedule(None)

    def work(rows):
        with torch.cuda.stream(torch.cuda.Stream()) if device.type == "cuda" else nullcontext():
            return [kernel(torch.ones(rows, 24, device=device), shift=iteration).sum().item() for iteration in range(5)]

    with ThreadPoolExecutor(4) as threads:
        futures = {rows: threads.submit(copy_context().run, work, rows) for rows in range(9, 15)}
    for rows, future in futures.items():
        assert future.result() == [rows * 24 * (2 + iteration) for iteration in range(5)]


def test_planning_one_call_holds_up_only_the_threads_that_make_the_same_call(monkeypatch, tmp_path):
    entered, released, planned = threading.Event(), threading.Event(), []
    choose = simulator.choose_schedule

    def slow_for_nine_rows(variant, sizes, pinned):
        planned.append(sizes["M"])
        if sizes["M"] == 9:
            entered.set()
            released.wait(60)
        return choose(variant, sizes, pinned)

    def work(rows):
        with tilec.use_backend("simulator"):
            return kernel(torch.ones(rows, 24)).sum().item()

    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(compile_cache, "_chosen", {})
    monkeypatch.setattr(simulator, "choose_schedule", slow_for_nine_rows)
    kernel = affine.with_schedule(None)
    with ThreadPoolExecutor(3) as threads:
        held = [threads.submit(work, 9) for _ in range(2)]
        try:
            assert entered.wait(30)
            assert threads.submit(work, 5).result(30) == 5 * 48
            assert not any(future.done() for future in held)
        finally:
            released.set()
    assert [future.result() for future in held] == [9 * 48] * 2 and planned == [9, 5]


@pytest.mark.gpu
@on_gpu
@every_case
def test_a_graph_is_captured_on_a_side_stream_and_replayed_on_new_values(name, device):
    """A launch on any other stream, or a wait for the GPU, would break the capture."""
    case, graph = CASES[name](5), torch.cuda.CUDAGraph()
    with torch.inference_mode():
        inputs = case.make(device)
        thunk = case.ours(inputs)
        thunk()
        with torch.cuda.graph(graph):
            outputs = as_tuple(thunk())
        for key, value in bench.seeded_inputs(case, device).items():
            if torch.is_tensor(value):
                inputs[key].copy_(value)
        graph.replay()
        assert_right(case, outputs)
