"""A tile-level kernel language and its compiler."""

import importlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilec.errors import ArgumentError, BackendError, CompileError, ScheduleError, TilecError
from tilec.language.functions import (
    abs,
    arange,
    argmax,
    argmin,
    atomic_add,
    atomic_max,
    atomic_min,
    bitcast,
    cat,
    ceil,
    cos,
    cumsum,
    detach,
    dot,
    empty,
    erf,
    exp,
    exp2,
    expm1,
    floor,
    full,
    gelu,
    gelu_tanh,
    grid,
    log,
    log1p,
    log2,
    max,
    maximum,
    min,
    minimum,
    ragged,
    rand,
    reduce,
    require,
    round,
    rsqrt,
    scan,
    sigmoid,
    silu,
    sin,
    softplus,
    sqrt,
    stack,
    sum,
    tanh,
    tiles,
    topk,
    where,
    zeros,
)
from tilec.language.sizes import dims
from tilec.language.surface import (
    Const,
    Tensor,
    bf16,
    draw,
    e2m1,
    e4m3,
    e5m2,
    e8m0,
    example,
    f16,
    f32,
    gradient,
    i4,
    i8,
    i32,
    i64,
    inf,
    u4,
    u8,
)

if TYPE_CHECKING:
    from tilec.harness.precompile import precompile
    from tilec.harness.tune import tune
    from tilec.runtime import use_backend, use_schedule
    from tilec.runtime.kernel import Kernel, kernel, load
    from tilec.schedule import GridSchedule, Schedule

# In a checkout, `backends/` and `kernels/` lie beside this package; a wheel holds them inside it.
if not (Path(__file__).parent / "backends").is_dir():
    __path__.append(str(Path(__file__).parent.parent))

__all__ = [
    "ArgumentError",
    "BackendError",
    "CompileError",
    "Const",
    "GridSchedule",
    "Kernel",
    "Schedule",
    "ScheduleError",
    "Tensor",
    "TilecError",
    "abs",
    "arange",
    "argmax",
    "argmin",
    "atomic_add",
    "atomic_max",
    "atomic_min",
    "bf16",
    "bitcast",
    "cat",
    "ceil",
    "cos",
    "cumsum",
    "detach",
    "dims",
    "dot",
    "draw",
    "e2m1",
    "e4m3",
    "e5m2",
    "e8m0",
    "empty",
    "erf",
    "example",
    "exp",
    "exp2",
    "expm1",
    "f16",
    "f32",
    "floor",
    "full",
    "gelu",
    "gelu_tanh",
    "gradient",
    "grid",
    "i4",
    "i8",
    "i32",
    "i64",
    "inf",
    "kernel",
    "load",
    "log",
    "log1p",
    "log2",
    "max",
    "maximum",
    "min",
    "minimum",
    "ragged",
    "precompile",
    "rand",
    "reduce",
    "require",
    "round",
    "rsqrt",
    "scan",
    "sigmoid",
    "silu",
    "sin",
    "softplus",
    "sqrt",
    "stack",
    "sum",
    "tanh",
    "tiles",
    "topk",
    "tune",
    "u4",
    "u8",
    "use_backend",
    "use_schedule",
    "where",
    "zeros",
]

# Imported on first use, because the runtime brings in torch.
_LAZY = {
    "GridSchedule": "tilec.schedule",
    "Kernel": "tilec.runtime.kernel",
    "Schedule": "tilec.schedule",
    "kernel": "tilec.runtime.kernel",
    "load": "tilec.runtime.kernel",
    "precompile": "tilec.harness.precompile",
    "tune": "tilec.harness.tune",
    "use_backend": "tilec.runtime",
    "use_schedule": "tilec.runtime",
}


def __getattr__(name: str) -> Any:
    if name == "kernels":
        return importlib.import_module("tilec.kernels")
    if name not in _LAZY:
        raise AttributeError(f"module 'tilec' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_LAZY[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "kernels"]
