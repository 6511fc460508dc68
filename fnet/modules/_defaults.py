"""Default initialisers, at PyTorch's scales."""

import math
from typing import Any

import jax
from jax import Array

from ..core.scope import Initializer, Scope


def uniform(fan_in: int) -> Initializer:
    """Uniform within ±1 / sqrt(fan_in)."""
    bound = 1 / math.sqrt(max(fan_in, 1))

    def init(key: Array, shape: tuple[int, ...], dtype: Any) -> Array:
        # Each size of draw is compiled, so the smaller ones are flat and rounded up to a few sizes.
        size = math.prod(shape)
        drawn = next((4**power for power in range(5, 11) if 4**power >= size), size)
        return jax.random.uniform(key, (drawn,), dtype, -bound, bound)[:size].reshape(shape)

    return init


def weight_and_bias(scope: Scope, module: Any, shape: tuple[int, ...]) -> tuple[Array, Array | None]:
    """`w` of `shape` and `b`, for a module with `features`, `bias`, `w_init` and `b_init`."""
    default = uniform(math.prod(shape[:-1]))
    w = scope.param("w", shape, module.w_init or default)
    return w, scope.param("b", (module.features,), module.b_init or default) if module.bias else None
