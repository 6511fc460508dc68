"""The `"cudnn"` engine: one LSTM layer through `jax.experimental.rnn`."""

from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import rnn

from .._cells import Blocks, Options, Steps, Weights, backwards
from .cuda import asks_for_full_precision


def run(options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks]:
    x, (h, c), (batch, length, features) = steps.x, steps.state, steps.x.shape
    real = jnp.ones((batch, length, 1), bool) if steps.real is None else steps.real
    lengths = real.sum((1, 2), jnp.int32)
    # cuDNN's gates are in our order. It has a second bias, and takes everything as one vector.
    packed = jnp.concatenate([weights.wx.T.ravel(), weights.wh.T.ravel(), weights.b, jnp.zeros_like(weights.b)])
    precision = lax.Precision.HIGHEST if asks_for_full_precision() else lax.Precision.HIGH
    # Its bidirectional mode has given NaN gradients with lengths (jax#15183), so one direction runs both ways.
    in_order: Any = (lambda x: backwards(x, lengths)) if options.reverse else (lambda x: x)
    at_least_one = jnp.maximum(lengths, 1)  # it takes no empty row
    y, *state = rnn.lstm(
        in_order(x), h[None], c[None], packed, at_least_one, features, h.shape[1], 1, 0.0, False, precision
    )
    ran = (lengths > 0)[:, None]
    return jnp.where(real, in_order(y), 0), tuple(jnp.where(ran, new[0], old) for new, old in zip(state, steps.state))
