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


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    label_smoothing: float = 0.0,
    ignore_index: int | None = None,
    engine: str = "auto",
) -> Array:
    """`-Σ p · log softmax(logits)` over the classes, in nats, where p is 1 at the label.

    Args:
        logits: (..., classes), with at least two classes.
        labels: integers (...), or each class's probability (..., classes). One out of range raises, or gives NaN
            under `jit`.
        label_smoothing: the share of p that is spread evenly over all classes (Szegedy et al., 2016).
        ignore_index: an integer label that gives 0 and no gradient. Set it with `functools.partial`, and `fit` leaves
            those labels out of its mean too.

    >>> cross_entropy(jnp.zeros((2, 4)), [3, -100], ignore_index=-100).round(3).tolist() == [jnp.log(4).round(3), 0]
    True
    """
    name, logits = "cross_entropy", _logits("cross_entropy", logits)
    engine = _inputs.engine(name, engine)
    _inputs.within(name, "label_smoothing", label_smoothing, 0, 1)
    smoothing = label_smoothing if isinstance(label_smoothing, jax.Array) or label_smoothing else None
    if _inputs.array(labels).shape == logits.shape:
        if ignore_index is not None:
            raise ValueError(f"{name}: ignore_index is for integer labels, but these are probabilities")
        return _soft_cross_entropy(*_probabilities(name, logits, labels), smoothing)
    return _cross_entropy(logits, *_classes(name, logits, labels, ignore_index), smoothing, engine)


def binary_cross_entropy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """`-y · log sigmoid(logits) - (1 - y) · log sigmoid(-logits)`, for `labels` y of that shape, from 0 to 1."""
    logits, labels, spoil = _probabilities("binary_cross_entropy", logits, labels)
    return (_weighted(labels, jax.nn.softplus(-logits)) + _weighted(1 - labels, jax.nn.softplus(logits))) * spoil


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
    engine: str = "auto",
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
    return _ctc(logits, labels, output_lengths, target_lengths, blank, _inputs.engine("ctc", engine))


def accuracy(logits: ArrayLike, labels: ArrayLike, *, ignore_index: int | None = None) -> Array:
    """1 where the largest of `logits` (..., classes) is at the label, and 0 elsewhere.

    `labels` and `ignore_index` are as in `cross_entropy`; of probabilities, which must sum to 1, the largest counts.
    A single logit an example, shaped like its label, is scored by `binary_accuracy`.
    """
    logits = _inputs.floating("accuracy", logits, "logits")
    if _inputs.array(labels).shape != logits.shape:
        return _accuracy(_logits("accuracy", logits), *_classes("accuracy", logits, labels, ignore_index))
    if logits.ndim == 1 or logits.shape[-1:] == (1,):
        return binary_accuracy(logits, labels)
    logits, probabilities, spoil = _probabilities("accuracy", logits, labels)
    is_whole = abs(probabilities.sum(-1) - 1) < 1e-2
    if (known := _inputs.concrete((~is_whole) & (probabilities != 0).any(-1))) is not None and known.any():
        raise ValueError(
            "accuracy: the labels do not sum to 1 over the classes; for separate logits use binary_accuracy"
        )
    return _accuracy(logits, probabilities.argmax(-1), None) * jnp.where(is_whole, spoil.prod(-1), jnp.nan)


def binary_accuracy(logits: ArrayLike, labels: ArrayLike) -> Array:
    """1 where the sign of a logit agrees with its label of 0 or 1, and 0 elsewhere."""
    logits, labels, spoil = _probabilities("binary_accuracy", logits, labels)
    return jnp.where(jnp.isnan(logits), jnp.nan, ((logits > 0) == (labels > 0.5)).astype(logits.dtype)) * spoil


def _alike(name: str, outputs: Any, targets: Any) -> tuple[Array, Array]:
    outputs, targets = _inputs.widen(_inputs.floating(name, outputs, "the output")), _inputs.array(targets)
    if outputs.shape != targets.shape:
        raise ValueError(f"{name}: the output has shape {outputs.shape}, but the target has {targets.shape}")
    return outputs, targets.astype(outputs.dtype)


def _probabilities(name: str, logits: Any, labels: Any) -> tuple[Array, Array, Array]:
    """The logits, the labels, and a factor that is NaN for a traced label out of range."""
    values = _inputs.concrete(labels)
    if values is not None and (bad := values[~((values >= 0) & (values <= 1))]).size:
        raise ValueError(f"{name}: label {bad[0]} is outside 0 to 1")
    logits, labels = _alike(name, logits, labels)
    return logits, labels, jnp.where((labels >= 0) & (labels <= 1), 1, jnp.nan).astype(logits.dtype)


