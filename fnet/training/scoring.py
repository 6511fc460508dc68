"""Calling a loss or a metric, so that padding and whatever else does not count stays out of it."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..core.module import as_inputs
from ..layers import _inputs
from ..sequences.following import Following
from ..sequences.inputs import Stepped, from_padded, values_of
from ..sequences.padded import Padded, is_padded
from ..sequences.steps import Steps

Metric = Callable[..., Any]

LENGTHS = ("output_lengths", "target_lengths")
ADVICE = f"A function that has the keywords {' and '.join(LENGTHS)} is given them, and sees to the padding itself"


def total(name: str, metric: Metric, outputs: Any, y: Any, weight: Array | None, rows: int) -> Array:
    """The pair of the metric's weighted sum over a batch of `rows`, and the sum of the weights.

    The sequences among `outputs` are `Stepped`. `weight` covers the values' leading axes.
    """
    outputs, y = jax.tree.map(_prepared, outputs), from_padded(as_inputs(y), "the target")
    labels = values_of(y)
    if weight is not None:  # targets that do not count may hold anything, such as -100 or NaN
        outputs = jax.tree.map(lambda output: _guarded(weight, output), outputs)
        y = jax.tree.map(lambda target: _where_counted(weight, target), y)
    if isinstance(outputs, Stepped) and getattr(y, "shape", None) == outputs.values.shape:
        y = Stepped(y, outputs.steps)  # the one target of the one output, even if the loss sums them apart
    call = _caller(name, metric, y is not None)
    if keywords := _lengths(metric, outputs, y):
        scored = call(*jax.tree.map(_cleared, (outputs, y)), **keywords)
    elif any(isinstance(leaf, Stepped) for leaf in jax.tree.leaves((outputs, y))):
        scored = Following(lambda _: (call, None), (outputs, y), f"the {name}", ADVICE, is_model=False).run()[0]
    else:
        scored = call(outputs, y)
    values = _inputs.widen(jnp.asarray(values_of(scored)))
    _check_shape(name, values.shape, [leaf.shape for leaf in jax.tree.leaves(values_of((outputs, y)))], weight, rows)
    counted = jnp.ones_like(values) if values.ndim else jnp.full_like(values, rows)
    if isinstance(scored, Stepped):
        if scored.problem or scored.steps is None:
            raise ValueError(f"{name} gave {scored.problem}. {ADVICE}")
        counted = scored.steps.clear(counted)
    ignored = _parameters(metric).get("ignore_index")
    if ignored and isinstance(ignored.default, int | np.integer) and getattr(labels, "shape", None) == values.shape:
        counted *= (labels != ignored.default).astype(counted.dtype)
    if weight is not None:
        counted *= _inputs.trailing(weight, values.ndim).astype(values.dtype)
    return jnp.stack([(jnp.where(counted != 0, values, 0) * counted).sum(), counted.sum()])


def on_host(name: str, metric: Metric, outputs: Any, y: Any, weight: np.ndarray | None) -> float:
    """The metric of a whole data set's outputs and targets: NumPy arrays, or `Padded` ones.

    Where a sequence is scored step by step, the metric gets the real steps alone, end to end.
    """
    keywords = _lengths(metric, outputs, y)
    if keywords:
        outputs, y = values_of((outputs, y))
    elif is_padded(outputs) and _has_same_steps(outputs, y):
        real = np.arange(outputs.values.shape[1]) < outputs.lengths[:, None]
        if weight is not None:
            weight = np.broadcast_to(_inputs.trailing(weight, 2), real.shape)  # type: ignore[arg-type]
            weight = weight[real := real & (weight != 0)]
        outputs, y = outputs.values[real], None if y is None else values_of(y)[real]
    values = np.asarray(_caller(name, metric, y is not None)(outputs, y, **keywords), np.float64)
    if weight is None or (weight == weight.flat[0]).all():
        return float(values.mean())
    if values.shape[: weight.ndim] != weight.shape:
        raise ValueError(f"{name} gave shape {values.shape}, which the data's weights of {weight.shape} cannot weigh")
    return float(np.average(values, weights=np.broadcast_to(_inputs.trailing(weight, values.ndim), values.shape)))  # type: ignore[arg-type]


def _has_same_steps(outputs: Padded, y: Any) -> bool:
    if y is None or getattr(values_of(y), "shape", ())[:2] != outputs.values.shape[:2]:
        return y is None
    return not is_padded(y) or np.array_equal(y.lengths, outputs.lengths)


def needs_concrete_values(error: BaseException | None) -> bool:
    """Whether a function failed because it works on NumPy arrays, and was given traced ones."""
    kinds = jax.errors.JAXTypeError, jax.errors.JAXIndexError
    return error is not None and (isinstance(error, kinds) or needs_concrete_values(error.__context__))


def _parameters(metric: Metric) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(metric).parameters
    except ValueError:  # a compiled function may have no signature
        return {}


def _caller(name: str, metric: Metric, has_targets: bool) -> Metric:
    """Without targets, a metric gets None for them if it needs a second argument."""
    if has_targets:
        return metric
    needed = [p for p in _parameters(metric).values() if p.kind <= p.POSITIONAL_OR_KEYWORD and p.default is p.empty]

    def call(outputs: Any, y: None, **keywords: Any) -> Any:
        if len([parameter for parameter in needed if parameter.name not in LENGTHS]) < 2:
            return metric(outputs, **keywords)
        try:
            return metric(outputs, None, **keywords)
        except (TypeError, ValueError, AttributeError) as error:
            raise ValueError(f"{name} fails without targets, so data needs to be (x, y): {error}") from error

    return call


def _lengths(metric: Metric, outputs: Any, y: Any) -> dict[str, Any]:
    """The keywords that the metric has. Each is shaped like its side, with None for an array that has no lengths."""

    def of(leaf: Any) -> Any:
        return leaf.lengths if is_padded(leaf) else leaf.steps.lengths if getattr(leaf, "steps", None) else None

    sides = dict(zip(LENGTHS, (outputs, y)))
    return {name: jax.tree.map(of, sides[name], is_leaf=is_padded) for name in LENGTHS if name in _parameters(metric)}


def _prepared(output: Any) -> Any:
    """At least float32, and with its lengths alone: a loss may well sum over all the sequences of a row."""
    if not isinstance(output, Stepped):
        return _inputs.widen(output) if _inputs.is_float(output) else output
    steps = Steps(output.steps.lengths) if output.steps and output.steps.lengths is not None else None
    values = _prepared(output.values)
    return Stepped(values, steps, problem=output.problem) if steps or output.problem else values


def _cleared(leaf: Any) -> Any:
    return leaf.steps.clear(leaf.values) if isinstance(leaf, Stepped) and leaf.steps else values_of(leaf)


def _where_counted(weight: Array, value: Any) -> Any:
    if isinstance(value, Stepped):
        steps = Steps(_where_counted(weight, value.steps.lengths))  # type: ignore[union-attr]
        return replace(value, values=_where_counted(weight, value.values), steps=steps)
    if value.shape[: weight.ndim] != weight.shape:
        return value
    return jnp.where(_inputs.trailing(weight, value.ndim) != 0, value, jnp.zeros((), value.dtype))


def _guarded(weight: Array, output: Any) -> Any:
    if isinstance(output, Stepped):
        return replace(output, values=_guarded(weight, output.values))
    is_covered = _inputs.is_float(output) and output.shape[: weight.ndim] == weight.shape
    return _finite_gradient(output, _inputs.trailing(weight, output.ndim) == 0) if is_covered else output


@jax.custom_vjp
def _finite_gradient(x: Array, where: Array) -> Array:
    """`x`, whose gradient is 0 `where` it would not be finite: there, a weight of 0 has met an infinite slope."""
    return x


_finite_gradient.defvjp(
    lambda x, where: (x, where), lambda where, dx: (jnp.where(where & ~jnp.isfinite(dx), 0, dx), None)
)


def _check_shape(name: str, shape: tuple[int, ...], given: list[tuple[int, ...]], weight: Any, rows: int) -> None:
    got = f"{name} gave shape {shape} for outputs and targets of shapes {given}"
    if shape and shape[0] not in (rows, *(each[0] for each in given[-1:] if each)):
        raise ValueError(f"{got}, but must give one value for each example or step, or one for the batch")
    if math.prod(shape) > max(rows, *map(math.prod, given)):
        raise ValueError(f"{got}, so it broadcast one against the other; give them the same shape")
    if weight is not None and shape[: weight.ndim] != weight.shape:
        raise ValueError(f"{got}, whose leading axes do not match the weight's {weight.shape}")
