"""Calling a layer while the time axis is followed."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from . import queries
from .follower import Follower
from .steps import Steps
from .tags import PLAIN, STEPS, STREAMING, Frame, Tag

Forward = Callable[..., Any]
"""`f(x, **keywords)`."""


def in_frame(follower: Follower, key: Hashable, name: str, f: Forward, x: Any, keywords: Mapping[str, Any]) -> Any:
    """Runs any layer, following each of its operations."""
    x, keywords = _handed_on(follower, x, (key, "input")), _handed_on(follower, keywords, (key, "keywords"))
    follower.frames.append(frame := Frame(key, name))
    try:
        y = f(x, **keywords)
        count = frame.counts["step"]
        if count > 1 and follower.unless_constant(PLAIN, "loop", [count]).doubts:
            doubt = follower.doubt("a Python loop over the padded width, in place of lax.scan", STEPS, STREAMING)
            y = _map_arrays(lambda leaf: _with_doubts(follower, leaf, (doubt,)), y)
        return _handed_on(follower, y, (key, "outputs"), is_leaving=True)
    finally:
        follower.frames.pop()


def _map_arrays(f: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, jax.Array):
        return f(tree)
    if isinstance(tree, dict) and not tree:
        return tree
    return jax.tree.map(lambda leaf: f(leaf) if isinstance(leaf, jax.Array) else leaf, tree)


def _with_doubts(follower: Follower, x: Any, doubts: tuple[Any, ...]) -> Any:
    tag = follower.tag_of(x)
    return follower.tagged(follower.bare(x), tag._replace(doubts=tag.doubts + doubts))


def _handed_on(follower: Follower, tree: Any, site: Hashable, is_leaving: bool = False) -> Any:
    """Each array anew, so that what the other side declares of it stays there. Masking by hand ends here."""
    count = 0

    def anew(x: Any) -> Any:
        nonlocal count
        count += 1
        tag = queries.settled(follower, x, (site, count))
        return follower.tagged(follower.bare(x), tag._replace(by_hand=False) if tag.axes or is_leaving else tag)

    return _map_arrays(anew, tree)


def sealed(
    follower: Follower, f: Forward, x: Any, keywords: Mapping[str, Any], sizes: Sequence[int], keeps_axes: bool
) -> Any:
    """Runs a built-in layer on bare arrays, which is quicker than following it, and says the same.

    Its inputs have zeros in their padding. Each output row comes from that row of `x`.

    Args:
        sizes: its options, which must not have been read from a padded width.
        keeps_axes: whether it treats each position of `x` on its own. Otherwise it declares its outputs' steps.
    """
    outer, is_current = follower.frame, follower.trace.is_current
    frame = Frame(outer.site("sealed"), outer.name, is_sealed=True)
    tags: list[Tag] = []

    def opened(leaf: Any) -> Any:
        tags.append(tag := queries.settled(follower, leaf, (frame.key, len(tags)))._replace(by_hand=False))
        is_unchanged = follower.owns(leaf) and leaf.tag == tag
        value = follower.cleared(leaf if is_unchanged else follower.tagged(follower.bare(leaf), tag))
        if frame.bare.setdefault(id(value), (value, tag))[1] != tag:  # one array in two roles
            with follower.trace.paused():
                value = value.copy()
            frame.bare[id(value)] = value, tag
        return value

    # Inside a user's own scan or cond, x stays as it is, and the whole of that is followed later.
    x = _map_arrays(opened, x) if is_current else x
    first = tags[0] if tags else PLAIN
    given, keywords = len(tags), _map_arrays(opened, keywords)
    if doubts := [doubt for tag in tags[given:] for doubt in tag.doubts]:
        raise queries.refusal(doubts[0])
    common = Tag(sources=frozenset[int]().union(*(tag.sources for tag in tags)), doubts=first.doubts)
    common = common._replace(is_latest=any(tag.is_latest for tag in tags))
    is_suspect = follower.widths.is_recording or any(size == t.width for size in sizes for t in follower.timelines)
    if first.padded_axes and sizes and is_suspect and not follower.widths.is_constant((frame.key, "sizes"), sizes):
        common = common._replace(doubts=(follower.doubt("a size that was read from the padded width", STEPS),))
    follower.frames.append(frame)
    try:
        if not is_current:
            return f(x, **keywords)
        with follower.trace.paused():
            y = f(x, **keywords)
    finally:
        follower.frames.pop()

    def closed(leaf: Any) -> Any:
        if keeps_axes:
            return follower.tagged(leaf, common._replace(axes=first.axes, unsure=first.unsure))
        declared = [axis for axis in frame.bare.get(id(leaf), (None, PLAIN))[1].axes if not queries.is_folded(axis)]
        folded = [axis for axis in first.axes if queries.is_folded(axis) and (axis.time or not declared)]
        is_latest = not declared and any(axis.timeline.is_in_pieces for axis in first.axes if axis not in folded)
        return follower.tagged(
            leaf, common._replace(axes=(*folded, *declared), is_latest=common.is_latest or is_latest)
        )

    return _map_arrays(closed, y)


def acts_along_time(follower: Follower, x: Any) -> bool:
    """Whether the last axis of `x` holds steps or rows."""
    places = [place for axis in follower.tag_of(x).axes for place in (axis.time, axis.rows)]
    return any(place and place.axis == np.ndim(x) - 1 for place in places)


def transformed(follower: Follower, transform: Callable[..., Any], f: Callable[..., Any], x: Any) -> Any:
    """`transform(f)(x)`, such as `jax.checkpoint`. `f(follow)` gives `(follow(run), aux)`, where `run(x)` is y."""
    leaves, structure = jax.tree.flatten(x)
    tags, known = list(map(follower.tag_of, leaves)), len(follower.timelines)
    results: list[Tag] = []

    def pure(x: Any) -> Any:
        values = jax.tree.leaves(x)
        if list(map(np.shape, values)) != list(map(np.shape, leaves)):
            raise ValueError("inline: with lengths, cont or a stream, a transform must leave the shapes of x alone")

        def follow(run: Callable[[Any], Any]) -> Any:
            with follower.retraced():
                y = run(jax.tree.unflatten(structure, map(follower.tagged, values, tags)))
                results[:] = map(follower.tag_of, jax.tree.leaves(y))
                return jax.tree.map(follower.bare, y)

        result, steps = f(follow), [timeline.steps for timeline in follower.timelines[known:]]
        for timeline in follower.timelines[known:]:  # their arrays must leave the transformation as its results
            timeline.steps = Steps()
        return result, steps

    with follower.trace.paused():
        (y, aux), steps = transform(pure)(jax.tree.map(follower.bare, x))
    for timeline, outside in zip(follower.timelines[known:], steps, strict=True):
        timeline.steps = outside
    return jax.tree.unflatten(jax.tree.structure(y), map(follower.tagged, jax.tree.leaves(y), results)), aux
