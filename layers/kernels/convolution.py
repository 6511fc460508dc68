"""The rule that picks a CPU method for a convolution and for each of its gradients.

| Convolution | Forward | Weight gradient |
|---|---|---|
| depthwise | shifted multiply-adds | one reduction over shifted products |
| one tap | a matrix product | patches |
| grouped | patches | patches |
| narrow, or 1-D | XLA's convolution | XLA's convolution |
| under 8 input channels | XLA's convolution | shifted planes |
| other | XLA's convolution | patches |

The input's gradient is a forward convolution of stride 1, so it follows the first column. XLA is fast only on
channels-last convolutions of up to two dimensions, and inside a loop it does not rewrite others into that form.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._inputs import widen
from .._window import Window
from . import depthwise, patches
from .matmul import product
from .taps import MAX_TAPS, Phases, gathered, pad, sliced

THIN = 8  # fewer channels than this do not fill a vector register
FEW_CHANNELS = 16  # XLA's fast library takes no convolution with so few


def _is_depthwise(channels: int, features: int, groups: int) -> bool:
    return channels == features == groups


def _suits_xla(x: Array, dy: Array, window: Window) -> bool:
    """For a weight's gradient: whether moving patches would cost more than it saves."""
    least, most = sorted((x.shape[-1], dy.shape[-1]))
    if most <= FEW_CHANNELS or max(window.stride) > 1:
        return most <= FEW_CHANNELS
    fits_cache = x.size + dy.size <= 2**22  # XLA's method transposes both arrays whole
    return window.rank == 1 or (fits_cache and least * most < 32 * 64)


def correlate(x: Array, w: Array, window: Window, groups: int) -> Array:
    """The forward pass, in at least float32."""
    if _is_depthwise(x.shape[-1], w.shape[-1], groups):
        return depthwise.correlate(widen(x), widen(w)[..., 0, :], window)
    if groups > 1:
        return patches.correlate(x, w, window, groups)
    if window.taps == 1:
        (seen,) = sliced(x, window)
        return product(seen, w.reshape(w.shape[-2:]))
    return _xla(widen(x), widen(w), window)


def input_gradient(dy: Array, w: Array, window: Window, groups: int, sizes: Sequence[int]) -> Array:
    """The gradient for an input of spatial `sizes`, which is also the transposed convolution."""
    rank, output, (*_, per_group, features) = window.rank, dy.shape[1:-1], w.shape
    if math.prod(window.stride) > 1 and window.taps <= MAX_TAPS and _is_depthwise(per_group * groups, features, groups):
        return depthwise.strided_input_gradient(widen(dy), widen(w)[..., 0, :], window, sizes)
    # (taps, features of a group, groups, channels of a group)
    swapped = w.reshape(window.taps, per_group, groups, -1).transpose(0, 3, 2, 1)
    if math.prod(window.stride) == 1:
        flipped = swapped[::-1].reshape(*window.size, -1, groups * per_group)
        return correlate(dy, lax.optimization_barrier(flipped), window.transposed(sizes), groups)
    if window.taps == 1:
        dx = input_gradient(dy, w, window.only([]), groups, output)
        axes = zip(window.stride, window.padding, sizes, output)
        gaps = [(-low, size + low - (out - 1) * stride - 1, stride - 1) for stride, (low, _), size, out in axes]
        return lax.pad(dx, jnp.zeros((), dx.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])
    # Each stride phase of the input becomes channels of its own, so no inserted zero is multiplied.
    transposed, table, _ = phases = Phases.of(window, sizes)
    kernel = jnp.concatenate([swapped, jnp.zeros_like(swapped[:1])])[table.reshape(transposed.taps, -1)]
    kernel = kernel.transpose(0, 2, 3, 1, 4).reshape(*transposed.size, features // groups, -1)
    dx = correlate(dy, lax.optimization_barrier(kernel), transposed, groups)
    dx = dx.reshape(*dx.shape[:-1], groups, *window.stride, per_group)
    interleaved = [index for axis in range(1, rank + 1) for index in (axis, rank + 1 + axis)]
    dx = dx.transpose(0, *interleaved, rank + 1, dx.ndim - 1)
    return phases.merge(dx.reshape(*dx.shape[:-2], -1))


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    channels, features = x.shape[-1], dy.shape[-1]
    if _is_depthwise(channels, features, groups):
        return depthwise.weight_gradient(widen(x), widen(dy), window)[..., None, :]
    if groups == 1 and channels < THIN and features > FEW_CHANNELS and 1 < window.taps <= MAX_TAPS:
        return patches.thin_weight_gradient(x, dy, window)
    if groups > 1 or window.taps == 1 or window.rank == 3 or not _suits_xla(x, dy, window):
        return patches.weight_gradient(x, dy, window, groups)
    # A convolution too, in which the batch and the channels change places.
    x, dy = widen(x).swapaxes(0, -1), jnp.moveaxis(widen(dy), 0, -2)
    dw = general(x, dy, 1, window.dilation, window.padding, None, window.stride)
    return jnp.moveaxis(dw[:, *map(slice, window.size)], 0, -2)


def _xla(x: Array, w: Array, window: Window) -> Array:
    """Any ungrouped convolution as a 1-D or 2-D one."""
    if window.rank == 3:  # the depth's taps become channels, and the depth joins the batch
        depth = window.only([0])
        stacked = jnp.concatenate(gathered(x, depth), -1)
        kernel = jnp.moveaxis(w, 0, 2).reshape(*window.size[1:], -1, w.shape[-1])
        fields: Any = (field[1:] for field in window)
        y = _xla(stacked.reshape(-1, *stacked.shape[2:]), kernel, Window(*fields))
        return y.reshape(*stacked.shape[:2], *y.shape[1:])
    if any(taps > size for taps, size in zip(window.size, x.shape[1:-1])):  # the fast library would refuse it
        x = lax.optimization_barrier(pad(x, window.padding))
        window = window._replace(padding=((0, 0),) * window.rank)
    elif min(map(min, window.padding)) < 0:  # XLA's libraries do not crop
        x = lax.optimization_barrier(pad(x, [(min(low, 0), min(high, 0)) for low, high in window.padding]))
        window = window._replace(padding=tuple((max(low, 0), max(high, 0)) for low, high in window.padding))
    return general(x, w, 1, window.stride, window.padding, None, window.dilation)


def general(x: Array, w: Array, groups: int, *geometry: Any) -> Array:
    """`lax.conv_general_dilated`, channels last."""
    spatial = "DHW"[: x.ndim - 2]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(x, w, *geometry, dimension_numbers=layout, feature_group_count=groups)  # type: ignore[misc]
