"""Cases of the kernels that are not in the library. Each is called as its first example says, at the sizes given."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from tilec.harness.bench import Case, Inputs, Peer
from tilec.harness.example_cases import example_inputs, example_setup

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parents[1] / "examples"  # which a checkout has, and a wheel does not
EVERYDAY = HERE / "everyday.tile"


def source_case(
    path: Path,
    kernel: str,
    sizes: Mapping[str, int],
    expected: Callable[..., Any],
    *peers: Peer,
    moved: int,
    operations: int = 0,
) -> Case:
    """`expected` takes the kernel's arguments by name."""
    return Case(
        " ".join([kernel, *(f"{name}={size}" for name, size in sizes.items())]),
        partial(example_inputs, path, kernel, 0, sizes),
        partial(example_setup, path, kernel, []),
        peers,
        partial(_by_name, expected),
        moved=moved,
        operations=operations,
    )


def peer(name: str, setup: Callable[..., Callable[[], Any]], compile_parts: int = 0) -> Peer:
    """A peer whose setup takes the kernel's arguments by name."""
    return Peer(name, partial(_by_name, setup), compile_parts)


def _by_name(function: Callable[..., Any], inputs: Inputs) -> Any:
    return function(**inputs)
