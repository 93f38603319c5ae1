"""What each architecture offers, as data. Passes ask these tables, and never for an architecture by name."""

from __future__ import annotations

from tilec.backends.cutedsl.targets.architecture import Architecture, MmaAtom
from tilec.backends.cutedsl.targets.sm90 import SM90
from tilec.backends.cutedsl.targets.sm100 import SM100
from tilec.errors import BackendError
from tilec.variant import Target

__all__ = ["ARCHITECTURES", "SM90", "SM100", "Architecture", "MmaAtom", "architecture_of"]

ARCHITECTURES = {name: architecture for architecture in (SM90, SM100) for name in architecture.names}


def architecture_of(target: Target) -> Architecture:
    if target.arch not in ARCHITECTURES:
        message = f"the CuTe DSL backend compiles for {', '.join(ARCHITECTURES)} only, not for {target.arch}"
        raise BackendError(message, hint="use the triton backend")
    return ARCHITECTURES[target.arch]
