"""Recurrent modules: stacks of `layers.lstm`, `gru`, `rnn` or `recur`, in one direction or both."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, replace
from functools import partial
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import layers as functions
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sealing import over_steps
from ..layers import _engines, _inputs
from ..layers._cells import CellFunction, backwards
from ..layers.recurrent import state_names, zero_rows
from ..sequences.steps import Steps
from ._defaults import uniform

NARROW = 128  # up to this many units, one row's steps are too short for threads to share


class _Recurrent(Module):
    """The children are "l0", "l0_reverse", "l1" and so on, each with the weights of the function that it calls.

    Attributes:
        hidden: the size of h. With both directions, the output has twice as many features.
        dropout: the rate between layers, in the training phase.
        last: give each direction's final h, (N, features), instead of every step's.
        reverse: run a single direction backwards.
        return_carry: give `(output, carry)`, with the carry after each row's last real step.

    A call takes `carry=` to start from, in place of zeros. One layer in one direction has the carry of its function:
    `(h, c)` for an LSTM and otherwise `h`, each (N, hidden). Any other stack has a dict of those, by child's name.
    In a stream it starts the first chunk. Where `cont` is 0, the carry is zero again.
    """

    hidden: int
    layers: int = 1
    bidirectional: bool = False
    dropout: float = 0.0
    last: bool = False
    _: KW_ONLY
    reverse: bool = False
    return_carry: bool = False
    bias: bool = True
    w_init: Initializer | None = None
    wh_init: Initializer | None = None
    b_init: Initializer | None = None
    engine: str = "auto"

    @over_steps
    def forward(self, scope: Scope, x: Array, *, carry: Any = None) -> Any:
        name = type(self).__name__
        x = _inputs.shaped(name, "x", _inputs.floating(name, x), ("N", "T", "D"))
        _inputs.whole(name, "hidden", self.hidden)
        _inputs.within(name, "dropout", self.dropout, 0, 1)
        if self.bidirectional and self.reverse:
            raise ValueError(f"{name}: reverse is for a single direction, but bidirectional is set")
        steps, is_chunk = scope.steps(x), scope.is_chunk(x)
        if is_chunk and (self.bidirectional or self.reverse):
            raise ValueError(f"{name}: it cannot stream, because running backwards needs the whole sequence")
        directions = {"": False, "_reverse": True} if self.bidirectional else {"": self.reverse}
        depths = range(_inputs.whole(name, "layers", self.layers))
        carries = self._by_child(carry, [f"l{depth}{suffix}" for depth in depths for suffix in directions])
        is_thin = x.shape[0] == 1 and self.hidden <= NARROW and self.engine == _engines.chosen.value == "auto"
        is_paired = self.bidirectional and is_thin and carry is None
        for depth in depths:
            if depth and self.dropout and scope.train:
                x = functions.dropout(x, self.dropout, scope.key())
            children = {
                f"l{depth}{suffix}": _Direction(replace(self, reverse=reverse), depth == 0, is_chunk)
                for suffix, reverse in directions.items()
            }
            if is_paired:
                results = self._both_at_once(scope, children, x, steps)
            else:
                results = [scope(name, layer, x, steps=steps, carry=carries[name]) for name, layer in children.items()]
            outputs, finals = zip(*results)
            x, carries = jnp.concatenate(outputs, -1), carries | dict(zip(children, finals))
        if self.last:
            y = jnp.concatenate([jax.tree.leaves(final)[0] for final in finals], -1).astype(x.dtype)
        else:
            y = scope.pass_on(x, steps)
        return (y, carries if len(carries) > 1 else carries["l0"]) if self.return_carry else y

    def _both_at_once(
        self, scope: Scope, children: dict[str, "_Direction"], x: Array, steps: Steps | None
    ) -> list[Any]:
        """Both directions as one mapped call, which gives each a core. The second gets its steps in the other order."""
        (lengths, cont), first = steps or Steps(), next(iter(children.values()))
        flip = partial(jnp.flip, axis=1) if lengths is None else partial(backwards, lengths=lengths)
        weights = [scope(name, _Weights(layer), x) for name, layer in children.items()]
        if cont is not None:  # backwards, each boundary is met one step later
            cont = jnp.stack([cont, jnp.concatenate([jnp.ones_like(cont[:, :1]), flip(cont)[:, :-1]], 1)])

        def run(x: Array, weights: Any, cont: Array | None) -> Any:
            return self._cell(x.dtype)[0](x, weights, None, cont=cont, lengths=lengths, static=first.static(scope))

        y, carry = jax.vmap(run)(jnp.stack([x, flip(x)]), jax.tree.map(lambda *pair: jnp.stack(pair), *weights), cont)
        return [(y, jax.tree.map(itemgetter(side), carry)) for side, y in enumerate((y[0], flip(y[1])))]

    def _by_child(self, carry: Any, children: list[str]) -> dict[str, Any]:
        if carry is None or (len(children) == 1 and not isinstance(carry, Mapping)):
            return dict.fromkeys(children, carry)
        if not isinstance(carry, Mapping) or set(carry) != set(children):
            got = f"has {list(carry)}" if isinstance(carry, Mapping) else f"is a {type(carry).__name__}"
            raise ValueError(f"{type(self).__name__}: carry {got}, but needs to be a dict with {children}")
        return {child: carry[child] for child in children}

    def _cell(self, dtype: Any) -> tuple[Callable[..., Any], int, tuple[str, ...], dict[str, Any]]:
        """The function, its number of gates, the names of its biases, and the dtype of each part of its carry."""
        raise NotImplementedError


class _Direction(Module):
    """One layer in one direction. Gives every step's h and the final carry."""

    stack: _Recurrent
    takes_static: bool
    is_chunk: bool

    def static(self, scope: Scope) -> Array | None:
        return scope.static if self.takes_static else None

    def weights(self, scope: Scope, x: Array) -> dict[str, Array]:
        stack, hidden, static = self.stack, self.stack.hidden, self.static(scope)
        _, gates, biases, _ = stack._cell(x.dtype)
        default, width = uniform(hidden), gates * hidden
        weights = {
            "wx": scope.param("wx", (x.shape[-1], width), stack.w_init or default),
            "wh": scope.param("wh", (hidden, width), stack.wh_init or stack.w_init or default),
        }
        for name in biases:
            weights[name] = scope.param(name, (width,), stack.b_init or default) if stack.bias else jnp.zeros(width)
        if static is not None:
            weights["ws"] = scope.param("ws", (static.shape[1], width), stack.w_init or default)
        return weights

    def forward(self, scope: Scope, x: Array, *, steps: Steps | None = None, carry: Any = None) -> tuple[Array, Any]:
        stack, weights, static = self.stack, self.weights(scope, x), self.static(scope)
        function, _, _, parts = stack._cell(x.dtype)
        if self.is_chunk:
            carry = self._continued(scope, carry, (len(x), stack.hidden), parts)
        lengths, cont = steps or Steps()
        y, carry = function(
            x, weights, carry, cont=cont, lengths=lengths, static=static, reverse=stack.reverse, engine=stack.engine
        )
        if self.is_chunk:
            for name, part in zip(parts, jax.tree.leaves(carry)):
                scope.set_carry(name, part)
        return y, carry

    def _continued(self, scope: Scope, first: Any, shape: tuple[int, int], dtypes: dict[str, Any]) -> Any:
        """The last chunk's carry, or `first` at the start of a stream."""
        parts = [scope.carry(name, shape, dtype) for name, dtype in dtypes.items()]
        if first is not None:
            layer, given = type(self.stack).__name__, first if isinstance(first, tuple | list) else [first]
            if len(given) != len(parts):
                raise ValueError(f"{layer}: carry has {len(given)} arrays, but needs {' and '.join(dtypes)}")
            started = scope.carry("started", (shape[0], 1), bool)
            scope.set_carry("started", jnp.ones_like(started))
            given = [_inputs.shaped(layer, f"the carry's {name}", part, shape) for name, part in zip(dtypes, given)]
            parts = [jnp.where(started, part, start.astype(part.dtype)) for part, start in zip(parts, given)]
        return tuple(parts) if len(parts) > 1 or isinstance(self.stack, Recurrent) else parts[0]


