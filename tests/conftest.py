import pytest
import torch

import tilec
from tilec.ir.verify import Checks
from tilec.runtime.devices import default_device, why_unavailable

GPU = torch.cuda.is_available()
Checks.after_every_pass = True

# By test, words in the names of its longest cases. Other tests run the same kernels, and other cases the same checks.
SLOW = {
    "test_the_library_and_the_examples_verify": ("mixer_decode", "prefill", "mamba2_backward", "on_chip", "flash"),
    "test_no_other_kernel_spills": ("mamba2_backward", "mamba2_packed", "prefill", "convolution"),
    "test_planning_and_emitting_are_linear_too": ("lines2-cutedsl",),
    "test_a_long_chain_bounds_a_loop": ("1200",),
}


def pytest_addoption(parser):
    parser.addoption("--refresh-expected", action="store_true", help="write the files in tests/expected anew")
    parser.addoption("--slow", action="store_true", help="also run the cases that take longest")


def pytest_collection_modifyitems(config, items):
    for item in items:
        if not GPU and item.get_closest_marker("gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        if not config.getoption("--slow") and any(word in item.name for word in SLOW.get(item.originalname, ())):
            item.add_marker(pytest.mark.skip(reason="runs with --slow"))


@pytest.fixture(autouse=True)
def no_search_for_spills(request, monkeypatch):
    """These tests need only a schedule or one module, and would spend minutes looking for spills."""
    for backend in ("cutedsl", "triton"):
        if request.node.originalname == "test_each_entry_is_served":
            monkeypatch.setattr(f"tilec.backends.{backend}.summarise", lambda *_: [])
        if request.node.originalname in ("test_a_file_compiles_to_source", "test_the_library_compiles"):
            monkeypatch.setattr(f"tilec.backends.{backend}.avoid_spills", lambda *arguments: arguments[-1])


@pytest.fixture(
    params=[
        "interpreter",
        "simulator",
        pytest.param("triton", marks=[pytest.mark.gpu] * GPU),
        pytest.param("cutedsl", marks=pytest.mark.gpu),
    ]
)
def device(request):
    """Selects each backend in turn, and gives the device that its tensors must be on."""
    backend = request.param
    device = default_device() if backend in ("triton", "cutedsl") else torch.device("cpu")
    if reason := why_unavailable(backend, device):
        pytest.skip(reason)
    torch.manual_seed(0)
    with tilec.use_backend(backend):
        yield device
