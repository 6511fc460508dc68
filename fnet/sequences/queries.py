"""What a module may ask and declare about the time axis: the other side of `scope.steps`, `mask` and `pass_on`."""

from collections.abc import Hashable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from ..graph.axes import Place
from ..layers import _inputs
from .follower import Follower
from .indexing import stretched
from .steps import Steps
from .tags import PLAIN, STEPS, Doubt, Tag, TimeAxis, real
from .widths import UNKNOWN, Multiple

ADVICE = (
    "A module that does this must call scope.pass_on(y, steps) with the result's own steps, or scope.pass_on(y) if it "
    "is no sequence; scope.steps(x) gives those of its input. In a stream, it keeps what it needs in scope.carry"
)


def refusal(doubt: Doubt, advice: str = ADVICE) -> ValueError:
    return ValueError(f"fnet cannot follow the time axis through {doubt.cause}, in {doubt.frame.name}. {advice}")


def settled(follower: Follower, x: Any, site: Hashable) -> Tag:
    """The tag of `x`, without the doubts that have lapsed, and with a time axis that was sized from another."""
    tag, shape = follower.unfolded(x), np.shape(x)
    if follower.widths.is_recording and len(shape) > 1:
        follower.widths.other(site, shape[1])
    if tag.doubts:
        tag = tag._replace(doubts=tuple(doubt for doubt in tag.doubts if not doubt.has_lapsed))
    if tag.doubts or len(shape) < 2 or any(axis.time for axis in tag.axes):
        return tag
    if tag.axes and len(shape) > 2 and shape[:2] == (tag.axes[0].timeline.rows, 1):  # a single step is back in place
        return tag._replace(axes=(TimeAxis.standard(tag.axes[0].timeline),))
    if not tag.unsure and not (tag.axes and len(shape) > 2):
        return tag
    asked = [axis.timeline for _, axis in follower.frame.asked]
    timelines = [timeline for timeline in (*asked, *follower.timelines) if timeline.rows == shape[0]]
    if not timelines:
        return tag
    meaning = follower.widths.explain(site, shape[1], timelines)
    if meaning is UNKNOWN or follower.widths.is_recording:
        alike = [timeline for timeline in timelines if timeline.width == shape[1]]
        can_tell = follower.widths.is_recording or shape[1] == 1
        meaning = shape[1] if not alike else Multiple(alike[0], 1, 0) if can_tell else None
    if meaning is None:
        cause = f"an array whose axis 1, of size {shape[1]}, may depend on the padded width"
        return tag._replace(doubts=(follower.doubt(cause),))
    if not isinstance(meaning, Multiple):
        return tag
    with follower.trace.paused():
        axis = TimeAxis.standard(stretched(follower, *meaning))
    doubts = follower.doubts_of_mixing("a change in the number of steps", [meaning.timeline]) if meaning.offset else ()
    doubts = tuple(doubt for doubt in doubts if not doubt.has_lapsed)
    return tag._replace(axes=(axis,), zeroed=False, unsure=False, doubts=doubts)


def checked(follower: Follower, x: Any) -> Tag:
    """The tag of an array whose steps are needed."""
    tag = follower.tag_of(x) if follower.frame.is_sealed else settled(follower, x, follower.frame.site("query"))
    if tag.doubts:
        raise refusal(tag.doubts[0])
    return tag


def on_axis_1(tag: Tag, shape: tuple[int, ...]) -> TimeAxis | None:
    """The time axis of an array laid out as (N, T, ...), or None."""
    found = [axis for axis in tag.axes if axis.time and axis.time.axis == 1]
    if len(found) != 1 or found[0].timeline.width != shape[1] or (found[0].rows and found[0].rows.axis != 0):
        return None
    return found[0]


def is_folded(axis: TimeAxis) -> bool:
    """Whether its steps lie in the batch, as separate rows."""
    return not any(place and place.axis for place in (axis.time, axis.rows))


def steps_of(follower: Follower, axis: TimeAxis, batch: int) -> Steps:
    """For each of the `batch` rows of an array, which may hold several for each of the timeline's."""
    steps = axis.timeline.steps
    if batch == axis.timeline.rows:
        return steps
    rows = np.arange(batch) // axis.rows.stride % axis.rows.size if axis.rows else np.zeros(batch, int)
    with follower.trace.paused():
        return Steps(*(None if part is None else part[rows] for part in steps))


