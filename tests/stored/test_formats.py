"""Each numbered folder holds files as a user stored them in that format. Never edit them: they must always open."""

import json
from pathlib import Path

import pytest
import torch

import tilec
from tilec.harness.problems import example_call
from tilec.runtime.launchers import plan
from tilec.schedule import format_schedule
from tilec.variant import Target

FIRST = Path(__file__).parent / "1"


def test_a_tile_file_keeps_its_meaning(device):
    a, b, low = (torch.randn(shape, device=device) for shape in ((2, 20, 24), (12, 24), (20, 4)))
    expected = torch.nn.functional.silu(a @ b.T * 0.5) * low.sum(1, keepdim=True)
    torch.testing.assert_close(tilec.load(FIRST / "gated.tile").gated(a, b, low), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("backend", ["cutedsl", "triton"])
def test_a_tuned_schedule_still_serves_its_shape(backend):
    definition = tilec.load(FIRST / "gated.tile").gated.definition
    call, _ = example_call(definition, definition.examples[0], {})
    (text,) = json.loads((FIRST / "schedules/gated.gated.sm_90a.json").read_text())["schedules"][backend].values()
    assert set(text.split()) <= set(format_schedule(plan(call, backend, Target())[1]).split())
