"""`layers.recur` and `fnet.Recurrent`, against a loop in Python that JAX differentiates."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.nn import sigmoid

import fnet
from fnet import layers
from fnet.layers import _cells
from fnet.layers.kernels import cells
from fnet.testing import assert_close, check_layer

from ..support import KEY, normal, recurrent_weights
from .catalogue import with_gradients

N, T, D, H = 3, 3, 4, 19
LENGTHS = np.array([3, 0, 2])


def coupled(from_x, from_h, state):
    f, g, o = map(jnp.add, from_x, from_h)
    c = sigmoid(f) * state[1] + (1 - layers.sigmoid(f)) * layers.tanh(g)
    return sigmoid(o) * jnp.tanh(c), c


def exponential_gates(from_x, from_h, state):
    """The sLSTM of Beck et al., 2024."""
    (i, f, z, o), (_, c, n, m) = map(jnp.add, from_x, from_h), state
    top = jnp.maximum(jax.nn.log_sigmoid(f) + m, i)
    i, f = jnp.exp(i - top), jnp.exp(jax.nn.log_sigmoid(f) + m - top)
    c, n = f * c + i * jnp.tanh(z), f * jnp.abs(n) + i
    return sigmoid(o) * c / n, c, n, top


@jax.custom_vjp
def spike(v):
    return (v > 0).astype(v.dtype)


spike.defvjp(lambda v: (spike(v), v), lambda v, d: (d / (1 + jnp.abs(v)) ** 2,))


def spiking(from_x, from_h, state):
    v = 0.9 * state[1] * (1 - lax.stop_gradient(state[0])) + from_x[0] + from_h[0]
    return spike(v - 0.5), v


def everything(from_x, from_h, state):
    (a, b, c, _, e), (p, q, *_) = from_x, from_h
    first = jax.nn.softplus(a) * jax.nn.silu(p) + jax.nn.gelu(b) - jax.nn.elu(q) + layers.relu(c) + layers.relu6(5 * e)
    second = jnp.clip(a, -0.5, 0.5) * lax.rsqrt(1 + jnp.square(p)) + jnp.sign(b) * jnp.log(2 + q**2)
    third = jnp.where((a > 0) & ~(b >= 1) | jnp.isfinite(c / 0), jax.nn.relu(q), jnp.floor(p)) + jax.nn.leaky_relu(e)
    return jnp.tanh(0.2 * (first + second + third)), jnp.ones_like(a), state[0]


def normalised(from_x, from_h, state):
    return (jnp.tanh(layers.layer_norm(from_x[0] + from_h[0], None, None)),)


CELLS = {
    "coupled": (coupled, 3, 2, True),
    "sLSTM": (exponential_gates, 4, 4, True),
    "spiking": (spiking, 1, 2, True),
    "everything": (everything, 5, 3, True),
    "linear": (lambda x, h, state: (x[0] + 0.1 * h[0],), 1, 1, True),
    "sized": (lambda x, h, state: (jnp.tanh(x[0] * h[1] / x[0].shape[1]),), 2, 1, True),
    "normalised": (normalised, 1, 1, False),
    "sine": (lambda x, h, state: (jnp.sin(x[0] + h[0]),), 1, 1, False),
    "rolled": (lambda x, h, state: (jnp.tanh(x[0] + h[0][:, ::-1]),), 1, 1, False),
    "by unit": (lambda x, h, state: (jnp.tanh(x[0] + h[0]) * np.linspace(0, 1, H, dtype="f")[None],), 1, 1, False),
}


def arguments(gates, states):
    shapes = {"wx": (D, gates * H), "wh": (H, gates * H), "b": (gates * H,), "bh": (gates * H,)}
    weights = {name: normal(*shape, seed=len(name), scale=0.3) for name, shape in shapes.items()}
    return normal(N, T, D), weights, tuple(normal(N, H, seed=seed) for seed in range(states))


def by_hand(cell, gates, x, weights, state):
    outputs = []
    for t in range(T):
        from_x, from_h = x[:, t] @ weights["wx"] + weights["b"][None], state[0] @ weights["wh"] + weights["bh"][None]
        new, real = cell(jnp.split(from_x, gates, 1), jnp.split(from_h, gates, 1), state), (t < LENGTHS)[:, None]
        state = tuple(jnp.where(real, after, before) for after, before in zip(new, state))
        outputs.append(jnp.where(real, new[0], 0))
    return jnp.stack(outputs, 1), state


@pytest.mark.parametrize("name", CELLS)
def test_values_gradients_and_the_path_taken(name):
    cell, gates, states, is_native = CELLS[name]
    given, f = arguments(gates, states), jax.jit(with_gradients(partial(layers.recur, cell, lengths=LENGTHS)))
    expected = jax.jit(with_gradients(partial(by_hand, cell, gates)))(*given)
    assert_close(f(*given), expected, tolerance=1e-4)
    assert ("custom_call @fnet_" in f.lower(*given).as_text()) == is_native
    if is_native:
        assert_close(jax.export.export(f)(*given).call(*given), expected, tolerance=1e-4)  # the portable scan


def test_second_derivatives_keep_a_cells_own_rules():
    x, weights, state = arguments(1, 2)

    def twice(f):
        gradient = jax.grad(lambda x: jnp.sin(f(x, weights, state)[0]).sum())
        return jax.jit(jax.grad(lambda x: (gradient(x) ** 2).sum()))(x)

    assert_close(
        twice(partial(layers.recur, spiking, lengths=LENGTHS)), twice(partial(by_hand, spiking, 1)), tolerance=1e-4
    )


def test_a_cell_may_close_over_a_parameter():
    def gradient(run):
        return jax.grad(lambda leak: run(lambda x, h, s: (leak * s[0] + jnp.tanh(x[0] + h[0]),))[0].sum())(0.5)

    expected = gradient(lambda cell: by_hand(cell, 1, *arguments(1, 1)))
    assert_close(gradient(lambda cell: layers.recur(cell, *arguments(1, 1), lengths=LENGTHS)), expected)


@pytest.mark.parametrize("path", ["auto", "plain", "export"])
def test_what_a_cell_makes_of_the_padding_reaches_nothing(path):
    (x, weights, _), state = arguments(1, 1), (np.zeros((N, H), "f"),)
    weights["b"] *= 0

    def f(x, weights):
        engine = path.replace("export", "auto")
        return layers.recur(
            lambda x, h, _: (jnp.sqrt(x[0] ** 2) + h[0],), x, weights, state, None, LENGTHS, engine=engine
        )

    both = jax.jit(with_gradients(f))
    results = jax.export.export(both)(x, weights).call(x, weights) if path == "export" else both(x, weights)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(results))


@pytest.mark.parametrize(("cell", "gates", "states", "kept"), [(_cells.lstm, 4, 2, 4), (_cells.gru, 3, 1, 4)])
def test_a_backward_pass_keeps_one_array_a_gate(cell, gates, states, kept):
    assert cells.derive(cell, gates, states, (N, H), np.dtype("f")).kept == kept


def test_the_module_with_an_lstms_cell_is_an_lstm():
    options, x = {"layers": 2, "bidirectional": True, "return_carry": True}, normal(N, T, D)
    ours, built_in = fnet.Recurrent(_cells.lstm, 5, 4, 2, **options), fnet.LSTM(5, **options)
    params, state = built_in.init(KEY, x)
    assert_close(ours.init(KEY, x)[0], params, tolerance=0)
    assert_close(ours.apply(params, state, x, lengths=LENGTHS), built_in.apply(params, state, x, lengths=LENGTHS))


@pytest.mark.parametrize("name", ["sized", "normalised"])
def test_the_module_pads_and_streams(name):
    cell, gates, states, _ = CELLS[name]
    check_layer(fnet.Recurrent(cell, 3, gates=gates, states=states, hidden_bias=True), normal(2, 6, 4), dtypes=[])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cell": "lstm"}, "cell is a str"),
        ({"carry": None}, "needs to be a tuple"),
        ({"carry": (np.ones((N, H)), np.ones((N, 2)))}, r"carry's c has shape \(3, 2\)"),
        ({"cell": lambda x, h, s: x[0]}, "the cell gave a .*, but needs to give a tuple of 2"),
        ({"cell": lambda x, h, s: (x[0], h[0][:, :1])}, r"shapes \[\(3, 19\), \(3, 1\)\]"),
        ({"weights": recurrent_weights("gru", D, H) | {"wh": np.ones((H, 20))}}, "whole number G of gates"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        layers.recur(**dict(zip(("cell", "x", "weights", "carry"), (coupled, *arguments(3, 2)))) | change)
