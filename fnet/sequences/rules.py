"""Operations along a padded time axis, redone so that each row gives what it gives alone."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from ..graph import axes, programs
from ..graph.axes import Place, Places
from ..graph.tracing import Operation
from ..layers import _inputs
from . import indexing
from .steps import Steps
from .tags import STEPS, Doubt, Tag, TimeAxis, filled, real, spread

if TYPE_CHECKING:
    from .follower import Follower


NOWHERE: list[Places] = [frozenset()]


class Stuck(NamedTuple):
    """A time axis of an operand, with the places of its steps and of its rows in each result. One or both mix."""

    operand: int
    axis: TimeAxis
    time: list[Places] | None
    rows: list[Places] | None

    def result(self, timeline: Any, axis: int, index: int = 0) -> TimeAxis:
        """With the steps along `axis` of a result, and the rows where they went."""
        rows = self.rows[index % len(self.rows)] if self.rows else ()
        return TimeAxis(timeline, Place(axis, 1, timeline.width), min(rows, default=None))


class Outcome(NamedTuple):
    """
    Attributes:
        axes: the time axes that the rule gives each result; a single entry stands for all.
        is_local: it also holds for chunks, and for several sequences in a row.
        constants: numbers that the rule took to be the same at every width.
        doubts_of: doubts on single results, by index.
    """

    values: list[Any]
    axes: Sequence[list[TimeAxis]] = ([],)
    is_local: bool = False
    unsure: bool = False
    constants: Sequence[Any] = ()
    doubts: tuple[Doubt, ...] = ()
    doubts_of: Mapping[int, tuple[Doubt, ...]] = {}


def route(operation: Operation, tags: Sequence[Tag]) -> tuple[list[list[TimeAxis]], list[Stuck]]:
    """The time axes that pass into each result, where a single entry stands for all, and those that do not."""
    passing: list[list[TimeAxis]] = [[]]
    stuck = []
    for operand, axis in ((operand, axis) for operand, tag in enumerate(tags) for axis in tag.axes):
        where = functools.partial(axes.destinations, operation.name, operation.params, operation.shapes, operand)
        time, rows = (NOWHERE if place is None else where(place) for place in (axis.time, axis.rows))
        if axis.timeline.rows == 1 and rows is None and operation.name != "concatenate":
            rows = NOWHERE  # a single row cannot mix with another
        if rows and any(len(places) > 1 for places in rows):  # each row meets every other
            rows = None
        if time is None or rows is None:
            stuck.append(Stuck(operand, axis, time, rows))
            continue
        count = max(len(time), len(rows), len(passing))
        passing = [list(passing[index % len(passing)]) for index in range(count)]
        for index, found in enumerate(passing):
            steps: list[Any] = sorted(time[index % len(time)]) or [None] * (axis.timeline.width == 1)
            row = min(rows[index % len(rows)], default=None)
            if row is not None or axis.timeline.rows == 1:
                found += [TimeAxis(axis.timeline, place, row) for place in steps]
    return passing, stuck


def follow(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """None if there is no rule."""
    if all(each.time is not None for each in stuck):
        return _regroup_rows(follower, operation, stuck)
    if any(each.time is not None for each in stuck) or operation.name not in _ALONG_TIME:
        return None
    if operation.name != "reshape" and all(each.axis.timeline.steps.lengths is None for each in stuck):
        return None
    if operation.name not in (*axes.REDUCTIONS, "dot_general"):
        for operand, axis, _, rows in stuck:
            if rows is None or axis.time is None or not axis.time.is_whole(operation.shapes[operand]):
                return None
    return _ALONG_TIME[operation.name](follower, operation, stuck)


def _as_is(follower: "Follower", operation: Operation) -> list[Any]:
    return operation.run(*map(follower.cleared, operation.operands))


def _unaligned(follower: "Follower", operation: Operation) -> Outcome:
    """A module that asked for steps may be moving a mask of its own alongside, so its steps are not moved for it."""
    return Outcome(_as_is(follower, operation), unsure=True, doubts=(follower.doubt(f"{operation.name} along time"),))


# Sums and other reductions


def _identity(name: str, dtype: Any) -> Any:
    if name in ("reduce_prod", "cumprod", "reduce_and"):
        return 1
    is_max = name.endswith("max")
    if dtype == np.bool_:
        return not is_max
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).min if is_max else jnp.iinfo(dtype).max, dtype)
    return -np.inf if is_max else np.inf


def _reduce(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome:
    (x,), name, reduced = operation.operands, operation.name, operation.params["axes"]
    value, padded = follower.cleared(x), follower.tag_of(x).padded_axes
    if name not in ("reduce_sum", "reduce_or"):
        value = filled(value, padded, _identity(name, x.dtype))
    (y,) = operation.run(value)
    if name in ("reduce_max", "reduce_min") or (name == "reduce_sum" and follower.average is not None):
        mask = real(padded, x.shape)
        others = math.prod(x.shape[axis] for axis in reduced if mask.shape[axis] == 1)
        count = jnp.broadcast_to(mask.sum(reduced) * others, y.shape)
        if name == "reduce_sum":
            follower.average = [count, math.prod(x.shape[axis] for axis in reduced)]
        else:
            y = jnp.where(count > 0, y, jnp.zeros_like(y))
    return Outcome([y])


def by_real_count(follower: "Follower", division: Operation) -> Operation:
    """The division that ends a mean or a variance, with each row's own count in its divisor."""
    assert follower.average
    (count, padded_count), follower.average = follower.average, []

    def run(total: Array, divisor: Any) -> list[Array]:
        own = count.reshape(total.shape)
        return [total / jnp.where(own > 0, divisor - padded_count + own.astype(total.dtype), 1)]

    return replace(division, run=run)


