"""Pooling by shifted slices, for windows of up to `MAX_TAPS` taps."""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from .._inputs import is_float
from .._window import Window
from .scheduling import stored
from .taps import Phases, add_up, gathered, sliced, spread


def lowest(x: Array) -> Any:
    return -np.inf if is_float(x) else jnp.iinfo(x.dtype).min


def max_forward(window: Window, x: Array, _: None) -> tuple[Array, Array]:
    """The maximum, and the index of the first tap that holds it.

    The two read their taps in different ways, because XLA would store taps that both used.
    """
    best, winner = jnp.asarray(lowest(x), x.dtype), jnp.zeros((), jnp.int8)
    for index, tap in enumerate(gathered(x, window, lowest(x))):
        better = tap > best
        best, winner = jnp.where(better, tap, best), jnp.where(better, np.int8(index), winner)
    return functools.reduce(jnp.maximum, sliced(x, window, lowest(x))), stored(winner)


def max_backward(window: Window, x: Array, _: None, winner: Array, dy: Array) -> tuple[Array, None]:
    def term(tap: np.ndarray, dy: Array, winner: Array) -> Array:
        return jnp.where(winner == tap.astype(np.int8), dy, 0)

    return spread(term, Phases.of(window, x.shape[1:-1]), dy, winner), None


def sum_forward(window: Window, x: Array, _: None) -> tuple[Array, None]:
    return add_up(gathered(x, window)), None


def sum_backward(window: Window, x: Array, _: None, residuals: None, dy: Array) -> tuple[Array, None]:
    return spread(lambda tap, dy: jnp.where(tap >= 0, dy, 0), Phases.of(window, x.shape[1:-1]), dy), None