def time_axis(follower: Follower, x: Array) -> TimeAxis | None:
    """The time axis of `x` (N, T, ...), or None if it has none. Raises if it is elsewhere."""
    tag = checked(follower, x)
    found = on_axis_1(tag, x.shape)
    misplaced = [a for a in tag.axes if not is_folded(a) and not (found and a.time and a.time.axis == 1)]
    if misplaced and (follower.frame.is_sealed or found is None):
        where = f"its steps along axis {misplaced[0].time.axis}" if misplaced[0].time else "its rows elsewhere"
        raise ValueError(
            f"x, of shape {x.shape}, has {where}, but needs to be (N, T, ...) with each row's steps in order; "
            "transpose it, or fold the steps into the batch"
        )
    return found


def ask(follower: Follower, x: Array) -> Steps | None:
    if (axis := time_axis(follower, x)) is None:
        return None
    steps = steps_of(follower, axis, x.shape[0])
    follower.frame.asked.append((steps, axis))
    return Steps(*(_handed_over(follower, part) for part in steps))


def mask(follower: Follower, x: Array) -> Array | None:
    """Which positions of `x` are real: shaped like it without its last axis, or None."""
    padded = checked(follower, x).padded_axes
    if not padded:
        return None
    if any(place and place.axis == x.ndim - 1 for axis in padded for place in (axis.time, axis.rows)):
        raise ValueError(f"x, of shape {x.shape}, has its steps or rows along the last axis, but needs channels there")
    with follower.trace.paused():
        found = jnp.broadcast_to(real(padded, x.shape[:-1]), x.shape[:-1])
    return _handed_over(follower, found)


def _handed_over(follower: Follower, array: Array | None) -> Any:
    follower.has_used_steps = True
    follower.frame.duties.add(STEPS)
    return array if array is None or follower.frame.is_sealed else follower.tagged(array, Tag(by_hand=True))


def declare(follower: Follower, y: Array, steps: Steps | None) -> None:
    """Gives `y` (N, T, ...) these steps, or none, in place of whatever was known of it."""
    old = follower.tag_of(y)
    kept = tuple(axis for axis in old.axes if is_folded(axis))
    doubts = tuple(doubt for doubt in old.doubts if doubt.frame is not follower.frame)
    if steps is not None:
        with follower.trace.paused():
            if (axis := _declared_axis(follower, y, Steps(*map(follower.cleared, steps)), old)) is not None:
                kept = (*(other for other in kept if other.time), axis)
    retag(follower, y, PLAIN._replace(axes=kept, by_hand=old.by_hand, sources=old.sources, doubts=doubts))


def retag(follower: Follower, x: Any, tag: Tag) -> None:
    if follower.owns(x):
        x.tag = tag
    else:
        follower.frame.bare[id(x)] = x, tag


def _declared_axis(follower: Follower, y: Array, steps: Steps, old: Tag) -> TimeAxis | None:
    if y.ndim < 2:
        raise ValueError(f"pass_on: y has shape {y.shape}, but a sequence needs (N, T, ...)")
    (batch, width), frame = y.shape[:2], follower.frame
    for told, axis in reversed(frame.asked):
        is_same = told.lengths is steps.lengths and told.cont is steps.cont
        if is_same and axis.timeline.width == width and batch % axis.timeline.rows == 0:
            return axis
    origins = [axis for _, axis in frame.asked[-1:]] or list(old.axes)
    lengths, cont = steps
    if frame.is_sealed and origins:  # a built-in layer treats alike the rows that share a length
        rows, (parent, _, place) = slice(None), origins[0]
        if batch != parent.rows:
            rows = slice(0, parent.rows * (place.stride if place else 1), place.stride if place else 1)
        steps = Steps(*(part if part is None or batch == parent.rows else part[rows] for part in steps))
        return origins[0].moved_to(follower.derived([parent], steps, width), 1)
    if lengths is not None:
        lengths = _inputs.shaped("pass_on", "lengths", lengths, (batch,))
        if not jnp.issubdtype(lengths.dtype, jnp.integer):
            raise ValueError(f"pass_on: lengths are {lengths.dtype}, but need an integer dtype")
        lengths = jnp.clip(lengths, 0, width).astype(int)
    if cont is not None:
        cont = _inputs.shaped("pass_on", "cont", cont, (batch, width)) != 0
    parents = [axis.timeline for axis in origins]
    if not parents and (old.doubts or lengths is not None or cont is not None):
        parents = [timeline for timeline in follower.timelines if timeline.inputs & old.sources]
    if lengths is None and cont is None and not any(parent.streamed for parent in parents):
        return None
    return TimeAxis(
        follower.derived(parents, Steps(lengths, cont), width, batch), Place(1, 1, width), Place(0, 1, batch)
    )
