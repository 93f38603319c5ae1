"""The names that a kernel reaches through `tc.`, but for those that compute, which `functions.py` declares."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from tilec.errors import CompileError
from tilec.ir import BF16, E4M3, E5M2, E8M0, F16, F32, I8, I32, I64, U8, DType
from tilec.ir.types import E2M1, I4, U4
from tilec.language.draw import Draw
from tilec.language.sizes import Size

AnyFunction = TypeVar("AnyFunction", bound=Callable[..., Any])

f32, f16, bf16, e4m3, e5m2, e8m0 = F32, F16, BF16, E4M3, E5M2, E8M0
i8, u8, i32, i64 = I8, U8, I32, I64
u4, i4, e2m1 = U4, I4, E2M1
inf = math.inf

# Where `example` leaves its arguments on a Python function.
EXAMPLES_ATTRIBUTE = "__tilec_examples__"
# Where `gradient` leaves a helper's rule.
GRADIENT_ATTRIBUTE = "__tilec_gradient__"


@dataclass(frozen=True)
class Annotation:
    """What `tc.Tensor[...]` and `tc.Const` stand for in a signature."""

    kind: str
    sizes: tuple[Size | int, ...] | None = None
    optional: bool = False

    def __getitem__(self, sizes: Any) -> Annotation:
        return Annotation(self.kind, sizes if isinstance(sizes, tuple) else (sizes,))

    def __or__(self, other: object) -> Annotation:
        return Annotation(self.kind, self.sizes, optional=True) if other is None else NotImplemented

    __ror__ = __or__


Tensor: Any = Annotation("tensor")
Const: Any = Annotation("const")


@dataclass(frozen=True, repr=False)
class Builtin:
    """A function of the language. It can be passed as a `tc.Const`, and called only inside a kernel."""

    name: str

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        raise CompileError(f"{self!r} can be called only inside a kernel", hint="decorate the function with @tc.kernel")

    def __reduce__(self) -> tuple[Any, ...]:
        return Builtin, (self.name,)

    def __repr__(self) -> str:
        return self.name.removeprefix("python.") if "." in self.name else f"tc.{self.name}"


def draw(dtype: DType | None = None, **options: Any) -> Draw:
    """How an example makes one tensor argument. The options are the fields of `Draw`."""
    known = inspect.signature(Draw).parameters
    for name in options:
        if name not in known:
            raise CompileError(f"tc.draw has no option `{name}`", hint=f"its options are {', '.join(known)}")
    return Draw(dtype=dtype, **options)


def example(**settings: Any) -> Callable[[AnyFunction], AnyFunction]:
    """Describes a call, by the names of dimensions and parameters, for `verify`, `tune`, `bench` and `compile`."""

    def record(function: AnyFunction) -> AnyFunction:
        if not inspect.isfunction(function):
            raise CompileError("@tc.example applies to a plain function", hint="write it below @tc.kernel")
        setattr(function, EXAMPLES_ATTRIBUTE, (settings, *getattr(function, EXAMPLES_ATTRIBUTE, ())))
        return function

    return record


def gradient(helper: Callable[..., Any]) -> Callable[[AnyFunction], AnyFunction]:
    """Makes the function below it the helper's derivative: `rule(grad, result, <the helper's parameters>)`.

    The rule is kernel code. It returns a gradient, or None, for each of the helper's parameters.
    """

    def record(rule: AnyFunction) -> AnyFunction:
        if not inspect.isfunction(helper) or not inspect.isfunction(rule):
            hint = "write `@tc.gradient(helper)` above a plain `def`; a whole kernel takes `with_backward`"
            raise CompileError("@tc.gradient gives a plain function to a helper", hint=hint)
        setattr(helper, GRADIENT_ATTRIBUTE, rule)
        return rule

    return record
