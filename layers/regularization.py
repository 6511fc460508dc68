"""Dropout."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _inputs


def dropout(x: ArrayLike, rate: float, key: Array) -> Array:
    """Zeroes each element with probability `rate` and scales the rest by `1 / (1 - rate)` (Srivastava et al., 2014).

    The mask depends only on `key` and on each element's row-major position: not on the device, the dtype, the
    sharding or the number of rows. A dropped NaN stays NaN.
    """
    x = _inputs.floating("dropout", x)
    _inputs.within("dropout", "rate", rate, 0, 1)
    if not isinstance(key, jax.Array | np.ndarray):
        raise ValueError(f"dropout: key is {key!r}, but needs a random key such as jax.random.key(0)")
    return _dropout(x, rate, key)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finaliser: every input bit flips every output bit about half of the time."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)


@jax.jit
def _dropout(x: Array, rate: Any, key: Array) -> Array:
    # A keyed hash of the position fuses with its neighbours; JAX's own generator costs more than most layers.
    first, second = jax.random.bits(key, (2,), jnp.uint32)
    bits = _scramble(_scramble(lax.iota(jnp.uint32, x.size).reshape(x.shape) ^ first) + second)
    kept = (bits >> 8).astype(jnp.int32) >= (jnp.asarray(rate, jnp.float32) * 2**24).astype(jnp.int32)
    values = _inputs.widen(x)
    gain = 1 / (1 - jnp.asarray(rate, values.dtype))
    return (values * jnp.where((rate >= 0) & (rate <= 1), jnp.where(kept, gain, 0), jnp.nan)).astype(x.dtype)
