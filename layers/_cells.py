"""The equations of the recurrent cells and of masking, which every engine shares."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

Blocks = tuple[Array, ...]
"""Arrays of shape (N, H): one for each gate, or the parts of a state, of which h is the first."""


class Cell(NamedTuple):
    """One step, cut at the values that a backward pass keeps.

    Attributes:
        activate: `(from_x, from_h) -> kept`, from each gate's two products, biases included.
        advance: `(kept, state) -> state`.
        retreat: `(kept, state, d_after) -> (d_kept, d_state)`: the gradient of `advance`. It is written out because
            a GPU kernel cannot hold what `jax.vjp` makes.
        slopes: `(kept, d_kept) -> (d_from_x, d_from_h)`: the gradient of `activate`, from its outputs alone.
    """

    gates: int
    kept: int
    activate: Callable[[Blocks, Blocks], Blocks]
    advance: Callable[[Blocks, Blocks], Blocks]
    retreat: Callable[[Blocks, Blocks, Blocks], tuple[Blocks, Blocks]]
    slopes: Callable[[Blocks, Blocks], tuple[Blocks, Blocks]]


def _sigmoid(z: Array) -> Array:
    return 0.5 * jnp.tanh(0.5 * z) + 0.5  # XLA's tanh is faster than its logistic function


def lstm_gates(i: Array, f: Array, g: Array, o: Array) -> Blocks:
    return _sigmoid(i), _sigmoid(f), jnp.tanh(g), _sigmoid(o)


def _lstm_activate(from_x: Blocks, from_h: Blocks) -> Blocks:
    return lstm_gates(*map(jnp.add, from_x, from_h))


def lstm_advance(kept: Blocks, state: Blocks) -> Blocks:
    i, f, g, o = kept
    c = f * state[-1] + i * g
    return o * jnp.tanh(c), c


def _lstm_retreat(kept: Blocks, state: Blocks, d_after: Blocks) -> tuple[Blocks, Blocks]:
    (i, f, g, o), (dh, dc) = kept, d_after
    squashed = jnp.tanh(lstm_advance(kept, state)[1])
    dc = dc + dh * o * (1 - squashed * squashed)
    return (dc * g, dc * state[1], dc * i, dh * squashed), (jnp.zeros_like(dh), dc * f)


def _lstm_slopes(kept: Blocks, d_kept: Blocks) -> tuple[Blocks, Blocks]:
    (i, f, g, o), (di, df, dg, do) = kept, d_kept
    d = di * i * (1 - i), df * f * (1 - f), dg * (1 - g * g), do * o * (1 - o)
    return d, d


def _gru_activate(from_x: Blocks, from_h: Blocks) -> Blocks:
    r, z = _sigmoid(from_x[0] + from_h[0]), _sigmoid(from_x[1] + from_h[1])
    return r, z, jnp.tanh(from_x[2] + r * from_h[2]), from_h[2]


def _gru_advance(kept: Blocks, state: Blocks) -> Blocks:
    _, z, n, _ = kept
    return ((1 - z) * n + z * state[0],)


def _gru_retreat(kept: Blocks, state: Blocks, d_after: Blocks) -> tuple[Blocks, Blocks]:
    (_, z, n, _), (dh,), unused = kept, d_after, jnp.zeros_like(d_after[0])
    return (unused, dh * (state[0] - n), dh * (1 - z), unused), (dh * z,)


def _gru_slopes(kept: Blocks, d_kept: Blocks) -> tuple[Blocks, Blocks]:
    (r, z, n, n_from_h), (_, dz, dn, _) = kept, d_kept
    dn = dn * (1 - n * n)
    dr, dz = dn * n_from_h * r * (1 - r), dz * z * (1 - z)
    return (dr, dz, dn), (dr, dz, dn * r)


def _elman(activation: Callable[[Array], Array], slope: Callable[[Array, Array], Array]) -> Cell:
    def slopes(kept: Blocks, d_kept: Blocks) -> tuple[Blocks, Blocks]:
        d = (slope(kept[0], d_kept[0]),)
        return d, d

    def activate(from_x: Blocks, from_h: Blocks) -> Blocks:
        return (activation(from_x[0] + from_h[0]),)

    return Cell(1, 1, activate, lambda kept, _: kept, lambda _, state, d: (d, (jnp.zeros_like(d[0]),)), slopes)


LSTM = Cell(4, 4, _lstm_activate, lstm_advance, _lstm_retreat, _lstm_slopes)
GRU = Cell(3, 4, _gru_activate, _gru_advance, _gru_retreat, _gru_slopes)
ELMAN = {
    "tanh": _elman(jnp.tanh, lambda h, dh: dh * (1 - h * h)),
    "relu": _elman(lambda z: jnp.where(z <= 0, 0, z), lambda h, dh: jnp.where(h <= 0, 0, dh)),
}


def restart(state: Blocks, goes_on: Array | None) -> Blocks:
    """Zeroes the rows in which a new sequence starts."""
    return state if goes_on is None else tuple(jnp.where(goes_on, part, 0) for part in state)


def finish_step(cell: Cell, kept: Blocks, state: Blocks, real: Array | None) -> tuple[Blocks, Array]:
    """The next state and the output. In the padding, a row holds its state and outputs zeros."""
    new = cell.advance(kept, state)
    if real is None:
        return new, new[0]
    return tuple(jnp.where(real, after, before) for after, before in zip(new, state)), jnp.where(real, new[0], 0)


def step_back(
    cell: Cell, kept: Blocks, state: Blocks, real: Array | None, d_state: Blocks, dy: Array
) -> tuple[Blocks, Blocks, Blocks]:
    """The gradients of each gate's two products, and of the entering state apart from its way through wh."""
    d_after = restart((d_state[0] + dy, *d_state[1:]), real)
    d_kept, d_entering = cell.retreat(kept, state, d_after)
    if real is not None:
        d_entering = tuple(jnp.where(real, ran, held) for ran, held in zip(d_entering, d_state))
    return *cell.slopes(kept, d_kept), d_entering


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
    cell: Cell
    reverse: bool
