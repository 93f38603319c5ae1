import runpy
from pathlib import Path

import pytest
import torch

pytest.importorskip("transformers")


def test_the_examples_loss_follows_that_of_transformers():
    """A GPU runs it whole, in bf16. The CPU runs its first steps, in f32."""
    steps, length, tolerance = (200, 160, 0.03) if torch.cuda.is_available() else (8, 70, 1e-4)
    train = runpy.run_path(str(Path(__file__).parents[2] / "examples/train_mamba2.py"))["train"]
    expected, losses = zip(*train(steps, length))
    assert losses == pytest.approx(expected, rel=tolerance)
    assert losses[-1] < 0.8 * losses[0]
