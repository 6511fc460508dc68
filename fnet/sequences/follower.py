"""`Follower`: the tags of one run through a model, and what each operation does to them."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..graph import programs
from ..graph.tracing import Operation, Tagged, TaggingTrace
from ..layers import _inputs
from . import indexing, rules
from .steps import Steps
from .tags import PLAIN, STEPS, STREAMING, Doubt, Frame, Tag, TimeAxis, Timeline, filled
from .widths import Widths

KEEP_ZEROS = frozenset(["reshape", "transpose", "squeeze", "broadcast_in_dim", "slice", "split", "stage", "copy"])
SINGULAR = frozenset(["div", "pow", "integer_pow", "rem", "atan2", "log", "log1p", "sqrt", "rsqrt"])
"""Operations whose value or derivative may be infinite on zeros."""
AVERAGES = ("_mean", "_var")
"""The names under which `jnp.mean` and `jnp.var` are jitted."""


class Follower:
    """Every operand has zeros in its padding when it is used, so no NaN there reaches a value or a gradient.

    Attributes:
        origins: for each input, the first one that was given the same steps. Empty if rows may differ in length where
            two timelines meet.
        joined: sets of inputs whose steps were lined up with one another.
        reached: pairs of inputs, of which the first went into a sequence that has the steps of the second.
        checked: the timelines whose lengths may be out of range, because they are traced.
        has_used_steps: whether lengths or cont made a difference.
        average: while a mean or variance is computed, how many real and padded values its last sum had.
    """

    def __init__(self, widths: Widths, name: str, origins: dict[int, int]) -> None:
        self.widths, self.origins = widths, origins
        self.trace = TaggingTrace(self)
        self.frames = [Frame((), name)]
        self.timelines: list[Timeline] = []
        self.joined: list[frozenset[int]] = []
        self.reached: set[tuple[int, int]] = set()
        self.checked: list[Timeline] = []
        self.has_used_steps = False
        self.average: list[Any] | None = None
        self._joins: dict[tuple[Timeline, Timeline], Timeline] = {}

    @property
    def frame(self) -> Frame:
        return self.frames[-1]

    # Tags

    def owns(self, x: Any) -> bool:
        return isinstance(x, Tagged) and x._trace.tagger is self

    def tag_of(self, x: Any) -> Tag:
        if self.owns(x) and not self.frame.is_sealed:
            return x.tag
        return self.frame.bare.get(id(x), (None, PLAIN))[1]

    def tagged(self, value: Any, tag: Tag) -> Any:
        if tag.is_latest and (timelines := [axis.timeline for axis in tag.axes if axis.time]):
            doubts = self.doubts_of_mixing("a last step or state that is put back into a sequence", timelines)
            tag = tag._replace(is_latest=False, doubts=tag.doubts + doubts)
        for axis in tag.axes:
            self.reached.update((source, i) for source in tag.sources for i in axis.timeline.inputs)
        return value if tag == PLAIN else Tagged(self.trace, value, tag)

    def unfolded(self, x: Any) -> Tag:
        """The tag of `x`, in which steps that a reshape has joined with later axes count as that many more steps."""
        tag = self.tag_of(x)
        if all(axis.time is None or axis.time.stride == 1 for axis in tag.axes):
            return tag
        axes = list(tag.axes)
        for index, (timeline, time, rows) in enumerate(axes):
            if time and time.axis not in (0, rows and rows.axis) and time.is_outermost(x.shape):
                with self.trace.paused():
                    axes[index] = axes[index].moved_to(indexing.stretched(self, timeline, time.stride, 0), time.axis)
        tag = tag._replace(axes=tuple(axes))
        if self.owns(x) and x._trace is self.trace:
            x.tag = tag
        return tag

    def bare(self, x: Any) -> Any:
        return x.value if self.owns(x) else x

    def cleared(self, x: Any) -> Any:
        """The bare value, with zeros in its padding unless it is masked by hand."""
        tag = self.tag_of(x)
        if tag.zeroed or tag.by_hand or not tag.padded_axes:
            return self.bare(x)
        with self.trace.paused():
            value = filled(self.bare(x), tag.padded_axes)
        if self.owns(x) and x._trace is self.trace:
            x.value, x.tag = value, tag._replace(zeroed=True)
        return value

    def concrete(self, x: Tagged) -> Any:
        with x._trace.paused():
            return x.value if x.tag.zeroed or x.tag.by_hand else filled(x.value, x.tag.padded_axes)

    def doubt(self, cause: str, *excuses: str) -> Doubt:
        return Doubt(cause, self.frame, excuses)

    def doubts_of_mixing(self, cause: str, timelines: Sequence[Timeline]) -> tuple[Doubt, ...]:
        """For an operation that is right on one whole sequence a row."""
        doubts = []
        if any(timeline.steps.cont is not None for timeline in timelines):
            doubts.append(self.doubt(f"{cause}, which would mix the sequences that cont separates", STEPS))
        if any(timeline.streamed for timeline in timelines):
            doubts.append(self.doubt(f"{cause}, which cannot stream", STREAMING))
        return tuple(doubts)

    # Timelines

    def timeline(self, steps: Steps, rows: int, width: int, inputs: frozenset[int], streamed: bool) -> Timeline:
        timeline = Timeline(steps, rows, width, inputs, streamed, self.frame.site("timeline"))
        if self.widths.is_recording:
            self.widths.other(timeline.site, width)
        self.timelines.append(timeline)
        return timeline

    def derived(self, parents: Sequence[Timeline], steps: Steps, width: int, rows: int | None = None) -> Timeline:
        inputs = frozenset[int]().union(*(parent.inputs for parent in parents))
        rows = parents[0].rows if rows is None else rows
        timeline = self.timeline(steps, rows, width, inputs, any(parent.streamed for parent in parents))
        timeline.regrouping = parents[0].regrouping if parents else None
        return timeline

    def join(self, a: Timeline, b: Timeline) -> Timeline:
        """The timeline of two sequences that are combined step by step. A step is real where both are."""
        if a is b:
            return a
        if (a, b) not in self._joins:
            self.joined.append(a.inputs | b.inputs)
            lengths = _either(jnp.minimum, a.steps.lengths, b.steps.lengths)
            first, second = ({self.origins[i] for i in t.inputs if i in self.origins} for t in (a, b))
            are_strangers = (first and second and not first & second) or a.regrouping != b.regrouping
            must_agree = are_strangers and all(t.steps.lengths is not None for t in (a, b))
            if must_agree:
                lengths = _agreeing(a.lengths, b.lengths)
            steps = Steps(lengths, _either(jnp.logical_and, a.steps.cont, b.steps.cont))
            self._joins[a, b] = self.derived((a, b), steps, a.width)
            self.checked += [self._joins[a, b]] if must_agree else []
        return self._joins[a, b]

    def merged(self, found: Sequence[TimeAxis]) -> tuple[TimeAxis, ...]:
        """One axis for each place."""
        by_place: dict[Any, TimeAxis] = {}
        for axis in [axis for axis in found if axis.time is not None] or found:
            key = axis.time, axis.timeline.rows != 1 and axis.rows
            first = by_place.setdefault(key, axis)
            by_place[key] = first._replace(timeline=self.join(first.timeline, axis.timeline))
        return tuple(by_place.values())

    @contextlib.contextmanager
    def retraced(self) -> Iterator[None]:
        """Follows on inside a transformation, whose trace is current."""
        outer, self.trace = self.trace, TaggingTrace(self)
        try:
            with self.trace.opened():
                yield
        finally:
            self.trace = outer

    # Operations

    def index(self, x: Tagged, index: Any) -> Any:
        return indexing.along_time(self, x, index)

    def apply(self, operation: Operation) -> list[Any]:
        tags = list(map(self.tag_of if operation.name == "reshape" else self.unfolded, operation.operands))
        program = programs.body(operation.name, operation.params, operation.shapes)
        common = self._inherited(operation, tags)
        if self.average and operation.name == "div" and np.ndim(operation.operands[1]) == 0:
            operation = rules.by_real_count(self, operation)
        passing, stuck = rules.route(operation, tags)
        timelines = [axis.timeline for _, axis, _, _ in stuck]
        if stuck and not common.by_hand and program is not None and self._may_enter(operation, timelines):
            return self._enter(operation, program)
        if stuck:
            self.has_used_steps = True
            return self._mixing(operation, common, passing, stuck)
        if not common.by_hand and self._is_singular_in_weights(operation, tags, program):
            if operation.name == "jit":
                return self._enter(operation, program)
            operation = rules.with_padded_weights(self, operation, passing[0])
        if program is not None and not common.by_hand:
            common = self.unless_constant(common, "literals", programs.float_literals(program))
        if common.unsure and not common.by_hand and not any(tag.axes for tag in tags):
            common = self.unless_constant(common, "extent", rules.mixed_sizes(operation, tags, program))
        keeps_zeros = operation.name in KEEP_ZEROS
        results = operation.run(*map(self.bare if keeps_zeros else self.cleared, operation.operands))
        return self._results(operation, results, common._replace(zeroed=keeps_zeros and tags[0].zeroed), passing)

    def unless_constant(self, tag: Tag, kind: str, numbers: Sequence[Any]) -> Tag:
        """`tag`, with a doubt if any of the numbers comes from a padded width."""
        is_padded = any(t.steps.lengths is not None and t.width != 1 for t in self.timelines)
        if not numbers or not is_padded or self.frame.duties or self.average is not None:
            return tag
        if self.widths.is_constant(self.frame.site(kind), numbers):
            return tag
        cause = "a number that comes from the padded width, x.shape[1], and not from each row's length"
        return tag._replace(doubts=(*tag.doubts, self.doubt(cause, STEPS, STREAMING)))

    def _inherited(self, operation: Operation, tags: list[Tag]) -> Tag:
        by_hand = sum(tag.by_hand for tag in tags)
        # Meeting the steps that it asked for is how a module makes good what it did to the padding.
        doubts = [d for tag in tags for d in tag.doubts if by_hand == tag.by_hand or d.frame is not self.frame]
        common = Tag(
            by_hand=by_hand > 0,
            unsure=any(tag.unsure for tag in tags),
            is_latest=any(tag.is_latest for tag in tags),
            sources=frozenset[int]().union(*(tag.sources for tag in tags)),
            doubts=tuple(dict.fromkeys(doubts)),
        )
        numbers = [operand for operand in operation.operands if not isinstance(operand, jax.Array)]
        return common if by_hand else self.unless_constant(common, operation.params.get("name", "number"), numbers)

    def _results(self, operation: Operation, results: list[Any], common: Tag, found: list[list[TimeAxis]]) -> list[Any]:
        tags = [
            common._replace(axes=self.merged(own), unsure=False)
            if (own := found[index % len(found)])
            else common._replace(zeroed=False, unsure=common.unsure or np.shape(result) not in operation.shapes)
            for index, result in enumerate(results)
        ]
        return list(map(self.tagged, results, tags))

    def _is_singular_in_weights(self, operation: Operation, tags: list[Tag], program: Any) -> bool:
        """Whether the padding could put 0 · inf into the gradient of an operand that has no padding to clear."""
        is_call = operation.name == "jit" and program is operation.params["jaxpr"]  # and so no kernel
        names = programs.primitive_names(program) if is_call else {operation.name}
        return (
            bool(names & SINGULAR)
            and any(tag.padded_axes for tag in tags)
            and any(rules.is_weight(operand, tag) for operand, tag in zip(operation.operands, tags))
        )

    def _may_enter(self, operation: Operation, timelines: list[Timeline]) -> bool:
        if programs.definition(operation.name, operation.params, operation.shapes) is None:
            return not programs.has_users_derivative(operation.name, operation.params)
        # A kernel's plain definition is slower, and can only help with lengths that nobody else looks after.
        return STEPS not in self.frame.duties and any(timeline.steps.lengths is not None for timeline in timelines)

    def _enter(self, operation: Operation, program: Any) -> list[Any]:
        """Follows a call one operation at a time."""
        outer, operands = self.average, list(operation.operands)
        if operation.params.get("name") in AVERAGES:
            masks = [index for index, x in enumerate(operands) if index and jnp.result_type(x) == np.bool_]
            self.average = None if masks else []
            for index in masks:
                operands[index] = self._covering(operands[index], operands[0])
        try:
            with self.trace.resumed():
                return programs.as_function(program)(*operands)
        finally:
            self.average = outer

    def _covering(self, where: Any, x: Any) -> Any:
        """The `where` of an average of `x`, whose sum is the count and so must leave out the padding too."""
        tag, axes = self.tag_of(where), self.tag_of(x).axes
        places = [place for axis in axes for place in (axis.time, axis.rows) if place]
        if where.ndim == x.ndim and all(where.shape[place.axis] == x.shape[place.axis] for place in places):
            return self.tagged(self.cleared(where), tag._replace(axes=axes, zeroed=False))
        doubt = self.doubt("an average whose `where` does not cover the rows and steps", STEPS)
        return self.tagged(self.bare(where), tag._replace(doubts=(*tag.doubts, doubt)))

    def _mixing(
        self, operation: Operation, common: Tag, passing: list[list[TimeAxis]], stuck: list[rules.Stuck]
    ) -> list[Any]:
        """For an operation that mixes steps or rows."""
        cause = f"{operation.params.get('name', operation.name)} along time"
        if all(time is not None for _, _, time, _ in stuck):
            cause = f"{operation.params.get('name', operation.name)} across the rows of a sequence"
        timelines = [axis.timeline for _, axis, _, _ in stuck]
        outcome = None if common.by_hand else rules.follow(self, operation, stuck)
        if outcome is None:
            outcome = rules.Outcome(operation.run(*map(self.cleared, operation.operands)), unsure=True)
            if common.by_hand:  # only an average needs more than a mask
                is_average = operation.params.get("name") in (*AVERAGES, "_std")
                is_masked = any(np.ndim(x) for x in operation.operands[1:])
                doubts = (self.doubt("an average over the padded width"),) * (is_average and not is_masked)
            else:
                doubts = self.doubts_of_mixing(cause, timelines)
                doubts += (self.doubt(cause, STEPS),) * any(t.steps.lengths is not None for t in timelines)
        else:
            doubts = outcome.doubts + (() if outcome.is_local else self.doubts_of_mixing(cause, timelines))
        common = common._replace(doubts=common.doubts + doubts, unsure=outcome.unsure)
        common = self.unless_constant(common, operation.name, outcome.constants)
        results = []
        for index, value in enumerate(outcome.values):
            found = passing[index % len(passing)] + outcome.axes[index % len(outcome.axes)]
            tag = common._replace(axes=self.merged(found), unsure=common.unsure and not found)
            results.append(self.tagged(value, tag._replace(doubts=tag.doubts + outcome.doubts_of.get(index, ()))))
        return results


def _either(combine: Callable[..., Any], a: Any, b: Any) -> Any:
    return b if a is None or a is b else a if b is None else combine(a, b)


def _agreeing(a: jax.Array, b: jax.Array) -> jax.Array:
    """The common lengths of two unrelated sequences. Where traced ones differ, they are out of range."""
    first, second = _inputs.concrete(a), _inputs.concrete(b)
    if first is not None and second is not None and (rows := np.flatnonzero(first != second)).size:
        raise ValueError(
            f"two sequences are combined step by step, but in row {rows[0]} they have {first[rows[0]]} and "
            f"{second[rows[0]]} steps"
        )
    return jnp.where(a == b, a, -1)
