"""Pooling modules."""

import math
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Scope
from ..core.sealing import over_steps
from ..layers import _inputs, _window
from ..layers._window import Padding, Sizes, Window
from ..layers.kernels.pooling import lowest
from . import _time


class _Pool(Module):
    window: Sizes
    _: KW_ONLY
    stride: Sizes | None = None
    padding: Padding = 0
    dilation: Sizes = 1
    ceil_mode: bool = False
    engine: str = "auto"

    def _slide(self, scope: Scope, x: Array, function: Any, fill: Any, **options: bool) -> Array:
        name, stride = type(self).__name__, self.window if self.stride is None else self.stride
        _window.spatial_rank(name, x.shape)
        window = _window.resolve(name, x.shape[1:-1], self.window, stride, self.dilation, self.padding)

        def pool(x: Array, window: Window) -> Array:
            return function(x, window.size, **window.options(), ceil_mode=self.ceil_mode, engine=self.engine, **options)

        upper = self.padding == "same_upper"
        return _time.slide(
            scope, x, _time.Sliding(name, window, fill, upper, self.ceil_mode, options.get("count_padding")), pool
        )


class MaxPool(_Pool):
    """`layers.max_pool`."""

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        return self._slide(scope, x, layers.max_pool, lowest(x))


class AvgPool(_Pool):
    """`layers.avg_pool`."""

    _: KW_ONLY
    count_padding: bool = True

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        return self._slide(scope, x, layers.avg_pool, 0, count_padding=self.count_padding)


class GlobalAvgPool(Module):
    """The mean over all spatial axes, (N, C). With `lengths`, over the real steps; an empty row gives zeros."""

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        x = _inputs.floating("GlobalAvgPool", x)
        _window.spatial_rank("GlobalAvgPool", x.shape)
        steps = _time.refuse("GlobalAvgPool", scope, x, "it gives one result a row")
        length = x.shape[1] if steps.lengths is None else jnp.maximum(steps.lengths, 1)[:, None]
        sums = _inputs.widen(x).sum(range(1, x.ndim - 1))
        return (sums / jnp.asarray(length * math.prod(x.shape[2:-1]), sums.dtype)).astype(x.dtype)
