"""Indexing along time, in which each row's own end stands for the end of the axis."""

import numbers
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph.tracing import Tagged
from .steps import Steps, resampled_cont
from .tags import STEPS, Doubt, TimeAxis, Timeline, spread
from .widths import UNKNOWN, Multiple

if TYPE_CHECKING:
    from .follower import Follower


def along_time(follower: "Follower", x: Tagged, index: Any) -> Any:
    """`x[index]`, if it puts an integer or a slice on a time axis. Otherwise NotImplemented."""
    tag, entries = follower.unfolded(x), _expanded(index, x.ndim)
    if tag.by_hand or entries is None:
        return NotImplemented
    slots = [slot for slot, entry in enumerate(entries) if entry is not None]
    for axis in tag.axes:
        if axis.time is not None and axis.time.is_whole(x.shape):
            slot = slots[axis.time.axis]
            if _is_static(entry := entries[slot]) and entry != slice(None):
                with follower.trace.paused():
                    value, found, doubts = _select(follower, follower.cleared(x), axis, entry)
                kept = [other for other in tag.axes if other is not axis]
                tag = tag._replace(axes=(*kept, *found), zeroed=False, doubts=tag.doubts + doubts)
                tag = tag._replace(is_latest=axis.timeline.is_in_pieces and not found)
                entries[slot] = slice(None) if isinstance(entry, slice) else 0
                follower.has_used_steps = True
                return follower.tagged(value, tag._replace(unsure=bool(doubts) and not tag.axes))[tuple(entries)]
    return NotImplemented


def _expanded(index: Any, ndim: int) -> list[Any] | None:
    """An entry for each axis, and the `None`s between them."""
    entries = list(index) if isinstance(index, tuple) else [index]
    if any(isinstance(entry, bool | list) or getattr(entry, "dtype", None) == np.bool_ for entry in entries):
        return None
    dots = [slot for slot, entry in enumerate(entries) if entry is Ellipsis] or [len(entries)]
    missing = ndim - sum(entry is not None and entry is not Ellipsis for entry in entries)
    entries[dots[0] : dots[0] + 1] = [slice(None)] * missing
    return entries if missing >= 0 and len(dots) == 1 else None


def _is_static(entry: Any) -> bool:
    parts = (entry.start, entry.stop, entry.step) if isinstance(entry, slice) else (entry,)
    return all(part is None or isinstance(part, numbers.Integral) for part in parts)


def _select(
    follower: "Follower", x: Array, axis: TimeAxis, entry: Any
) -> tuple[Array, list[TimeAxis], tuple[Doubt, ...]]:
    """An integer leaves an axis of size 1."""
    timeline, dimension = axis.timeline, axis.dimension
    is_single = not isinstance(entry, slice)
    if is_single:
        follower.frame.site("step")
        if timeline.width == 1:  # a chunk of one step stays that step, with or without an axis
            return x, [axis._replace(time=None)], ()
        entry = slice(entry, entry + 1 or None)
    cause = "indexing along time"
    is_last = entry == slice(-1, None)
    is_grid = not entry.start and entry.stop is None and (entry.step or 1) > 0
    is_local = is_last or (is_grid and not (timeline.streamed and timeline.width % (entry.step or 1)))
    doubts = () if is_local else follower.doubts_of_mixing(cause, [timeline])
    found = sliced(follower, x, axis, entry)
    if found is None:
        return x[(slice(None),) * dimension + (entry,)], [], (*doubts, follower.doubt(cause))
    if is_single and entry.start > 0 and timeline.steps.lengths is not None:  # JAX clamps an index that is too large
        last = gathered(x, spread(timeline.lengths - 1, axis.rows, x.shape), dimension)
        found = jnp.where(spread(found[1].timeline.lengths, axis.rows, x.shape) > 0, found[0], last), found[1]
    is_plain = is_single or (is_last and timeline.width != 1 and timeline.is_in_pieces)
    return found[0], [] if is_plain else [found[1]], doubts


