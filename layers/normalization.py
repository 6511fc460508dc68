"""Batch, layer, RMS, group and local response normalisation. `scale` and `bias` are (C,), or None."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import _inputs
from .kernels.affine import Affine, affine, count, moments
from .kernels.scheduling import stored
from .kernels.taps import add_up


def batch_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    stats: Mapping[str, Any],
    *,
    train: bool,
    momentum: float = 0.1,
    eps: float = 1e-5,
    mask: ArrayLike | None = None,
    axis_name: Hashable | None = None,
    engine: str = "auto",
) -> tuple[Array, dict[str, Array]]:
    """Normalises each channel of `x` (N, ..., C) over all other axes (Ioffe and Szegedy, 2015).

    Args:
        stats: the running `{"mean", "var"}`, each (C,).
        train: use the batch's statistics and move the running ones towards them. Otherwise use the running ones.
        momentum: the batch's share of the new running statistics. The running variance is unbiased, so a single
            value does not move it.
        mask: shaped like x without its last axis, true where a value counts. The other outputs are zero.
        axis_name: a `vmap` or `shard_map` axis over which to pool the statistics, weighted by count.

    Returns:
        The output and the new statistics.
    """
    engine = _inputs.engine("batch_norm", engine)
    x, scale, bias = _checked("batch_norm", x, scale, bias, least_rank=2)
    if not isinstance(stats, Mapping) or set(stats) != {"mean", "var"}:
        got = list(stats) if isinstance(stats, Mapping) else type(stats).__name__
        raise ValueError(f"batch_norm: stats is {got}, but needs to be a dict of 'mean' and 'var'")
    stats = {name: _inputs.shaped("batch_norm", f"stats[{name!r}]", stats[name], x.shape[-1:]) for name in stats}
    mask = _inputs.optional("batch_norm", "mask", mask, x.shape[:-1])
    _inputs.within("batch_norm", "momentum", momentum, 0, 1)
    train = _inputs.flag("batch_norm", "train", train)
    return _batch_norm(x, scale, bias, stats, mask, momentum, eps, train, axis_name, engine)


def layer_norm(
    x: ArrayLike, scale: ArrayLike | None, bias: ArrayLike | None, *, eps: float = 1e-5, engine: str = "auto"
) -> Array:
    """Normalises `x` (..., C) over its last axis (Ba et al., 2016)."""
    return _layer_norm(*_checked("layer_norm", x, scale, bias), eps, True, _inputs.engine("layer_norm", engine))


def rms_norm(x: ArrayLike, scale: ArrayLike | None, *, eps: float = 1e-5, engine: str = "auto") -> Array:
    """`x / sqrt(mean(x²) + eps) · scale` over the last axis (Zhang and Sennrich, 2019)."""
    return _layer_norm(*_checked("rms_norm", x, scale, None), eps, False, _inputs.engine("rms_norm", engine))


def group_norm(
    x: ArrayLike,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    groups: int,
    *,
    eps: float = 1e-5,
    mask: ArrayLike | None = None,
    cont: ArrayLike | None = None,
    engine: str = "auto",
) -> Array:
    """Normalises each row of `x` (N, ..., C) within `groups` runs of channels (Wu and He, 2018).

    `mask` is as in `batch_norm`. With `cont` (N, T), each of the sequences in a row is normalised on its own.
    """
    engine = _inputs.engine("group_norm", engine)
    x, scale, bias = _checked("group_norm", x, scale, bias, least_rank=2)
    if x.shape[-1] % _inputs.whole("group_norm", "groups", groups):
        raise ValueError(f"group_norm: {groups} groups do not divide the {x.shape[-1]} channels")
    mask = _inputs.optional("group_norm", "mask", mask, x.shape[:-1])
    cont = _inputs.optional("group_norm", "cont", cont, x.shape[:-1][:2])
    return _group_norm(x, scale, bias, mask, cont, eps, int(groups), engine)


def local_response_norm(
    x: ArrayLike, size: int = 5, *, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Array:
    """`x · (k + alpha / size · Σx²)^-beta`, summed over `size` neighbouring channels (Krizhevsky et al., 2012)."""
    x, _, _ = _checked("local_response_norm", x, None, None)
    return _local_response_norm(x, alpha, beta, k, _inputs.whole("local_response_norm", "size", size))


def _checked(layer: str, x: Any, scale: Any, bias: Any, least_rank: int = 1) -> tuple[Array, Any, Any]:
    x = _inputs.floating(layer, x)
    if x.ndim < least_rank:
        raise ValueError(f"{layer}: x has shape {x.shape}, but needs ({'N, ' * (least_rank - 1)}..., C)")
    channels = x.shape[-1:]
    return (x, _inputs.optional(layer, "scale", scale, channels), _inputs.optional(layer, "bias", bias, channels))


def _per_channel(x: Array, *vectors: Array | None) -> list[Any]:
    return [None if v is None else _inputs.leading(v.astype(x.dtype), x.ndim) for v in vectors]


def _clear(x: Array, mask: Array | None) -> Array:
    return x if mask is None else jnp.where(mask, x, 0)


def _pooled(mean: Array, variance: Array, average: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The moments of a whole, from those of its parts."""
    pooled_mean = average(mean)
    return pooled_mean, average(variance + jnp.square(mean - pooled_mean))


