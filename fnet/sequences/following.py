"""Running a function, a model's or a loss's, with the time axes of its inputs followed."""

import functools
import weakref
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..layers import _inputs
from . import calls, queries
from .follower import Follower
from .inputs import Stepped
from .steps import Steps
from .tags import PLAIN, Tag, TimeAxis, Timeline
from .widths import Log, Widths

Start = Callable[[Follower], tuple[Callable[..., Any], Any]]
"""Makes ready for one run: gives `f(*inputs)`, and anything that the caller wants back from the run that counts."""

WIDER_BY = (37, 41, 43, 47, 53)
"""Primes, so that two widths that were rounded differently do not stay equal."""

_MEMORY: weakref.WeakKeyDictionary[Any, dict[Any, Log]] = weakref.WeakKeyDictionary()
"""What runs at another width showed, by model and then by shapes, so that calls without `jit` need not repeat them."""
REMEMBERED_SHAPES = 256


class Following:
    """One call of a function whose inputs hold `Stepped` leaves. Its sequences come back as `Stepped` too.

    A plain input that starts with the same (N, T) as a sequence may be one as well, such as a reward or a target, or
    may not. It is taken for one, and if the function never lines the two up step by step, the run is made again.

    Args:
        name: what errors call the function.
        is_model: a model's inputs must agree in length where they are lined up. A loss takes the steps that all have.
        owner: with `mode` and the inputs' shapes, it decides the function.
    """

    def __init__(
        self, start: Start, inputs: Any, name: str, advice: str, is_model: bool, owner: Any = None, mode: Any = None
    ) -> None:
        self._start, self._name, self._advice, self._is_model = start, name, advice, is_model
        self._owner, self._mode = owner, mode
        self._leaves, self._structure = jax.tree.flatten(inputs)
        self._sequences = {i: leaf for i, leaf in enumerate(self._leaves) if isinstance(leaf, Stepped) and leaf.steps}

    @functools.cached_property
    def _memory(self) -> Log:
        if self._owner is None:
            return {}
        types = [
            (jnp.shape(x.values), x.steps and tuple(p is None for p in x.steps))
            if isinstance(x, Stepped)
            else getattr(x, "shape", None)
            for x in self._leaves
        ]
        by_shapes = _MEMORY.setdefault(self._owner, {})
        if len(by_shapes) >= REMEMBERED_SHAPES:
            by_shapes.clear()
        return by_shapes.setdefault((self._mode, self._structure, tuple(types)), {})

    def run(self) -> tuple[Any, Any, Follower]:
        """The outputs, what `start` gave with the function, and the follower."""
        presumed = {
            index: alike[0]
            for index, leaf in enumerate(self._leaves)
            if isinstance(leaf, jax.Array) and leaf.ndim > 1
            if (alike := [i for i, sequence in self._sequences.items() if sequence.values.shape[:2] == leaf.shape[:2]])
        }
        presumed = self._memory.get("presumed", presumed) if presumed else presumed
        while True:
            follower = Follower(self._widths(presumed), self._name, self._origins(presumed) if self._is_model else {})
            try:
                outputs, extra = self._once(follower, self._leaves, presumed)
                error = None
            except ValueError as raised:
                error = raised
            confirmed = self._confirmed(follower, presumed)
            if confirmed == presumed:
                break
            presumed = confirmed
            if error is None:
                self._memory["presumed"] = presumed
        if error is not None:
            raise error
        self._check_shared(follower)
        return _spoiled(outputs, follower.checked), extra, follower

    def _widths(self, presumed: dict[int, int]) -> Widths:
        key = tuple(presumed.items())
        return Widths(functools.partial(self._rerun, presumed), lambda: self._memory.setdefault(key, {}))

    def _origins(self, presumed: dict[int, int]) -> dict[int, int]:
        firsts: dict[int, int] = {}
        origins = {i: firsts.setdefault(id(leaf.steps), i) for i, leaf in self._sequences.items()}
        return origins | {index: origins[model] for index, model in presumed.items()}

    def _once(self, follower: Follower, leaves: list[Any], presumed: dict[int, int]) -> tuple[Any, Any]:
        inputs = []
        for index, leaf in enumerate(leaves):
            if index in presumed:
                leaf = replace(leaves[presumed[index]], values=leaf, problem=None)
            inputs.append(_entering(follower, leaf, index) if isinstance(leaf, Stepped) else leaf)
        f, extra = self._start(follower)
        with follower.trace.opened():
            y = calls.in_frame(
                follower, "root", self._name, lambda x: f(*x), jax.tree.unflatten(self._structure, inputs), {}
            )
        return jax.tree.map(lambda leaf: self._leaving(follower, leaf), y), extra

    def _leaving(self, follower: Follower, y: Any) -> Any:
        if (doubts := follower.tag_of(y).doubts) and not follower.widths.is_recording:
            raise queries.refusal(doubts[0], self._advice)
        return exported(follower, y)

    def _confirmed(self, follower: Follower, presumed: dict[int, int]) -> dict[int, int]:
        confirmed = {}
        for index, model in presumed.items():
            shape = self._leaves[index].shape[:2]
            partners = sorted(_lined_up(follower, index) & self._sequences.keys())
            if partners := [i for i in partners if self._sequences[i].values.shape[:2] == shape]:
                confirmed[index] = model if model in partners else partners[0]
        return confirmed

    def _check_shared(self, follower: Follower) -> None:
        shared = {index for index, leaf in self._sequences.items() if leaf.is_shared}
        if any({a, b} <= shared and b not in _lined_up(follower, a) for a, b in follower.reached if a != b):
            raise ValueError(
                "the model: lengths= and cont= describe all of its sequences alike, but it reads one of them into "
                "another without lining their steps up, as an encoder-decoder does; make each a fnet.Padded, with its "
                "own lengths"
            )

    def _rerun(self, presumed: dict[int, int]) -> Log | None:
        """Traces the function at the first other widths that it accepts."""
        origins = self._origins(presumed)
        for widths in _other_widths({i: self._sequences[i].values.shape[1] for i in sorted(set(origins.values()))}):
            recorder = Widths()

            def run(widths: dict[int, int] = widths, recorder: Widths = recorder) -> None:
                leaves = [
                    _resized(leaf, widths[origins[i]]) if i in origins else leaf for i, leaf in enumerate(self._leaves)
                ]
                self._once(Follower(recorder, self._name, {}), leaves, presumed)

            try:
                jax.eval_shape(run)
            except Exception:  # a table's size, a stride or a written-out shape rules these widths out
                continue
            return recorder.log
        return None


