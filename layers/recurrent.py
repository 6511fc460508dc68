"""The LSTM, the GRU and the Elman RNN, over whole sequences."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from . import _cells, _inputs
from ._cells import Blocks, Cell, Options, Steps, Weights
from .kernels import cuda
from .kernels import recurrent as tuned
from .kernels.kernel import Kernel
from .kernels.matmul import product
from .kernels.scheduling import when_needed
from .kernels.sharding import by_rows, vary_alike

GPU_ENGINES = {"lstm": ("cudnn", "fused"), "gru": ("fused",)}
"""`"auto"` picks none of these, because none has passed its tests on a real GPU."""


def lstm(
    x: ArrayLike,
    weights: Mapping[str, Any],
    carry: tuple[ArrayLike, ArrayLike] | None = None,
    *,
    cont: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    static: ArrayLike | None = None,
    reverse: bool = False,
    engine: str = "auto",
) -> tuple[Array, tuple[Array, Array]]:
    """Long short-term memory (Hochreiter and Schmidhuber, 1997).

        i, f, g, o = x·wx + h·wh + static·ws + b
        c = sigmoid(f)·c + sigmoid(i)·tanh(g)
        h = sigmoid(o)·tanh(c)

    Args:
        x: (N, T, D).
        weights: `wx` (D, 4H), `wh` (H, 4H), `b` (4H,), and `ws` (S, 4H) if `static` is given.
        carry: the first `(h, c)`, each (N, H). Zeros by default.
        cont: (N, T). Where it is 0 a new sequence starts at that step, from a zero carry.
        lengths: (N,). Later steps output zeros and leave the carry as it is.
        static: (N, S), an input to every step.
        reverse: run from each row's last real step to its first. `cont` marks the same boundaries.
        engine: `"auto"`; `"plain"` for the untuned definition; or, on a GPU, `"fused"` or `"cudnn"` (docs/gpu.md).

    Returns:
        Every step's h, (N, T, H), and the last `(h, c)`. A given carry keeps its dtypes; otherwise h has the
        dtype of x, and c is at least float32.
    """
    if carry is not None and (not isinstance(carry, tuple | list) or len(carry) != 2):
        raise ValueError(f"lstm: carry is a {type(carry).__name__}, but needs to be a pair (h, c)")
    y, (h, c) = _recur("lstm", _cells.LSTM, x, weights, carry, cont, lengths, static, reverse, engine)
    return y, (h, c)


def gru(
    x: ArrayLike,
    weights: Mapping[str, Any],
    carry: ArrayLike | None = None,
    *,
    cont: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    static: ArrayLike | None = None,
    reverse: bool = False,
    engine: str = "auto",
) -> tuple[Array, Array]:
    """Gated recurrent unit (Cho et al., 2014), in PyTorch's form. The arguments are those of `lstm`.

        rx, zx, nx = x·wx + static·ws + b
        rh, zh, nh = h·wh + bh
        z = sigmoid(zx + zh)
        h = z·h + (1 - z)·tanh(nx + sigmoid(rx + rh)·nh)

    `weights` holds `wx` (D, 3H), `wh` (H, 3H), `b` and `bh` (3H,). The carry is h, (N, H). It is the cell's
    memory, so by default it is at least float32.
    """
    state = None if carry is None else (carry,)
    y, (h,) = _recur("gru", _cells.GRU, x, weights, state, cont, lengths, static, reverse, engine)
    return y, h


def rnn(
    x: ArrayLike,
    weights: Mapping[str, Any],
    carry: ArrayLike | None = None,
    *,
    activation: str = "tanh",
    cont: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    static: ArrayLike | None = None,
    reverse: bool = False,
    engine: str = "auto",
) -> tuple[Array, Array]:
    """Elman's network, `h = activation(x·wx + h·wh + static·ws + b)`. The arguments are those of `lstm`.

    `weights` holds `wx` (D, H), `wh` (H, H) and `b` (H,). `activation` is `"tanh"` or `"relu"`.
    """
    _inputs.one_of("rnn", "activation", activation, _cells.ELMAN)
    state = None if carry is None else (carry,)
    y, (h,) = _recur("rnn", _cells.ELMAN[activation], x, weights, state, cont, lengths, static, reverse, engine)
    return y, h


def lstm_unit(gates: ArrayLike, c: ArrayLike, cont: ArrayLike | None = None) -> tuple[Array, Array]:
    """One LSTM step from the gates' summed inputs: `(..., 4H)` and `(..., H)` give the new `(h, c)`.

    Where `cont` `(...)` is 0, the old c is dropped. h has the dtype of `gates`, and c keeps its own.
    """
    c = _inputs.floating("lstm_unit", c, "c")
    if c.ndim == 0:
        raise ValueError("lstm_unit: c is a scalar, but needs shape (..., H)")
    gates = _inputs.floating("lstm_unit", gates, "gates")
    gates = _inputs.shaped("lstm_unit", "gates", gates, (*c.shape[:-1], 4 * c.shape[-1]))
    return _lstm_unit(gates, c, _inputs.optional("lstm_unit", "cont", cont, c.shape[:-1]))


@jax.jit
def _lstm_unit(gates: Array, c: Array, cont: Array | None) -> tuple[Array, Array]:
    goes_on = None if cont is None else (cont != 0)[..., None]
    state = _cells.restart((c.astype(_inputs.wide(gates.dtype)),), goes_on)
    h, new_c = _cells.lstm_advance(_cells.lstm_gates(*jnp.split(_inputs.widen(gates), 4, -1)), state)
    return h.astype(gates.dtype), new_c.astype(c.dtype)


def _recur(
    layer: str,
    cell: Cell,
    x: Any,
    weights: Mapping[str, Any],
    carry: Any,
    cont: Any,
    lengths: Any,
    static: Any,
    reverse: bool,
    engine: str,
) -> tuple[Array, Blocks]:
    _inputs.one_of(layer, "engine", engine, _inputs.ENGINES + GPU_ENGINES.get(layer, ()))
    x = _inputs.shaped(layer, "x", _inputs.floating(layer, x), ("N", "T", "D"))
    _check_gpu_engine(layer, engine, x, cont, static)
    batch, length, features = x.shape
    static = _inputs.optional(layer, "static", static, (batch, "S"))
    weights = _checked_weights(layer, cell, weights, features, static)
    if carry is not None:
        shape = (batch, weights["wh"].shape[0])
        names = (f"the carry's {name}" for name in "hc")
        carry = tuple(
            _inputs.shaped(layer, name, _inputs.floating(layer, part, name), shape) for name, part in zip(names, carry)
        )
    cont = _inputs.optional(layer, "cont", cont, (batch, length))
    if lengths is not None:
        lengths = _inputs.lengths(layer, lengths, batch, length)
    return _run(x, weights, carry, cont, lengths, static, Options(cell, bool(reverse)), engine)


def _check_gpu_engine(layer: str, engine: str, x: Array, cont: Any, static: Any) -> None:
    problem = None
    if engine == "fused" and jax.__version_info__ < (0, 11):
        problem = f"needs JAX 0.11 or later, but this is {jax.__version__}"
    elif engine == "cudnn" and (cont is not None or static is not None):
        problem = f"cannot take {'static' if cont is None else 'cont'}"
    elif engine == "cudnn" and x.dtype != jnp.float32:
        problem = f"needs float32, but x is {x.dtype}"
    elif engine == "cudnn" and not cuda.is_available():
        problem = "needs an NVIDIA GPU, but JAX sees none"
    if problem:
        raise ValueError(f"{layer}: engine {engine!r} {problem}; engine 'auto' has no such limit")


def _checked_weights(
    layer: str, cell: Cell, weights: Mapping[str, Any], features: int, static: Array | None
) -> dict[str, Array]:
    names = ["wx", "wh", "b"] + ["bh"] * (cell is _cells.GRU) + ["ws"] * (static is not None)
    if not isinstance(weights, Mapping):
        raise ValueError(f"{layer}: weights is a {type(weights).__name__}, but needs to be a dict of {names}")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"{layer}: weights lacks {missing}; it has {list(weights)} and needs {names}")
    if unused := [name for name in weights if name not in names]:
        hint = "; 'ws' needs the `static` input" if "ws" in unused else ""
        raise ValueError(f"{layer}: weights has {unused}, but only {names} are used{hint}")
    hidden = _inputs.shaped(layer, "wh", weights["wh"], ("H", f"{cell.gates}H")).shape[0]
    width = cell.gates * hidden
    shapes = {"wh": (hidden, width), "wx": (features, width), "b": (width,), "bh": (width,)}
    if static is not None:
        shapes["ws"] = (static.shape[1], width)
    return {name: _inputs.shaped(layer, name, weights[name], shapes[name]) for name in shapes if name in names}


@partial(jax.jit, static_argnums=(6, 7))
def _run(
    x: Array,
    weights: dict[str, Array],
    carry: Blocks | None,
    cont: Array | None,
    lengths: Array | None,
    static: Array | None,
    options: Options,
    engine: str,
) -> tuple[Array, Blocks]:
    dtype, wide = x.dtype, _inputs.wide(x.dtype)
    (batch, length, _), hidden = x.shape, weights["wh"].shape[0]
    if carry is None:
        dtypes = {_cells.LSTM: (dtype, wide), _cells.GRU: (wide,)}.get(options.cell, (dtype,))
        rows = jnp.zeros_like(x, wide)[:, :0].sum((1, 2))  # made from x, to be sharded like it
        carry = tuple(jnp.broadcast_to(rows[:, None], (batch, hidden)).astype(part) for part in dtypes)
    state = tuple(part.astype(wide) for part in carry)
    real = None if lengths is None else _inputs.real_steps(lengths, length)[..., None]
    if lengths is not None:
        spoil = _inputs.nan_outside(lengths, length + 1, wide)[:, None]
        real |= jnp.isnan(spoil)[..., None]  # type: ignore[operator]
        x, state = (jnp.where(real, x, 0) * spoil[..., None].astype(dtype), tuple(part * spoil for part in state))
    from_static = None if static is None else product(static.astype(dtype), weights["ws"].astype(dtype))
    steps = Steps(x, state, from_static, _goes_on(cont, real, options.reverse), real)
    bh = weights["bh"].astype(wide) if "bh" in weights else None
    cast = Weights(weights["wx"].astype(dtype), weights["wh"].astype(dtype), weights["b"].astype(wide), bh)
    y, state = _by_engine(engine, options, steps, cast)
    return y, tuple(after.astype(before.dtype) for after, before in zip(state, carry))


def _by_engine(engine: str, options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks]:
    """The GPU engines are imported on demand, to keep `import fnet` quick."""
    if engine == "fused":
        from .kernels import fused

        x = cuda.required(steps.x, "engine 'fused' needs an NVIDIA GPU, but this program is for another platform")
        return Kernel(_plain, fused.forward, fused.backward)(engine, options, steps._replace(x=x), weights)
    if engine == "cudnn" and steps.x.size and weights.wh.size:
        from .kernels import cudnn

        return by_rows(partial(cudnn.run, options), partial(_plain, options), steps, weights)
    return _kernel("plain" if steps.x.shape[1] == 1 else engine, options, steps, weights)  # one step has no loop


def _goes_on(cont: Array | None, real: Array | None, reverse: bool) -> Array | None:
    """Whether each step continues from the one that ran before it."""
    if cont is None:
        return None
    goes_on = (cont != 0)[..., None]
    if real is not None:
        goes_on |= ~real
    # Backwards, the boundary in front of step t + 1 is crossed on the way to step t.
    return jnp.concatenate([goes_on[:, 1:], jnp.ones_like(goes_on[:, :1])], 1) if reverse else goes_on


def _plain(options: Options, steps: Steps, weights: Weights) -> tuple[Array, Blocks]:
    cell, dtype = options.cell, steps.x.dtype
    steps, weights = vary_alike((steps, weights))

    def step(state: Blocks, inputs: tuple[Array, Array | None, Array | None]) -> tuple[Blocks, Array]:
        x, goes_on, real = inputs
        state = _cells.restart(state, goes_on)
        from_x = product(x, weights.wx) + weights.b[None]
        from_h = product(state[0].astype(dtype), weights.wh)
        if steps.from_static is not None:
            from_x += steps.from_static
        if weights.bh is not None:
            from_h += weights.bh[None]
        kept = cell.activate(tuple(jnp.split(from_x, cell.gates, 1)), tuple(jnp.split(from_h, cell.gates, 1)))
        return _cells.finish_step(cell, kept, state, real)

    inputs = jax.tree.map(lambda a: a.swapaxes(0, 1), (steps.x, steps.goes_on, steps.real))
    state, y = lax.scan(step, steps.state, inputs, reverse=options.reverse)
    return y.swapaxes(0, 1).astype(dtype), state


_kernel = Kernel(_plain, tuned.forward, lambda options, *rest: when_needed(partial(tuned.backward, options), *rest))
