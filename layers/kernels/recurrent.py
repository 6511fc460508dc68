"""The tuned scan behind the LSTM, GRU and RNN.

Time is cut into chunks. Only the recurrent product is made step by step; the input's product and the gradients
of the input and the weights are one large product a chunk. The backward pass keeps the gates and the states.

XLA does not vectorise a loop that reads one dynamic slice at two offsets, so each gate is sliced on its own.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from .._cells import Blocks, Options, Steps, Weights, finish_step, restart, step_back
from .._inputs import wide, widen
from .chunks import over_chunks, read, write
from .matmul import product, product_nt, product_tn, transposed
from .scheduling import stored
from .sharding import zeros

CHUNK_ROWS = 2048  # enough for a product at full speed
SHARED_STATES = 2**16  # from this many in a chunk, threads share its products
PACKING_ROWS = 64  # from this many rows on, it hardly matters how a product's right side is laid out

History = tuple[Array, Blocks, Blocks]
"""The output; then each step's kept values, and its entering state apart from h, as (T, N, H) arrays."""


def _chunk_steps(x: Array, hidden: int) -> int:
    """Short sequences are cut too, to save memory, unless adding up the weights' gradients would cost more."""
    batch, length, features = x.shape
    rows = max(batch * length // 6, features + hidden, SHARED_STATES // hidden, min(16 * batch, 512))
    return min(rows, CHUNK_ROWS) // batch


def entering_h(steps: Steps, y: Array, start: Any, size: int, reverse: bool) -> Array:
    """The h that entered each step of a chunk, (size, N, H). It is read back from the output, not stored twice."""
    before = start + jnp.arange(size) + (1 if reverse else -1)
    ran = ((before >= 0) & (before < y.shape[1]))[:, None, None]
    if steps.real is not None:
        ran &= steps.real.take(before, 1, mode="clip").swapaxes(0, 1)
    h = jnp.where(ran, widen(y.take(before, 1, mode="clip").swapaxes(0, 1)), steps.state[0][None])
    return restart((h,), None if steps.goes_on is None else _time_major(steps.goes_on, start, size))[0]


def offset(steps: Steps, weights: Weights) -> Array:
    """What is added to the input's product at every step, (N or 1, gates · H)."""
    return weights.b[None] if steps.from_static is None else weights.b[None] + steps.from_static


def gradients(
    steps: Steps, weights: Weights, x: Array, h: Array, d_from_x: Array, d_from_h: Array
) -> tuple[Array, Array | None, Weights]:
    """What some steps add to the gradients of x, the static input and the weights. Arguments are time-major."""
    in_place = h.shape[-1] <= 128  # for narrow products, transposing costs more than it saves
    d_weights = Weights(
        wx=product_tn(x, d_from_x.astype(x.dtype), in_place),
        wh=product_tn(h.astype(x.dtype), d_from_h.astype(x.dtype), in_place),
        b=d_from_x.sum((0, 1)),
        bh=None if weights.bh is None else d_from_h.sum((0, 1)),
    )
    dx = product_nt(d_from_x.astype(x.dtype), weights.wx).swapaxes(0, 1)
    return dx, None if steps.from_static is None else d_from_x.sum(0), d_weights


def _at(x: Array, t: Any, axis: int = 0) -> Array:
    return read(x, t, 1, axis).squeeze(axis)


def _masks_at(steps: Steps, t: Any) -> tuple[Array | None, Array | None]:
    return jax.tree.map(lambda mask: _at(mask, t, 1), (steps.goes_on, steps.real))


def _time_major(x: Array, start: Any, size: int) -> Array:
    return read(x, start, size, 1).swapaxes(0, 1)


def _block(z: Array, gate: int, hidden: int) -> Array:
    return z[..., gate * hidden : (gate + 1) * hidden]


def _each_step(body: Any, state: Any, size: int, reverse: bool) -> Any:
    return lax.fori_loop(0, size, lambda index, state: body(size - 1 - index if reverse else index, state), state)


def forward(options: Options, steps: Steps, weights: Weights) -> tuple[tuple[Array, Blocks], History]:
    cell, x = options.cell, steps.x
    (batch, length, _), hidden = x.shape, weights.wh.shape[0]
    added = offset(steps, weights)

    def chunk(start: Any, size: int, carried: Any) -> Any:
        projected = product(_time_major(x, start, size), weights.wx)

        def from_x(index: Any, gate: int) -> Array:
            corner = (index, 0, gate * hidden)
            block = lax.dynamic_slice(projected, corner, (1, batch, hidden), allow_negative_indices=False)
            return block[0] + _block(added, gate, hidden)

        def step(index: Any, carried: Any) -> Any:
            state, y, history = carried
            goes_on, real = _masks_at(steps, start + index)
            state = restart(state, goes_on)
            from_h = product(state[0].astype(x.dtype), weights.wh)
            if weights.bh is not None:
                from_h += weights.bh[None]
            gates = range(cell.gates)
            kept = cell.activate(
                tuple(from_x(index, gate) for gate in gates), tuple(_block(from_h, gate, hidden) for gate in gates)
            )
            news = kept, state[1:]
            history = jax.tree.map(lambda old, new: write(old, new[None], start + index), history, news)
            state, output = finish_step(cell, kept, state, real)
            return state, write(y, output[:, None], start + index, 1), history

        return _each_step(step, carried, size, options.reverse)

    blank = zeros((length, batch, hidden), wide(x.dtype), x)
    y = zeros((batch, length, hidden), wide(x.dtype), x)
    start = steps.state, y, ((blank,) * cell.kept, (blank,) * len(steps.state[1:]))
    state, y, history = over_chunks(chunk, start, length, _chunk_steps(x, hidden), options.reverse)
    y = y.astype(x.dtype)
    return (y, state), (y, *history)


def backward(
    options: Options, steps: Steps, weights: Weights, history: History, cotangents: tuple[Array, Blocks]
) -> tuple[Steps, Weights]:
    cell, x, (dy, d_state) = options.cell, steps.x, cotangents
    (batch, length, _), hidden = x.shape, weights.wh.shape[0]
    # Each step repacks the weights. For a few wide rows, that is much quicker from a transposed copy.
    wh_t = transposed(weights.wh) if 1 < batch < PACKING_ROWS and x.dtype != jnp.bfloat16 else None

    def through_wh(d_from_h: Array) -> Array:
        return product_nt(weights.wh, d_from_h).T if wh_t is None else product(d_from_h, wh_t)

    def chunk(start: Any, size: int, carried: Any) -> Any:
        entering = stored(entering_h(steps, history[0], start, size, options.reverse))

        def store(buffer: Array, blocks: Blocks, index: Any) -> Array:
            for gate, block in enumerate(blocks):
                corner = (index, 0, gate * hidden)
                buffer = lax.dynamic_update_slice(buffer, block[None], corner, allow_negative_indices=False)
            return buffer

        def step(index: Any, carried: Any) -> Any:
            d_state, d_from_x, d_from_h = carried
            goes_on, real = _masks_at(steps, start + index)
            kept, rest = jax.tree.map(lambda values: _at(values, start + index), history[1:])
            state = _at(entering, index), *rest
            own_dy = widen(_at(dy, start + index, 1))
            x_blocks, h_blocks, (dh, *d_rest) = step_back(cell, kept, state, real, d_state, own_dy)
            d_from_h = store(d_from_h, h_blocks, index)
            if d_from_x is not None:
                d_from_x = store(d_from_x, x_blocks, index)
            dh += through_wh(_at(d_from_h, index).astype(x.dtype))
            return restart((dh, *d_rest), goes_on), d_from_x, d_from_h

        d_state, dx, sums = carried
        blank = zeros((size, batch, cell.gates * hidden), wide(x.dtype), x)
        # Only a cell with a bias on each side treats the two products differently.
        buffers = (None if weights.bh is None else blank), blank
        d_state, d_from_x, d_from_h = _each_step(step, (d_state, *buffers), size, not options.reverse)
        d_from_x = d_from_h if d_from_x is None else d_from_x
        own_dx, *terms = gradients(steps, weights, _time_major(x, start, size), entering, d_from_x, d_from_h)
        return d_state, write(dx, own_dx, start, 1), jax.tree.map(jnp.add, sums, tuple(terms))

    dx, sums = jax.tree.map(lambda a: zeros(a.shape, wide(x.dtype), x), (x, (steps.from_static, weights)))
    d_state, dx, (d_static, d_weights) = over_chunks(
        chunk, (d_state, dx, sums), length, _chunk_steps(x, hidden), not options.reverse
    )
    return steps._replace(x=dx, state=d_state, from_static=d_static), d_weights
