"""Activations, dense layers, broadcasting, dropout and attention."""

import itertools
import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnet import layers
from fnet.testing import assert_close, check_gradients

from .. import reference
from ..support import KEY, engines, normal, value_and_gradients

DEFINITIONS = {
    "relu": lambda x: np.maximum(x, 0),
    "relu6": lambda x: np.clip(x, 0, 6),
    "elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "gelu": lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2,
    "silu": lambda x: x * reference.sigmoid(x),
    "sigmoid": reference.sigmoid,
    "tanh": np.tanh,
    "softplus": lambda x: np.logaddexp(x, 0),
    "softmax": lambda x: np.exp(x) / np.exp(x).sum(-1, keepdims=True),
}


@pytest.mark.parametrize("name", DEFINITIONS)
def test_activations(name, dtype):
    x = (normal(5, 7) * 3).astype(dtype)
    assert_close(getattr(layers, name)(x), DEFINITIONS[name](x.astype(np.float64)))


def test_relu_on_each_device(device, dtype):
    x = jnp.asarray(normal(2, 3, 4, 5), dtype)
    y = layers.relu(x)
    assert y.devices() == {device}
    assert y.dtype == dtype
    assert ((y >= 0) & ((y == 0) | (y == x))).all()
    assert ((y == x) == (x >= 0)).all()


def test_relu_at_its_edges():
    assert layers.relu([-np.inf, np.inf]).tolist() == [0, np.inf]
    assert jax.grad(layers.relu)(0.0) == 0
    for dtype in (jnp.int8, jnp.float8_e4m3fn):
        assert layers.relu(jnp.array([-2, 3], dtype)).tolist() == [0, 3]
    assert layers.relu([-2.0, 3.0], 0.25).tolist() == [-0.5, 3]
    assert layers.prelu([[-2.0, -2.0]], [0.5, 2.0]).tolist() == [[-1, -4]]


def test_masked_softmax():
    x, mask = (
        np.array([[1, 1, 100], [1, 1, np.nan], [1, 2, 3]], np.float32),
        np.array([[1, 1, 0], [1, 1, 0], [0, 0, 0]], bool),
    )
    y, _, (gradient,) = value_and_gradients(partial(layers.softmax, mask=mask), x)
    assert_close(y, mask / 2)
    assert np.isfinite(gradient).all()
    assert not gradient[~mask].any()


@engines
@pytest.mark.parametrize(("leading", "features"), [((), 4), ((2, 3), 4), ((32769,), 3), ((300,), 1)])
def test_dense(engine, leading, features):
    x, w, b = normal(*leading, 17), normal(17, features), normal(features)
    y, dy, (dx, dw, db) = value_and_gradients(partial(layers.dense, engine=engine), x, w, b)
    rows, dy = x.reshape(-1, 17).astype(np.float64), np.asarray(dy, np.float64).reshape(-1, features)
    assert_close((y, dx), (x.astype(np.float64) @ w + b, (dy @ w.T).reshape(x.shape)))
    assert_close((dw, db), (rows.T @ dy, dy.sum(0)), tolerance=1e-4)


def test_sums_are_wide_for_narrow_inputs():
    x = jnp.ones((5000, 2), jnp.bfloat16)
    for f in (
        lambda b: layers.dense(x, np.eye(2), b),
        lambda b: layers.scale(x, b),
        lambda b: layers.broadcast(jnp.add, x, b, 1),
    ):
        assert_close(jax.grad(lambda b: f(b).astype(jnp.float32).sum())(jnp.ones(2)), [5000.0] * 2, tolerance=2e-3)  # noqa: B023


@pytest.mark.parametrize(("flip_a", "flip_b"), list(itertools.product([False, True], repeat=2)))
@pytest.mark.parametrize("b_batch", [(), (3,)])
def test_gemm(flip_a, flip_b, b_batch):
    a, b, c = normal(2, 3, 4, 5), normal(*b_batch, 5, 6), normal(6)
    y = layers.gemm(
        a.mT if flip_a else a, b.mT if flip_b else b, c, alpha=2.0, beta=-0.5, transpose_a=flip_a, transpose_b=flip_b
    )
    assert_close(y, 2 * a.astype(np.float64) @ b - 0.5 * c)


@pytest.mark.parametrize(("axis", "count"), [(0, 1), (1, 2), (-1, 1), (0, 4), (2, 0)])
def test_scale(axis, count):
    x = normal(2, 3, 4, 5)
    shape = x.shape[axis:][:count]
    factor, bias, spread = normal(*shape, seed=1), normal(*shape, seed=2), shape + (1,) * (4 - axis % 4 - count)
    assert_close(layers.scale(x, factor, bias, axis=axis), x * factor.reshape(spread) + bias.reshape(spread))


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((2, 3, 4), (0, 2)),
        ((2, 3, 4, 5), (3, 1)),
        ((2, 3, 4, 5, 6), (-1, 0, 2)),
        ((2, 3, 2, 3, 2, 3, 2, 33), (1, 4, 7)),
        ((7, 97, 101), (1, 2)),
        ((32769, 3), (1,)),
    ],
    ids=str,
)
def test_broadcast(shape, axes):
    x, y = normal(*shape), normal(*(shape[axis] for axis in axes))
    letters = "abcdefgh"[: len(shape)]
    own = "".join(letters[axis] for axis in axes)
    f = partial(layers.broadcast, jnp.multiply, axes=axes)
    z, dz, (_, dy) = value_and_gradients(f, x, y)
    assert_close(z, np.einsum(f"{letters},{own}->{letters}", x, y))
    assert_close(dy, np.einsum(f"{letters},{letters}->{own}", x.astype(np.float64), dz), tolerance=1e-4)
    assert_close(f(np.asfortranarray(x), np.asfortranarray(y)), z, tolerance=0)


