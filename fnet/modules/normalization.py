"""Normalisation modules. Each has the parameters `scale` and `bias`, (C,), unless told otherwise."""

from collections.abc import Hashable
from dataclasses import KW_ONLY
from functools import partial

import jax
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sealing import over_steps, per_step
from ..layers import _inputs
from . import _time


class _Norm(Module):
    _: KW_ONLY
    eps: float = 1e-5
    scale: bool = True
    bias: bool = True
    scale_init: Initializer = jax.nn.initializers.ones
    bias_init: Initializer = jax.nn.initializers.zeros
    engine: str = "auto"

    def _terms(self, scope: Scope, x: Array) -> tuple[Array | None, Array | None]:
        shape = (_inputs.channels(type(self).__name__, x),)
        scale = scope.param("scale", shape, self.scale_init) if self.scale else None
        return scale, scope.param("bias", shape, self.bias_init) if self.bias else None


class BatchNorm(_Norm):
    """`layers.batch_norm`, over the real steps of all rows. State: the running `mean` and `var`."""

    _: KW_ONLY
    momentum: float = 0.1
    axis_name: Hashable | None = None

    @per_step
    def forward(self, scope: Scope, x: Array) -> Array:
        terms, mask, train = self._terms(scope, x), scope.mask(x), scope.train
        stats = {"mean": scope.state("mean", x.shape[-1:], 0), "var": scope.state("var", x.shape[-1:], 1)}
        y, stats = layers.batch_norm(
            x,
            *terms,
            stats,
            train=train,
            momentum=self.momentum,
            eps=self.eps,
            mask=mask if train else None,
            axis_name=None if scope.initializing else self.axis_name,
            engine=self.engine,
        )
        if train:
            for name, value in stats.items():
                scope.set_state(name, value)
        return y


class LayerNorm(_Norm):
    """`layers.layer_norm`."""

    @partial(per_step, uses_steps=True)
    def forward(self, scope: Scope, x: Array) -> Array:
        return layers.layer_norm(x, *self._terms(scope, x), eps=self.eps, engine=self.engine)


class RMSNorm(_Norm):
    """`layers.rms_norm`. It has no bias."""

    _: KW_ONLY
    bias: bool = False

    @partial(per_step, uses_steps=True)
    def forward(self, scope: Scope, x: Array) -> Array:
        if self.bias:
            raise ValueError("RMSNorm: it has no bias; follow it with fnet.Scale()")
        return layers.rms_norm(x, self._terms(scope, x)[0], eps=self.eps, engine=self.engine)


class GroupNorm(_Norm):
    """`layers.group_norm`, over the real steps of each sequence."""

    groups: int

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        terms = self._terms(scope, x)
        steps = _time.refuse("GroupNorm", scope, x, "its statistics span the sequence", cont=False)
        mask = None if steps.lengths is None else scope.mask(x)
        y = layers.group_norm(x, *terms, self.groups, eps=self.eps, mask=mask, cont=steps.cont, engine=self.engine)
        return scope.pass_on(y, steps)
