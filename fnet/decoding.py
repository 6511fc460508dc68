"""Turning a model's outputs into labels."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .layers import _inputs
from .sequences.padded import Padded, with_lengths


def ctc_decode(padded_logits: Any, blank: int = 0) -> Padded:
    """Greedy decoding for `losses.ctc`: each step's likeliest class, with repeats merged and then blanks dropped.

    Args:
        padded_logits: a `Padded` of (N, T, classes), as a model gives it, or an array of full rows.
        blank: the class that stands for no label.

    Returns:
        A `Padded` of labels (N, T). A row with a NaN raises, or under `jit` gets the length -1.

    >>> logits = jax.nn.one_hot(jnp.array([[1, 1, 0, 1, 2, 2]]), 3)
    >>> ctc_decode(logits).unpad()[0].tolist()
    [1, 1, 2]
    """
    logits, lengths = with_lengths("ctc_decode", "logits", padded_logits, None, ("N", "T", "classes"))
    blank = _inputs.blank("ctc_decode", blank, logits.shape[-1])
    labels = _decode(_inputs.floating("ctc_decode", logits, "logits"), lengths, blank)
    if (known := _inputs.concrete(labels.lengths)) is not None and (known < 0).any():
        raise ValueError(f"ctc_decode: row {known.argmin()} of the logits holds a NaN")
    return labels


@partial(jax.jit, static_argnums=2)
def _decode(logits: Array, lengths: Array, blank: int) -> Padded:
    best, real = logits.argmax(-1).astype(jnp.int32), _inputs.real_steps(lengths, logits.shape[1])
    before = jnp.pad(best, ((0, 0), (1, 0)), constant_values=blank)[:, :-1]
    kept = real & (best != blank) & (best != before)
    order = jnp.argsort(~kept, axis=1, stable=True)
    is_bad = (real & jnp.isnan(logits).any(-1)).any(1) | (lengths < 0) | (lengths > logits.shape[1])
    labels = jnp.take_along_axis(jnp.where(kept, best, 0), order, 1)
    return Padded(labels, jnp.where(is_bad, -1, kept.sum(1, dtype=jnp.int32)))
