"""Resampling one axis by gathers. The gradient gathers too, from the transposed table, and so needs no scatter."""

import math
from dataclasses import dataclass
from functools import cached_property

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs import leading
from .kernel import Kernel
from .scheduling import barrier
from .taps import MAX_GATHERS, add_up


@dataclass(frozen=True, eq=False)
class Table:
    """Output i is `Σ weights[i] · x[indices[i]]` along `axis`, which has `inputs` entries."""

    axis: int
    inputs: int
    indices: np.ndarray
    weights: np.ndarray

    @cached_property
    def transposed(self) -> "Table":
        outputs, taps = np.nonzero(self.weights)
        order = np.argsort(self.indices[outputs, taps], kind="stable")
        outputs, taps = outputs[order], taps[order]
        sources = self.indices[outputs, taps]
        # A border pixel that one output reads several times takes one slot.
        new = (np.diff(sources, prepend=-1) != 0) | (np.diff(outputs, prepend=-1) != 0)
        slots = np.cumsum(new) - 1
        slots -= slots[np.searchsorted(sources, sources)]
        indices = np.zeros((self.inputs, slots.max(initial=0) + 1), np.int32)
        weights = np.zeros(indices.shape)
        indices[sources, slots] = outputs
        np.add.at(weights, (sources, slots), self.weights[outputs, taps])
        # Idle slots read what their neighbours do, which keeps memory access in order.
        indices = np.where(weights == 0, np.maximum.accumulate(indices[:, :1]), indices)
        return Table(self.axis, len(self.indices), indices, weights)


def take(x: Array, indices: np.ndarray | Array, axis: int) -> Array:
    index = (slice(None),) * axis + (indices.astype(np.int32),)
    return x.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _take_rows(x: Array, indices: np.ndarray, axis: int) -> Array:
    """`take`, without XLA's moving `axis` to the front and back, which pays only if the runs behind it are short."""
    outer, run = math.prod(x.shape[:axis]), math.prod(x.shape[axis + 1 :])
    if run < 8 or outer * x.shape[axis] >= 2**31:
        return take(x, indices, axis)
    rows = jnp.arange(outer, dtype=jnp.int32).reshape(*x.shape[:axis], 1) * x.shape[axis]
    return take(x.reshape(-1, *x.shape[axis + 1 :]), rows + leading(jnp.asarray(indices, jnp.int32), axis + 1), 0)


def _along(weights: np.ndarray, x: Array, axis: int) -> np.ndarray:
    return weights.astype(x.dtype).reshape((1,) * axis + weights.shape + (1,) * (x.ndim - axis - 1))


def _plain(table: Table, x: Array, _: None) -> Array:
    if table.weights.shape[1] == 1 and (table.weights == 1).all():  # exact for integers too
        return take(x, table.indices[:, 0], table.axis)
    return (take(x, table.indices, table.axis) * _along(table.weights, x, table.axis)).sum(table.axis + 1)


def _gather(table: Table, x: Array) -> Array:
    if not 1 < table.indices.shape[1] <= MAX_GATHERS:
        return _plain(table, x, None)
    columns = zip(table.indices.T, table.weights.T)
    terms = [_take_rows(x, indices, table.axis) * _along(weights, x, table.axis) for indices, weights in columns]
    return barrier(add_up(terms))


resample = Kernel(
    _plain,
    lambda table, x, _: (_gather(table, x), None),
    lambda table, x, _, residuals, dy: (_gather(table.transposed, dy), None),
)
