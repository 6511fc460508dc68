"""An ungrouped convolution in the forms that XLA's CPU libraries run well.

They are fast only on channels-last convolutions of up to two dimensions, and inside a loop XLA does not rewrite
others into that form.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._window import Window
from .chunks import by_images
from .resample import take
from .scheduling import stored
from .taps import gathered, pad
from .versions import SHARES_BATCH

THIN = 8  # fewer channels than this do not fill a vector register
FEW_CHANNELS = 16  # the faster library takes no convolution with so few, on both sides
TILE_FEATURES = 64  # it gives each thread this many output channels
SHORT_ROW = 8  # it multiplies one row of the output at a time, and shorter rows leave its registers idle
LONG_ROW = 64  # from this length on, it beats the other library in 1-D too
SHARED_ROW = 2**22  # and splits a row of the output only if it takes this many multiplications


def general(x: Array, w: Array, groups: int, *geometry: Any) -> Array:
    """`lax.conv_general_dilated`, channels last."""
    spatial = "DHW"[: x.ndim - 2]
    layout = (f"N{spatial}C", f"{spatial}IO", f"N{spatial}C")
    return lax.conv_general_dilated(x, w, *geometry, dimension_numbers=layout, feature_group_count=groups)  # type: ignore[misc]


def correlate(x: Array, w: Array, window: Window) -> Array:
    channels, features = w.shape[-2:]
    if window.rank == 3:
        return _depth_as_channels(x, w, window)
    crops = [(min(low, 0), min(high, 0)) for low, high in window.padding]
    if any(taps > size + sum(crop) for taps, size, crop in zip(window.size, x.shape[1:-1], crops)):
        x = lax.optimization_barrier(pad(x, window.padding))  # the faster library refuses a kernel larger than x
        window = window._replace(padding=((0, 0),) * window.rank)
    elif min(map(min, window.padding)) < 0:  # neither library crops
        x = lax.optimization_barrier(pad(x, crops))
        window = window._replace(padding=tuple((max(low, 0), max(high, 0)) for low, high in window.padding))
    if window.rank == 1 and shares_rows(x, w):
        row = Window((1, *window.size), (1, *window.stride), (1, *window.dilation), ((0, 0), *window.padding))
        return _run(x[:, None], w[None], row)[:, 0]  # the faster library takes two dimensions only
    if window.rank == 2 and channels < THIN and features > FEW_CHANNELS and window.dilation[1] == 1:
        return _channels_as_width(x, w, window)
    if window.rank == 2 and (images := _images_to_share(x, w, window)):
        return by_images(lambda x: _side_by_side(x, w, window), x, images)
    return _run(x, w, window)


def shares_rows(x: Array, w: Array) -> bool:
    """Whether the faster library would run a 1-D convolution well, and on more than one thread."""
    is_shared = SHARES_BATCH or w.shape[-1] > TILE_FEATURES or x.shape[1] * w.size >= SHARED_ROW
    return is_shared and max(w.shape[-2:]) > FEW_CHANNELS and x.shape[1] >= LONG_ROW


def weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    """A convolution too, in which the batch and the channels change places."""
    dw = general(x.swapaxes(0, -1), jnp.moveaxis(dy, 0, -2), 1, window.dilation, window.padding, None, window.stride)
    return jnp.moveaxis(dw[:, *map(slice, window.size)], 0, -2)


def _run(x: Array, w: Array, window: Window) -> Array:
    return general(x, w, 1, window.stride, window.padding, None, window.dilation)


def _depth_as_channels(x: Array, w: Array, window: Window) -> Array:
    """The depth's taps become channels, and the depth joins the batch."""
    stacked = jnp.concatenate(gathered(x, window.only([0])), -1)
    kernel = jnp.moveaxis(w, 0, 2).reshape(*window.size[1:], -1, w.shape[-1])
    y = correlate(stacked.reshape(-1, *stacked.shape[2:]), kernel, window.part(slice(1, None)))
    return y.reshape(*stacked.shape[:2], *y.shape[1:])


def _channels_as_width(x: Array, w: Array, window: Window) -> Array:
    """The innermost loop then runs over a whole row of the kernel, not over a few channels."""
    channels, (low, high) = x.shape[-1], window.padding[1]
    flat = window.with_last(window.size[1] * channels, window.stride[1] * channels, (low * channels, high * channels))
    return _run(x.reshape(*x.shape[:2], -1, 1), w.reshape(*flat.size, 1, -1), flat)


def _images_to_share(x: Array, w: Array, window: Window) -> int:
    """How many images to put side by side so that threads share them; 0 if they do already, or never would."""
    columns = window.output(x.shape[1:-1])[1]
    on_one_thread = not SHARES_BATCH and max(w.shape[-2:]) > FEW_CHANNELS and w.shape[-1] <= TILE_FEATURES
    needed = math.ceil(SHARED_ROW / (columns * w.size))
    if not on_one_thread or not 1 < needed <= len(x) or columns > x.shape[2]:
        return 0
    return max(2 * needed, 2**19 // math.prod(x.shape[1:]))


def _side_by_side(x: Array, w: Array, window: Window) -> Array:
    """The batch as one wide image, with padding between its members."""
    (batch, height, width, _), (rows, columns) = x.shape, window.output(x.shape[1:-1])
    stride, (low, high) = window.stride[1], window.padding[1]
    pitch = max(math.ceil((width + max(low, high)) / stride), columns) * stride
    wide = jnp.pad(_swap_leading(stored(x)), [(0, 0), (0, 0), (0, pitch - width), (0, 0)]).reshape(
        1, height, batch * pitch, -1
    )
    padding = (window.padding[0], (low, max(window.span[1] - stride - low, 0)))
    y = lax.optimization_barrier(_run(lax.optimization_barrier(wide), w, window._replace(padding=padding)))
    y = y[0, :, : batch * pitch // stride].reshape(rows, batch, pitch // stride, -1)
    return stored(_swap_leading(y)[:, :, :columns])


def _swap_leading(x: Array) -> Array:
    """`x.swapaxes(0, 1)` as a gather. XLA would make a transpose the layout of all the arrays around it."""
    order = np.arange(x.shape[0] * x.shape[1]).reshape(x.shape[:2]).T
    return take(x.reshape(-1, *x.shape[2:]), order, 0)
