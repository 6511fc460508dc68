"""The equations of the recurrent cells, and what every engine is given."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .kernels.cells import Cell

Blocks = tuple[Array, ...]
"""Arrays of shape (N, H): one for each gate, or the parts of a state, of which h is the first."""

CellFunction = Callable[[Blocks, Blocks, Blocks], Blocks]


def lstm_unit(gates: Blocks, c: Array) -> Blocks:
    i, f, g, o = gates
    c = lax.logistic(f) * c + lax.logistic(i) * jnp.tanh(g)
    return lax.logistic(o) * jnp.tanh(c), c


def lstm(from_x: Blocks, from_h: Blocks, state: Blocks) -> Blocks:
    return lstm_unit(tuple(map(jnp.add, from_x, from_h)), state[1])


def gru(from_x: Blocks, from_h: Blocks, state: Blocks) -> Blocks:
    r, z = lax.logistic(from_x[0] + from_h[0]), lax.logistic(from_x[1] + from_h[1])
    return ((1 - z) * jnp.tanh(from_x[2] + r * from_h[2]) + z * state[0],)


def _elman(activation: Callable[[Array], Array]) -> CellFunction:
    return lambda from_x, from_h, state: (activation(from_x[0] + from_h[0]),)


ELMAN = {"tanh": _elman(jnp.tanh), "relu": _elman(lambda z: jnp.where(z <= 0, 0, z))}


def restart(state: Blocks, goes_on: Array | None) -> Blocks:
    """Zeroes the rows in which a new sequence starts."""
    return state if goes_on is None else tuple(jnp.where(goes_on, part, 0) for part in state)


def hold(new: Blocks, old: Blocks, real: Array | None) -> Blocks:
    """In the padding, a row keeps its state."""
    return new if real is None else tuple(jnp.where(real, after, before) for after, before in zip(new, old))


def backwards(x: Array, lengths: Array) -> Array:
    """Each row's real steps in the opposite order, with the padding still last. x is (N, T, ...)."""
    steps, last = jnp.arange(x.shape[1])[None], lengths[:, None] - 1
    order = jnp.where(steps <= last, last - steps, steps)
    return jnp.take_along_axis(x, order.reshape(order.shape + (1,) * (x.ndim - 2)), 1)


class Steps(NamedTuple):
    """What an engine gets for each row. The masks are (N, T, 1)."""

    x: Array
    state: Blocks
    from_static: Array | None
    goes_on: Array | None
    real: Array | None


class Weights(NamedTuple):
    """The matrices are in the dtype of x; the biases are wide."""

    wx: Array
    wh: Array
    b: Array
    bh: Array | None


class Options(NamedTuple):
    """The plain engine calls `function`. The others run `cell`, which is derived from it."""

    function: CellFunction
    cell: Cell
    reverse: bool
