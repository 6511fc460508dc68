"""The native twins of the portable scan's two passes."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from ..._cells import Blocks, Options, Steps, Weights
from ..._inputs import wide
from .. import scan
from ..native.routine import Routine
from ..scan import Gradients, History
from ..sharding import vary_alike
from . import recurrent_backward, recurrent_forward
from .schedule import Ranking


def _twin(portable: Any, kernel: Any, optional: tuple[int, ...]) -> Routine:
    def without_ranking(options: Options, steps: Steps, weights: Weights, _: Any, *rest: Any) -> Any:
        return portable(options, steps, weights, *rest)

    return Routine(without_ranking, kernel.plan, kernel.body, optional)


_forward = _twin(scan.forward, recurrent_forward, optional=(2,))  # the history
_backward = _twin(scan.backward, recurrent_backward, optional=(0, 3))  # the gradients of x and of the weights


def _ranking(steps: Steps) -> Ranking | None:
    if steps.real is None:
        return None
    lengths = steps.real.sum((1, 2), jnp.int32)
    negated, rows = lax.sort(vary_alike((-lengths, lax.iota(jnp.int32, len(lengths)))), num_keys=2)
    return Ranking(rows, -negated)


def forward(options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks, History]:
    (batch, length, _), h = steps.x.shape, steps.state[0]
    y = jax.ShapeDtypeStruct((batch, length, h.shape[1]), steps.x.dtype)
    record: Any = jax.ShapeDtypeStruct((length, batch, h.shape[1]), h.dtype)
    history = History((record,) * options.cell.kept, (record,) * (options.cell.states - 1))
    return _forward(options, (steps, weights, _ranking(steps)), (y, steps.state, history))


def backward(options: Options, steps: Steps, weights: Weights, *rest: Any) -> Gradients:
    d_weights = jax.tree.map(lambda w: jax.ShapeDtypeStruct(w.shape, wide(w.dtype)), weights)
    outputs = steps.x, steps.state, steps.from_static, d_weights
    return Gradients(*_backward(options, (steps, weights, _ranking(steps), *rest), outputs))
