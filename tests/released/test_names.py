"""Names and optional parameters may be added. None may be removed, moved or given another default."""

import math
import pkgutil
from inspect import Parameter, signature
from pathlib import Path

import pytest
import torch

import tilec

ENTRIES = (Path(__file__).parent / "frozen/names.txt").read_text().splitlines()
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def breaks(released, present):
    """The parameters for which a call that `released` takes would fail, or mean something else, with `present`."""
    then, now = list(released.parameters.values()), list(present.parameters.values())
    by_position = [each for each in now if each.kind in POSITIONAL]
    by_name = {each.name: each for each in now if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    broken, matched = [], []
    for position, old in enumerate(then):
        if old.kind in VARIADIC:
            broken += [old.name] * (old.kind not in [each.kind for each in now])
            continue
        reached = [by_name.get(old.name)] * (old.kind != old.POSITIONAL_ONLY)
        if old.kind in POSITIONAL:
            reached.append(by_position[position] if position < len(by_position) else None)
        new = reached[0]
        matched.append(new)
        if new is None or reached[-1] is not new:
            broken.append(old.name)
        elif old.default not in (old.empty, ...) and repr(new.default) != repr(old.default):
            broken.append(old.name)
        elif old.default is ... and new.default is new.empty:  # `...` stands for a dataclass's factory
            broken.append(old.name)
    required = [each for each in now if each.default is each.empty and each.kind not in VARIADIC]
    return broken + [each.name for each in required if each not in matched]


def parsed(parameters):
    return signature(eval(f"lambda {parameters}: None", {"torch": torch, "inf": math.inf}))


@pytest.mark.parametrize("entry", ENTRIES, ids=lambda entry: entry.partition("(")[0])
def test_a_name_and_its_signature_remain(entry):
    name, has_signature, parameters = entry.removesuffix(")").partition("(")
    found = pkgutil.resolve_name(name)
    owner, _, attribute = name.rpartition(".")
    assert attribute in getattr(pkgutil.resolve_name(owner), "__all__", [attribute])
    if has_signature:
        assert breaks(parsed(parameters), signature(found)) == []


@pytest.mark.parametrize(
    ("present", "broken"),
    [
        ("a, b=1, d=0, *, c=2, e=0", []),
        ("a, d=0, b=1, *, c=2", ["b"]),
        ("a, *, b=1, c=2", ["b"]),
        ("a, b=1.0, *, c=2", ["b"]),
        ("a, b=1", ["c"]),
        ("a, b=1, *, c=2, e", ["e"]),
    ],
)
def test_a_break_is_noticed(present, broken):
    assert breaks(parsed("a, b=1, *, c=2"), parsed(present)) == broken


def test_the_errors_keep_their_bases():
    for error in (tilec.ArgumentError, tilec.BackendError, tilec.CompileError, tilec.ScheduleError):
        assert issubclass(error, tilec.TilecError)
    assert issubclass(tilec.ArgumentError, ValueError) and issubclass(tilec.BackendError, RuntimeError)


def test_a_file_gives_its_kernels_by_attribute_by_name_and_in_order():
    kernels = tilec.load("kernels/matmul.tile")
    assert list(kernels) == [kernels.matmul, kernels["batched_matmul"]]
    assert isinstance(kernels.matmul, tilec.Kernel)
