"""Modules that treat each position on its own, and `Flatten`."""

import math
from dataclasses import KW_ONLY

import jax
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sealing import over_steps, per_step
from ..layers import _inputs
from ..layers.kernels.scheduling import stored
from . import _time
from ._defaults import weight_and_bias


class Dense(Module):
    """`layers.dense` on the last axis. Parameters: `w` (in, features) and `b` (features,)."""

    features: int
    _: KW_ONLY
    bias: bool = True
    w_init: Initializer | None = None
    b_init: Initializer | None = None
    engine: str = "auto"

    @per_step
    def forward(self, scope: Scope, x: Array) -> Array:
        shape = (_inputs.channels("Dense", x), _inputs.whole("Dense", "features", self.features))
        return layers.dense(x, *weight_and_bias(scope, self, shape), engine=self.engine)


class Embed(Module):
    """`layers.embed`. Parameter: `table` (vocabulary, features)."""

    vocabulary: int
    features: int
    _: KW_ONLY
    table_init: Initializer = jax.nn.initializers.normal(1.0)
    engine: str = "auto"

    def forward(self, scope: Scope, x: Array) -> Array:
        shape = (
            _inputs.whole("Embed", "vocabulary", self.vocabulary),
            _inputs.whole("Embed", "features", self.features),
        )
        return layers.embed(x, scope.param("table", shape, self.table_init), engine=self.engine)


class Scale(Module):
    """`layers.scale` with a learned `factor` and `bias`, over `axes` axes from `axis` on; by default the last one."""

    _: KW_ONLY
    axis: int | None = None
    axes: int = 1
    bias: bool = True
    factor_init: Initializer = jax.nn.initializers.ones
    bias_init: Initializer = jax.nn.initializers.zeros
    engine: str = "auto"

    def forward(self, scope: Scope, x: Array) -> Array:
        start = x.ndim - self.axes if self.axis is None else _inputs.axis("Scale", self.axis, x.ndim)
        if not 0 <= start <= start + self.axes <= x.ndim:
            raise ValueError(f"Scale: x has shape {x.shape}, but needs {self.axes} axes from axis {self.axis} on")
        shape = x.shape[start : start + self.axes]
        factor = scope.param("factor", shape, self.factor_init)
        bias = scope.param("bias", shape, self.bias_init) if self.bias else None
        return layers.scale(x, factor, bias, axis=self.axis, engine=self.engine)


class PReLU(Module):
    """`layers.prelu`. Parameter: `slope`, (1,) as in PyTorch, or (C,) with `per_channel`."""

    _: KW_ONLY
    per_channel: bool = False
    slope_init: Initializer = jax.nn.initializers.constant(0.25)
    engine: str = "auto"

    def forward(self, scope: Scope, x: Array) -> Array:
        shape = (_inputs.channels("PReLU", x) if self.per_channel else 1,)
        return layers.prelu(x, scope.param("slope", shape, self.slope_init), engine=self.engine)


class Dropout(Module):
    """`layers.dropout` in the training phase, and nothing otherwise."""

    rate: float

    @per_step
    def forward(self, scope: Scope, x: Array) -> Array:
        _inputs.within("Dropout", "rate", self.rate, 0, 1)
        return layers.dropout(x, self.rate, scope.key()) if self.rate and scope.train else x


class Flatten(Module):
    """Joins all axes but the batch's, in row-major order."""

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        _time.refuse("Flatten", scope, x, "it joins the time axis to the others", lengths=True)
        # XLA would fuse the reshape into the layers before it, whose loops then divide to find each index.
        return stored(x).reshape(x.shape[0], math.prod(x.shape[1:]))
