"""Which inputs each output of a resize reads, and with what weights.

Positions are fractions of integers, so no device's rounding can pick another pixel. The arithmetic takes NumPy
arrays, for tables made once on the host, or JAX arrays, for rows of different lengths.
"""

import math
from fractions import Fraction
from typing import Any, NamedTuple

METHODS = ("nearest", "linear", "cubic", "area")
SAMPLINGS = ("center", "corners", "top_left")
BORDERS = ("replicate", "constant")


class Mode(NamedTuple):
    method: str
    sampling: str
    antialias: bool
    border: str


def _ratio(xp: Any, mode: Mode, n: Any, m: Any, factor: Fraction | None) -> tuple[Any, Any]:
    """Inputs for each output, as a numerator and a denominator."""
    if mode.method != "area" and mode.sampling == "corners":
        return n - 1, xp.maximum(m - 1, 1)
    return (n, m) if factor is None or mode.method == "area" else (factor.denominator, factor.numerator)


def tap_count(xp: Any, mode: Mode, n: Any, m: Any, factor: Fraction | None) -> int:
    """Enough taps for resizing any of the sizes `n` to the matching `m`, which are on the host."""
    numerator, denominator = _ratio(xp, mode, n, m, factor)
    ratio = float(xp.max(numerator / denominator))
    if mode.method == "area":
        return math.ceil(ratio) + bool(xp.any(n % m))
    width = {"nearest": 1, "linear": 2, "cubic": 4}[mode.method]
    return math.ceil(width * max(ratio, 1)) if mode.antialias else width


def _filter(xp: Any, mode: Mode, distance: Any) -> Any:
    if mode.method == "linear":
        return xp.maximum(1 - distance, 0)
    a = -0.5 if mode.antialias else -0.75  # Keys' cubic; like PyTorch, with Pillow's constant when antialiasing
    near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
    far = a * (distance - 1) * (distance - 2) ** 2
    return xp.where(distance <= 1, near, xp.where(distance < 2, far, 0))


def table(xp: Any, mode: Mode, i: Any, n: Any, m: Any, factor: Fraction | None, taps: int) -> tuple[Any, Any]:
    """The input indices and weights, (..., taps), of outputs `i` (..., 1) in a resize from `n` to `m`.

    At a constant border the weights sum to less than 1, and the rest belongs to the fill.
    """
    numerator, denominator = _ratio(xp, mode, n, m, factor)
    steps = xp.arange(taps).reshape((1,) * (i.ndim - 1) + (taps,))
    if mode.method == "area":
        first, stop = i * n // m, -(-(i + 1) * n // m)
        return xp.minimum(first + steps, stop - 1), xp.where(first + steps < stop, 1 / (stop - first), 0)
    # Output i lies at input `position / unit`.
    position, unit = (2 * i * numerator + (numerator - denominator) * (mode.sampling == "center"), 2 * denominator)
    if mode.method == "nearest":
        index = (position + denominator * (mode.sampling != "top_left")) // unit
        return xp.clip(index, 0, n - 1), xp.ones(index.shape)
    stretch = 2 * xp.maximum(numerator, denominator) if mode.antialias else unit
    index = (position - stretch * (1 if mode.method == "linear" else 2)) // unit + 1 + steps
    weights = _filter(xp, mode, xp.abs(index * unit - position) / stretch)
    inside = (index >= 0) & (index < n)
    if mode.antialias:
        weights = weights * inside if mode.border == "replicate" else weights
        weights = weights / weights.sum(-1, keepdims=True)
    return xp.clip(index, 0, n - 1), weights * inside if mode.border == "constant" else weights
