"""Sliding windows as a few shifted slices, which XLA fuses into one vectorised loop."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._window import Window

MAX_TAPS = 49
"""The most slices that one loop may hold; more would take long to compile."""

MAX_GATHERS = 16
"""Up to this many taps, testing bounds in each is cheaper than storing a padded copy."""


def pad(x: Array, padding: Sequence[tuple[int, int]], fill: Any = 0) -> Array:
    """Pads the spatial axes, or crops them by negative amounts."""
    return lax.pad(x, np.array(fill, x.dtype), [(0, 0, 0), *((low, high, 0) for low, high in padding), (0, 0, 0)])


def gather(x: Array, window: Window, outputs: Sequence[Array], tap: Sequence[Any], fill: Any = 0) -> Array:
    """The pixels that `tap` sees from `outputs`, which are coordinates along the batch and each spatial axis."""
    row, inside = outputs[0], jnp.ones((), bool)
    for size, output, index, _, stride, dilation, (low, _) in zip(x.shape[1:], outputs[1:], tap, *window):
        position = output * stride + (index * dilation - low)
        row, inside = row * size + position, inside & (position >= 0) & (position < size)
    pixels = x.reshape(-1, x.shape[-1]).at[row].get(mode="clip", wrap_negative_indices=False)
    return jnp.where(inside[..., None], pixels, np.array(fill, x.dtype))


def gathered(x: Array, window: Window, fill: Any = 0) -> list[Array]:
    """What each tap sees of `x`, in row-major order. The quickest form, if each tap is used only once."""
    output = window.output(x.shape[1:-1])
    if window.taps > MAX_GATHERS or max(map(max, window.padding)) <= 0:
        return of_padded(pad(x, window.padding, fill), window, output)
    outputs = jnp.indices((len(x), *output), jnp.int32, sparse=True)
    return [gather(x, window, outputs, tap, fill) for tap in np.ndindex(window.size)]


def sliced(x: Array, window: Window, fill: Any = 0) -> list[Array]:
    """The values of `gathered`, each sliced and then padded. Unlike a gather, this fuses into a reduction."""
    sizes = x.shape[1:-1]
    if window.taps > MAX_GATHERS:
        return gathered(x, window, fill)
    seen = []
    for tap in np.ndindex(window.size):
        starts, stops, padding = [], [], []
        for size, out, index, _, stride, dilation, (low, _) in zip(sizes, window.output(sizes), tap, *window):
            inside = np.arange(out) * stride + index * dilation - low
            before, inside = int((inside < 0).sum()), inside[(inside >= 0) & (inside < size)]
            starts.append(int(inside[0]) if len(inside) else 0)
            stops.append(int(inside[-1]) + 1 if len(inside) else 0)
            padding.append((before, out - before - len(inside)))
        seen.append(
            pad(lax.slice(x, (0, *starts, 0), (len(x), *stops, x.shape[-1]), (1, *window.stride, 1)), padding, fill)
        )
    return seen


def placed(values: Array, window: Window, tap: Sequence[int], sizes: Sequence[int]) -> Array:
    """The transpose of one tap of `sliced`: `values` at the positions that it sees in an input of `sizes`."""
    gaps = []
    for size, out, index, _, stride, dilation, (low, _) in zip(sizes, values.shape[1:], tap, *window):
        first = index * dilation - low
        gaps.append((first, size - first - (out - 1) * stride - 1, stride - 1))
    return lax.pad(values, np.zeros((), values.dtype), [(0, 0, 0), *gaps, (0, 0, 0)])


def of_padded(padded: Array, window: Window, output: Sequence[int], first: Sequence[Any] = ()) -> list[Array]:
    """What each tap sees of an input that is already padded. `first`, the first tap's index, may be traced."""
    extent = [(size - 1) * stride + 1 for size, stride in zip(output, window.stride)]
    shape = (len(padded), *extent, padded.shape[-1])
    seen = []
    for tap in np.ndindex(window.size):
        corner = [(index + start) * step for index, start, step in zip(tap, first or [0] * len(tap), window.dilation)]
        if all(isinstance(start, int) for start in corner):
            piece = padded[:, *(slice(start, start + size) for start, size in zip(corner, extent))]
        else:
            piece = lax.dynamic_slice(padded, (0, *corner, 0), shape, allow_negative_indices=False)
        seen.append(lax.slice(piece, (0,) * piece.ndim, shape, (1, *window.stride, 1)))
    return seen


def add_up(terms: Sequence[Array]) -> Array:
    return functools.reduce(jnp.add, terms)


class Phases(NamedTuple):
    """The transpose of a strided window, as one of stride 1 that yields all stride phases of the input at once.

    Attributes:
        window: slides over the output.
        table: the original's flat tap, or -1 for none, for each `(*taps of window, *phases)`.
        inputs: where the input lies among the merged phases.
    """

    window: Window
    table: np.ndarray
    inputs: tuple[slice, ...]

    @staticmethod
    def of(window: Window, sizes: Sequence[int]) -> "Phases":
        rank, output = window.rank, window.output(sizes)
        flat, used, padding, inputs = np.zeros((), int), np.ones((), bool), [], []
        for axis, (count, stride, dilation, (low, _)) in enumerate(zip(*window)):
            positions = np.arange(count) * dilation - low
            # Phases are counted from the input's start, unless counting from the padding's takes fewer taps.
            skip = min((0, low % stride), key=lambda skip: np.ptp((positions + skip) // stride))
            shifts, phases = np.divmod(positions + skip, stride)
            table = np.full((np.ptp(shifts) + 1, stride), -1)
            table[shifts.max() - shifts, phases] = np.arange(count)
            table = np.expand_dims(table, [other for other in range(2 * rank) if other % rank != axis])
            flat, used = flat * count + table, used & (table >= 0)
            inputs.append(slice(skip, skip + sizes[axis]))
            padding.append((int(shifts.max()), -(-inputs[-1].stop // stride) - int(shifts.min()) - output[axis]))
        ones = (1,) * rank
        return Phases(Window(flat.shape[:rank], ones, ones, tuple(padding)), np.where(used, flat, -1), tuple(inputs))

    def merge(self, x: Array) -> Array:
        """From (N, position, phase, position, phase, ..., C) to the input's shape."""
        merged = [math.prod(pair) for pair in zip(x.shape[1:-1:2], x.shape[2:-1:2])]
        return x.reshape(x.shape[0], *merged, x.shape[-1])[:, *self.inputs]


def spread(term: Callable[..., Array], phases: Phases, *arrays: Array) -> Array:
    """A window's gradient without a scatter: each input position sums over the few windows that hold it.

    `term(tap, *arrays)` gets the flat index of the tap that joins an input to an output, or -1, and the
    values at that output of `arrays`, which are shaped like it.
    """
    window, table, _ = phases
    phase_axes = tuple(range(2, 2 * window.rank + 1, 2))
    positions = window.output(arrays[0].shape[1:-1])
    shifted = zip(*(of_padded(pad(array, window.padding), window, positions) for array in arrays))
    tap_shape = (1, *itertools.chain(*((1, stride) for stride in table.shape[window.rank :])), 1)
    terms = [
        term(table[shift].reshape(tap_shape), *(jnp.expand_dims(piece, phase_axes) for piece in pieces))
        for shift, pieces in zip(np.ndindex(window.size), shifted)
        if table[shift].max() >= 0
    ]
    return phases.merge(add_up(terms))
