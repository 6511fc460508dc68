"""Resizing in 1 to 3 dimensions."""

import math
import numbers
from fractions import Fraction
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _inputs, _sampling, _window
from ._sampling import Mode
from .kernels.resample import Table, resample

Factors = tuple[Fraction | None, ...]


def resize(
    x: ArrayLike,
    size: _window.Sizes | None = None,
    *,
    factor: float | tuple[float, ...] | None = None,
    method: str = "linear",
    sampling: str = "center",
    antialias: bool = False,
    border: str = "replicate",
    fill: float = 0,
    engine: str = "auto",
) -> Array:
    """Resizes the spatial axes of `x` (N, *spatial, C), with the values of PyTorch's `interpolate`.

    Args:
        x: floats, or integers, whose results are rounded (halves upwards) and clamped.
        size: the new spatial sizes.
        factor: instead of `size`. An axis of n gets floor(n·factor) outputs, spaced exactly 1 / factor apart.
        method: `"nearest"`, `"linear"`, `"cubic"`, or `"area"`, which is `adaptive_avg_pool`.
        sampling: `"center"` aligns the images' edges, `"corners"` their first and last pixels, and `"top_left"`
            their first pixels.
        antialias: widen the linear or cubic filter when shrinking, as Pillow does.
        border: what a filter reads outside the image: `"replicate"`, or `"constant"` for `fill`.
    """
    engine = _inputs.engine("resize", engine)
    x = _inputs.array(x)
    mode = checked_mode(x, method, sampling, antialias, border)
    sizes, factors = checked_sizes(x, size, factor)
    return _resize(x, fill, sizes, factors, mode, engine)


def checked_mode(x: Array, method: str, sampling: str, antialias: bool, border: str) -> Mode:
    _inputs.one_of("resize", "method", method, _sampling.METHODS)
    _inputs.one_of("resize", "sampling", sampling, _sampling.SAMPLINGS)
    _inputs.one_of("resize", "border", border, _sampling.BORDERS)
    if antialias and method == "nearest":
        raise ValueError("resize: antialias needs method 'linear' or 'cubic', not 'nearest'")
    if method != "nearest" and not (_inputs.is_float(x) or (x.dtype.kind in "iu" and x.dtype.itemsize <= 2)):
        raise ValueError(f"resize: x is {x.dtype}, but method {method!r} needs floats, or integers of 8 or 16 bits")
    return Mode(method, sampling, bool(antialias), border)


def checked_sizes(x: Array, size: Any, factor: Any) -> tuple[tuple[int, ...], Factors]:
    rank = _window.spatial_rank("resize", x.shape)
    if 0 in x.shape[1:-1]:
        raise ValueError(f"resize: x has shape {x.shape}, with nothing along a spatial axis to read")
    if (size is None) == (factor is None):
        raise ValueError(f"resize: got size={size} and factor={factor}, but needs exactly one of them")
    if factor is None:
        return _window.per_axis("resize", "size", size, rank), (None,) * rank
    given = _window.for_each_axis("resize", "factor", factor, rank)
    if not all(isinstance(entry, numbers.Real) and 0 < float(entry) < math.inf for entry in given):
        raise ValueError(f"resize: factor is {factor}, but needs positive numbers")
    factors = tuple(Fraction(float(entry)).limit_denominator(10_000) for entry in given)  # 1/3 means a third
    sizes = tuple(math.floor(n * entry) for n, entry in zip(x.shape[1:-1], factors))
    if 0 in sizes:
        raise ValueError(f"resize: factor {factor} leaves nothing of the spatial axes {x.shape[1:-1]}")
    return sizes, factors


@partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _resize(x: Array, fill: Any, sizes: tuple[int, ...], factors: Factors, mode: Mode, engine: str) -> Array:
    y = x if mode.method == "nearest" else _inputs.widen(x)
    # The innermost axis is the slowest to gather along, so it is resized while the array is smallest.
    growing = [axis for axis, size in enumerate(sizes, 1) if size > x.shape[axis]]
    for axis in [axis for axis in range(1, x.ndim - 1) if axis not in growing] + growing[::-1]:
        n, m, factor = x.shape[axis], sizes[axis - 1], factors[axis - 1]
        if n == m and factor in (None, 1):
            continue
        if mode.method == "area" and n % m == 0 and n > 4 * m:
            y = y.reshape(*y.shape[:axis], m, n // m, *y.shape[axis + 1 :]).mean(axis + 1)
            continue
        taps = _sampling.tap_count(np, mode, n, m, factor)
        indices, weights = _sampling.table(np, mode, np.arange(m)[:, None], n, m, factor, taps)
        y = resample(engine, Table(axis, n, indices, weights), y)
        if mode.border == "constant" and mode.method != "nearest":
            y = with_fill(y, _inputs.leading(_inputs.trailing(1 - weights.sum(-1), y.ndim - axis), y.ndim), fill)
    return restore_dtype(y, x.dtype)


def with_fill(y: Array, share: Any, fill: Any) -> Array:
    """Adds the constant border's part; a NaN fill reaches only the outputs that have one."""
    share = jnp.asarray(share, y.dtype)
    return y + jnp.where(jnp.abs(share) > 1e-6, share * jnp.asarray(fill, y.dtype), 0)


def restore_dtype(y: Array, dtype: np.dtype) -> Array:
    if y.dtype != dtype and jnp.issubdtype(dtype, jnp.integer):
        y = jnp.clip(jnp.floor(y + 0.5), jnp.iinfo(dtype).min, jnp.iinfo(dtype).max)
    return y.astype(dtype)
