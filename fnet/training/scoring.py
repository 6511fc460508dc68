"""A loss's or a metric's weighted sum over a batch, without the padding."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from ..core.module import as_inputs
from ..layers import _inputs
from ..sequences.following import Following
from ..sequences.inputs import Stepped, from_padded, values_of
from ..sequences.steps import Steps

Metric = Callable[..., Array]

LENGTHS = ("output_lengths", "target_lengths")
ADVICE = f"A function that has the keywords {' and '.join(LENGTHS)} is given them, and sees to the padding itself"


def total(name: str, metric: Metric, outputs: Any, y: Any, weights: Sequence[Array]) -> Array:
    """The pair of the metric's weighted sum and the sum of the weights.

    The sequences among `outputs` are `Stepped`. Each of `weights` covers the values' leading axes.
    """
    outputs = jax.tree.map(_prepared, outputs)
    # Targets that do not count may hold anything, such as -100 or NaN.
    y = jax.tree.map(lambda target: _where_counted(weights, target), from_padded(as_inputs(y), "the target"))
    if asked := _keywords(metric) & set(LENGTHS):
        lengths = {keyword: _lengths(side) for keyword, side in zip(LENGTHS, (outputs, y)) if keyword in asked}
        scored = metric(*jax.tree.map(_cleared, (outputs, y)), **lengths)
    elif any(isinstance(leaf, Stepped) for leaf in jax.tree.leaves((outputs, y))):
        scored = Following(lambda _: (metric, None), (outputs, y), f"the {name}", ADVICE, is_model=False).run()[0]
    else:
        scored = metric(outputs, y)
    values = _inputs.widen(jnp.asarray(values_of(scored)))
    _check_shape(name, values.shape, [leaf.shape for leaf in jax.tree.leaves(values_of((outputs, y)))], weights)
    counted = jnp.ones_like(values)
    if isinstance(scored, Stepped):
        if scored.problem or scored.steps is None:
            raise ValueError(f"{name} gave {scored.problem}. {ADVICE}")
        counted = scored.steps.clear(counted)
    for weight in weights:
        counted *= _inputs.trailing(weight, values.ndim).astype(values.dtype)
    return jnp.stack([(_where_counted(weights, values) * counted).sum(), counted.sum()])


def _keywords(metric: Metric) -> set[str]:
    try:
        return set(inspect.signature(metric).parameters)
    except ValueError:  # a compiled function may have no signature
        return set()


def _prepared(output: Any) -> Any:
    """At least float32, and with its lengths alone: a loss may well sum over all the sequences of a row."""
    if not isinstance(output, Stepped):
        return _inputs.widen(output) if _inputs.is_float(output) else output
    has_lengths = output.steps is not None and output.steps.lengths is not None
    steps = Steps(output.steps.lengths) if has_lengths else None  # type: ignore[union-attr]
    values = _prepared(output.values)
    return Stepped(values, steps, problem=output.problem) if steps or output.problem else values


def _lengths(tree: Any) -> Any:
    """Shaped like the tree, with None for an array that has none."""
    return jax.tree.map(lambda leaf: leaf.steps.lengths if isinstance(leaf, Stepped) and leaf.steps else None, tree)


def _cleared(leaf: Any) -> Any:
    return leaf.steps.clear(leaf.values) if isinstance(leaf, Stepped) and leaf.steps else values_of(leaf)


def _where_counted(weights: Sequence[Array], value: Any) -> Any:
    if isinstance(value, Stepped):
        steps = Steps(_where_counted(weights, value.steps.lengths))  # type: ignore[union-attr]
        return replace(value, values=_where_counted(weights, value.values), steps=steps)
    for weight in weights:
        if value.shape[: weight.ndim] == weight.shape:
            value = jnp.where(_inputs.trailing(weight, value.ndim) != 0, value, jnp.zeros((), value.dtype))
    return value


def _check_shape(name: str, shape: tuple[int, ...], given: list[tuple[int, ...]], weights: Sequence[Array]) -> None:
    got = f"{name} gave shape {shape} for outputs and targets of shapes {given}"
    if shape[:1] != given[-1][:1]:
        raise ValueError(f"{got}, but must give one value for each example or step, not their mean")
    if math.prod(shape) > max(map(math.prod, given)):
        raise ValueError(f"{got}, so it broadcast one against the other; give them the same shape")
    for weight in weights:
        if shape[: weight.ndim] != weight.shape:
            raise ValueError(f"{got}, whose leading axes do not match the weight's {weight.shape}")
