"""Convolutions of 3 or 3x3 taps with a half or a quarter of the multiplications (Lavin and Gray, 2016).

Along each axis, tiles of the input and the kernel are evaluated at six points. There the convolution is one matrix
product for each point, from which four outputs are interpolated. That rounds a few times as much as a direct
sum, and spreads a NaN or an error over the tile, so it serves only while the kernel is being trained.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._window import Window
from .chunks import over_chunks, write
from .scheduling import stored
from .sharding import zeros
from .taps import add_up, gather, pad, sliced
from .versions import SHARES_BATCH

TILE, TAPS, POINTS = 4, 3, 6
CHUNK_ELEMENTS = 2**18

WORTH_ALONE, WORTH_SHARED = (40, 22) if SHARES_BATCH else (52, 30)
"""The `gain` from which the forward pass is quicker this way, and from which the two gradients are."""


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` terms. The last point is infinity; the others round half as much as ±1, ±2."""
    return np.vstack([np.vander([0, 0.625, -0.625, 1.5, -1.5], count, increasing=True), np.eye(count)[-1]])


OF_TILE, OF_KERNEL, OF_WINDOW = _powers(TILE), _powers(TAPS), np.linalg.inv(_powers(POINTS)).T


def gain(x: Array, w: Array, window: Window) -> float:
    """The multiplications that are saved for each value that must be transformed, or 0 if the window does not fit."""
    if set(window.size) != {TAPS} or set(window.stride) != {1} or window.rank == 3:
        return 0
    if window.dilation != (1, 1) and (window.rank == 2 or window.padding[0][0] % window.dilation[0]):
        return 0
    (channels, features), sizes = w.shape[-2:], window.output(x.shape[1:-1])
    tiles = len(x) * math.prod(-(-size // (TILE * step)) * step for size, step in zip(sizes, window.dilation))
    saved = len(x) * math.prod(sizes) * window.taps - tiles * POINTS**window.rank
    transformed = POINTS**window.rank * (tiles * (channels + features) + 3 * channels * features)
    return saved * channels * features / transformed


def repays_forward(x: Array, w: Array, window: Window) -> bool:
    return gain(x, w, window) >= WORTH_ALONE


def repays_gradients(x: Array, w: Array, window: Window) -> bool:
    """A sequence's direct gradients gather no patches, so they are harder to beat where products get one thread."""
    return gain(x, w, window) >= (WORTH_SHARED if window.rank == 2 or SHARES_BATCH else WORTH_ALONE)


class _Tiling(NamedTuple):
    """Cuts an output of `sizes` into strips, each `TILE` rows of one image.

    A sequence is taken as an image with a column for each phase of the dilation, and no taps across.
    """

    window: Window
    sizes: tuple[int, ...]

    @property
    def columns(self) -> int:
        return self.sizes[1] if self.window.rank == 2 else self.window.dilation[0]

    @property
    def strips(self) -> int:
        return -(-math.prod(self.sizes) // (TILE * self.columns))

    def as_images(self, x: Array) -> Array:
        if self.window.rank == 2:
            return x
        return pad(x, [(0, -x.shape[1] % self.columns)]).reshape(len(x), -1, self.columns, x.shape[-1])

    def evaluate(self, x: Array, start: Any, count: int, overlapping: bool = True) -> Array:
        """(points, tiles, C) for `count` strips: of the windows that give each tile, or of the tiles themselves."""
        matrix = OF_WINDOW if overlapping else OF_TILE
        size = matrix.shape[1]
        lows = [low // step * overlapping for (low, _), step in zip(self.window.padding, self.window.dilation)]
        # With an index for each point, XLA reads the rows in place instead of copying them first.
        strip = jnp.broadcast_to((start + jnp.arange(count)).astype(jnp.int32), (POINTS, count))
        place = [divide(strip, np.int32(self.strips)) for divide in (lax.div, lax.rem)]
        down, rows = Window((size,), (TILE,), (1,), ((lows[0], 0),)), x.reshape(*x.shape[:2], -1)
        y = stored(_mix(matrix, [gather(rows, down, place, (tap,)) for tap in range(size)], 0))
        if self.window.rank == 2:
            high = (self.columns - 1) // TILE * TILE + size - lows[1] - x.shape[2]
            parts = sliced(y.reshape(-1, *x.shape[2:]), down._replace(padding=((lows[1], high),)))
            y = stored(_mix(matrix, [part.reshape(POINTS, 1, count, *part.shape[1:]) for part in parts], 1))
        return y.reshape(POINTS**self.window.rank, -1, x.shape[-1])

    def interpolate(self, z: Array, count: int) -> Array:
        """From (points, tiles, O) to (count, TILE, columns, O)."""
        z, features = lax.optimization_barrier(z), z.shape[-1]
        if self.window.rank == 2:
            z = z.reshape(POINTS, POINTS, count, -1, 1, features)
            z = stored(_mix(OF_TILE.T, [z[:, point] for point in range(POINTS)], 3))
        return _mix(OF_TILE.T, list(z.reshape(POINTS, count, 1, -1, features)[:, :, :, : self.columns]), 1)

    def sweep(self, body: Any, x: Array, w: Array, features: int, sums: Any = None) -> tuple[Array, Any]:
        """Folds `body(start, count, sums) -> (z, sums)` over chunks of strips, and interpolates each z."""

        def chunk(start: Any, count: int, state: tuple[Array, Any]) -> tuple[Array, Any]:
            z, sums = body(start, count, state[1])
            return write(state[0], self.interpolate(z, count), start), sums

        # Each chunk reads all of the kernel's points, which takes enough tiles to repay.
        narrow, broad = sorted(w.shape[-2:])
        pixels, total = max(CHUNK_ELEMENTS // broad, 2 * narrow * TILE**self.window.rank), len(x) * self.strips
        blank = zeros((total, TILE, self.columns, features), x.dtype, x)
        y, sums = over_chunks(chunk, (blank, sums), total, pixels // (TILE * self.columns))
        return y.reshape(len(x), -1, *self.sizes[1:], features)[:, : self.sizes[0]], sums


def _mix(matrix: np.ndarray, parts: Sequence[Array], axis: int) -> Array:
    """`matrix @ parts`, with the matrix's rows along `axis`, to which the parts broadcast."""
    others = [other for other in range(parts[0].ndim) if other != axis]
    return add_up([np.expand_dims(column, others).astype(part.dtype) * part for column, part in zip(matrix.T, parts)])


def _of_kernel(w: Array) -> np.ndarray:
    return functools.reduce(np.kron, [OF_KERNEL] * (w.ndim - 2)).astype(w.dtype)


def _at_points(matrix: np.ndarray, w: Array) -> Array:
    return lax.optimization_barrier((matrix @ w.reshape(matrix.shape[1], -1)).reshape(-1, *w.shape[-2:]))


def correlate(x: Array, w: Array, window: Window) -> Array:
    tiling, kernel = _Tiling(window, window.output(x.shape[1:-1])), _at_points(_of_kernel(w), w)
    x = tiling.as_images(x)
    return tiling.sweep(lambda start, count, _: (tiling.evaluate(x, start, count) @ kernel, None), x, w, w.shape[-1])[0]


def gradients(x: Array, w: Array, dy: Array, window: Window) -> tuple[Array, Array]:
    """Both slide over `dy` with the kernel flipped, so they share its transform."""
    tiling, flipped = _Tiling(window.transposed(x.shape[1:-1]), x.shape[1:-1]), _of_kernel(w)[:, ::-1]
    x, dy, kernel = tiling.as_images(x), tiling.as_images(dy), _at_points(flipped, w)

    def chunk(start: Any, count: int, d_kernel: Array) -> tuple[Array, Array]:
        windows, tiles = tiling.evaluate(dy, start, count), tiling.evaluate(x, start, count, overlapping=False)
        tiles, windows = lax.optimization_barrier((tiles, windows))
        d_kernel += lax.optimization_barrier(jnp.einsum("ptc,pto->pco", tiles, windows))
        return jnp.einsum("pto,pco->ptc", windows, kernel), d_kernel

    dx, d_kernel = tiling.sweep(chunk, x, w, x.shape[-1], zeros(kernel.shape, x.dtype, x))
    return dx, _at_points(flipped.T, d_kernel).reshape(w.shape)
