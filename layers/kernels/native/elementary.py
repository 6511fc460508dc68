"""Functions of vectors, under the names of JAX's primitives. Each errs by a few units in the last place at most."""

import math
import operator
from collections.abc import Callable
from functools import partial

import numpy as np

from .builder import current
from .language import Value, full, intrinsic, maximum, minimum, multiply_add, where

# log 2 as a sum. The first part has so few bits that its products with exponents are exact.
_LOG_2_HIGH, _LOG_2_LOW = 355 / 512, -2.1219444005469058e-4


def _format() -> np.finfo:
    return np.finfo(current().real)


def _to_bits(x: Value) -> Value:
    return x.cast("bitcast", f"i{_format().bits}")


def _polynomial(x: Value, coefficients: list[float]) -> Value:
    """The constant term comes first."""
    total = full(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = multiply_add(total, x, coefficient)
    return total


def _exponential(x: Value) -> tuple[Value, Value]:
    """`(half, excess)` with `exp(x) = 2 · half · (1 + excess)`. Twice `half` may overflow where `exp(x)` does not."""
    info = _format()
    x = minimum(maximum(x, info.minexp * math.log(2)), (info.maxexp + 0.25) * math.log(2))
    shift = 1.5 * 2**info.nmant + info.maxexp - 2  # rounds to a whole number, and adds the exponent's bias less 1
    shifted = multiply_add(x, 1 / math.log(2), shift)
    power = shifted - shift
    rest = multiply_add(power, -_LOG_2_LOW, multiply_add(power, -_LOG_2_HIGH, x))
    series = _polynomial(rest, [1 / math.factorial(n) for n in range(2, 8 if info.bits == 32 else 14)])
    return (_to_bits(shifted) << info.nmant).cast("bitcast", x.element), multiply_add(rest * rest, series, rest)


def exp(x: Value) -> Value:
    half, excess = _exponential(x)
    return multiply_add(half, excess, half) * 2


def expm1(x: Value) -> Value:
    half, excess = _exponential(x)
    return multiply_add(half, excess, half - 0.5) * 2


def logistic(x: Value) -> Value:
    half, excess = _exponential(-x)
    return 0.5 / multiply_add(half, excess, half + 0.5)


def tanh(x: Value) -> Value:
    half, excess = _exponential(minimum(x + x, 80))
    half_of_expm1 = multiply_add(half, excess, half - 0.5)
    return half_of_expm1 / (half_of_expm1 + 1)


def log(x: Value) -> Value:
    """From `x = 2**power · (1 + s) / (1 - s)`, in which `s` is small."""
    info, bits = _format(), _to_bits(x)
    biased = (bits + _to_bits(full(1)) - _to_bits(full(0.5**0.5))) >> info.nmant
    exponent = biased - (info.maxexp - 1)
    fraction, power = (bits - (exponent << info.nmant)).cast("bitcast", x.element), exponent.cast("sitofp", x.element)
    s = (fraction - 1) / (fraction + 1)
    series = s * _polynomial(s * s, [2 / n for n in range(1, 11 if info.bits == 32 else 23, 2)])
    ordinary = multiply_add(power, _LOG_2_HIGH, multiply_add(power, _LOG_2_LOW, series))
    return where(x > 0, where(x < math.inf, ordinary, x), where(x == 0, full(-math.inf), math.nan))


def log1p(x: Value) -> Value:
    """The quotient undoes the rounding of `1 + x`."""
    total = x + 1
    return where((total == 1) | (x == math.inf), x, log(total) * (x / (total - 1)))


OPERATIONS: dict[str, Callable[..., Value]] = {
    "constant": full,
    "stop_gradient": lambda x: x,
    "select": where,
    "max": lambda a, b: where(b == b, maximum(a, b), b),
    "min": lambda a, b: where(b == b, minimum(a, b), b),
    "div": operator.truediv,
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.invert,
    "abs": partial(intrinsic, "fabs"),
    **{name: partial(intrinsic, name) for name in ("sqrt", "floor")},
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "lt", "le", "gt", "ge", "eq", "ne")},
    **{function.__name__: function for function in (exp, expm1, log, log1p, logistic, tanh)},
}
