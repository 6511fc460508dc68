"""Max, average and adaptive pooling in 1 to 3 dimensions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _inputs, _window
from ._window import Padding, Sizes, Window
from .kernels import pooling as tuned
from .kernels.kernel import Kernel
from .kernels.scheduling import LARGE
from .kernels.taps import MAX_TAPS
from .kernels.versions import MAXIMUM_KEEPS_NAN
from .resizing import resize


def max_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    engine: str = "auto",
) -> Array:
    """The largest value in each window of `x` (N, *spatial, C), which holds floats or integers.

    The gradient goes to the first of tied values. `stride` defaults to the window. With `ceil_mode` a last,
    partial window counts, unless it would start in the padding.
    """
    x = _inputs.array(x)
    if not (_inputs.is_float(x) or jnp.issubdtype(x.dtype, jnp.integer)):
        raise ValueError(f"max_pool: x is {x.dtype}, but needs a floating or integer dtype")
    _, geometry = _resolve("max_pool", x, window, stride, padding, dilation, ceil_mode)
    return _max_pool(x, geometry, _inputs.engine("max_pool", engine))


def avg_pool(
    x: ArrayLike,
    window: Sizes,
    *,
    stride: Sizes | None = None,
    padding: Padding = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    count_padding: bool = True,
    engine: str = "auto",
) -> Array:
    """The mean of each window of `x` (N, *spatial, C). The options are those of `max_pool`.

    Padding counts as zeros unless `count_padding` is false. The overhang of `ceil_mode` never counts.
    """
    x = _inputs.floating("avg_pool", x)
    asked, geometry = _resolve("avg_pool", x, window, stride, padding, dilation, ceil_mode)
    engine = _inputs.engine("avg_pool", engine)
    return _avg_pool(x, geometry, asked.padding if count_padding else ((0, 0),) * asked.rank, engine)


def adaptive_avg_pool(x: ArrayLike, size: Sizes, *, engine: str = "auto") -> Array:
    """Averages `x` (N, *spatial, C) to `size`: of n inputs, output i covers floor(i·n/m) to ceil((i+1)·n/m)."""
    x = _inputs.floating("adaptive_avg_pool", x)
    size = _window.per_axis("adaptive_avg_pool", "size", size, _window.spatial_rank("adaptive_avg_pool", x.shape))
    return resize(x, size, method="area", engine=engine)


def _resolve(
    layer: str, x: Array, size: Sizes, stride: Any, padding: Padding, dilation: Sizes, ceil_mode: bool
) -> tuple[Window, Window]:
    """The window as it was asked for, and with the overhang of ceil mode."""
    _window.spatial_rank(layer, x.shape)
    sizes = x.shape[1:-1]
    asked = _window.resolve(layer, sizes, size, size if stride is None else stride, dilation, padding)
    window = _window.with_ceil_mode(asked, sizes) if ceil_mode else asked
    _window.check_fits(layer, window, sizes)
    return asked, window


def _pool(kernel: Kernel, long: Callable[[Window, Array], Array], x: Array, window: Window, engine: str) -> Array:
    if engine == "plain" or window.taps <= MAX_TAPS:
        return kernel(engine, window, x)
    # Large windows go one axis at a time; the last first, so that ties still go to the first element.
    for axis in reversed(range(window.rank)):
        part = window.only([axis])
        x = kernel(engine, part, x) if part.taps <= MAX_TAPS else long(part, x)
    return x


@partial(jax.jit, static_argnums=(1, 2))
def _max_pool(x: Array, window: Window, engine: str) -> Array:
    values = _inputs.widen(x) if _inputs.is_float(x) else x
    return _pool(_max, _long_max, values, window, engine).astype(x.dtype)


@partial(jax.jit, static_argnums=(1, 2, 3))
def _avg_pool(x: Array, window: Window, counted: _window.Pairs, engine: str) -> Array:
    sums = _pool(_sum, partial(_sum, "plain"), _inputs.widen(x), window, engine)
    for axis, (low, high) in enumerate(counted):
        starts = np.arange(sums.shape[axis + 1]) * window.stride[axis] - window.padding[axis][0]
        positions = starts[:, None] + np.arange(window.size[axis]) * window.dilation[axis]
        counts = ((positions >= -low) & (positions < x.shape[axis + 1] + high)).sum(1)
        shares = (1 / np.maximum(counts, 1)).astype(sums.dtype)
        sums *= (
            shares[0]
            if (shares == shares[0]).all()
            else shares.reshape(1, *[1] * axis, -1, *[1] * (window.rank - axis))
        )
    return sums.astype(x.dtype)


def _reduce(window: Window, operands: Any, start: Any, combine: Any) -> Any:
    size, stride, dilation = ((1, *field, 1) for field in window[:3])
    return lax.reduce_window(operands, start, combine, size, stride, ((0, 0), *window.padding, (0, 0)), None, dilation)


def _plain_max(window: Window, x: Array, _: None) -> Array:
    def first_largest(a: tuple[Array, Array], b: tuple[Array, Array]) -> tuple[Array, Array]:
        takes_b = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1])) | (b[0] != b[0])
        return jnp.where(takes_b, b[0], a[0]), jnp.where(takes_b, b[1], a[1])

    batch, *sizes, channels = x.shape
    count, lowest = math.prod(sizes), np.array(tuned.lowest(x), x.dtype)
    positions = jnp.zeros_like(x, jnp.int32) + jnp.arange(count, dtype=jnp.int32).reshape(1, *sizes, 1)
    _, winners = _reduce(window, (lax.stop_gradient(x), positions), (lowest, np.int32(count)), first_largest)
    flat = winners.reshape(batch, math.prod(winners.shape[1:-1]), channels)
    y = jnp.take_along_axis(x.reshape(batch, count, channels), flat, 1, mode="fill", fill_value=lowest.item())
    return y.reshape(winners.shape)


def _plain_sum(window: Window, x: Array, _: None) -> Array:
    return _reduce(window, x, np.zeros((), x.dtype), lax.add)


def _predict_max(window: Window, x: Array, _: None) -> Array:
    """XLA's library takes windows that tile the input, and runs the layers before them a tile at a time."""
    tiles = window.size == window.stride and set(window.dilation) == {1} and set(window.padding) == {(0, 0)}
    if tiles and MAXIMUM_KEEPS_NAN and _inputs.is_float(x) and x.size > LARGE:
        return _reduce(window, x, np.array(tuned.lowest(x), x.dtype), lax.max)
    return tuned.max_forward(window, x, None)[0]


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _long_max(window: Window, x: Array) -> Array:
    """For more taps than can be unrolled. Only a gradient pays for finding the winners."""
    return _reduce(window, x, np.array(tuned.lowest(x), x.dtype), lax.max)


_long_max.defjvp(lambda window, x, dx: jax.jvp(partial(_max, "plain", window), x, dx))
_max: Kernel = Kernel(_plain_max, tuned.max_forward, tuned.max_backward, predict=_predict_max)
_sum = Kernel(_plain_sum, tuned.sum_forward, tuned.sum_backward)
