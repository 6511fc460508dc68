"""Recurrent modules: stacks of `layers.lstm`, `layers.gru` or `layers.rnn`, in one direction or both."""

from collections.abc import Callable
from dataclasses import KW_ONLY, replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array

from .. import layers as functions
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sides import Steps
from ..layers import _inputs
from ._defaults import uniform


class _Recurrent(Module):
    """The children are "l0", "l0_reverse", "l1" and so on, each with the weights of the function that it calls.

    Attributes:
        hidden: the size of h. With both directions, the output has twice as many features.
        dropout: the rate between layers, in the training phase.
        last: give each direction's final h, (N, features), instead of every step's.
        reverse: run a single direction backwards.
    """

    hidden: int
    layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    last: bool = False
    _: KW_ONLY
    reverse: bool = False
    bias: bool = True
    w_init: Initializer | None = None
    wh_init: Initializer | None = None
    b_init: Initializer | None = None
    engine: str = "auto"

    def forward(self, scope: Scope, x: Array) -> Array:
        name = type(self).__name__
        x = _inputs.shaped(name, "x", _inputs.floating(name, x), ("N", "T", "D"))
        _inputs.whole(name, "hidden", self.hidden)
        _inputs.within(name, "dropout", self.dropout, 0, 1)
        if self.bidirectional and self.reverse:
            raise ValueError(f"{name}: reverse is for a single direction, but bidirectional is set")
        if scope.streaming and (self.bidirectional or self.reverse):
            raise ValueError(f"{name}: it cannot stream, because running backwards needs the whole sequence")
        directions = (False, True) if self.bidirectional else (self.reverse,)
        for depth in range(_inputs.whole(name, "layers", self.layers)):
            if depth and self.dropout and scope.train:
                x = functions.dropout(x, self.dropout, scope.key())
            results = [
                scope(f"l{depth}" + "_reverse" * index, _Direction(replace(self, reverse=reverse), depth == 0), x)
                for index, reverse in enumerate(directions)
            ]
            x = jnp.concatenate([y for y, _ in results], -1)
        if not self.last:
            return x
        scope.pass_on(None)
        return jnp.concatenate([h for _, h in results], -1).astype(x.dtype)

    def _cell(self, dtype: Any) -> tuple[Callable[..., Any], int, tuple[str, ...], dict[str, Any]]:
        """The function, its number of gates, the names of its biases, and the dtype of each part of its carry."""
        raise NotImplementedError


class _Direction(Module):
    """One layer in one direction. Gives every step's h and the final one."""

    stack: _Recurrent
    takes_static: bool

    def forward(self, scope: Scope, x: Array) -> tuple[Array, Array]:
        stack, hidden = self.stack, self.stack.hidden
        function, gates, biases, parts = stack._cell(x.dtype)
        default, width = uniform(hidden), gates * hidden
        static = scope.static if self.takes_static else None
        weights = {
            "wx": scope.param("wx", (x.shape[-1], width), stack.w_init or default),
            "wh": scope.param("wh", (hidden, width), stack.wh_init or stack.w_init or default),
        }
        for name in biases:
            weights[name] = scope.param(name, (width,), stack.b_init or default) if stack.bias else jnp.zeros(width)
        if static is not None:
            weights["ws"] = scope.param("ws", (static.shape[1], width), stack.w_init or default)
        carry: Any = None
        if scope.streaming:
            carry = tuple(scope.carry(name, (len(x), hidden), dtype) for name, dtype in parts.items())
            carry = carry if len(parts) > 1 else carry[0]
        lengths, cont = scope.steps(x) or Steps()
        y, carry = function(
            x, weights, carry, cont=cont, lengths=lengths, static=static, reverse=stack.reverse, engine=stack.engine
        )
        carry = carry if len(parts) > 1 else (carry,)
        for name, part in zip(parts, carry):
            scope.set_carry(name, part)
        return y, carry[0]


class LSTM(_Recurrent):
    """`layers.lstm`, stacked `layers` deep. See docs/reference.md for the options that all three share."""

    def _cell(self, dtype: Any) -> Any:
        return functions.lstm, 4, ("b",), {"h": dtype, "c": _inputs.wide(dtype)}


class GRU(_Recurrent):
    """`layers.gru`, with the options of `LSTM`."""

    def _cell(self, dtype: Any) -> Any:
        return functions.gru, 3, ("b", "bh"), {"h": _inputs.wide(dtype)}


class RNN(_Recurrent):
    """`layers.rnn`, with the options of `LSTM` and an `activation`."""

    _: KW_ONLY
    activation: str = "tanh"

    def _cell(self, dtype: Any) -> Any:
        return partial(functions.rnn, activation=self.activation), 1, ("b",), {"h": dtype}
