"""Attention's products and softmax, with a gradient that keeps a NaN to the queries and keys that it concerns.

A matrix product would spread it, since 0 · NaN is NaN. So the products see finite numbers only, and NaN is added back
to each result that depends on one that was not.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .affine import sum_to
from .kernel import Kernel
from .scheduling import if_sound, on_cpu, stored


class Operands(NamedTuple):
    """`query`, `key` and `value` are (N, heads, steps, features). The others broadcast to (N, heads, T, S).

    `kept` is dropout's factor for each attention weight.
    """

    query: Array
    key: Array
    value: Array
    visible: Array
    bias: Array | None
    kept: Array | None


def split_finite(x: Array) -> tuple[Array, Array]:
    """`x` with zeros for each vector along the last axis that is not finite, and (..., 1) which those are."""
    is_broken = jnp.isnan((0 * x).sum(-1, keepdims=True))  # XLA sums floats far faster than booleans
    return jnp.where(is_broken, 0, x), is_broken


def nan_where(condition: Array, x: Array) -> Array:
    """By addition, which leaves a zero gradient zero."""
    return x + jnp.where(condition, jnp.nan, 0).astype(x.dtype)


def _weights(operands: Operands, query: Array, key: Array, is_bad: Any) -> tuple[Array, Array, Array]:
    """The softmax's numerators, one over their sum, and which queries see a score that is bad or NaN."""
    scores = query @ key.mT
    if operands.bias is not None:
        scores += operands.bias
    marked = jnp.where((abs(scores) < jnp.inf) & ~is_bad, scores, jnp.inf)
    scores = stored(jnp.where(operands.visible, marked, -jnp.inf))  # XLA's maximum is slow over a fused select
    top = lax.stop_gradient(scores).max(-1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(jnp.where(abs(top) < jnp.inf, scores - top, -jnp.inf))
    total = powers.sum(-1, keepdims=True)
    return powers, 1 / jnp.where(total > 0, total, 1), top == jnp.inf


def _dropped(x: Array, kept: Array | None) -> Array:
    return x if kept is None else x * kept


def _forward(_: None, operands: Operands, weights: None) -> tuple[Array, tuple[Array, ...]]:
    (query, bad_query), (key, bad_key), (value, bad_value) = map(split_finite, operands[:3])
    query *= query.shape[-1] ** -0.5
    powers, share, is_broken = _weights(operands, query, key, bad_query | (bad_key | bad_value).mT)
    y = _dropped(powers, operands.kept) @ value * share
    return nan_where(is_broken, y), (query, key, value, powers, share, y, is_broken)


def _plain(_: None, operands: Operands, weights: None) -> Array:
    return _forward(None, operands, None)[0]


def _predict(_: None, operands: Operands, weights: None) -> Array:
    """Without a gradient, only a value can spread a NaN. Looking for one would take as long as a cached step."""

    def hopefully(operands: Operands) -> Array:
        query, key, value = operands[:3]
        powers, share, is_broken = _weights(operands, query * query.shape[-1] ** -0.5, key, np.False_)
        y = _dropped(powers, operands.kept) @ value * share
        return if_sound(abs(y.sum()) < jnp.inf, lambda: nan_where(is_broken, y), lambda: _plain(None, operands, None))

    return on_cpu(hopefully, lambda operands: _plain(None, operands, None), operands)


def _backward(
    _: None, operands: Operands, weights: None, residuals: tuple[Array, ...], dy: Array
) -> tuple[Operands, None]:
    (query, key, value, powers, share, y, is_broken), kept = residuals, operands.kept
    finite_dy, bad_dy = split_finite(dy)
    spoils = bad_dy | (is_broken & (abs(dy).sum(-1, keepdims=True) > 0))
    dy = finite_dy * share
    d_scores = jnp.where(powers > 0, powers * (_dropped(dy @ value.mT, kept) - (dy * y).sum(-1, keepdims=True)), 0)

    def spoiled() -> tuple[Array, Array]:
        pairs = jnp.broadcast_to(operands.visible & spoils, powers.shape)
        return pairs.any(-1), pairs.any(-2)

    def nothing() -> tuple[Array, Array]:
        return jnp.zeros_like(query[..., 0], bool), jnp.zeros_like(key[..., 0], bool)

    queries, keys = on_cpu(lambda: if_sound(~spoils.any(), nothing, spoiled), spoiled)
    d_bias = None
    if operands.bias is not None:
        d_bias = sum_to(nan_where(operands.visible & spoils, d_scores), operands.bias.shape)
    return Operands(
        nan_where(queries[..., None], d_scores @ key * query.shape[-1] ** -0.5),
        nan_where(keys[..., None], d_scores.mT @ query),
        nan_where(keys[..., None], _dropped(powers, kept).mT @ dy),
        operands.visible,
        d_bias,
        None if kept is None else jnp.zeros_like(kept),
    ), None


attend = Kernel(_plain, _forward, _backward, rowwise=False, predict=_predict)
