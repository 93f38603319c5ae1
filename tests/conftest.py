import pytest
import torch

import tilec
from tilec.ir.verify import Checks
from tilec.runtime.devices import default_device, why_unavailable

GPU = torch.cuda.is_available()
Checks.after_every_pass = True


def pytest_addoption(parser):
    parser.addoption("--refresh-expected", action="store_true", help="write the files in tests/expected anew")


def pytest_collection_modifyitems(items):
    if not GPU:
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_cubins_for_released_text(request, monkeypatch):
    """Two released tests read only a schedule or a module's names, and would spend minutes looking for spills."""
    for backend in ("cutedsl", "triton"):
        if request.node.originalname == "test_each_entry_is_served":
            monkeypatch.setattr(f"tilec.backends.{backend}.summarise", lambda *_: [])
        if request.node.originalname == "test_a_file_compiles_to_source":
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