def test_embed():
    table = normal(5, 3)
    assert_close(layers.embed([[4, 0]], table), table[None, [4, 0]], tolerance=0)
    assert_close(layers.embed(np.uint8([200]), np.arange(300.0)[:, None]), [[200.0]])
    for bad in (5, -1, 2**32 + 1):
        with pytest.raises(ValueError, match=f"id {bad} is outside 0 to 4"):
            layers.embed(np.array([1, bad]), table)
    assert np.isnan(jax.jit(layers.embed)(np.array([5, 1, -1]), table)).all(1).tolist() == [True, False, True]


def test_dropout_is_unbiased_and_independent():
    masks = np.array([layers.dropout(np.ones((512, 512)), 0.25, jax.random.key(seed)) for seed in range(3)])
    assert_close(np.unique(masks), [0, 4 / 3], tolerance=1e-6)
    kept = masks != 0
    assert abs(kept.mean() - 0.75) < 4 * math.sqrt(0.75 * 0.25 / kept.size)
    pairs = [(kept[0], kept[1]), *((kept, np.roll(kept, shift)) for shift in (1, 2, 256, 512, 65536))]
    for a, b in pairs:
        assert abs(np.corrcoef(a.ravel(), b.ravel())[0, 1]) < 4 / math.sqrt(a.size)
    assert 0.85 < kept.sum(2).var() / (512 * 0.75 * 0.25) < 1.15


def test_dropout_at_its_edges():
    x = normal(6, 5)
    assert_close(layers.dropout(x, 0, KEY), x, tolerance=0)
    assert not layers.dropout(x, 1, KEY).any()
    assert_close(layers.dropout(x, 0.5, KEY)[:4], layers.dropout(x[:4], 0.5, jax.random.PRNGKey(0)), tolerance=0)
    assert np.isnan(jax.jit(layers.dropout)(x, 1.5, KEY)).all()


@pytest.mark.parametrize("causal", [False, True])
def test_attention(causal, dtype):
    q, k, v = (normal(2, 5, 2, 3, seed=seed).astype(dtype) for seed in range(3))
    scores = np.exp(np.einsum("nthd,nshd->nhts", q.astype(np.float64), k.astype(np.float64)) / math.sqrt(3))
    scores = np.tril(scores) if causal else scores
    expected = np.einsum("nhts,nshd->nthd", scores / scores.sum(-1, keepdims=True), v.astype(np.float64))
    assert_close(layers.attention(q, k, v, causal=causal), expected)
    check_gradients(partial(layers.attention, causal=causal, lengths=[0, 3]), q, k, v)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.dense(np.ones((2, 3), int), np.ones((3, 4))), "floating"),
        (lambda: layers.dense(np.ones((2, 3)), np.ones((4, 3))), r"w has shape \(4, 3\), but needs \(3, out\)"),
        (lambda: layers.gemm(np.ones((2, 3)), np.ones((4, 3))), "inner sizes 3 and 4"),
        (lambda: layers.gemm(np.ones((2, 3)), np.ones((3, 4)), np.ones(3)), "c has shape"),
        (lambda: layers.scale(np.ones((2, 3)), np.ones(2)), "factor has shape"),
        (lambda: layers.broadcast(jnp.add, np.ones((2, 3)), np.ones(2), (1,)), "y has shape"),
        (lambda: layers.broadcast(jnp.add, np.ones((2, 2)), np.ones((2, 2)), (1, -1)), "a different axis"),
        (lambda: layers.dropout(np.ones(2), 1.5, KEY), "rate is 1.5"),
        (lambda: layers.dropout(np.ones(2), 0.5, None), "random key"),
        (lambda: layers.embed([0.0], np.ones((2, 2))), "integer"),
        (lambda: layers.softmax(np.ones(2), axis=1), "axis 1"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("keep_output", [False, True])
def test_relu_keeps_a_nan_when_xla_fuses_it_into_a_reduction(keep_output):
    x, relu = normal(64, 64), partial(layers.relu, keep_output=keep_output)
    x[3, 5], x[0, 0] = np.nan, 0
    sums = jax.jit(lambda x: relu(x).sum(0))(x)
    np.testing.assert_array_equal(np.isnan(sums), np.arange(64) == 5)
    np.testing.assert_array_equal(jax.grad(lambda x: relu(x).sum())(x), ~(x <= 0))


@pytest.mark.parametrize("f", [layers.relu, layers.relu6])
def test_rectifiers_keep_a_nan_while_a_gradient_is_taken(f):
    x = normal(64, 64, 32)
    x[3, 4, 5] = np.nan
    assert np.isnan(jax.jit(jax.value_and_grad(lambda x: f(2 * x).sum((0, 1))[5]))(x)[0])


def test_relu6_at_its_edges():
    x = np.array([-np.inf, 0, 1, 6, 7, np.inf], np.float32)
    np.testing.assert_array_equal(
        jax.vmap(jax.value_and_grad(layers.relu6))(x), [[0, 0, 1, 6, 6, 6], [0, 0, 1, 0, 0, 0]]
    )


def test_dense_with_many_more_outputs_than_inputs():
    x, w, b = normal(9, 128, 5), normal(5, 2003), normal(2003)
    assert_close(layers.dense(x, w, b), x.astype(np.float64) @ w + b)
    check_gradients(layers.dense, x, w, b, against=partial(layers.dense, engine="plain"))
    b[7] = -np.inf  # as for a word that must not be chosen
    np.testing.assert_array_equal(np.isfinite(layers.dense(x, w, b)).all((0, 1)), np.isfinite(b))
