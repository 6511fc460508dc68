"""The `"fused"` engine: the steps of an LSTM or a GRU in one GPU launch each way.

Only the recurrence is in the kernel. The input's product and the weights' gradients are large products around it,
and it keeps what the tuned scan keeps, so that the scan can stand in for it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._cells import Blocks, Options, Steps, Weights, finish_step, restart, step_back
from .._inputs import widen
from . import recurrent as scan
from . import resident
from .cuda import asks_for_full_precision
from .matmul import product
from .recurrent import History
from .resident import ROWS, UNITS
from .sharding import vary_alike


def takes(options: Options, steps: Steps, weights: Weights) -> bool:
    """Whether the kernel can hold these weights, at the precision that is asked for."""
    dtype = steps.x.dtype
    is_precise = dtype.itemsize == 2 or (dtype == jnp.float32 and not asks_for_full_precision())
    return is_precise and resident.fits(len(weights.wh), options.cell.gates, dtype)


def _filled(x: Array, *multiples: int) -> Array:
    """`x` with zeros up to a multiple along each of its last axes. A unit with zero weights stays at zero."""
    multiples = (1,) * (x.ndim - len(multiples)) + multiples
    return jnp.pad(x, [(0, -size % multiple) for size, multiple in zip(x.shape, multiples)])


def _to_tiles(tree: Any) -> Any:
    """From (..., N, H) to (..., blocks, H, ROWS)."""

    def convert(x: Array) -> Array:
        x = _filled(widen(x), ROWS, UNITS)
        return x.reshape(*x.shape[:-2], -1, ROWS, x.shape[-1]).mT

    return jax.tree.map(convert, tree)


def _from_tiles(tree: Any, steps: Steps) -> Any:
    batch, hidden = steps.state[0].shape
    tree = jax.tree.map(lambda x: x.mT.reshape(*x.shape[:-3], -1, x.shape[-2])[..., :batch, :hidden], tree)
    return vary_alike((tree, steps.x))[0]


def _masks(steps: Steps) -> Any:
    def convert(mask: Array) -> Array:
        return _filled(mask[..., 0].T.astype(jnp.int32), ROWS).reshape(mask.shape[1], -1, ROWS)

    return jax.tree.map(convert, (steps.goes_on, steps.real))


def _gate_matrices(options: Options, weights: Weights) -> Array:
    """(H, gates, H)"""
    hidden = len(weights.wh)
    return _filled(weights.wh.reshape(hidden, options.cell.gates, hidden), UNITS, 1, UNITS)


def _forward(options: Options, steps: Steps, weights: Weights) -> tuple[tuple[Array, Blocks], History]:
    cell = options.cell

    def step(multiply: Any, state: Blocks, bh: Blocks | None, from_x: Blocks, masks: Any) -> tuple[Blocks, Any]:
        goes_on, real = masks
        state = restart(state, goes_on)
        from_h = multiply(state[:1])
        kept = cell.activate(from_x, from_h if bh is None else tuple(map(jnp.add, from_h, bh)))
        after, y = finish_step(cell, kept, state, real)
        return after, (y, kept, state[1:])

    from_x = product(steps.x.swapaxes(0, 1), weights.wx) + scan.offset(steps, weights)[None]
    from_x = _to_tiles(tuple(jnp.split(from_x, cell.gates, -1)))
    bh = None
    if weights.bh is not None:
        bh = tuple(jnp.tile(_filled(part, UNITS)[:, None], (1, ROWS)) for part in jnp.split(weights.bh, cell.gates))
    like = from_x[0]
    outputs = like, (like,) * cell.kept, (like,) * len(steps.state[1:])
    matrices = _gate_matrices(options, weights).transpose(1, 2, 0)
    swept = resident.sweep(step, matrices, _to_tiles(steps.state), bh, from_x, _masks(steps), outputs, options.reverse)
    state, (y, kept, rest) = _from_tiles(swept, steps)
    y = y.swapaxes(0, 1).astype(steps.x.dtype)
    return (y, state), (y, kept, rest)


def _backward(
    options: Options, steps: Steps, weights: Weights, history: History, cotangents: tuple[Array, Blocks]
) -> tuple[Steps, Weights]:
    cell, (y, kept, rest), (dy, d_state) = options.cell, history, cotangents

    def step(multiply: Any, d_state: Blocks, _: None, inputs: Any, masks: Any) -> tuple[Blocks, Any]:
        (kept, state, dy), (goes_on, real) = inputs, masks
        d_from_x, d_from_h, (dh, *d_rest) = step_back(cell, kept, state, real, d_state, dy)
        (through_wh,) = multiply(d_from_h)
        return restart((dh + through_wh, *d_rest), goes_on), (d_from_x, d_from_h)[: len(outputs)]

    entering_h = scan.entering_h(steps, y, 0, y.shape[1], options.reverse)
    inputs = _to_tiles((kept, (entering_h, *rest), dy.swapaxes(0, 1)))
    outputs = ((inputs[-1],) * cell.gates,) * (1 if weights.bh is None else 2)
    matrix = _gate_matrices(options, weights)
    matrix = matrix.reshape(1, len(matrix), -1)
    swept = resident.sweep(step, matrix, _to_tiles(d_state), None, inputs, _masks(steps), outputs, not options.reverse)
    d_state, blocks = _from_tiles(swept, steps)
    d_from_x, d_from_h = (jnp.concatenate(blocks[side], -1) for side in (0, -1))
    dx, d_static, d_weights = scan.gradients(steps, weights, steps.x.swapaxes(0, 1), entering_h, d_from_x, d_from_h)
    return steps._replace(x=dx, state=d_state, from_static=d_static), d_weights


def _or_scan(fused: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """The scan takes over beyond the kernel's limits, and for second derivatives, since a kernel has no tangent."""

    def run(options: Options, steps: Steps, weights: Weights, *rest: Any) -> Any:
        if not takes(options, steps, weights):
            return twin(options, steps, weights, *rest)
        call = jax.custom_jvp(partial(fused, options))
        call.defjvp(lambda inputs, tangents: jax.jvp(partial(twin, options), inputs, tangents))
        return call(steps, weights, *rest)

    return run


forward, backward = _or_scan(_forward, scan.forward), _or_scan(_backward, scan.backward)
