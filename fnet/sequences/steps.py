"""`Steps`: which steps of a time axis are real, and where its sequences start."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..layers import _inputs


class Steps(NamedTuple):
    """What is known about a sequence's time axis: its `lengths` (N,) and its boolean `cont` (N, T), or None."""

    lengths: Array | None = None
    cont: Array | None = None

    def clear(self, x: Array, fill: Any = 0) -> Array:
        """`x` (N, T, ...) with `fill` in the padding."""
        if self.lengths is None:
            return x
        real = _inputs.trailing(_inputs.real_steps(self.lengths, x.shape[1]), x.ndim)
        return jnp.where(real, x, jnp.asarray(fill, x.dtype))


def bounds(steps: Steps, batch: int, length: int, first: Any = 0) -> tuple[Array, Array]:
    """For each step (N, T), where its sequence starts and ends. One that began before step 0 starts at `first`."""
    ends = jnp.full((batch, 1), length) if steps.lengths is None else steps.lengths[:, None]
    if steps.cont is None:
        return jnp.broadcast_to(first, (batch, length)), jnp.broadcast_to(ends, (batch, length))
    index = jnp.arange(length)[None]
    boundary = ~steps.cont & (index < ends)
    following = jnp.concatenate([jnp.where(boundary, index, ends)[:, 1:], ends], 1)
    return lax.cummax(jnp.where(boundary, index, first), 1), lax.cummin(following, 1, reverse=True)


def positions(steps: Steps, earlier: Array, length: int) -> tuple[Array, Array]:
    """Each step's index (N, T) in its own sequence, after `earlier` (N,) steps. Also that count for the next chunk."""
    start, end = bounds(steps, len(earlier), length, -earlier[:, None])
    return (jnp.arange(length)[None] - start).astype(earlier.dtype), (end - start)[:, -1].astype(earlier.dtype)


def take_steps(x: Array, positions: Array) -> Array:
    """`x` (N, T, ...) at each row's own `positions` (N, P), which are clipped."""
    return jnp.take_along_axis(x, _inputs.trailing(jnp.clip(positions, 0, x.shape[1] - 1), x.ndim), 1, mode="clip")


def resampled_cont(cont: Array | None, anchors: np.ndarray) -> Array | None:
    """The `cont` of new steps, each of which belongs to the sequence of the old step at its anchor."""
    return None if cont is None else jnp.diff(jnp.cumsum(~cont, 1)[:, anchors], axis=1, prepend=0) == 0
