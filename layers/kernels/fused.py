"""The `"fused"` engine: the steps of an LSTM or a GRU in one GPU launch each way.

Only the recurrence is in the kernel. The input's product and the weights' gradients are large products around it,
and it keeps what the scan keeps, so that the scan can stand in for it.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .._cells import Blocks, Options, Steps, Weights, restart
from .._inputs import widen
from . import resident, scan
from .cuda import asks_for_full_precision
from .resident import ROWS, UNITS
from .scan import Gradients, History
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


def _forward(options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks, History]:
    cell = options.cell

    def step(multiply: Any, state: Blocks, bh: Blocks | None, from_x: Blocks, masks: Any) -> tuple[Blocks, Any]:
        goes_on, real = masks
        state = restart(state, goes_on)
        from_h = multiply(state[:1])
        return scan.step(cell, from_x, from_h if bh is None else tuple(map(jnp.add, from_h, bh)), state, real)

    from_x = _to_tiles(tuple(jnp.split(scan.from_inputs(steps, weights), cell.gates, -1)))
    bh = None
    if weights.bh is not None:
        bh = tuple(jnp.tile(_filled(part, UNITS)[:, None], (1, ROWS)) for part in jnp.split(weights.bh, cell.gates))
    like = from_x[0]
    outputs = like, History((like,) * cell.kept, (like,) * len(steps.state[1:]))
    matrices = _gate_matrices(options, weights).transpose(1, 2, 0)
    swept = resident.sweep(step, matrices, _to_tiles(steps.state), bh, from_x, _masks(steps), outputs, options.reverse)
    state, (y, history) = _from_tiles(swept, steps)
    return y.swapaxes(0, 1).astype(steps.x.dtype), state, history


def _backward(
    options: Options, steps: Steps, weights: Weights, y: Array, history: History, dy: Array, d_state: Blocks
) -> Gradients:
    cell, (kept, rest) = options.cell, history

    def step(multiply: Any, d_state: Blocks, _: None, inputs: Any, masks: Any) -> tuple[Blocks, Any]:
        (kept, state, dy), (goes_on, real) = inputs, masks
        d_from_x, d_from_h, (dh, *d_rest) = scan.step_back(cell, kept, state, real, d_state, dy)
        (through_wh,) = multiply(d_from_h)
        return restart((dh + through_wh, *d_rest), goes_on), (d_from_x, d_from_h)[: len(outputs)]

    entering_h = scan.entering_h(steps, y, options.reverse)
    inputs = _to_tiles((kept, (entering_h, *rest), dy.swapaxes(0, 1)))
    outputs = ((inputs[-1],) * cell.gates,) * (2 - cell.adds_products)
    matrix = _gate_matrices(options, weights)
    matrix = matrix.reshape(1, len(matrix), -1)
    swept = resident.sweep(step, matrix, _to_tiles(d_state), None, inputs, _masks(steps), outputs, not options.reverse)
    d_state, blocks = _from_tiles(swept, steps)
    d_from_x, d_from_h = (jnp.concatenate(blocks[side], -1) for side in (0, -1))
    return scan.gradients(steps, weights, entering_h, d_state, d_from_x, d_from_h)


def _or_scan(fused: Callable[..., Any], twin: Callable[..., Any]) -> Callable[..., Any]:
    """The scan takes over beyond the kernel's limits."""
    return lambda *args: (fused if takes(*args[:3]) else twin)(*args)


forward, backward = _or_scan(_forward, scan.forward), _or_scan(_backward, scan.backward)