def sliced(
    follower: "Follower", x: Array, axis: TimeAxis, entry: slice, needs_proof: bool = False
) -> tuple[Array, TimeAxis] | None:
    """Each row of the bare array `x`, sliced as it would be alone. None if that is not known."""
    timeline, dimension = axis.timeline, axis.dimension
    step, as_is = entry.step or 1, x[(slice(None),) * dimension + (entry,)]
    if timeline.steps.lengths is None:
        is_grid = not entry.start and entry.stop is None and step > 0
        steps = (
            strided(follower, timeline, step)
            if is_grid
            else follower.derived([timeline], Steps(), as_is.shape[dimension])
        )
        return as_is, axis.moved_to(steps, dimension)
    if step < 0:
        is_flip = entry == slice(None, None, -1) and STEPS not in follower.frame.duties
        return (reversed_steps(x, axis), axis) if is_flip else None
    start, stop = (_bound(follower, timeline, bound, needs_proof) for bound in (entry.start, entry.stop))
    if start is UNKNOWN or stop is UNKNOWN or isinstance(start, Multiple):
        return None
    if isinstance(stop, Multiple) and stop.timeline is timeline:
        stop = None
    if not start and stop is None:
        return as_is, axis.moved_to(strided(follower, timeline, step), dimension)
    if (start := start or 0) < 0 and not (stop is None or (isinstance(stop, int) and stop < 0)):
        return None
    n, width = timeline.lengths, as_is.shape[dimension]
    if isinstance(stop, Multiple):
        end = stop.factor * stop.timeline.lengths + stop.offset
    else:
        end = n if stop is None else n + stop if stop < 0 else stop
    first = jnp.maximum(n + start, 0) if start < 0 else start
    lengths = jnp.maximum(-((first - jnp.minimum(end, n)) // step), 0)
    result = axis.moved_to(follower.derived([timeline], Steps(lengths), width), dimension)
    if start >= 0:
        return as_is, result
    if STEPS in follower.frame.duties and start != -1:  # it may be slicing a mask of its own alongside
        return None
    positions = spread(first, axis.rows, x.shape) + step * spread(jnp.arange(width), result.time, as_is.shape)
    return gathered(x, positions, dimension), result


def _bound(follower: "Follower", timeline: Timeline, bound: Any, needs_proof: bool) -> Any:
    """A slice's bound as its writer meant it: None, from the start, from the end if negative, or another width."""
    if bound is None:
        return None
    others = [other for other in follower.timelines if other is not timeline and other.rows == timeline.rows]
    meaning = follower.widths.explain(follower.frame.site("bound"), int(bound), [timeline, *others])
    if meaning is UNKNOWN:
        return UNKNOWN if needs_proof else int(bound)
    if isinstance(meaning, Multiple) and meaning.timeline is timeline and meaning.factor == 1:
        return meaning.offset if meaning.offset < 0 else meaning
    return UNKNOWN if meaning is None else meaning


def gathered(x: Array, positions: Array, dimension: int) -> Array:
    return jnp.take_along_axis(x, lax.clamp(0, positions.astype(int), x.shape[dimension] - 1), dimension, mode="clip")


def reversed_steps(x: Array, axis: TimeAxis) -> Array:
    last, steps = spread(axis.timeline.lengths - 1, axis.rows, x.shape), jnp.arange(axis.timeline.width)
    return gathered(x, last - spread(steps, axis.time, x.shape), axis.dimension)


def strided(follower: "Follower", timeline: Timeline, step: int) -> Timeline:
    """Of every `step`-th step, from the first on."""
    if step == 1:
        return timeline
    lengths, cont = timeline.steps
    anchors = np.arange(0, timeline.width, step)
    steps = Steps(None if lengths is None else -(-lengths // step), resampled_cont(cont, anchors))
    return follower.derived([timeline], steps, len(anchors))


def stretched(follower: "Follower", timeline: Timeline, factor: int, offset: int) -> Timeline:
    """With `factor` steps for each, or `offset` more in every row that is not empty."""
    if (factor, offset) == (1, 0):
        return timeline
    (lengths, cont), width = timeline.steps, factor * timeline.width + offset
    if lengths is not None:
        lengths = jnp.where(lengths > 0, jnp.maximum(factor * lengths + offset, 0), 0)
    return follower.derived(
        [timeline], Steps(lengths, None if offset else resampled_cont(cont, np.arange(width) // factor)), width
    )
