"""2-D convolutions with too few channels for a vector register, computed several columns at a time.

Neighbouring outputs become channels of one output, whose kernel is a band matrix. Its zeros cost less than idle
lanes do, but would carry a NaN or an infinity to outputs that do not see it; callers guard against that.
"""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._window import Window
from . import library
from .library import FEW_CHANNELS, THIN

MAX_LANES = 40  # a whole row may multiply this many values for each tap and channel; without folding it is about 32


def columns_at_once(shape: Sequence[int], features: int, window: Window) -> int:
    """How many columns to fold: all, a few, or 1 if folding does not pay."""
    if window.rank != 2 or window.size[1] == 1 or max(shape[-1], features) > FEW_CHANNELS:
        return 1
    rows, columns = window.output(shape[1:-1])
    if shape[0] * rows >= 128 and shape[2] * features <= MAX_LANES * window.size[1]:  # enough rows to repay the band
        return columns
    few = -(-2 * FEW_CHANNELS // features)
    return few if shape[-1] < THIN and window.dilation[1] == 1 and few <= 8 and shape[0] * rows * columns >= 2048 else 1


def _seen(window: Window, count: int) -> np.ndarray:
    """(taps, count): the column of the padded input that each tap sees from each of `count` outputs."""
    return np.arange(window.size[1])[:, None] * window.dilation[1] + np.arange(count) * window.stride[1]


def _band(w: Array, window: Window, count: int, first: int, width: int) -> Array:
    """(height, width, C, count · O), over the padded input's columns from `first` on."""
    table = (_seen(window, count) == np.arange(first, first + width)[:, None, None]).swapaxes(1, 2)
    band = jnp.where(table.any(-1)[None, :, :, None, None], w[:, table.argmax(-1)], 0)
    return lax.optimization_barrier(band.swapaxes(2, 3).reshape(len(w), width, w.shape[2], -1))


def correlate(x: Array, w: Array, window: Window, count: int) -> Array:
    (rows, columns), stride, (low, high) = window.output(x.shape[1:-1]), window.stride[1], window.padding[1]
    if count == columns:  # the width joins the channels
        band = _band(w, window, count, low, x.shape[2])
        y = library.correlate(
            x.reshape(*x.shape[:2], -1), band.reshape(len(w), -1, band.shape[-1]), window.part(slice(1))
        )
    else:
        width = window.span[1] + (count - 1) * stride
        folded = window.with_last(width, count * stride, (low, high + -columns % count * stride))
        y = library.correlate(x, _band(w, window, count, 0, width), folded)
    return y.reshape(len(x), rows, -1, w.shape[-1])[:, :, :columns]


def weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    """With all columns folded: the sums along the diagonals of the band's gradient. It needs no guard."""
    (width, channels), (columns, features) = x.shape[2:], dy.shape[2:]
    band = library.weight_gradient(x.reshape(*x.shape[:2], -1), dy.reshape(*dy.shape[:2], -1), window.part(slice(1)))
    seen = _seen(window, columns) - window.padding[1][0]
    diagonals = band.reshape(-1, width, channels, columns, features)[:, seen.clip(0, width - 1), :, np.arange(columns)]
    inside = ((seen >= 0) & (seen < width))[..., None, None, None]
    return jnp.where(inside, diagonals, 0).sum(1).swapaxes(0, 1)
