"""The derivative of each smooth elementwise function, by each of its operands."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from tilec.ir import Value
from tilec.ir.builder import Builder


@dataclass(frozen=True)
class Term:
    """A value whose operators emit operations, so that a derivative reads as a formula."""

    build: Builder
    value: Value

    def of(self, function: str, *others: Term | float) -> Term:
        """`function(self, *others)`."""
        return self._map(function, self, *others)

    def _map(self, function: str, *operands: Term | float) -> Term:
        values = (each.value if isinstance(each, Term) else float(each) for each in operands)
        return Term(self.build, self.build.map(function, *values))

    def __add__(self, other: Term | float) -> Term:
        return self.of("add", other)

    def __sub__(self, other: Term | float) -> Term:
        return self.of("sub", other)

    def __mul__(self, other: Term | float) -> Term:
        return self.of("mul", other)

    def __truediv__(self, other: Term | float) -> Term:
        return self.of("div", other)

    def __rsub__(self, other: float) -> Term:
        return self._map("sub", other, self)

    def __rtruediv__(self, other: float) -> Term:
        return self._map("div", other, self)

    def __neg__(self) -> Term:
        return self.of("neg")

    __radd__, __rmul__ = __add__, __mul__


_LN_2 = math.log(2)
_NORMAL_PEAK = 1 / math.sqrt(2 * math.pi)
_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _silu(y: Term, x: Term) -> Term:
    sigmoid = x.of("sigmoid")
    return sigmoid * (1 + x * (1 - sigmoid))


def _gelu(y: Term, x: Term) -> Term:
    return 0.5 + 0.5 * (x * math.sqrt(0.5)).of("erf") + x * _NORMAL_PEAK * (x * x * -0.5).of("exp")


def _gelu_tanh(y: Term, x: Term) -> Term:
    square = x * x
    sigmoid = (x * (_GELU_SCALE + _GELU_SCALE * _GELU_CUBIC * square)).of("sigmoid")
    return sigmoid + x * sigmoid * (1 - sigmoid) * (_GELU_SCALE + 3 * _GELU_SCALE * _GELU_CUBIC * square)


def _power_by_base(y: Term, a: Term, b: Term) -> Term:
    return b.of("eq", 0).of("where", 0, b * a.of("pow", b - 1))


def _power_by_exponent(y: Term, a: Term, b: Term) -> Term:
    return a.of("eq", 0).of("and", b.of("ge", 0)).of("where", 0, y * a.of("log"))


# Each takes the result and the operands. At a kink they give what torch does.
DERIVATIVES: dict[str, tuple[Callable[..., Term | float], ...]] = {
    "add": (lambda y, a, b: 1, lambda y, a, b: 1),
    "sub": (lambda y, a, b: 1, lambda y, a, b: -1),
    "mul": (lambda y, a, b: b, lambda y, a, b: a),
    "div": (lambda y, a, b: 1 / b, lambda y, a, b: y * -(1 / b)),
    "fmod": (lambda y, a, b: 1, lambda y, a, b: ((y - a) / b).of("round")),
    "pow": (_power_by_base, _power_by_exponent),
    "neg": (lambda y, x: -1,),
    "abs": (lambda y, x: x.of("gt", 0).of("where", 1, x.of("lt", 0).of("where", -1, 0)),),
    "exp": (lambda y, x: y,),
    "exp2": (lambda y, x: y * _LN_2,),
    "expm1": (lambda y, x: y + 1,),
    "log": (lambda y, x: 1 / x,),
    "log2": (lambda y, x: (1 / _LN_2) / x,),
    "log1p": (lambda y, x: 1 / (x + 1),),
    "sqrt": (lambda y, x: 0.5 / y,),
    "rsqrt": (lambda y, x: y * y * y * -0.5,),
    "sin": (lambda y, x: x.of("cos"),),
    "cos": (lambda y, x: -x.of("sin"),),
    "erf": (lambda y, x: (-(x * x)).of("exp") * (2 / math.sqrt(math.pi)),),
    "tanh": (lambda y, x: 1 - y * y,),
    "sigmoid": (lambda y, x: y * (1 - y),),
    "silu": (_silu,),
    "gelu": (_gelu,),
    "gelu_tanh": (_gelu_tanh,),
    "softplus": (lambda y, x: x.of("sigmoid"),),
}