def _logits(name: str, logits: Any) -> Array:
    logits = _inputs.floating(name, logits, "logits")
    if _inputs.channels(name, logits) in (0, 1):
        raise ValueError(
            f"{name}: logits have shape {logits.shape}, but need two or more classes; for one logit an example, use "
            f"binary_{name}"
        )
    return logits


def _classes(name: str, logits: Array, labels: Any, ignore_index: int | None) -> tuple[Array, Array | None]:
    """The labels, with 0 for those that are ignored, and which those are."""
    classes, shape, ignored = logits.shape[-1], _inputs.array(labels).shape, None
    if shape != logits.shape[:-1]:
        raise ValueError(f"{name}: labels have shape {shape}, but logits of {logits.shape} need {logits.shape[:-1]}")
    if ignore_index is not None:
        labels = _inputs.array(labels)
        labels = labels.astype(int) if labels.dtype.kind in "iu" and labels.dtype.itemsize < 4 else labels
        labels = jnp.where(ignored := labels == ignore_index, jnp.zeros_like(labels), labels)
    return _inputs.indices(name, "label", labels, classes, f"there are {classes} classes"), ignored


def _weighted(share: Array, cost: Array) -> Array:
    """Their product, in which a share of 0 pays no infinite cost. Its slope for the share is any finite cost."""
    return share * jnp.where((share == 0) & jnp.isinf(cost), 0, cost)


def _smoothed(losses: Array, logits: Array, smoothing: Any) -> Array:
    if smoothing is None:
        return losses
    evenly = -jax.nn.log_softmax(logits).mean(-1)
    smoothing = jnp.where((smoothing >= 0) & (smoothing <= 1), smoothing, jnp.nan).astype(losses.dtype)
    return _weighted(1 - smoothing, losses) + _weighted(smoothing, evenly)


@partial(jax.jit, static_argnums=4)
def _cross_entropy(logits: Array, labels: Array, ignored: Array | None, smoothing: Any, engine: str) -> Array:
    logits = _inputs.widen(logits if ignored is None else jnp.where(ignored[..., None], 0, logits))
    losses = _smoothed(_negative_log_likelihood(logits, labels, engine), logits, smoothing)
    return losses if ignored is None else jnp.where(ignored, 0, losses)


def _negative_log_likelihood(logits: Array, labels: Array, engine: str) -> Array:
    is_placed = any(jax.typeof(logits).sharding.spec) or any(jax.typeof(labels).sharding.spec)
    # A kernel needs a batch axis, and XLA overwrites logits with their gradient only in the product's own shape.
    if labels.ndim == 0 or (labels.ndim > 1 and not is_placed):
        rows = logits.reshape(labels.size, logits.shape[-1])
        return _negative_log_likelihood(rows, labels.ravel(), engine).reshape(labels.shape)
    losses = negative_log_likelihood(engine, None, (logits, labels))
    return losses * _inputs.nan_outside(labels, logits.shape[-1], losses.dtype)


@partial(jax.jit, static_argnums=(4, 5))
def _ctc(logits: Array, labels: Array, output_lengths: Array, target_lengths: Array, blank: int, engine: str) -> Array:
    (_, steps, classes), width = logits.shape, labels.shape[1]
    is_bad = _inputs.real_steps(target_lengths, width) & ((labels < 0) | (labels >= classes) | (labels == blank))
    logits = jnp.where(_inputs.real_steps(output_lengths, steps)[..., None], _inputs.widen(logits), 0)
    states = jax.lax.pad(labels, jnp.asarray(blank, labels.dtype), [(0, 0, 0), (1, min(width, 1), 1)])
    losses = alignments.negative_log_likelihood(
        engine, None, alignments.Rows(logits, states, output_lengths, target_lengths)
    )
    for counts, most in ((output_lengths, steps), (target_lengths, width), (is_bad.sum(1), 0)):
        losses *= _inputs.nan_outside(counts, most + 1, losses.dtype)
    return losses


@jax.jit
def _soft_cross_entropy(logits: Array, probabilities: Array, spoil: Array, smoothing: Any) -> Array:
    return _smoothed((_weighted(probabilities, -jax.nn.log_softmax(logits)) * spoil).sum(-1), logits, smoothing)


@jax.jit
def _accuracy(logits: Array, labels: Array, ignored: Array | None) -> Array:
    dtype = _inputs.wide(logits.dtype)
    hits = (logits.argmax(-1).astype(labels.dtype) == labels).astype(dtype)
    hits = jnp.where(jnp.isnan(logits).any(-1), jnp.nan, hits) * _inputs.nan_outside(labels, logits.shape[-1], dtype)
    return hits if ignored is None else jnp.where(ignored, 0, hits)