def _other_widths(widths: dict[int, int]) -> Iterator[dict[int, int]]:
    if len(widths) > 1:
        yield {i: width + WIDER_BY[n % len(WIDER_BY)] for n, (i, width) in enumerate(widths.items())}
    for change in (lambda n: n + WIDER_BY[0], lambda n: 2 * n, lambda n: n // 2, lambda n: n - 1):
        if widths and all(change(width) not in (0, -1, width) for width in widths.values()):
            yield {i: change(width) for i, width in widths.items()}


def _resized(leaf: Any, width: int) -> Any:
    if not isinstance(leaf, Stepped):
        return jnp.zeros((leaf.shape[0], width, *leaf.shape[2:]), leaf.dtype)
    lengths, cont = leaf.steps or Steps()
    steps = Steps(None if lengths is None else jnp.zeros_like(lengths), None if cont is None else _resized(cont, width))
    return replace(leaf, values=_resized(leaf.values, width), steps=steps)


def _lined_up(follower: Follower, index: int) -> set[int]:
    """The inputs whose steps met those of this one, directly or through others."""
    found, before = {index}, 0
    while len(found) > before:
        before = len(found)
        found = found.union(*(inputs for inputs in follower.joined if inputs & found))
    return found


def _entering(follower: Follower, leaf: Stepped, index: int) -> Any:
    tag = Tag(sources=frozenset([index]))
    if leaf.problem:
        tag = tag._replace(doubts=(follower.doubt(leaf.problem),))
    if leaf.steps is not None:
        timeline = follower.timeline(leaf.steps, leaf.values.shape[0], leaf.values.shape[1], tag.sources, leaf.streamed)
        follower.checked.append(timeline)
        tag = tag._replace(axes=(TimeAxis.standard(timeline),))
    return follower.tagged(leaf.values, tag)


def exported(follower: Follower, y: Any) -> Any:
    """A followed array as a bare one with zeros in its padding, or as a `Stepped` if it has steps."""
    tag = follower.unfolded(y)
    if tag == PLAIN:
        return follower.bare(y)
    values, axes = follower.cleared(y), [axis for axis in tag.axes if axis.time]
    for _, time, rows in axes:
        if time and not time.is_outermost(y.shape) and not (rows and rows.axis == time.axis):
            raise ValueError(
                f"an output of shape {y.shape} has steps and padding in turn along axis {time.axis}; transpose time to "
                "the front before a reshape"
            )
    axis = queries.on_axis_1(tag, y.shape)
    steps = axis and queries.steps_of(follower, axis, y.shape[0])
    is_standard = len(axes) == bool(axis) or not any(axis.timeline.steps.lengths is not None for axis in axes)
    problem = None if is_standard else f"an output of shape {y.shape} whose steps are not along axis 1 alone"
    return (
        Stepped(values, steps, bool(axis and axis.timeline.streamed), problem=problem) if steps or problem else values
    )


def _spoiled(outputs: Any, timelines: list[Timeline]) -> Any:
    """With NaN in the rows whose traced length is out of range. An output that has no rows is NaN throughout."""
    lengths = {id(t.steps.lengths): t for t in timelines if isinstance(t.steps.lengths, jax.core.Tracer)}
    for timeline in lengths.values():

        def spoil(y: Any, timeline: Timeline = timeline) -> Any:
            if isinstance(y, Stepped):
                return replace(y, values=spoil(y.values))
            if not isinstance(y, jax.Array) or not _inputs.is_float(y):
                return y
            factor = _inputs.nan_outside(timeline.lengths, timeline.width + 1, y.dtype)
            return y * (_inputs.trailing(factor, y.ndim) if y.shape[:1] == factor.shape else factor.prod())

        outputs = jax.tree.map(spoil, outputs)
    return outputs
