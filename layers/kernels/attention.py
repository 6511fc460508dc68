"""Attention's products and softmax, with a gradient that keeps a NaN to the queries and keys that it concerns.

A matrix product would spread it, since 0 · NaN is NaN. So the products see finite numbers only, and NaN is added back
to each result that depends on one that was not.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from .affine import sum_to
from .kernel import Kernel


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
    is_broken = ~(abs(x) < jnp.inf).all(-1, keepdims=True)
    return jnp.where(is_broken, 0, x), is_broken


def nan_where(condition: Array, x: Array) -> Array:
    """By addition, which leaves a zero gradient zero."""
    return x + jnp.where(condition, jnp.nan, 0).astype(x.dtype)


def _forward(_: None, operands: Operands, weights: None) -> tuple[Array, tuple[Array, ...]]:
    (query, bad_query), (key, bad_key), (value, bad_value) = map(split_finite, operands[:3])
    query *= query.shape[-1] ** -0.5
    scores = query @ key.mT
    if operands.bias is not None:
        scores += operands.bias
    marked = jnp.where(jnp.isnan(scores) | bad_query | (bad_key | bad_value).mT, jnp.inf, scores)
    top = lax.stop_gradient(jnp.where(operands.visible, marked, -jnp.inf)).max(-1, keepdims=True, initial=-jnp.inf)
    powers = jnp.exp(jnp.where(operands.visible & (abs(top) < jnp.inf), scores - top, -jnp.inf))
    total = powers.sum(-1, keepdims=True)
    share = 1 / jnp.where(total > 0, total, 1)
    y = (powers if operands.kept is None else powers * operands.kept) @ value * share
    return nan_where(top == jnp.inf, y), (query, key, value, powers, share, y, top == jnp.inf)


def _backward(
    _: None, operands: Operands, weights: None, residuals: tuple[Array, ...], dy: Array
) -> tuple[Operands, None]:
    (query, key, value, powers, share, y, is_broken), kept = residuals, operands.kept
    finite_dy, bad_dy = split_finite(dy)
    spoils = bad_dy | (is_broken & (dy != 0).any(-1, keepdims=True))
    spoiled = operands.visible & spoils
    dy = finite_dy * share
    d_weights = dy @ value.mT if kept is None else dy @ value.mT * kept
    d_scores = jnp.where(powers > 0, powers * (d_weights - (dy * y).sum(-1, keepdims=True)), 0)
    spoiled_keys = spoiled.any(-2)[..., None]
    return Operands(
        nan_where(spoiled.any(-1, keepdims=True), d_scores @ key * query.shape[-1] ** -0.5),
        nan_where(spoiled_keys, d_scores.mT @ query),
        nan_where(spoiled_keys, (powers if kept is None else powers * kept).mT @ dy),
        operands.visible,
        None if operands.bias is None else sum_to(nan_where(spoiled, d_scores), operands.bias.shape),
        None if kept is None else jnp.zeros_like(kept),
    ), None


attend = Kernel(lambda *args: _forward(*args)[0], _forward, _backward, rowwise=False)
