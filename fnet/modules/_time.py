"""Sliding a window along a time axis that is padded, holds several sequences, or arrives in chunks."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.scope import Scope
from ..layers import _inputs
from ..layers._window import Window, with_ceil_mode
from ..sequences.steps import Steps, bounds, resampled_cont, take_steps


def refuse(layer: str, scope: Scope, x: Array, reason: str, lengths: bool = False, cont: bool = True) -> Steps:
    """The steps of `x`. Raises when streaming, and for each flagged side input that is present."""
    steps = scope.steps(x)
    if steps is None:
        return Steps()
    refused = {
        "stream": scope.is_chunk(x),
        "take lengths": lengths and steps.lengths is not None,
        "take cont": cont and steps.cont is not None,
    }
    for what in filter(refused.get, refused):
        raise ValueError(f"{layer}: it cannot {what}, because {reason}")
    return steps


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
    """`f(x, how.window)`, such that each sequence gives what it gives alone. Passes the new steps on.

    `x` has zeros in its padding.
    """
    steps, window = scope.steps(x), how.window
    if steps is None:
        return f(x, window)
    length, (low, high), stride = x.shape[1], window.padding[0], window.stride[0]
    count = (with_ceil_mode(window, x.shape[1:-1]) if how.ceil_mode else window).output(x.shape[1:-1])[0]
    is_chunk, x = scope.is_chunk(x), steps.clear(x, how.fill) if how.fill else x
    if is_chunk:
        x = _continued(scope, x, steps, how, count)
        window = _along_time(window, window.size[0], stride, window.dilation[0], (0, high))
    shifts = how.upper and stride > 1 and (steps.lengths is not None or steps.cont is not None)
    taps = _Taps(how, length, count, low * is_chunk, shifts)
    if steps.cont is not None or shifts:  # lay the windows end to end, each with only its own sequence in it
        y = f(_windows(x, steps, taps), _along_time(window, window.size[0], window.size[0], 1, (0, 0)))
    else:
        y = f(x, window)
    if how.counts_padding is not None:
        y = _averaged_alone(y, steps, taps)
    if stride > 1 or count != length:
        steps = _new_steps(steps, taps)
    return scope.pass_on(y, steps)


class _Taps(NamedTuple):
    """The `outputs` windows over `length` steps, in front of which stand `earlier` steps of the last chunk.

    If it `shifts`, each sequence has its own padding.
    """

    how: Sliding
    length: int
    outputs: int
    earlier: int
    shifts: bool

    @property
    def anchors(self) -> np.ndarray:
        """An output belongs to this step's sequence."""
        return np.minimum(np.arange(self.outputs) * self.how.window.stride[0], self.length - 1)

    @property
    def offsets(self) -> np.ndarray:
        """(1, outputs, taps), counted from the start of the padding."""
        size, stride, dilation = (field[0] for field in self.how.window[:3])
        return (np.arange(self.outputs)[:, None] * stride + np.arange(size) * dilation)[None]

    def sequences(self, steps: Steps, batch: int) -> tuple[Array, Array, Any, Any]:
        """For each window (N, outputs, 1), its sequence's start and end, and the padding before and after that."""
        start, end = (bound[:, self.anchors, None] for bound in bounds(steps, batch, self.length, -self.earlier))
        if not self.shifts:
            return start, end, *self.how.window.padding[0]
        total = jnp.maximum(self.how.window.span[0] - 1 - (end - start - 1) % self.how.window.stride[0], 0)
        return start, end, total // 2, total - total // 2


@partial(jax.jit, static_argnums=2)
def _windows(x: Array, steps: Steps, taps: _Taps) -> Array:
    start, end, low, _ = taps.sequences(steps, len(x))
    positions = jnp.broadcast_to(taps.offsets - low, (len(x), *taps.offsets.shape[1:]))
    inside = ((positions >= start) & (positions < end)).reshape(len(x), taps.offsets.size)
    seen = take_steps(x, positions.reshape(inside.shape) + taps.earlier)
    return jnp.where(_inputs.trailing(inside, x.ndim), seen, taps.how.fill).astype(x.dtype)


@partial(jax.jit, static_argnums=2)
def _averaged_alone(y: Array, steps: Steps, taps: _Taps) -> Array:
    """Averages, each over as many values as its sequence would count alone."""

    def counted(start: Any, end: Any, low: Any, high: Any) -> Any:
        before, after = (low, high) if taps.how.counts_padding else (0, 0)
        return ((taps.offsets - low >= start - before) & (taps.offsets - low < end + after)).sum(-1)

    is_laid_out = steps.cont is not None or taps.shifts
    so_far = taps.how.window.size[0] if is_laid_out else counted(0, taps.length, *taps.how.window.padding[0])
    own = jnp.maximum(counted(*taps.sequences(steps, len(y))), 1)
    return (y * _inputs.trailing(so_far / own, y.ndim)).astype(y.dtype)


@partial(jax.jit, static_argnums=1)
def _new_steps(steps: Steps, taps: _Taps) -> Steps:
    return Steps(
        _new_lengths(taps.how, steps.lengths),
        steps.cont if steps.cont is None else resampled_cont(steps.cont, taps.anchors),
    )


def _along_time(window: Window, *values: Any) -> Window:
    fields: Any = ((value, *field[1:]) for value, field in zip(values, window))
    return Window(*fields)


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
