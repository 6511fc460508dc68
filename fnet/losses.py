"""Losses and metrics. Each gives one value for each example or step, in at least float32."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from .layers import _inputs
from .layers.kernels import ctc as alignments
from .layers.kernels.likelihood import negative_log_likelihood
from .sequences.padded import with_lengths

__all__ = ["accuracy", "binary_accuracy", "binary_cross_entropy", "cross_entropy", "ctc", "squared_error"]


def cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-log softmax(logits)[label]`, in nats, for `logits` (..., classes).

    `labels` are integers (...), or probabilities (..., classes). A label out of range raises, or gives NaN
    under `jit`.
    """
    logits = _inputs.floating("cross_entropy", logits, "logits")
    if (given := _inputs.array(labels)).shape == logits.shape and _inputs.is_float(given):
        return _soft_cross_entropy(logits, given)
    return _cross_entropy(logits, _classes("cross_entropy", logits, labels))


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """The cross entropy of `sigmoid(logits)` against `labels` of the same shape, from 0 to 1."""
    logits, labels, spoil = _binary("binary_cross_entropy", logits, labels)
    return (
        jnp.where(labels == 0, 0, labels * jax.nn.softplus(-logits))
        + jnp.where(labels == 1, 0, (1 - labels) * jax.nn.softplus(logits))
    ) * spoil


def squared_error(predictions: ArrayLike, targets: ArrayLike) -> Array:
    """`(predictions - targets)²` for each element. The shapes must be equal."""
    return jnp.square(jnp.subtract(*_alike("squared_error", predictions, targets)))


def ctc(
    logits: Any,
    labels: Any,
    *,
    output_lengths: ArrayLike | None = None,
    target_lengths: ArrayLike | None = None,
    blank: int = 0,
) -> Array:
    """Connectionist temporal classification (Graves et al., 2006): `-log Σ p(path)` over the paths that spell a row.

    A path has one class a step. It spells what is left once its repeats are merged and its blanks dropped.

    Args:
        logits: (N, T, classes), or a `Padded`.
        labels: integers (N, L), or a `Padded`. None is the blank.
        output_lengths: (N,), of `logits`; by default T. `fit` gives those that the model's strides leave.
        target_lengths: (N,), of `labels`; by default L.
        blank: the class that stands for no label.

    Returns:
        (N,), as PyTorch's `ctc_loss` with `reduction="none"`. A row with too few steps for its labels gives infinity,
        and no gradient.

    >>> round(float(ctc(jnp.zeros((1, 2, 2)), [[1]])[0]), 4)  # three of the four paths spell it
    0.2877
    """
    logits, output_lengths = with_lengths("ctc", "logits", logits, output_lengths, ("N", "T", "classes"))
    labels, target_lengths = with_lengths("ctc", "labels", labels, target_lengths, (len(logits), "L"))
    classes = _inputs.floating("ctc", logits, "logits").shape[-1]
    blank, real = _inputs.blank("ctc", blank, classes), _inputs.real_steps(target_lengths, labels.shape[1])
    labels = _inputs.indices("ctc", "label", jnp.where(real, labels, 0), classes, f"there are {classes} classes")
    if (blanks := _inputs.concrete(real & (labels == blank))) is not None and blanks.any():
        raise ValueError(
            f"ctc: row {blanks.any(1).argmax()} has the blank, {blank}, among its labels; if that is padding, give "
            "the labels as a fnet.Padded"
        )
    return _ctc(logits, labels, output_lengths, target_lengths, blank)


def accuracy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """1 where the largest of `logits` (..., classes) is at the label (...), and 0 elsewhere.

    A single logit an example, shaped like its label, is scored by `binary_accuracy`.
    """
    logits = _inputs.floating("accuracy", logits, "logits")
    if _inputs.array(labels).shape == logits.shape and (logits.ndim == 1 or logits.shape[-1:] == (1,)):
        return binary_accuracy(logits, labels)
    return _accuracy(logits, _classes("accuracy", logits, labels))


