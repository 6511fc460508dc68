"""Cells that fnet does not have, through `layers.recur` and as a hand-written `lax.scan`."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.nn import sigmoid

import fnet

from . import harness
from .harness import Case, Program
from .recurrent import FRESH_SHAPES, SHAPES


def coupled_lstm(from_x: Any, from_h: Any, state: Any) -> Any:
    """An LSTM whose input gate is one less its forget gate (Greff et al., 2017)."""
    f, g, o = map(jnp.add, from_x, from_h)
    c = sigmoid(f) * state[1] + (1 - sigmoid(f)) * jnp.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def scanned(cell: Any, gates: int, hoists: bool, weights: Any, x: jax.Array, carry: Any) -> jax.Array:
    """With `hoists`, the input's product is made for all steps before the loop."""

    def step(state: Any, item: jax.Array) -> Any:
        from_x = item if hoists else item @ weights["wx"] + weights["b"]
        state = cell(jnp.split(from_x, gates, 1), jnp.split(state[0] @ weights["wh"], gates, 1), state)
        return state, state[0]

    x = x.swapaxes(0, 1)
    return lax.scan(step, carry, x @ weights["wx"] + weights["b"] if hoists else x)[1].swapaxes(0, 1)


def programs(shape: tuple[int, ...], backward: bool) -> Iterator[Program]:
    x, model = harness.normal(*shape[:3]), fnet.Recurrent(coupled_lstm, shape[3], gates=3, states=2)
    weights, carry = model.init(jax.random.key(0), x)[0]["l0"], (jnp.zeros((shape[0], shape[3])),) * 2
    ours = partial(fnet.layers.recur, coupled_lstm, carry=carry)
    yield from harness.layer_programs("fnet", lambda weights, x: ours(x, weights)[0], weights, x, backward)
    for hoists in (False, True):
        theirs = partial(scanned, coupled_lstm, 3, hoists, carry=carry)
        yield from harness.layer_programs("scan", theirs, weights, x, backward)


def cases(options: Namespace) -> Iterator[Case]:
    for shape in FRESH_SHAPES if options.fresh else SHAPES:
        batch, steps, features, hidden = shape
        flops = (2 if options.forward else 6) * batch * steps * (features + hidden) * 3 * hidden
        name = f"coupled LSTM {batch}x{steps}x{features} to {hidden}"
        yield Case(name, partial(programs, shape, not options.forward), flops=flops)