def _normalise(x: Array, mean: Array, variance: Array, scale: Any, bias: Any, eps: Any, engine: str) -> Array:
    scale, bias = _per_channel(x, scale, bias)
    gain = lax.rsqrt(variance + jnp.asarray(eps, x.dtype))
    return affine(engine, None, x, Affine(mean, gain if scale is None else gain * scale, bias))


@partial(jax.jit, static_argnums=(7, 8, 9))
def _batch_norm(
    x: Array,
    scale: Array | None,
    bias: Array | None,
    stats: dict[str, Array],
    mask: Array | None,
    momentum: Any,
    eps: Any,
    train: bool,
    axis_name: Hashable | None,
    engine: str,
) -> tuple[Array, dict[str, Array]]:
    mask = None if mask is None else mask.astype(bool)[..., None]
    values = _clear(_inputs.widen(x), mask)
    mean, variance = _per_channel(values, stats["mean"], stats["var"])
    if train:
        if engine != "plain":  # the sums store it anyway; this keeps XLA from keeping what it was made from, too
            values = stored(values)
        own_count = n = count(values, mask, mean.shape)
        mean, variance = moments(engine, mean.shape, (values, mask))
        if axis_name is not None:
            n = lax.psum(own_count, axis_name)
            mean, variance = _pooled(mean, variance, lambda a: lax.psum(a * own_count, axis_name) / jnp.maximum(n, 1))
        n = n.reshape(())

        def moved(old: Array, new: Array, known: Array) -> Array:
            old, share = _inputs.widen(old), jnp.asarray(momentum, new.dtype)
            updated = (1 - share) * old.astype(new.dtype) + share * new.reshape(-1)
            return jnp.where(known, updated.astype(old.dtype), old)

        unbiased = variance * n / jnp.maximum(n - 1, 1)
        stats = {"mean": moved(stats["mean"], mean, n > 0), "var": moved(stats["var"], unbiased, n > 1)}
    return _clear(_normalise(values, mean, variance, scale, bias, eps, engine), mask).astype(x.dtype), stats


@partial(jax.jit, static_argnums=(4, 5))
def _layer_norm(x: Array, scale: Array | None, bias: Array | None, eps: Any, centre: bool, engine: str) -> Array:
    values = _inputs.widen(x)
    if centre:
        mean, spread = moments(engine, (*x.shape[:-1], 1), (values, None))
    else:
        mean, spread = None, jnp.square(values).mean(-1, keepdims=True)
    values = _normalise(values, mean, spread, None, None, eps, engine)
    return affine(engine, None, values, Affine(None, *_per_channel(values, scale, bias))).astype(x.dtype)


@partial(jax.jit, static_argnums=(6, 7))
def _group_norm(
    x: Array, scale: Any, bias: Any, mask: Array | None, cont: Array | None, eps: Any, groups: int, engine: str
) -> Array:
    def over_group(a: Array) -> Array:
        grouped = a.reshape(*a.shape[:-1], groups, a.shape[-1] // groups)
        return jnp.broadcast_to(grouped.mean(-1, keepdims=True), grouped.shape).reshape(a.shape)

    mask = None if mask is None else mask.astype(bool)[..., None]
    values = _clear(_inputs.widen(x), mask)
    kept = 1 if cont is None else cont.ndim
    shape = (*x.shape[:kept], *[1] * (x.ndim - 1 - kept), x.shape[-1])
    mean, variance = moments(engine, shape, (values, mask))
    mean, variance = _pooled(mean, variance, over_group)
    if cont is not None and x.ndim > 2:
        counts = jnp.broadcast_to(count(values, mask, shape), shape)
        totals = partial(jax.vmap(_sequence_totals), cont)
        mean, variance = _pooled(mean, variance, lambda a: totals(a * counts) / jnp.maximum(totals(counts), 1))
    return _clear(_normalise(values, mean, variance, scale, bias, eps, engine), mask).astype(x.dtype)


def _sequence_totals(cont: Array, values: Array) -> Array:
    """For each step of one row, the sum of `values` over the sequence that holds it."""
    sequence = jnp.cumsum(cont == 0)
    return jax.ops.segment_sum(values, sequence, len(cont) + 1, indices_are_sorted=True)[sequence]


@partial(jax.jit, static_argnums=4)
def _local_response_norm(x: Array, alpha: Any, beta: Any, k: Any, size: int) -> Array:
    values = _inputs.widen(x)
    squares = jnp.pad(jnp.square(values), [(0, 0)] * (x.ndim - 1) + [(size // 2, (size - 1) // 2)])
    sums = add_up([squares[..., start : start + x.shape[-1]] for start in range(size)])
    return (values * jnp.exp(-beta * jnp.log(k + alpha / size * sums))).astype(x.dtype)  # XLA's pow is slow
