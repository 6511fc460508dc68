"""The portable recurrence, for GPUs, for export, and for CPUs without the native engine.

Only the recurrent product is made step by step. The input's product, and the gradients of the input and the weights,
are large products around the loop.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._cells import Blocks, Options, Steps, Weights, hold, restart
from .._inputs import widen
from .cells import Cell
from .elementwise import JAX_OPERATIONS
from .matmul import product, product_nt, product_tn


class History(NamedTuple):
    """Each step's kept values, and its entering state apart from h, as (T, N, H) arrays with zeros in the padding."""

    kept: Blocks
    rest: Blocks


class Gradients(NamedTuple):
    x: Array
    state: Blocks
    from_static: Array | None
    weights: Weights


def _as_blocks(values: Any, like: Array) -> Blocks:
    """A program gives a scalar where its result is a constant."""
    return tuple(value.astype(like.dtype) if jnp.ndim(value) else jnp.full_like(like, value) for value in values)


def step(cell: Cell, from_x: Blocks, from_h: Blocks, state: Blocks, real: Array | None) -> tuple[Blocks, Any]:
    """The next state; then the output and this step's history."""
    new, kept = (_as_blocks(part, state[0]) for part in cell.advance(JAX_OPERATIONS, from_x, from_h, state))
    return hold(new, state, real), (*restart(new[:1], real), History(restart(kept, real), restart(state[1:], real)))


def step_back(
    cell: Cell, kept: Blocks, state: Blocks, real: Array | None, d_state: Blocks, dy: Array
) -> tuple[Blocks, Blocks, Blocks]:
    """The gradients of each gate's two products, and of the entering state apart from its way through wh."""
    gradients = cell.retreat(JAX_OPERATIONS, kept, state, (d_state[0] + dy, *d_state[1:]))
    d_from_x, d_from_h, d_entering = (_as_blocks(part, dy) for part in gradients)
    return restart(d_from_x, real), restart(d_from_h, real), hold(d_entering, d_state, real)


def _time_major(tree: Any) -> Any:
    return jax.tree.map(lambda array: array.swapaxes(0, 1), tree)


def from_inputs(steps: Steps, weights: Weights) -> Array:
    """Every step's `from_x`, (T, N, gates · H)."""
    offset = weights.b[None] if steps.from_static is None else weights.b[None] + steps.from_static
    return product(_time_major(steps.x), weights.wx) + offset[None]


def entering_h(steps: Steps, y: Array, reverse: bool) -> Array:
    """The h that entered each step, (T, N, H). It is read back from the output, not stored twice."""
    before = jnp.arange(y.shape[1]) + (1 if reverse else -1)
    ran = ((before >= 0) & (before < y.shape[1]))[None, :, None]
    if steps.real is not None:
        ran &= steps.real.take(before, 1, mode="clip")
    h = jnp.where(ran, widen(y.take(before, 1, mode="clip")), steps.state[0][:, None])
    return _time_major(restart(restart((h,), steps.goes_on), steps.real)[0])


def gradients(steps: Steps, weights: Weights, h: Array, d_state: Blocks, d_from_x: Array, d_from_h: Array) -> Gradients:
    """From those of every step's two products. Arguments are time-major."""
    dtype = steps.x.dtype
    d_weights = Weights(
        wx=product_tn(_time_major(steps.x), d_from_x.astype(dtype)),
        wh=product_tn(h.astype(dtype), d_from_h.astype(dtype)),
        b=d_from_x.sum((0, 1)),
        bh=None if weights.bh is None else d_from_h.sum((0, 1)),
    )
    dx = _time_major(product_nt(d_from_x.astype(dtype), weights.wx)).astype(dtype)
    return Gradients(dx, d_state, None if steps.from_static is None else d_from_x.sum(0), d_weights)


def forward(options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks, History]:
    cell, dtype = options.cell, steps.x.dtype

    def advance(state: Blocks, inputs: Any) -> Any:
        from_x, (goes_on, real) = inputs
        state = restart(state, goes_on)
        from_h = product(state[0].astype(dtype), weights.wh)
        if weights.bh is not None:
            from_h += weights.bh[None]
        return step(cell, tuple(jnp.split(from_x, cell.gates, 1)), tuple(jnp.split(from_h, cell.gates, 1)), state, real)

    inputs = from_inputs(steps, weights), _time_major((steps.goes_on, steps.real))
    state, (y, history) = lax.scan(advance, steps.state, inputs, reverse=options.reverse)
    return _time_major(y).astype(dtype), state, history


def backward(
    options: Options, steps: Steps, weights: Weights, y: Array, history: History, dy: Array, d_state: Blocks
) -> Gradients:
    def retreat(d_state: Blocks, inputs: Any) -> Any:
        h, (kept, rest), (dy, goes_on, real) = inputs
        *blocks, (dh, *d_rest) = step_back(options.cell, kept, (h, *rest), real, d_state, dy)
        d_from_x, d_from_h = (jnp.concatenate(side, 1) for side in blocks)
        dh += product_nt(d_from_h.astype(y.dtype), weights.wh)
        return restart((dh, *d_rest), goes_on), (d_from_x, d_from_h)[: 2 - options.cell.adds_products]

    h = entering_h(steps, y, options.reverse)
    inputs = h, history, _time_major((widen(dy), steps.goes_on, steps.real))
    d_state, d_products = lax.scan(retreat, d_state, inputs, reverse=not options.reverse)
    return gradients(steps, weights, h, d_state, d_products[0], d_products[-1])


def as_passes(forward: Any, backward: Any) -> tuple[Any, Any]:
    """A pair like this file's, in the form that `Kernel` takes."""

    def forward_pass(options: Options, steps: Steps, weights: Weights) -> Any:
        y, state, history = forward(options, steps, weights)
        return (y, state), (y, history)

    def backward_pass(options: Options, steps: Steps, weights: Weights, residuals: Any, cotangents: Any) -> Any:
        dx, d_state, d_static, d_weights = backward(options, steps, weights, *residuals, *cotangents)
        return steps._replace(x=dx, state=d_state, from_static=d_static), d_weights

    return forward_pass, backward_pass
