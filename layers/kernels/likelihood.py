"""The cross entropy of integer labels. Its tuned path stores nothing as large as the logits but their gradient."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from .kernel import Kernel
from .scheduling import barrier

Rows = tuple[Array, Array]
"""Wide logits (..., classes), and labels (...)."""


def _at_label(logits: Array, labels: Array) -> Array:
    return lax.broadcasted_iota(labels.dtype, logits.shape, labels.ndim) == labels[..., None]


def _plain(_: None, rows: Rows, weights: None) -> Array:
    logits, labels = rows
    return -jnp.where(_at_label(logits, labels), jax.nn.log_softmax(logits), 0).sum(-1)


def _forward(_: None, rows: Rows, weights: None) -> tuple[Array, tuple[Array, Array]]:
    logits, labels = rows
    largest = logits.max(-1, keepdims=True)
    total = jnp.exp(logits - largest).sum(-1, keepdims=True)
    chosen = jnp.take_along_axis(logits, labels[..., None], -1, mode="clip")
    return (jnp.log(total) - (chosen - largest))[..., 0], (largest, total)


def _backward(_: None, rows: Rows, weights: None, residuals: tuple[Array, Array], d_loss: Array) -> tuple[Rows, None]:
    # Without the barrier, XLA would store the forward pass's exponentials.
    (logits, labels), (largest, total) = barrier((rows, residuals))
    d_loss = d_loss[..., None]
    return (
        jnp.exp(logits - largest) * (d_loss / total) - jnp.where(_at_label(logits, labels), d_loss, 0),
        labels,
    ), None


negative_log_likelihood = Kernel(_plain, _forward, _backward)
