"""What is known about an array while its time axis is followed, and the padding mask that follows from it."""

import functools
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..graph.axes import Place, Shape
from .steps import Steps

STEPS, STREAMING = "lengths and cont", "streaming"
"""The duties that a module takes on by asking for steps, and by using a carry."""


@dataclass(eq=False)
class Timeline:
    """One time axis of `width` steps in `rows` rows, which any number of arrays may share.

    Attributes:
        inputs: the indices of the inputs whose time axis it comes from.
        streamed: whether it is one chunk of a longer axis.
        site: names it alike in every run of the model.
        regrouping: the site at which its rows were last cut out of a batch or joined, if they were.
    """

    steps: Steps
    rows: int
    width: int
    inputs: frozenset[int]
    streamed: bool
    site: Hashable
    regrouping: Hashable = None

    @property
    def is_in_pieces(self) -> bool:
        """Whether a row may be other than one whole sequence."""
        return self.streamed or self.steps.cont is not None

    @property
    def lengths(self) -> Array:
        return jnp.full(self.rows, self.width) if self.steps.lengths is None else self.steps.lengths


class TimeAxis(NamedTuple):
    """Where a timeline's steps and rows lie in an array. A single step or row may have no axis of its own."""

    timeline: Timeline
    time: Place | None
    rows: Place | None

    @staticmethod
    def standard(timeline: Timeline) -> "TimeAxis":
        """As in (N, T, ...)."""
        return TimeAxis(timeline, Place(1, 1, timeline.width), Place(0, 1, timeline.rows))

    @property
    def dimension(self) -> int:
        """The array's axis that holds the steps."""
        assert self.time is not None
        return self.time.axis

    def moved_to(self, timeline: Timeline, axis: int) -> "TimeAxis":
        return self._replace(timeline=timeline, time=Place(axis, 1, timeline.width))


@dataclass(eq=False)
class Frame:
    """One call of a module or function.

    Attributes:
        duties: what its own code has promised to honour.
        asked: the steps that it was told, each with the axis that they describe.
        bare: the tags of arrays that are not `Tagged`, by `id`. Each is kept with its array, whose id so stays unique.
        is_sealed: whether it runs on bare arrays, with nothing followed.
    """

    key: Hashable
    name: str
    is_sealed: bool = False
    duties: set[str] = field(default_factory=set)
    asked: list[tuple[Steps, TimeAxis]] = field(default_factory=list)
    bare: dict[int, tuple[Any, "Tag"]] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)

    def site(self, kind: str) -> Hashable:
        """A name for the next event of this kind, which is the same in a run at another width."""
        self.counts[kind] += 1
        return self.key, kind, self.counts[kind]


class Doubt(NamedTuple):
    """Why an array may differ from what each sequence gives alone. It lapses if its frame takes on an `excuse`."""

    cause: str
    frame: Frame
    excuses: tuple[str, ...]

    @property
    def has_lapsed(self) -> bool:
        return not self.frame.duties.isdisjoint(self.excuses)


class Tag(NamedTuple):
    """
    Attributes:
        axes: attention scores have two; a pooled array has none.
        zeroed: the padding is zero, and passes no gradient on.
        by_hand: it was computed from steps that a module asked for, so that module is masking it itself.
        unsure: a module made it without a followed time axis, but may have sized an axis from one.
        is_latest: it sums up the chunks so far, or a row's last sequence, so it is not valid at earlier steps.
        sources: the indices of the inputs that it was computed from.
    """

    axes: tuple[TimeAxis, ...] = ()
    zeroed: bool = False
    by_hand: bool = False
    unsure: bool = False
    is_latest: bool = False
    sources: frozenset[int] = frozenset()
    doubts: tuple[Doubt, ...] = ()

    @property
    def padded_axes(self) -> list[TimeAxis]:
        return [axis for axis in self.axes if axis.timeline.steps.lengths is not None]


PLAIN = Tag()


def spread(values: Any, place: Place | None, shape: Shape) -> Array:
    """`values`, one for each position of `place`, as an array that broadcasts to `shape`."""
    sizes = [1] * len(shape)
    if place is not None:
        sizes[place.axis] = size = shape[place.axis]
        if size != place.size:
            repeats = (size // (place.size * place.stride), place.size, place.stride)
            values = jnp.broadcast_to(values[None, :, None], repeats)
    return values.reshape(sizes)


def _real(lengths: Sequence[Array], places: Sequence[tuple[Any, Any]], shape: Shape) -> Array:
    masks = [
        spread(jnp.arange(time.size if time else 1, dtype=n.dtype), time, shape) < spread(n, rows, shape)
        for n, (time, rows) in zip(lengths, places)
    ]
    return functools.reduce(jnp.logical_and, masks)


def _parts(axes: Sequence[TimeAxis]) -> tuple[list[Any], tuple[Any, ...]]:
    return [axis.timeline.steps.lengths for axis in axes], tuple((axis.time, axis.rows) for axis in axes)


_real_jit = jax.jit(_real, static_argnums=(1, 2))


def real(axes: Sequence[TimeAxis], shape: Shape) -> Array:
    """True outside the padding of each of `axes`, which have lengths. It broadcasts to `shape`."""
    return _real_jit(*_parts(axes), shape)


@functools.partial(jax.jit, static_argnums=3)
def _filled(x: Array, fill: Any, lengths: Sequence[Array], places: Sequence[tuple[Any, Any]]) -> Array:
    kept = jnp.broadcast_to(_real(lengths, places, x.shape), x.shape)
    return jnp.where(kept, x, jnp.zeros_like(x) if fill is None else jnp.full_like(x, fill))


def filled(x: Array, axes: Sequence[TimeAxis], fill: Any = None) -> Array:
    """The bare array `x`, with zeros or `fill` in the padding of `axes`."""
    is_numeric = jnp.issubdtype(x.dtype, jnp.number) or x.dtype == np.bool_
    return _filled(x, fill, *_parts(axes)) if axes and is_numeric else x