def _contract(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome:
    follower.joined.append(frozenset[int]().union(*(each.axis.timeline.inputs for each in stuck)))
    return Outcome(_as_is(follower, operation), unsure=len(stuck) == 1)


def _accumulate(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    (x,), (each,) = operation.operands, stuck
    value = follower.cleared(x)
    if operation.params["reverse"] and operation.name == "cumlogsumexp":  # its identity has no finite gradient
        return None
    if operation.params["reverse"] and operation.name != "cumsum":
        value = filled(value, [each.axis], _identity(operation.name, x.dtype))
    return Outcome(operation.run(value), [[each.axis]])


# Moving steps


def _reverse(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome:
    if STEPS in follower.frame.duties:
        return _unaligned(follower, operation)
    (x,), along = operation.operands, [each.axis.dimension for each in stuck]
    value = lax.rev(follower.cleared(x), [axis for axis in operation.params["dimensions"] if axis not in along])
    for each in stuck:
        value = indexing.reversed_steps(value, each.axis)
    return Outcome([value], [[each.axis for each in stuck]])


def _slice(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """Its bounds are already positions, so only the run at another width can tell which count from the end."""
    (x,), params, each = operation.operands, operation.params, stuck[0]
    axis, strides = each.axis.dimension, list(params["strides"] or [1] * x.ndim)
    starts, limits = list(params["start_indices"]), list(params["limit_indices"])
    entry = slice(starts[axis], limits[axis], strides[axis])
    found = indexing.sliced(follower, follower.cleared(x), each.axis, entry, needs_proof=True)
    if len(stuck) > 1 or found is None:
        return None
    value, time_axis = found
    starts[axis], limits[axis], strides[axis] = 0, value.shape[axis], 1
    return Outcome([lax.slice(value, starts, limits, strides)], [[time_axis]])


def _concatenate(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    dimension, by_operand = operation.params["dimension"], {each.operand: each.axis for each in stuck}
    timelines, sizes = [axis.timeline for axis in by_operand.values()], [s[dimension] for s in operation.shapes]
    if len({(axis.timeline.rows, axis.timeline.rows != 1 and axis.rows) for axis in by_operand.values()}) > 1:
        return None
    has_gaps = any(operand < len(sizes) - 1 for operand in by_operand)
    if has_gaps and STEPS in follower.frame.duties:
        return _unaligned(follower, operation)
    (y,), first = _as_is(follower, operation), stuck[0].axis
    lengths: list[Any] = [by_operand[i].timeline.lengths if i in by_operand else size for i, size in enumerate(sizes)]
    joined = first.moved_to(follower.derived(timelines, Steps(sum(lengths[1:], lengths[0])), sum(sizes)), dimension)
    if has_gaps:
        position = source = spread(jnp.arange(sum(sizes)), joined.time, y.shape)
        end: Any = 0
        for size, length in zip(sizes[:-1], lengths):
            length = spread(length, first.rows, y.shape) if np.ndim(length) else length
            end += length
            source += jnp.where(position >= end, size - length, 0)
        y = indexing.gathered(y, source, dimension)
    return Outcome([y], [[joined]], constants=[size for i, size in enumerate(sizes) if i not in by_operand])


def _longer(follower: "Follower", each: Stuck, y: Array, axis: int, constants: Sequence[Any]) -> Outcome:
    """For an operation that adds the same number of steps to every row, or takes them away."""
    timeline = each.axis.timeline
    if (width := y.shape[axis]) != timeline.width:
        timeline = indexing.stretched(follower, timeline, 1, width - timeline.width)
    return Outcome([y], [[each.result(timeline, axis)]], constants=constants)


def _pad(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    (x, fill), each = map(follower.cleared, operation.operands), stuck[0]
    axis = each.axis.dimension
    low, high, interior = operation.params["padding_config"][axis]
    if len(stuck) > 1 or interior:
        return None
    return _longer(follower, each, operation.run(filled(x, [each.axis], fill), fill)[0], axis, (low, high))


def _slide(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """A convolution or a moving sum, to which the zeros after a row's end are like its own padding."""
    each, params = stuck[0], operation.params
    axis = index = each.axis.dimension
    if operation.name == "conv_general_dilated":
        inputs, kernel, outputs = params["dimension_numbers"]
        if (role := inputs.index(axis)) < 2:
            return None
        index, axis, size, spacing = role - 2, outputs[role], operation.shapes[1][kernel[role]], params["lhs_dilation"]
    else:
        size, spacing = params["window_dimensions"][axis], params["base_dilation"]
    # With a stride, "SAME" padding depends on each row's length.
    if len(stuck) > 1 or each.operand or (params["window_strides"][index], spacing[index]) != (1, 1):
        return None
    return _longer(follower, each, _as_is(follower, operation)[0], axis, (size, *params["padding"][index]))


def _stack_frames(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """A reshape that makes one step of every few. A row's last one is filled up with zeros."""
    each, after = stuck[0], operation.params["new_sizes"]
    timeline, stride = each.axis.timeline, axes.strides(operation.shapes[0])[each.axis.dimension]
    for axis, (size, step) in enumerate(zip(after, axes.strides(after))):
        if len(stuck) == 1 and size * step == stride * timeline.width and step % stride == 0:
            if size == 1 and timeline.rows == 1 and axis == 0:  # that is the row
                continue
            frames = indexing.strided(follower, timeline, step // stride)
            outcome = Outcome(_as_is(follower, operation), [[each.result(frames, axis)]], constants=[step // stride])
            return outcome._replace(is_local=timeline.steps.cont is None)
    return None


def _scan(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """A scan over time, whose carry waits through the padding."""
    params, each = operation.params, stuck[0]
    constants, carries = programs.scan_counts(params)
    if any(s.operand < constants + carries or s.axis[1:] != each.axis[1:] or s.axis.dimension for s in stuck):
        return None
    timeline = functools.reduce(follower.join, [s.axis.timeline for s in stuck])
    values, body = list(map(follower.cleared, operation.operands)), programs.as_function(params["jaxpr"])
    count = len(programs.opened(params["jaxpr"]).outvars)
    rows = [min(set().union(*(s.rows[i % len(s.rows)] for s in stuck)), default=None) for i in range(count)]  # type: ignore[arg-type, index]
    shared = [index for index in range(count) if rows[index] is None and timeline.rows != 1]
    if params["reverse"] and any(index < carries for index in shared):
        return None

    def step(carry: list[Array], inputs: tuple[Array, list[Array]]) -> tuple[list[Array], list[Array]]:
        results = body(*values[:constants], *carry, *inputs[1])
        is_real = inputs[0] < timeline.lengths
        for index in set(range(carries)) - set(shared):
            shape = carry[index].shape
            results[index] = jnp.where(spread(is_real, rows[index], shape), results[index], carry[index])
        return results[:carries], results[carries:]

    inputs = jnp.arange(timeline.width), values[constants + carries :]
    first = values[constants : constants + carries]
    carry, ys = lax.scan(step, first, inputs, reverse=params["reverse"], unroll=params["unroll"])
    time = Place(0, 1, timeline.width)
    found = [[TimeAxis(timeline, time, rows[i])] * (i >= carries and i not in shared) for i in range(count)]
    counts_padding = (follower.doubt("a scan over time whose carry is shared by all rows", STEPS),)
    return Outcome([*carry, *ys], found, doubts_of={index: counts_padding for index in shared if index < carries})


_ALONG_TIME: dict[str, Callable[["Follower", Operation, list[Stuck]], Outcome | None]] = {
    **dict.fromkeys(axes.REDUCTIONS, _reduce),
    **dict.fromkeys(axes.CUMULATIVE, _accumulate),
    "concatenate": _concatenate,
    "conv_general_dilated": _slide,
    "dot_general": _contract,
    "pad": _pad,
    "reduce_window_sum": _slide,
    "reshape": _stack_frames,
    "rev": _reverse,
    "scan": _scan,
    "slice": _slice,
}


# Rows


def _regroup_rows(follower: "Follower", operation: Operation, stuck: list[Stuck]) -> Outcome | None:
    """Batches that are joined or cut. The steps go through the same operation."""
    name, params, first = operation.name, operation.params, stuck[0].axis
    if name not in ("concatenate", "split", "slice") or [s.operand for s in stuck] != list(
        range(len(operation.shapes))
    ):
        return None
    if any(
        s.axis.time != first.time or s.axis.rows != Place(0, 1, shape[0]) for s, shape in zip(stuck, operation.shapes)
    ):
        return None
    timelines = [each.axis.timeline for each in stuck]

    def regrouped(parts: list[Array]) -> list[Array]:
        if name == "slice":
            return [parts[0][params["start_indices"][0] : params["limit_indices"][0] : (params["strides"] or [1])[0]]]
        return [jnp.concatenate(parts)] if name == "concatenate" else list(lax.split(parts[0], params["sizes"]))

    values, width = _as_is(follower, operation), first.timeline.width
    lengths = cont = [None] * len(values)
    if any(timeline.steps.lengths is not None for timeline in timelines):
        lengths = regrouped([timeline.lengths for timeline in timelines])  # type: ignore[assignment]
    if any(timeline.steps.cont is not None for timeline in timelines):
        cont = regrouped([jnp.ones((t.rows, width), bool) if t.steps.cont is None else t.steps.cont for t in timelines])  # type: ignore[assignment]
    found = [
        [TimeAxis(follower.derived(timelines, Steps(*steps), width, len(y)), first.time, Place(0, 1, len(y)))]
        for y, *steps in zip(values, lengths, cont)
    ]
    for (axis,) in found:
        axis.timeline.regrouping = axis.timeline.site
    return Outcome(values, found, is_local=True)


# Operands without steps


def mixed_sizes(operation: Operation, tags: Sequence[Tag], program: Any) -> list[int]:
    """The sizes of the axes that are summed or turned round, among those that may have been sized from a width."""
    names = {operation.name} if program is None else programs.primitive_names(program)
    if names.isdisjoint((*axes.REDUCTIONS, "dot_general", "rev", "sort")):
        return []
    where = functools.partial(axes.destinations, operation.name, operation.params, operation.shapes)
    return [
        size
        for operand, shape in enumerate(operation.shapes)
        for axis, size in enumerate(shape)
        if tags[operand].unsure and where(operand, Place(axis, 1, size)) is None
    ]


def is_weight(operand: Any, tag: Tag) -> bool:
    """Whether an operand may be differentiated, and has no padding of its own."""
    return isinstance(operand, jax.Array) and not tag.padded_axes and _inputs.is_float(operand)


def with_padded_weights(follower: "Follower", operation: Operation, found: list[TimeAxis]) -> Operation:
    """An elementwise operation whose weights are broadcast first, so the padding adds nothing to their gradient."""
    shape, padded = jnp.broadcast_shapes(*operation.shapes), Tag(tuple(found)).padded_axes
    chosen = [is_weight(operand, follower.tag_of(operand)) for operand in operation.operands]

    def run(*values: Any) -> list[Any]:
        return operation.run(
            *(filled(jnp.broadcast_to(v, shape), padded, 1) if c else v for v, c in zip(values, chosen))
        )

    return replace(operation, run=run)
