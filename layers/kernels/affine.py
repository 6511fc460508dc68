"""Broadcasting, normalising, and the sums in their gradients.

XLA's fast CPU reduction takes in the arithmetic that feeds it only if nothing else uses that arithmetic's result.
Barriers keep XLA from merging equal expressions, which would store them in full.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from .._inputs import leading, widen
from .kernel import Kernel
from .scheduling import barrier, if_sound, on_cpu


def sum_to(x: Array, shape: Sequence[int]) -> Array:
    """Sums `x` over the axes in which `shape`, of the same rank, is 1: the gradient of a broadcast."""
    shape = [1 if kept == 1 else size for size, kept in zip(x.shape, shape)]  # a mask may itself be broadcast
    x, width = widen(x), math.prod(shape)
    axes = [axis for axis, size in enumerate(shape) if size == 1 != x.shape[axis]]
    plain_sharding = not any(jax.typeof(x).sharding.spec)
    if axes and axes[-1] == len(axes) - 1 and isinstance(width, int) and width > 8192 and plain_sharding:

        def by_product() -> Array:  # XLA sums very wide rows 30 times slower than it multiplies them by ones
            ones = barrier(jnp.ones((2, math.prod(x.shape[: len(axes)])), x.dtype))
            return jnp.dot(ones, x.reshape(ones.shape[1], width), precision="highest")[0].reshape(shape)

        return on_cpu(by_product, lambda: x.sum(axes, keepdims=True))
    return x.sum(axes, keepdims=True)


def _expand(shape: tuple[int, ...], x: Array, _: None) -> Array:
    return jnp.broadcast_to(widen(x), shape).astype(x.dtype)


expand = Kernel(
    _expand,
    lambda shape, x, _: (_expand(shape, x, None), None),
    lambda shape, x, _, residuals, dy: (sum_to(dy, x.shape), None),
    rowwise=False,
)
"""Broadcasts to a shape of the same rank."""


class Affine(NamedTuple):
    """The terms of `(x - mean) * gain + bias`. Each has the rank of x and broadcasts to it, or is None."""

    mean: Array | None
    gain: Array | None
    bias: Array | None


def _affine(_: None, x: Array, terms: Affine) -> Array:
    x = x if terms.mean is None else x - terms.mean
    x = x if terms.gain is None else x * terms.gain
    return x if terms.bias is None else x + terms.bias


def _affine_backward(_: None, x: Array, terms: Affine, residuals: None, dy: Array) -> tuple[Array, Affine]:
    mean, gain, bias = terms
    d_gain = d_mean = None
    dx = dy if gain is None else dy * gain
    if gain is not None:
        own_dy, own_x, own_mean = barrier((dy, x, mean))
        d_gain = sum_to(own_dy * (own_x if mean is None else own_x - own_mean), gain.shape)
    if mean is not None and gain is not None:  # a mean is shaped like its gain, so the bias's sum can serve
        d_mean = -gain * sum_to(dy, mean.shape)
    return dx, Affine(d_mean, d_gain, None if bias is None else sum_to(dy, bias.shape))


affine = Kernel(_affine, lambda _, x, terms: (_affine(None, x, terms), None), _affine_backward, rowwise=False)


def add_bias(x: Array, bias: Array | None, engine: str) -> Array:
    """Adds a bias along the last axis of a wide `x`."""
    return x if bias is None else affine(engine, None, x, Affine(None, None, leading(bias.astype(x.dtype), x.ndim)))


def count(x: Array, mask: Array | None, shape: Sequence[int]) -> Array:
    """How many values `moments` takes for each result."""
    if mask is None:
        return jnp.asarray(math.prod(size for size, kept in zip(x.shape, shape) if kept == 1), x.dtype)
    return sum_to(mask.astype(x.dtype), shape)


def _masked(x: Array, mask: Array | None) -> Array:
    return x if mask is None else x * mask.astype(x.dtype)


@partial(jax.jit, static_argnums=0)
def _variance(shape: tuple[int, ...], x: Array, mask: Array | None, mean: Array, n: Array) -> Array:
    """A second pass, because E[x²] - E[x]² cancels to noise when the mean is large."""
    return sum_to(jnp.square(_masked(x - barrier(mean), mask)), shape) / n


def _moments(shape: tuple[int, ...], inputs: tuple[Array, Array | None], _: None) -> tuple[Array, Array]:
    x, mask = inputs
    n = jnp.maximum(count(x, mask, shape), 1)
    mean = sum_to(x, shape) / n
    return mean, _variance(shape, x, mask, mean, n)


def _moments_forward(
    shape: tuple[int, ...], inputs: tuple[Array, Array | None], _: None
) -> tuple[tuple[Array, Array], Array]:
    x, mask = inputs
    n = jnp.maximum(count(x, mask, shape), 1)
    mean = sum_to(x, shape) / n
    careful = partial(_variance, shape, x, mask, mean, n)

    def quickly() -> Array:
        quick = sum_to(jnp.square(x), shape) / n - jnp.square(mean)
        # The quick formula serves while it loses at most three bits, which is nearly always.
        return if_sound(jnp.all((jnp.square(mean) <= 7 * quick) & jnp.isfinite(quick)), lambda: quick, careful)

    return (mean, on_cpu(quickly, careful)), mean  # on a GPU, a branch waits for the host


def _moments_backward(
    shape: tuple[int, ...], inputs: tuple[Array, Array | None], _: None, mean: Array, cotangents: tuple[Array, Array]
) -> tuple[tuple[Array, Array | None], None]:
    (x, mask), (d_mean, d_variance) = inputs, cotangents
    n = jnp.maximum(count(x, mask, shape), 1)
    # Deviations sum to zero, so the variance's path through the mean needs no sum.
    return (d_mean / n + _masked(x - mean, mask) * (2 * d_variance / n), mask), None


moments = Kernel(_moments, _moments_forward, _moments_backward, rowwise=False)
"""The mean and variance of `(x, mask)`, over the axes in which a shape is 1. Masked values must be zero."""
