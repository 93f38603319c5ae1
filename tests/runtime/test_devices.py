"""Which backend a card gets. The driver's description of it is a stand-in."""

from pathlib import Path

import pytest
import torch

from tilec.cli import main
from tilec.harness import commands, verify
from tilec.harness.judge import Verdict
from tilec.runtime import devices
from tilec.variant import Target

ROOT = Path(__file__).parents[2]
CARD = torch.device("cuda:0")


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEC_CACHE_DIR", str(tmp_path))
    devices._warn_unproven.cache_clear()
    return lambda arch: monkeypatch.setattr(devices, "target_of", lambda _: Target(arch))


@pytest.mark.filterwarnings("error:tilec")
@pytest.mark.parametrize(("arch", "backend"), [("sm_90a", "cutedsl"), ("sm_80", "triton"), ("sm_120", "triton")])
def test_the_default_backend(card, arch, backend):
    card(arch)
    assert devices.automatic_backend(CARD) == backend
    assert backend == "cutedsl" or arch in devices.why_unavailable("cutedsl", CARD)


def test_blackwell_gets_triton_and_one_notice_until_verify_passes(card, monkeypatch, recwarn):
    def after_verifying(file, *options, fault=""):
        outcome = verify.Outcome("kernel", "case", "cutedsl", Verdict(fault, compared=True))
        monkeypatch.setattr(commands.verify, "verify", lambda *_, **__: verify.Verification((outcome,), {}))
        assert main(["verify", str(ROOT / file), *options]) == bool(fault)
        return devices.automatic_backend(CARD)

    card("sm_100a")
    assert devices.why_unavailable("cutedsl", CARD) is None
    assert (
        after_verifying("examples/rms_norm.tile") == after_verifying("kernels/matmul.tile", "--jobs", "0") == "triton"
    )
    assert after_verifying("kernels/matmul.tile") == "cutedsl"
    assert after_verifying("examples/rms_norm.tile", fault="wrong") == "triton"
    assert sum("not yet proven on sm_100a" in str(each.message) for each in recwarn) == 1
