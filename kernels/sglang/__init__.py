"""tilec's plugin for SGLang, which calls `register` in each of its processes."""

from __future__ import annotations

import os

VARIABLE = "TILEC_SGLANG"


def register() -> None:
    """Does nothing unless `TILEC_SGLANG=1`."""
    if os.environ.get(VARIABLE, "").lower() in ("1", "true"):
        from tilec.kernels.sglang.delta_rule import add_hooks

        add_hooks()
