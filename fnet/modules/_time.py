"""Sliding a window along a time axis that is padded, holds several sequences, or arrives in chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..core.scope import Scope
from ..core.sides import Steps
from ..layers import _inputs
from ..layers._window import Window, with_ceil_mode


def refuse(layer: str, scope: Scope, x: Array, reason: str, lengths: bool = False, cont: bool = True) -> Steps:
    """The steps of `x`. Raises when streaming, and for each flagged side input that is present."""
    steps = scope.steps(x)
    if steps is None:
        return Steps()
    refused = {
        "stream": scope.streaming,
        "take lengths": lengths and steps.lengths is not None,
        "take cont": cont and steps.cont is not None,
    }
    for what in filter(refused.get, refused):
        raise ValueError(f"{layer}: it cannot {what}, because {reason}")
    return steps


def bounds(steps: Steps, batch: int, length: int, first: int = 0) -> tuple[Array, Array]:
    """For each step (N, T), where its sequence starts and ends. One that began before step 0 starts at `first`."""
    ends = jnp.full((batch, 1), length) if steps.lengths is None else steps.lengths[:, None]
    if steps.cont is None:
        return jnp.full((batch, length), first), jnp.broadcast_to(ends, (batch, length))
    index = jnp.arange(length)[None]
    boundary = ~steps.cont & (index < ends)
    following = jnp.concatenate([jnp.where(boundary, index, ends)[:, 1:], ends], 1)
    return lax.cummax(jnp.where(boundary, index, first), 1), lax.cummin(following, 1, reverse=True)


def take_steps(x: Array, positions: Array) -> Array:
    """`x` (N, T, ...) at each row's own `positions` (N, P), which are clipped."""
    return jnp.take_along_axis(x, _inputs.trailing(jnp.clip(positions, 0, x.shape[1] - 1), x.ndim), 1, mode="clip")


class Sliding(NamedTuple):
    """A layer with a window, whose first spatial axis may be time.

    Attributes:
        fill: what padding holds for it.
        upper: whether its padding is `"same_upper"`, and so depends on a row's length.
        counts_padding: for an average, whether padding counts. None for other layers.
    """

    layer: str
    window: Window
    fill: Any = 0
    upper: bool = False
    ceil_mode: bool = False
    counts_padding: bool | None = None


def slide(scope: Scope, x: Array, how: Sliding, f: Callable[[Array, Window], Array]) -> Array:
    """`f(x, how.window)`, such that each sequence gives what it gives alone. Passes the new steps on."""
    steps, window = scope.steps(x), how.window
    if steps is None:
        return f(x, window)
    (batch, length), (low, high) = x.shape[:2], window.padding[0]
    size, stride, dilation, span = window.size[0], window.stride[0], window.dilation[0], window.span[0]
    count = (with_ceil_mode(window, x.shape[1:-1]) if how.ceil_mode else window).output(x.shape[1:-1])[0]
    x, kept = steps.clear(x, how.fill), low if scope.streaming else 0
    if scope.streaming:
        x = _continued(scope, x, steps, how, count)
        window = _along_time(window, size, stride, dilation, (0, high))

    anchors = np.minimum(np.arange(count) * stride, length - 1)  # an output belongs to this step's sequence
    start, end = (bound[:, anchors, None] for bound in bounds(steps, batch, length, -kept))
    shifts = how.upper and stride > 1 and (steps.lengths is not None or steps.cont is not None)
    total = jnp.maximum(span - 1 - (end - start - 1) % stride, 0) if shifts else low + high
    own_low = total // 2 if shifts else low
    taps = (np.arange(count)[:, None] * stride + np.arange(size) * dilation)[None]
    positions = jnp.broadcast_to(taps - own_low, (batch, count, size))
    inside = (positions >= start) & (positions < end)
    if steps.cont is None and not shifts:
        y = f(x, window)
        counted = _counted(how, taps - low, 0, length, low, high).sum(-1)
    else:  # lay the windows end to end, each with only its own sequence in it
        seen = take_steps(x, positions.reshape(batch, count * size) + kept)
        seen = jnp.where(_inputs.trailing(inside.reshape(batch, count * size), x.ndim), seen, how.fill)
        y, counted = f(seen.astype(x.dtype), _along_time(window, size, size, 1, (0, 0))), size
    if how.counts_padding is not None:
        own_count = _counted(how, positions, start, end, own_low, total - own_low).sum(-1)
        y = (y * _inputs.trailing(counted / jnp.maximum(own_count, 1), y.ndim)).astype(y.dtype)

    new = Steps(_new_lengths(how, steps.lengths), None if steps.cont is None else new_cont(steps.cont, anchors))
    scope.pass_on(y, new)
    return new.clear(y)


def _along_time(window: Window, *values: Any) -> Window:
    fields: Any = ((value, *field[1:]) for value, field in zip(values, window))
    return Window(*fields)


def _counted(how: Sliding, positions: Any, start: Any, end: Any, low: Any, high: Any) -> Any:
    low, high = (low, high) if how.counts_padding else (0, 0)
    return (positions >= start - low) & (positions < end + high)


def _new_lengths(how: Sliding, lengths: Array | None) -> Array | None:
    if lengths is None:
        return None
    stride, (low, high), span = how.window.stride[0], how.window.padding[0], how.window.span[0]
    if how.upper:
        return -(-lengths // stride)
    room = lengths + low + high - span
    overhang = -room % stride
    count = (room + overhang * (high + overhang < span) * how.ceil_mode) // stride + 1
    return jnp.where(lengths > 0, jnp.maximum(count, 0), 0)


def new_cont(cont: Array, anchors: np.ndarray) -> Array:
    return jnp.diff(jnp.cumsum(~cont, 1)[:, anchors], axis=1, prepend=0) == 0


def _continued(scope: Scope, x: Array, steps: Steps, how: Sliding, count: int) -> Array:
    """`x` behind the last chunk's final steps, which take the place of the low padding."""
    (batch, length), stride, (low, _) = x.shape[:2], how.window.stride[0], how.window.padding[0]
    if how.window.span[0] - low > stride or (low and (how.fill != 0 or how.counts_padding is False)):
        raise ValueError(
            f"{how.layer}: it cannot stream, because its windows reach outside the chunk; "
            "a convolution can with padding='causal'"
        )
    if count * stride != length:
        raise ValueError(f"{how.layer}: it cannot stream {length} steps; it needs one output for every {stride}")
    if not low:
        return x
    x = jnp.concatenate([scope.carry("input", (batch, low, *x.shape[2:]), x.dtype), x], 1)
    start, end = (bound[:, -1:] for bound in bounds(steps, batch, length, -low))
    positions = end - low + jnp.arange(low)[None]
    last = x[:, -low:] if steps.lengths is None else take_steps(x, positions + low)
    scope.set_carry("input", jnp.where(_inputs.trailing(positions >= start, x.ndim), last, 0))
    return x