class _Weights(Module):
    """Gives a direction's weights without running it."""

    direction: _Direction

    def forward(self, scope: Scope, x: Array) -> dict[str, Array]:
        return self.direction.weights(scope, x)


class LSTM(_Recurrent):
    """`layers.lstm`, stacked `layers` deep. See docs/reference.md for the options that all recurrent modules share."""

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


class _OwnCell(Module):
    """Puts these arguments before the shared ones."""

    cell: CellFunction
    hidden: int
    gates: int = 3
    states: int = 2


class Recurrent(_Recurrent, _OwnCell):
    """`layers.recur` with your own `cell(from_x, from_h, state)`, and the options of `LSTM`.

    Attributes:
        gates: how many arrays `from_x` and `from_h` each hold.
        states: how many the state holds. A carry is a tuple of that many, and is at least float32.
        hidden_bias: give `from_h` its own bias `bh`, for a cell that does not simply add it to `from_x`.

    >>> def minimal_gru(from_x, from_h, state):
    ...     z = jax.nn.sigmoid(from_x[0] + from_h[0])
    ...     return (z * state[0] + (1 - z) * jnp.tanh(from_x[1] + from_h[1]),)
    >>> params, _ = Recurrent(minimal_gru, 4, gates=2, states=1).init(jax.random.key(0), jnp.ones((2, 5, 3)))
    >>> jax.tree.map(jnp.shape, params)
    {'l0': {'b': (8,), 'wh': (4, 8), 'wx': (3, 8)}}
    """

    _: KW_ONLY
    hidden_bias: bool = False

    def _cell(self, dtype: Any) -> Any:
        gates, states = (
            _inputs.whole("Recurrent", "gates", self.gates),
            _inputs.whole("Recurrent", "states", self.states),
        )
        parts = dict.fromkeys(state_names(states), _inputs.wide(dtype))

        def run(x: Array, weights: Any, carry: Any, **options: Any) -> Any:
            if carry is None:
                carry = (zero_rows(x, self.hidden),) * states
            elif isinstance(carry, tuple | list) and len(carry) != states:
                raise ValueError(f"Recurrent: carry has {len(carry)} arrays, but states is {states}")
            return functions.recur(self.cell, x, weights, carry, **options)

        return run, gates, ("b", "bh")[: 1 + self.hidden_bias], parts
