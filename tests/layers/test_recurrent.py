import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet import layers
from fnet.testing import assert_close, check_gradients

from .. import reference
from ..support import KEY, engines, normal, recurrent_weights

cells = pytest.mark.parametrize("cell", ["lstm", "gru", "rnn"])


@pytest.fixture(params=[np.float32, np.float64])
def real(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


def random_carry(cell, batch, hidden, dtype=np.float32):
    h, c = (normal(batch, hidden, seed=seed, dtype=dtype) for seed in (5, 6))
    return (h, c) if cell == "lstm" else h


def caffe_weights(dtype):
    """D=6, H=7, weights of deviation 0.2, biases of 0.1."""
    wx, wh = normal(6, 28, scale=0.2, dtype=dtype), normal(7, 28, scale=0.2, dtype=dtype)
    return {"wx": wx, "wh": wh, "b": np.full(28, 0.1, dtype)}


@cells
@pytest.mark.parametrize("options", list(itertools.product([0, 1], repeat=3)), ids=str)
def test_every_combination_of_options(cell, options):
    """A prime number of steps, so that the chunks leave a remainder."""
    has_cont, has_lengths, reverse = options
    x, static, weights = normal(5, 71, 3), normal(5, 2), recurrent_weights(cell, 3, 4, static=2)
    carry = random_carry(cell, 5, 4)
    sides = {"reverse": reverse}
    sides |= {"cont": normal(5, 71) > -0.7} if has_cont else {}
    sides |= {"lengths": np.array([71, 0, 1, 17, 70])} if has_lengths else {}
    if has_lengths:
        x[np.arange(71) >= sides["lengths"][:, None]] = np.nan

    def f(x, weights, carry, static, engine="auto"):
        return getattr(layers, cell)(x, weights, carry, static=static, engine=engine, **sides)

    y, h, c = reference.recurrent(cell, x, weights, carry, static=static, **sides)
    assert_close(f(x, weights, carry, static), (y, (h, c) if cell == "lstm" else h))
    check_gradients(f, x, weights, carry, static, against=partial(f, engine="plain"))


@pytest.mark.parametrize(
    ("cell", "shape"),
    [("lstm", (1, 131, 5, 33)), ("gru", (67, 9, 33, 17)), ("lstm", (2051, 3, 3, 5)), ("gru", (37, 131, 3, 70))],
)
def test_large_odd_sizes(cell, shape):
    *x_shape, hidden = shape
    x, weights = normal(*x_shape), recurrent_weights(cell, x_shape[-1], hidden)
    f = getattr(layers, cell)
    assert_close(f(x, weights)[0], reference.recurrent(cell, x, weights)[0], tolerance=1e-4)
    check_gradients(f, x, weights, against=partial(f, engine="plain"))


def test_relu_rnn():
    x, weights = normal(2, 3, 4), recurrent_weights("rnn", 4, 5)
    h = np.zeros((2, 5))
    for t in range(3):
        h = np.maximum(x[:, t] @ weights["wx"] + h @ weights["wh"] + weights["b"], 0)
    assert_close(layers.rnn(x, weights, activation="relu")[1], h)
    check_gradients(partial(layers.rnn, activation="relu"), x, weights)


def test_unit(real):
    gates, c, cont = normal(1, 3, 28, dtype=real), normal(1, 3, 7, dtype=real), np.array([[0, 1, 1]])
    i, f, g, o = np.split(gates.astype(np.float64), 4, -1)
    new_c = cont[..., None] * reference.sigmoid(f) * c + reference.sigmoid(i) * np.tanh(g)
    assert_close(layers.lstm_unit(gates, c, cont), (reference.sigmoid(o) * np.tanh(new_c), new_c))
    for flags in (cont * 0, cont):
        check_gradients(layers.lstm_unit, gates, c, flags)


@engines
def test_step_by_step_equals_the_whole_sequence(engine, real):
    x, lstm = normal(3, 3, 6, dtype=real), partial(layers.lstm, weights=caffe_weights(real), engine=engine)
    whole, _ = lstm(x, cont=np.tile([0, 1, 1], (3, 1)))
    carry = None
    for t in range(3):
        y, carry = lstm(x[:, t : t + 1], carry=carry, cont=np.full((3, 1), t > 0))
        assert_close(y[:, 0], whole[:, t])
    restarted, _ = lstm(x, cont=np.zeros((3, 3)))
    assert_close(restarted[:, 0], whole[:, 0])
    assert (restarted[:, 1:] != whole[:, 1:]).all()


@engines
@pytest.mark.parametrize("cont", [[[0], [0], [0]], [[0], [1], [1]], [[0, 0], [0, 1]], normal(2, 40) > -1], ids=range(4))
def test_exhaustive_gradient(engine, cont):
    cont = np.array(cont)
    x, carry, static = normal(*cont.shape, 6), random_carry("lstm", len(cont), 7), normal(len(cont), 2)
    weights = caffe_weights(np.float32) | {"ws": normal(2, 28, scale=0.2)}
    check_gradients(lambda *a: layers.lstm(*a[:3], cont=cont, static=a[3], engine=engine), x, weights, carry, static)


@engines
def test_cudnn_sample_checksums(engine, real):
    """The sums that PyTorch gives in float64 for cuDNN's sample program."""
    matrix, ones = np.full((512, 2048), 1 / 512**2, real), np.ones((2, 64, 512), real)
    weights = {"wx": matrix, "wh": matrix, "b": np.full(2048, 2, real)}

    def total(x, h0, c0, weights):
        y, (h1, c1) = layers.lstm(x, weights, (h0[0], c0[0]), engine=engine)
        y, (h2, c2) = layers.lstm(y, weights, (h0[1], c0[1]), engine=engine)
        outputs = y, jnp.stack([h1, h2]), jnp.stack([c1, c2])
        return sum(output.sum() for output in outputs), outputs

    gradients, outputs = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(
        np.ones((64, 20, 512), real), ones, ones, weights
    )
    sums = [np.asarray(array, np.float64).sum() for array in (*outputs, *gradients)]
    expected = [574953.5683, 57748.1777, 436509.1213, 384.2185, 11.8257, 9323.7859]
    np.testing.assert_allclose(sums, expected, rtol=0 if real is np.float64 else 1e-4, atol=1e-4)


@cells
def test_cont_gets_no_gradient_and_drops_a_nan_carry(cell):
    x, weights, f = normal(2, 3, 4), recurrent_weights(cell, 4, 5), getattr(layers, cell)
    assert not jax.grad(lambda cont: f(x, weights, cont=cont)[0].sum())(np.ones((2, 3), np.float32)).any()
    spoiled = jax.tree.map(lambda part: part * np.nan, random_carry(cell, 2, 5))
    assert_close(f(x, weights, spoiled, cont=[[0, 1, 1]] * 2), f(x, weights))


@cells
def test_a_narrow_dtype_keeps_a_wide_memory_and_a_stable_carry(cell):
    x, weights = normal(2, 3, 4).astype(jnp.bfloat16), recurrent_weights(cell, 4, 5)
    y, carry = getattr(layers, cell)(x, weights)
    expected = {"lstm": ["bfloat16", "float32"], "gru": ["float32"], "rnn": ["bfloat16"]}[cell]
    assert [leaf.dtype.name for leaf in jax.tree.leaves((y, carry))] == ["bfloat16", *expected]
    given = random_carry(cell, 2, 5)
    assert {leaf.dtype.name for leaf in jax.tree.leaves(getattr(layers, cell)(x, weights, given)[1])} == {"float32"}


def test_vmap_over_weights_keeps_the_hand_written_gradient():
    x, weights = normal(2, 6, 3), recurrent_weights("lstm", 3, 4)
    seeds = jax.tree.map(lambda w: np.stack([w, -w]), weights)

    def f(seeds, engine="auto"):
        return jax.vmap(lambda w: layers.lstm(x, w, engine=engine))(seeds)

    check_gradients(f, seeds, against=partial(f, engine="plain"))
    assert "fnet_linear_map" in str(jax.make_jaxpr(lambda s: jax.jvp(f, (s,), (s,)))(seeds))


def test_debugging_modes():
    x, weights = normal(3, 4, 2), recurrent_weights("lstm", 2, 3)
    gradient = jax.grad(lambda weights, engine: layers.lstm(x, weights, lengths=[4, 0, 1], engine=engine)[0].sum())
    expected = gradient(weights, "plain")
    with jax.disable_jit():
        assert_close(gradient(weights, "auto"), expected)
    with jax.checking_leaks():
        assert_close(gradient(weights, "auto"), expected)


def compiled(f, steps):
    return jax.jit(f).lower(jax.ShapeDtypeStruct((16, steps, 8), "float32"), recurrent_weights("lstm", 8, 32)).compile()


def test_memory_and_program_size():
    def gradient(x, weights, engine="auto"):
        return jax.grad(lambda x, w: layers.lstm(x, w, engine=engine)[0].sum(), (0, 1))(x, weights)

    short, long, plain = (
        compiled(gradient, 1024),
        compiled(gradient, 10240),
        compiled(partial(gradient, engine="plain"), 1024),
    )
    inference = compiled(layers.lstm, 10240)
    short_bytes, long_bytes, plain_bytes, inference_bytes = (
        program.memory_analysis().temp_size_in_bytes for program in (short, long, plain, inference)
    )
    assert long_bytes < 10.5 * short_bytes
    assert short_bytes < 0.6 * plain_bytes
    assert inference_bytes < 16 * 10240 * 32 * 4  # less than one value for each unit and step
    assert len(long.as_text()) < 1.1 * len(short.as_text())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lengths": [3, -1]}, "length -1 is outside 0 to 3"),
        ({"lengths": [4, 1]}, "length 4 is outside 0 to 3"),
        ({"lengths": [1.0, 2.0]}, "integer"),
        ({"lengths": [1]}, r"lengths has shape \(1,\), but needs \(2,\)"),
        ({"cont": np.ones((3, 2))}, r"cont has shape \(3, 2\), but needs \(2, 3\)"),
        ({"carry": (np.ones((2, 5)), np.ones((1, 5)))}, r"carry's c has shape \(1, 5\), but needs \(2, 5\)"),
        ({"carry": np.ones((2, 5))}, "pair"),
        ({"static": np.ones((2, 2))}, r"lacks \['ws'\]"),
        ({"weights": recurrent_weights("lstm", 4, 5, static=2)}, "'ws' needs the `static` input"),
        ({"weights": {"wx": 0, "b": 0}}, r"lacks \['wh'\]"),
        ({"weights": recurrent_weights("lstm", 3, 5)}, r"wx has shape \(3, 20\), but needs \(4, 20\)"),
        ({"x": np.ones((2, 3, 4), int)}, "floating"),
        ({"x": np.ones((3, 4))}, r"needs \(N, T, D\)"),
        ({"engine": "fast"}, "'auto', 'plain'"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        layers.lstm(**{"x": normal(2, 3, 4), "weights": recurrent_weights("lstm", 4, 5), **change})


@engines
def test_a_bad_length_under_jit_gives_nan_in_its_row(engine):
    f = jax.jit(
        lambda lengths: layers.lstm(normal(3, 3, 4), recurrent_weights("lstm", 4, 5), lengths=lengths, engine=engine)
    )
    for leaf in jax.tree.leaves(f(np.array([-1, 2, 4]))):
        assert np.isnan(leaf[::2]).all()
        assert np.isfinite(leaf[1]).all()


@pytest.mark.parametrize(
    "sides", [{}, {"lengths": [5], "cont": [[1, 1, 0, 1, 0, 0, 1]], "static": [[0.5, -1.0]]}], ids=len
)
def test_both_directions_of_one_row_are_one_call(sides):
    x, sides = normal(1, 7, 3), jax.tree.map(np.array, sides, is_leaf=lambda value: isinstance(value, list))
    params, state = fnet.LSTM(4, bidirectional=True).init(KEY, x, **sides)

    def f(x, params, engine="auto"):
        return fnet.LSTM(4, bidirectional=True, return_carry=True, engine=engine).apply(params, state, x, **sides)[0]

    expected = [reference.recurrent("lstm", x, params[name], reverse=name != "l0", **sides) for name in params]
    y = np.concatenate([direction[0] for direction in expected], -1)
    assert_close(f(x, params), (y, {name: direction[1:] for name, direction in zip(params, expected)}))
    check_gradients(f, x, params, against=partial(f, engine="plain"))
    assert jax.jit(f).lower(x, params).as_text().count("custom_call @fnet_") == 1
