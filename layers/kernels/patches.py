"""Convolution as matrix products over gathered patches, a chunk of positions at a time.

One gather serves any rank, stride, dilation and padding, and compiles as quickly for 512 taps as for 3.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._inputs import wide
from .._window import Window
from .chunks import by_images, over_chunks, read, write
from .matmul import product, product_nt, product_tn
from .scheduling import stored
from .sharding import zeros
from .taps import add_up, gather, of_padded, pad, placed

CHUNK_ELEMENTS = 2**20


def _rows_per_chunk(width: int) -> int:
    return max(CHUNK_ELEMENTS // width, 256)


def _gather(x: Array, window: Window, grid: Sequence[int], start: Any, count: int) -> Array:
    """(count, taps, C): the patches at the flat positions of (N, *grid) from `start` on."""
    if window.taps == 1 and set(window.stride) == {1} and set(window.padding) == {(0, 0)}:
        return read(x.reshape(-1, 1, x.shape[-1]), start, count)
    position, outputs = (start + jnp.arange(count)).astype(jnp.int32)[:, None], []
    for extent in map(np.int32, reversed(grid)):
        outputs.append(lax.rem(position, extent))
        position = lax.div(position, extent)
    every_tap = list(np.indices(window.size, np.int32).reshape(window.rank, 1, -1))
    return gather(x, window, [position, *reversed(outputs)], every_tap)


def _by_group(patches: Array, groups: int) -> Array:
    """(groups, count, taps · C / groups)"""
    count, taps, _ = patches.shape
    by_group = patches.reshape(count, taps, groups, -1).transpose(2, 0, 1, 3)
    return lax.optimization_barrier(by_group.reshape(groups, count, -1))


def _batched_product(a: Array, b: Array) -> Array:
    return lax.optimization_barrier(jnp.matmul(a, b, preferred_element_type=wide(a.dtype)))


def correlate(x: Array, w: Array, window: Window, groups: int) -> Array:
    output, features = window.output(x.shape[1:-1]), w.shape[-1]
    total = len(x) * math.prod(output)
    if groups == 1:  # only for a few positions
        patches = lax.optimization_barrier(_gather(x, window, output, 0, total).reshape(total, -1))
        return product(patches, w.reshape(-1, features)).reshape(len(x), *output, features)
    matrices = w.reshape(-1, groups, features // groups).swapaxes(0, 1)

    def chunk(start: Any, count: int, y: Array) -> Array:
        patches = _by_group(_gather(x, window, output, start, count), groups)
        return write(y, _batched_product(patches, matrices).swapaxes(0, 1).reshape(count, features), start)

    y = zeros((total, features), wide(x.dtype), x)
    y = over_chunks(chunk, y, total, _rows_per_chunk(window.taps * x.shape[-1]))
    return y.reshape(len(x), *output, features)


def input_gradient(dy: Array, w: Array, window: Window, sizes: Sequence[int]) -> Array:
    """The patches' gradients, each added to where its tap looked. The kernel is read in place."""

    def of_images(dy: Array) -> Array:
        terms = lax.optimization_barrier(product_nt(dy.reshape(-1, dy.shape[-1]), w.reshape(-1, w.shape[-1])))
        terms = terms.reshape(*dy.shape[:-1], *w.shape[:-1])
        return add_up([placed(terms[..., *tap, :], window, tap, sizes) for tap in np.ndindex(window.size)])

    per_image = math.prod(dy.shape[1:-1])
    rows = max(_rows_per_chunk(window.taps * w.shape[-2]), 2 * w.shape[-1])
    return by_images(of_images, dy, -(-rows // per_image))


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    channels, features, last = x.shape[-1], dy.shape[-1], window.rank - 1
    over_x, over_dy, grid = window, window.only([]), dy.shape[1:-1]
    # Sliding dy along the last axis instead of x makes the patches narrower: 3C + 3O, not 9C + O, for a 3x3.
    moved = window.size[last] if window.stride[last] == 1 else 1
    is_narrower = window.taps // moved * channels + moved * features < window.taps * channels + features
    if is_narrower and len(x) * math.prod(grid) > features:  # or putting the taps back in order would cost more
        over_x, grid = window.only(range(last)), (*grid[:-1], x.shape[-2])
        over_dy = window.only([last]).transposed(x.shape[1:-1])

    def chunk(start: Any, count: int, dw: Array) -> Array:
        left, right = _gather(x, over_x, grid, start, count), _gather(dy, over_dy, grid, start, count)
        if groups == 1:
            return dw + product_tn(left.reshape(count, -1), right.reshape(count, -1))[None]
        left, right = _by_group(left, groups), _by_group(right, groups)
        return dw + _batched_product(lax.optimization_barrier(right.swapaxes(1, 2)), left).swapaxes(1, 2)

    widths = over_x.taps * channels, over_dy.taps * features
    dw = zeros((groups, widths[0] // groups, widths[1] // groups), wide(x.dtype), x)
    dw = over_chunks(chunk, dw, len(x) * math.prod(grid), _rows_per_chunk(sum(widths)))
    dw = dw.reshape(groups, over_x.taps, channels // groups, over_dy.taps, features // groups)
    return dw[:, :, :, ::-1].transpose(1, 3, 2, 0, 4).reshape(*window.size, channels // groups, features)


def thin_weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    """For too few channels to fill a vector register: the patches are shifted planes, not gathered pixels."""
    channels, output, features, last = x.shape[-1], dy.shape[1:-1], dy.shape[-1], window.rank - 1
    down, across = window.part(slice(last)), window.part(slice(last, None))

    def chunk(start: Any, count: int, dw: Array) -> Array:
        planes = stored(jnp.moveaxis(pad(read(x, start, count), window.padding), -1, 1))
        lines = planes.reshape(-1, planes.shape[-1], 1)
        shifted = [tap.reshape(count * channels, -1, output[-1]) for tap in of_padded(lines, across, output[-1:])]
        rows = stored(jnp.stack(shifted, 1)).reshape(-1, *planes.shape[2:-1], output[-1])
        places = jnp.indices((len(rows), *down.size, *output[:-1]), jnp.int32, sparse=True)
        valid = down._replace(padding=((0, 0),) * last)
        seen = gather(rows, valid, [places[0], *places[1 + last :]], places[1 : 1 + last])
        seen = stored(seen).reshape(count, len(dw), -1)
        by_image = _batched_product(seen, read(dy, start, count).reshape(count, -1, features))
        return dw + stored(by_image).sum(0)  # JAX 0.10 can get a product that it fuses with a sum wrong

    dw = zeros((channels * window.taps, features), wide(x.dtype), x)
    dw = over_chunks(chunk, dw, len(x), 2 * CHUNK_ELEMENTS // (len(dw) * math.prod(output)))
    return jnp.moveaxis(dw.reshape(channels, *across.size, *down.size, -1), (0, 1), (-2, -3))
