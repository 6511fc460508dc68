"""Self-attention."""

from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..layers import _inputs
from . import _time
from .basic import Dense


class MultiHeadAttention(Module):
    """`layers.attention` on `x` (N, T, D), between the dense layers "in_proj" (query, key, value) and "out_proj"."""

    heads: int
    causal: bool = False
    _: KW_ONLY
    bias: bool = True
    w_init: Initializer | None = None
    b_init: Initializer = jax.nn.initializers.zeros

    def forward(self, scope: Scope, x: Array) -> Array:
        name = "MultiHeadAttention"
        batch, length, features = _inputs.shaped(name, "x", x, ("N", "T", "D")).shape
        if features % _inputs.whole(name, "heads", self.heads):
            raise ValueError(f"{name}: {self.heads} heads do not divide the {features} features")
        steps = _time.refuse(name, scope, x, "it attends to steps outside the chunk", cont=False)
        w_init = self.w_init or jax.nn.initializers.glorot_uniform()
        projected = scope("in_proj", Dense(3 * features, bias=self.bias, w_init=w_init, b_init=self.b_init), x)
        parts = jnp.unstack(projected.reshape(batch, length, 3, self.heads, features // self.heads), axis=2)
        y = layers.attention(*parts, causal=self.causal, lengths=steps.lengths, cont=steps.cont).reshape(x.shape)
        return steps.clear(
            scope("out_proj", Dense(features, bias=self.bias, w_init=self.w_init, b_init=self.b_init), y)
        )
