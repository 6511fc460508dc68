"""The GPU engines against the plain one. Without a GPU, Pallas' interpreter and JAX's model of cuDNN stand in."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import rnn

from fnet import layers
from fnet.layers.kernels import cuda
from fnet.testing import assert_close

from .. import reference
from ..layers.catalogue import with_gradients
from ..support import needs_pallas, normal, recurrent_weights

HAS_GPU = cuda.is_available()


@pytest.fixture
def fused(monkeypatch):
    if HAS_GPU:
        yield
        return
    from jax._src.pallas.mosaic_gpu.interpret import interpret_pallas_call
    from jax.experimental.pallas import mosaic_gpu as plgpu

    monkeypatch.setattr(cuda, "required", lambda x, message: x)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        yield
    jax.clear_caches()
    assert not interpret_pallas_call.get_races().races_found


@pytest.fixture
def cudnn(monkeypatch):
    def stand_in(x, h, c, packed, lengths, features, hidden, depth, dropout, bidirectional, precision):
        weights = rnn.unpack_lstm_weights(packed, features, hidden, depth, bidirectional)
        y, h, c = rnn.lstm_ref(x, h, c, *weights, lengths, features, hidden, depth, dropout, bidirectional)
        return y * jnp.where(lengths > 0, 1, jnp.nan)[:, None, None], h, c  # cuDNN takes no empty row

    if not HAS_GPU:
        monkeypatch.setattr(cuda, "is_available", lambda: True)
        monkeypatch.setattr(rnn, "lstm", stand_in)
    yield
    jax.clear_caches()


def problem(cell, batch, steps, hidden, sides):
    """`f(x, weights, carry, static, engine)`, its arguments, and its output from NumPy."""
    x, static = normal(batch, steps, 3), normal(batch, 2) if "static" in sides else None
    weights = recurrent_weights(cell, 3, hidden, static=2 * ("static" in sides))
    weights["wh"] *= 3 / hidden**0.5
    carry = (normal(batch, hidden, seed=1), normal(batch, hidden, seed=2)) if cell == "lstm" else normal(batch, hidden)
    options = {"reverse": "reverse" in sides}
    options |= {"cont": normal(batch, steps) > -0.7} if "cont" in sides else {}
    if "lengths" in sides:
        options["lengths"] = np.arange(batch) * 7 % (steps + 1)
        x[np.arange(steps) >= options["lengths"][:, None]] = np.nan

    def f(x, weights, carry, static=None, *, engine):
        return getattr(layers, cell)(x, weights, carry, static=static, engine=engine, **options)

    args = (x, weights, carry) if static is None else (x, weights, carry, static)
    return f, args, reference.recurrent(cell, x, weights, carry, static=static, **options)[0]


def results(f, args, engine):
    return jax.jit(with_gradients(partial(f, engine=engine)))(*args)


FUSED = [
    ("lstm", 3, 3, 5, "float32", ""),
    ("lstm", 17, 4, 64, "float32", "cont lengths static reverse"),
    ("gru", 5, 4, 33, "float32", "cont lengths"),
    ("gru", 4, 3, 100, "float16", "static reverse"),
    ("lstm", 5, 4, 128, "bfloat16", "cont lengths"),
    ("gru", 2, 1, 7, "bfloat16", ""),
    *[("lstm", 250, 101, 128, "float16", "cont lengths"), ("gru", 70, 300, 64, "float32", "reverse")] * HAS_GPU,
]


@needs_pallas
@pytest.mark.parametrize(("cell", "batch", "steps", "hidden", "dtype", "sides"), FUSED)
def test_fused(fused, cell, batch, steps, hidden, dtype, sides):
    f, (x, *rest), y = problem(cell, batch, steps, hidden, sides)
    expected = results(f, (x, *rest), "plain")
    with jax.default_matmul_precision(None):
        actual = results(f, (jnp.asarray(x, dtype), *rest), "fused")
    # In float32 the kernel keeps 16 bits of each factor, but on a GPU the products around it keep TF32's 11.
    tolerance = {"float32": 1e-2 if HAS_GPU else 2e-4, "float16": 1e-2, "bfloat16": 8e-2}[dtype]
    assert actual[0][0].dtype == dtype
    assert_close(actual[0][0], y, tolerance=tolerance)
    assert_close(actual, expected, tolerance=tolerance)


@needs_pallas
def test_fused_has_tangents_and_second_derivatives(fused):
    f, (x, weights, carry), _ = problem("lstm", 2, 3, 4, "")

    def derivatives(engine):
        def loss(x):
            return jnp.sin(f(x, weights, carry, engine=engine)[0]).sum()

        return jax.jit(lambda x: (jax.jvp(loss, (x,), (x,)), jax.jvp(jax.grad(loss), (x,), (x,))))(x)

    expected = derivatives("plain")
    with jax.default_matmul_precision(None):
        assert_close(derivatives("fused"), expected, tolerance=1e-2 if HAS_GPU else 2e-4)


@pytest.mark.parametrize("sides", ["", "reverse", "lengths", "lengths reverse"])
def test_cudnn(cudnn, sides):
    f, args, y = problem("lstm", 9, 11, 6, sides)
    actual = results(f, args, "cudnn")
    assert_close(actual[0][0], y)
    assert_close(actual, results(f, args, "plain"), tolerance=1e-4)


@pytest.mark.parametrize(
    ("cell", "change", "message"),
    [
        ("lstm", {"cont": np.ones((2, 3))}, "'cudnn' cannot take cont"),
        ("lstm", {"static": np.ones((2, 3))}, "'cudnn' cannot take static"),
        ("lstm", {"x": np.ones((2, 3, 4), np.float16)}, "needs float32, but x is float16"),
        *[("lstm", {}, "needs an NVIDIA GPU")] * (not HAS_GPU),
        *[("gru", {"engine": "fused"}, "needs JAX 0.11")] * (jax.__version_info__ < (0, 11)),
        ("gru", {}, "needs one of 'auto', 'plain', 'fused'"),
        ("rnn", {"engine": "fused"}, "needs one of 'auto', 'plain'"),
    ],
)
def test_a_named_engine_says_what_it_cannot_do(cell, change, message):
    arguments = {"x": normal(2, 3, 4), "weights": recurrent_weights(cell, 4, 5), "engine": "cudnn", **change}
    with pytest.raises(ValueError, match=message):
        getattr(layers, cell)(**arguments)
