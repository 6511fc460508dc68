"""The LSTM, the GRU, the Elman RNN and users' own cells, over whole sequences."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _cells, _inputs
from ._cells import Blocks, CellFunction, Options, Steps, Weights
from .kernels import cells, cuda, scan
from .kernels.cpu import recurrent as native
from .kernels.kernel import Kernel
from .kernels.matmul import product
from .kernels.native.availability import self_check
from .kernels.sharding import by_rows, vary_alike

GPU_ENGINES = {"lstm": ("cudnn", "fused"), "gru": ("fused",)}
"""`"auto"` picks none of these, because none has passed its tests on a real GPU."""


class _Kind(NamedTuple):
    """`widens` says which parts of a default carry are at least float32. The others have the dtype of x."""

    layer: str
    function: CellFunction
    gates: int
    has_bh: bool
    widens: tuple[bool, ...] = ()


_LSTM = _Kind("lstm", _cells.lstm, 4, False, (False, True))
_GRU = _Kind("gru", _cells.gru, 3, True, (True,))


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
    y, (h, c) = _recur(_LSTM, x, weights, carry, cont, lengths, static, reverse, engine)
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
    y, (h,) = _recur(_GRU, x, weights, state, cont, lengths, static, reverse, engine)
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
    kind = _Kind("rnn", _cells.ELMAN[activation], 1, False, (False,))
    y, (h,) = _recur(kind, x, weights, state, cont, lengths, static, reverse, engine)
    return y, h


def recur(
    cell: CellFunction,
    x: ArrayLike,
    weights: Mapping[str, Any],
    carry: Sequence[ArrayLike],
    cont: ArrayLike | None = None,
    lengths: ArrayLike | None = None,
    static: ArrayLike | None = None,
    reverse: bool = False,
    *,
    engine: str = "auto",
) -> tuple[Array, Blocks]:
    """A recurrence with your own cell, at the speed of the built-in ones. Other arguments are those of `lstm`.

        state = cell(split(x·wx + static·ws + b), split(h·wh + bh), state)

    Args:
        cell: takes three tuples of (N, H) arrays, and gives the next state, whose first part is h, the output. One
            that is not elementwise, closes over an array, or uses an operation that the native engine lacks
            (docs/engines.md) runs as a `lax.scan`.
        weights: `wx` (D, G·H), `wh` (H, G·H) and `b` (G·H,) for any number G of gates, and optionally `bh` (G·H,).
        carry: the first state, a tuple of (N, H) arrays.

    Returns:
        Every step's h, (N, T, H), and the last state.

    >>> def minimal_gru(from_x, from_h, state):
    ...     z = jax.nn.sigmoid(from_x[0] + from_h[0])
    ...     return (z * state[0] + (1 - z) * jnp.tanh(from_x[1] + from_h[1]),)
    >>> weights = {"wx": jnp.ones((3, 8)), "wh": jnp.ones((4, 8)), "b": jnp.zeros(8)}
    >>> y, (h,) = recur(minimal_gru, jnp.ones((2, 5, 3)), weights, (jnp.zeros((2, 4)),))
    >>> y.shape, h.shape
    ((2, 5, 4), (2, 4))
    """
    if not callable(cell):
        raise ValueError(f"recur: cell is a {type(cell).__name__}, but needs to be a function")
    if not isinstance(carry, tuple | list) or not carry:
        raise ValueError(f"recur: carry is a {type(carry).__name__}, but needs to be a tuple of (N, H) arrays, h first")
    gates, has_bh = 1, isinstance(weights, Mapping) and "bh" in weights
    if isinstance(weights, Mapping) and "wh" in weights:
        hidden, width = _inputs.shaped("recur", "wh", weights["wh"], ("H", "G·H")).shape
        if not hidden or not width or width % hidden:
            raise ValueError(f"recur: wh has shape {(hidden, width)}, but needs (H, G·H) for a whole number G of gates")
        gates = width // hidden
    kind = _Kind("recur", _hashable(cell), gates, has_bh)
    return _recur(kind, x, weights, carry, cont, lengths, static, reverse, engine)


def _hashable(cell: CellFunction) -> CellFunction:
    """A callable object, which may hold arrays or change, is traced anew at each call."""
    return cell if isinstance(cell, FunctionType | partial | jax.stages.Wrapped) else partial(cell)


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
    (old_c,) = _cells.restart((c.astype(_inputs.wide(gates.dtype)),), goes_on)
    h, new_c = _cells.lstm_unit(tuple(jnp.split(_inputs.widen(gates), 4, -1)), old_c)
    return h.astype(gates.dtype), new_c.astype(c.dtype)


def _recur(
    kind: _Kind,
    x: Any,
    weights: Mapping[str, Any],
    carry: Any,
    cont: Any,
    lengths: Any,
    static: Any,
    reverse: bool,
    engine: str,
) -> tuple[Array, Blocks]:
    layer = kind.layer
    engine = _inputs.engine(layer, engine, GPU_ENGINES.get(layer, ()))
    x = _inputs.shaped(layer, "x", _inputs.floating(layer, x), ("N", "T", "D"))
    _check_gpu_engine(layer, engine, x, cont, static)
    batch, length, features = x.shape
    static = _inputs.optional(layer, "static", static, (batch, "S"))
    weights = _checked_weights(kind, weights, features, static)
    if carry is not None:
        shape = (batch, weights["wh"].shape[0])
        names = (f"the carry's {name}" for name in state_names(len(carry)))
        carry = tuple(
            _inputs.shaped(layer, name, _inputs.floating(layer, part, name), shape) for name, part in zip(names, carry)
        )
    cont = _inputs.optional(layer, "cont", cont, (batch, length))
    if lengths is not None:
        lengths = _inputs.lengths(layer, lengths, batch, length)
    return _run(x, weights, carry, cont, lengths, static, kind, bool(reverse), engine)


def state_names(count: int) -> list[str]:
    return ["h", "c", *(f"c{index}" for index in range(2, count))][:count]


@partial(jax.jit, static_argnums=1)
def zero_rows(x: Array, hidden: int) -> Array:
    """(N, hidden), in at least float32. They are made from x, to be sharded like it."""
    return jnp.broadcast_to(jnp.zeros_like(x, _inputs.wide(x.dtype))[:, :0].sum((1, 2))[:, None], (x.shape[0], hidden))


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


def _checked_weights(kind: _Kind, weights: Mapping[str, Any], features: int, static: Array | None) -> dict[str, Array]:
    layer, names = kind.layer, ["wx", "wh", "b"] + ["bh"] * kind.has_bh + ["ws"] * (static is not None)
    if not isinstance(weights, Mapping):
        raise ValueError(f"{layer}: weights is a {type(weights).__name__}, but needs to be a dict of {names}")
    if missing := [name for name in names if name not in weights]:
        raise ValueError(f"{layer}: weights lacks {missing}; it has {list(weights)} and needs {names}")
    if unused := [name for name in weights if name not in names]:
        hint = "; 'ws' needs the `static` input" if "ws" in unused else ""
        raise ValueError(f"{layer}: weights has {unused}, but only {names} are used{hint}")
    hidden = _inputs.shaped(layer, "wh", weights["wh"], ("H", f"{kind.gates}H")).shape[0]
    width = kind.gates * hidden
    shapes = {"wh": (hidden, width), "wx": (features, width), "b": (width,), "bh": (width,)}
    if static is not None:
        shapes["ws"] = (static.shape[1], width)
    return {name: _inputs.shaped(layer, name, weights[name], shapes[name]) for name in shapes if name in names}


@partial(jax.jit, static_argnums=(6, 7, 8))
def _run(
    x: Array,
    weights: dict[str, Array],
    carry: Blocks | None,
    cont: Array | None,
    lengths: Array | None,
    static: Array | None,
    kind: _Kind,
    reverse: bool,
    engine: str,
) -> tuple[Array, Blocks]:
    dtype, wide = x.dtype, _inputs.wide(x.dtype)
    length, hidden = x.shape[1], weights["wh"].shape[0]
    if carry is None:
        dtypes = [wide if widens else dtype for widens in kind.widens]
        carry = tuple(zero_rows(x, hidden).astype(part) for part in dtypes)
    state = tuple(part.astype(wide) for part in carry)
    real = None if lengths is None else _inputs.real_steps(lengths, length)[..., None]
    if lengths is not None:
        spoil = _inputs.nan_outside(lengths, length + 1, wide)[:, None]
        real |= jnp.isnan(spoil)[..., None]  # type: ignore[operator]
        x, state = (jnp.where(real, x, 0) * spoil[..., None].astype(dtype), tuple(part * spoil for part in state))
    from_static = None if static is None else product(static.astype(dtype), weights["ws"].astype(dtype))
    steps = Steps(x, state, from_static, _goes_on(cont, real, reverse), real)
    bh = weights["bh"].astype(wide) if "bh" in weights else None
    cast = Weights(weights["wx"].astype(dtype), weights["wh"].astype(dtype), weights["b"].astype(wide), bh)
    y, state = _by_engine(engine, kind, reverse, steps, cast)
    return y, tuple(after.astype(before.dtype) for after, before in zip(state, carry))


def _by_engine(engine: str, kind: _Kind, reverse: bool, steps: Steps, weights: Weights) -> tuple[Array, Blocks]:
    """The GPU engines are imported on demand, to keep `import fnet` quick."""
    function, h = partial(_checked_step, kind), steps.state[0]
    cell = cells.derive(function, kind.gates, len(steps.state), h.shape, h.dtype)
    if cell is None:  # not through a `Kernel`, whose functions may close over no array
        return _scan(function, kind.gates, reverse, steps, weights)
    options = Options(function, cell, reverse)
    if engine == "fused":
        from .kernels import fused

        x = cuda.required(steps.x, "engine 'fused' needs an NVIDIA GPU, but this program is for another platform")
        kernel = Kernel(_plain, *scan.as_passes(fused.forward, fused.backward), opaque=True)
        return kernel(engine, options, steps._replace(x=x), weights)
    if engine == "cudnn" and steps.x.size and weights.wh.size:
        from .kernels import cudnn

        return by_rows(partial(cudnn.run, options), partial(_plain, options), steps, weights)
    return _kernel(engine if steps.x.dtype.itemsize > 1 else "plain", options, steps, weights)


def _checked_step(kind: _Kind, from_x: Blocks, from_h: Blocks, state: Blocks) -> Blocks:
    new = kind.function(from_x, from_h, state)
    shapes = [jnp.shape(part) for part in new] if isinstance(new, tuple | list) else None
    if shapes != [part.shape for part in state]:
        got = f"a {type(new).__name__}" if shapes is None else f"arrays of shapes {shapes}"
        needs = f"a tuple of {len(state)} of shape {state[0].shape}, like the carry"
        raise ValueError(f"{kind.layer}: the cell gave {got}, but needs to give {needs}")
    return tuple(jnp.asarray(after, before.dtype) for after, before in zip(new, state))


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
    return _scan(options.function, options.cell.gates, options.reverse, steps, weights)


def _scan(function: CellFunction, gates: int, reverse: bool, steps: Steps, weights: Weights) -> tuple[Array, Blocks]:
    dtype = steps.x.dtype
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
        arguments = (*jnp.split(from_x, gates, 1),), (*jnp.split(from_h, gates, 1),), state
        if real is not None:  # what a cell makes of the padding must not reach a gradient, even if it is NaN
            arguments = jax.tree.map(lambda block: jnp.where(real, block, lax.stop_gradient(block)), arguments)
        new = function(*arguments)
        return _cells.hold(new, state, real), _cells.restart(new, real)[0]

    inputs = jax.tree.map(lambda a: a.swapaxes(0, 1), (steps.x, steps.goes_on, steps.real))
    state, y = lax.scan(step, steps.state, inputs, reverse=reverse)
    return y.swapaxes(0, 1).astype(dtype), state


_kernel = Kernel(_plain, *scan.as_passes(native.forward, native.backward), opaque=True)


@self_check
def _agrees_with_plain() -> bool:
    """Sizes that leave ragged edges, and are enough for two threads."""
    random = np.random.default_rng(0)
    shapes = {"x": (13, 21, 19), "wx": (19, 4 * 53), "wh": (53, 4 * 53), "b": (4 * 53,)}
    arrays = {name: random.uniform(-0.3, 0.3, shape).astype(np.float32) for name, shape in shapes.items()}

    def results(arrays: dict[str, Any], engine: str) -> Any:
        y, pull_back = jax.vjp(partial(lstm, lengths=np.arange(9, 22), engine=engine), arrays.pop("x"), arrays)
        return y, pull_back(y)

    on_cpu = jax.device_put(arrays, jax.local_devices(backend="cpu")[0])
    ours, plain = (jax.tree.leaves(jax.jit(results, static_argnums=1)(on_cpu, engine)) for engine in ("auto", "plain"))
    return all(np.allclose(a, b, 1e-3, 1e-4) for a, b in zip(ours, plain))
