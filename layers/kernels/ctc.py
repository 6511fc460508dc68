"""The likelihood of connectionist temporal classification, and its gradient by the forward-backward algorithm.

A row's states are its labels with a blank before, between and after them. Everything is a logarithm.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .kernel import Kernel
from .sharding import vary_alike

NEVER = -1e30
"""Stands for log 0. Minus infinity would make NaN of differences and derivatives."""


class Rows(NamedTuple):
    """Wide `logits` (N, T, C) with zeros in their padding, `states` (N, 2L + 1) as classes, and both lengths (N,)."""

    logits: Array
    states: Array
    output_lengths: Array
    target_lengths: Array


def _emissions(rows: Rows) -> tuple[Array, Array]:
    """(T, N, states), and the logarithm (N, T, 1) of the softmax's divisor."""
    divisor = jax.nn.logsumexp(rows.logits, -1, keepdims=True)
    chosen = jax.vmap(lambda logits, states: logits.at[:, states].get(mode="clip"))(rows.logits, rows.states)
    return jnp.clip((chosen - divisor).swapaxes(0, 1), min=NEVER), divisor


def _shifted(x: Array, by: int, fill: float) -> Array:
    """Along the last axis, towards its end if `by` is positive."""
    return (
        lax.pad(x, jnp.asarray(fill, x.dtype), [(0, 0, 0)] * (x.ndim - 1) + [(by, -by, 0)])
        if abs(by) < x.shape[-1]
        else jnp.full_like(x, fill)
    )


def _sum(*terms: Array) -> Array:
    top = lax.stop_gradient(functools.reduce(jnp.maximum, terms))
    return top + jnp.log(sum(jnp.exp(term - top) for term in terms))


def _paths(rows: Rows, emissions: Array, direction: int) -> tuple[Array, Array]:
    """Over the paths from the start, or the end, to each state: after all steps, and before each step emits."""
    index, last = jnp.arange(rows.states.shape[1])[None], 2 * rows.target_lengths[:, None]
    may_skip = rows.states != _shifted(rows.states, 2 * direction, -1)  # a blank, or a label's repeat, is two away
    first = jnp.where(index == (last if direction < 0 else 0 * last), 0, NEVER).astype(emissions.dtype)

    def step(paths: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        emitted, time = inputs
        skipped = jnp.where(may_skip, _shifted(paths, 2 * direction, NEVER), NEVER)
        arrived = _sum(paths, _shifted(paths, direction, NEVER), skipped)
        is_real = time < rows.output_lengths[:, None]
        return jnp.where(is_real, jnp.clip(arrived + emitted, min=NEVER), paths), arrived

    first, emissions = vary_alike((first, emissions))
    return lax.scan(step, first, (emissions, jnp.arange(len(emissions))), reverse=direction < 0)


def _forward(_: None, rows: Rows, weights: None) -> tuple[Array, tuple[Array, ...]]:
    emissions, divisor = _emissions(rows)
    final, arrived = _paths(rows, emissions, 1)
    from_end = 2 * rows.target_lengths[:, None] - jnp.arange(final.shape[1])[None]
    total = jax.nn.logsumexp(jnp.where((from_end == 0) | (from_end == 1), final, NEVER), 1)
    return jnp.where(total < NEVER / 2, jnp.inf, -total), (emissions, divisor, arrived, total)


def _backward(_: None, rows: Rows, weights: None, residuals: tuple[Array, ...], d_loss: Array) -> tuple[Rows, None]:
    emissions, divisor, arrived, total = residuals
    counts = (jnp.arange(len(emissions))[None] < rows.output_lengths[:, None]) & ~(total < NEVER / 2)[:, None]
    through = (arrived + emissions + _paths(rows, emissions, -1)[1]).swapaxes(0, 1)
    occupancy = jax.nn.softmax(through)  # each step's own total has that step's rounding
    by_class = jax.vmap(lambda zeros, states, shares: zeros.at[:, states].add(shares, mode="clip"))
    gradient = jnp.exp(rows.logits - divisor) - by_class(jnp.zeros_like(rows.logits), rows.states, occupancy)
    return rows._replace(logits=jnp.where(counts[..., None], gradient * d_loss[:, None, None], 0)), None


negative_log_likelihood = Kernel(lambda *args: _forward(*args)[0], _forward, _backward)