def binary_accuracy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """1 where the sign of a logit agrees with its label of 0 or 1, and 0 elsewhere."""
    logits, labels, spoil = _binary("binary_accuracy", logits, labels)
    return jnp.where(jnp.isnan(logits), jnp.nan, ((logits > 0) == (labels > 0.5)).astype(logits.dtype)) * spoil


def _alike(name: str, outputs: Any, targets: Any) -> tuple[Array, Array]:
    outputs, targets = _inputs.widen(_inputs.floating(name, outputs, "the output")), _inputs.array(targets)
    if outputs.shape != targets.shape:
        raise ValueError(f"{name}: the output has shape {outputs.shape}, but the target has {targets.shape}")
    return outputs, targets.astype(outputs.dtype)


def _binary(name: str, logits: Any, labels: Any) -> tuple[Array, Array, Array]:
    """The logits, the labels, and a factor that is NaN for a traced label out of range."""
    values = _inputs.concrete(labels)
    if values is not None and (bad := values[~((values >= 0) & (values <= 1))]).size:
        raise ValueError(f"{name}: label {bad[0]} is outside 0 to 1")
    logits, labels = _alike(name, logits, labels)
    return logits, labels, jnp.where((labels >= 0) & (labels <= 1), 1, jnp.nan).astype(logits.dtype)


def _classes(name: str, logits: Array, labels: Any) -> Array:
    classes, shape = _inputs.channels(name, logits), _inputs.array(labels).shape
    if shape != logits.shape[:-1]:
        raise ValueError(f"{name}: labels have shape {shape}, but logits of {logits.shape} need {logits.shape[:-1]}")
    return _inputs.indices(name, "label", labels, classes, f"there are {classes} classes")


@jax.jit
def _cross_entropy(logits: Array, labels: Array) -> Array:
    is_placed = any(jax.typeof(logits).sharding.spec) or any(jax.typeof(labels).sharding.spec)
    # A kernel needs a batch axis, and XLA overwrites logits with their gradient only in the product's own shape.
    if labels.ndim == 0 or (labels.ndim > 1 and not is_placed):
        return _cross_entropy(logits.reshape(labels.size, logits.shape[-1]), labels.ravel()).reshape(labels.shape)
    losses = negative_log_likelihood("auto", None, (_inputs.widen(logits), labels))
    return losses * _inputs.nan_outside(labels, logits.shape[-1], losses.dtype)


@partial(jax.jit, static_argnums=4)
def _ctc(logits: Array, labels: Array, output_lengths: Array, target_lengths: Array, blank: int) -> Array:
    (_, steps, classes), width = logits.shape, labels.shape[1]
    is_bad = _inputs.real_steps(target_lengths, width) & ((labels < 0) | (labels >= classes) | (labels == blank))
    logits = jnp.where(_inputs.real_steps(output_lengths, steps)[..., None], _inputs.widen(logits), 0)
    states = jax.lax.pad(labels, jnp.asarray(blank, labels.dtype), [(0, 0, 0), (1, min(width, 1), 1)])
    losses = alignments.negative_log_likelihood(
        "auto", None, alignments.Rows(logits, states, output_lengths, target_lengths)
    )
    for counts, most in ((output_lengths, steps), (target_lengths, width), (is_bad.sum(1), 0)):
        losses *= _inputs.nan_outside(counts, most + 1, losses.dtype)
    return losses


@jax.jit
def _soft_cross_entropy(logits: Array, probabilities: Array) -> Array:
    logs = jax.nn.log_softmax(_inputs.widen(logits))
    possible = (probabilities != 0) | ~jnp.isneginf(logs)
    return -(probabilities.astype(logs.dtype) * jnp.where(possible, logs, 0)).sum(-1)


@jax.jit
def _accuracy(logits: Array, labels: Array) -> Array:
    dtype = _inputs.wide(logits.dtype)
    hits = (logits.argmax(-1).astype(labels.dtype) == labels).astype(dtype)
    return jnp.where(jnp.isnan(logits).any(-1), jnp.nan, hits) * _inputs.nan_outside(labels, logits.shape[-1], dtype)
