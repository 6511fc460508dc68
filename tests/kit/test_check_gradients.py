import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnet import layers
from fnet.testing import check_gradients, check_layer

from ..support import normal


def planted(f, spoil):
    """`f`, with gradients that `spoil(gradients, args, cotangent)` has changed."""
    g = jax.custom_vjp(f)
    g.defvjp(lambda *args: (f(*args), args), lambda args, dy: tuple(spoil(jax.vjp(f, *args)[1](dy), args, dy)))
    return g


def on_first(change):
    return lambda gradients, *_: (change(gradients[0]), *gradients[1:])


def layer(x, w):
    return jnp.tanh(x @ w)


def pool(x):
    return layers.max_pool(x, 2)


V, PAIR, IMAGE = (normal(1000),), (normal(3, 4), normal(4, 4, scale=0.5)), (normal(1, 4, 4, 2),)
FAULTS = {
    "wrong sign": (jnp.sin, on_first(jnp.negative), V),
    "factor of 1.01": (layer, on_first(lambda g: g * 1.01), PAIR),
    "factor of 1.001": (jnp.exp, on_first(lambda g: g * 1.001), V),
    "one element in 1,000": (jnp.sin, on_first(lambda g: g.at[617].multiply(1.1)), V),
    "one element in 1,000 of a scalar loss": (lambda x: jnp.sum(x**2), on_first(lambda g: g.at[3].add(0.01)), V),
    "one element in 50,000": (jnp.sin, on_first(lambda g: g.at[31_337].add(1)), (normal(50_000),)),
    "dropped term": (lambda x: x * jnp.sin(x), lambda _, a, dy: (dy * jnp.sin(a[0]),), V),
    "dropped mean in a norm": (lambda x: x - x.mean(), lambda _, a, dy: (dy,), V),
    "transposed square weight": (layer, lambda g, *_: (g[0], g[1].T), PAIR),
    "untransposed weight in dx": (jnp.matmul, lambda g, a, dy: (dy @ a[1], g[1]), PAIR),
    "tiny and off by half": (lambda x: 1e-6 * jnp.sin(x), on_first(lambda g: g * 1.5), V),
    "tiny beside a large argument": (lambda x, w: x.sum() + 1e-6 * w.sum(), lambda g, *_: (g[0], g[1] / 2), PAIR),
    "tiny among large elements": (
        lambda x: x * jnp.ones(1000).at[5].set(1e-6),
        on_first(lambda g: g.at[5].divide(2)),
        V,
    ),
    "NaN": (jnp.sin, on_first(lambda g: g.at[9].set(jnp.nan)), V),
    "NaN at a kink": (jnp.abs, on_first(lambda g: g.at[0].set(jnp.nan)), (np.array([0.0, 1.0]),)),
    "infinity": (jnp.sin, on_first(lambda g: g.at[9].set(jnp.inf)), V),
    "zeros": (layer, lambda g, *_: (g[0], g[1] * 0), PAIR),
    "shifted by one": (jnp.sin, on_first(lambda g: jnp.roll(g, 1)), V),
    "cotangent ignored": (jnp.sin, lambda _, a, dy: (jnp.cos(a[0]),), V),
    "cotangent reversed": (lambda x: jnp.cumsum(x), lambda _, a, dy: (jnp.cumsum(dy),), V),
    "ReLU without its mask": (jax.nn.relu, lambda _, a, dy: (dy,), V),
    "ReLU masked by the cotangent": (jax.nn.relu, lambda _, a, dy: (jnp.maximum(dy, 0),), V),
    "max pool as an average": (pool, lambda _, a, dy: (dy.repeat(2, 1).repeat(2, 2) / 4,), IMAGE),
    "a gradient where there is none": (jnp.floor, lambda _, a, dy: (dy,), V),
}


@pytest.mark.parametrize("name", FAULTS)
def test_planted_faults_are_caught_in_both_modes(name):
    f, spoil, args = FAULTS[name]
    with pytest.raises(AssertionError, match="wrong gradient"):
        check_gradients(planted(f, spoil), *args)
    if name != "tiny among large elements":  # below float32's rounding of its neighbours
        with pytest.raises(AssertionError, match="the gradient for args"):
            check_gradients(planted(f, spoil), *args, against=f)


def test_a_failure_says_where():
    def spoil(gradients, *_):
        return ({**gradients[0], "w": gradients[0]["w"].at[1, 2].set(7).at[0, 0].add(1e-3)},)

    f = planted(lambda p: (p["w"] ** 2).sum() * p["gain"], spoil)
    with pytest.raises(
        AssertionError, match=r"args\[0\]\['w'\]: 2 of 12 .* index \(1, 2\) the gradient is 7, but .* give -?\d"
    ):
        check_gradients(f, {"w": normal(3, 4), "gain": 2.0})


CORRECT = [
    lambda x: jax.nn.relu(x) * x[::-1],
    lambda x: jnp.maximum(x, 0).sum() + jnp.abs(x[0]).sum(),
    lambda x: pool(x[None, ..., None]),
    lambda x: jnp.sum(layers.max_pool(layers.relu(x)[None], 3, stride=1) * jnp.linspace(-1, 1, 12).reshape(1, 2, 6)),
    lambda x: (x.max(0), jnp.sort(x, 1)),
    lambda x: jax.nn.softmax(10 * x),
    lambda x: jnp.tanh(x @ x.T * 3),
    lambda x: (1e-9 * jnp.sin(x), 1e-2 * jnp.sin(x) + 1e3),
    lambda x: layers.layer_norm(x + 1e3, None, None),
    lambda x: jnp.sin(x.astype(jnp.float32)).astype(x.dtype) * x,
]


def trial(seed):
    random = np.random.default_rng(seed)
    x = random.standard_normal((4, 6)) * [1, 1, 0.01, 3][seed // 10 % 4]
    x[1:] = np.round(x[1:]) if seed // 40 % 2 else x[1:]  # zeros and ties
    check_gradients(CORRECT[seed % 10], x.astype(["float32", "bfloat16", "float64"][seed % 3]), seed=seed)


@pytest.mark.parametrize("first", range(0, 120, 30))
def test_correct_functions_raise_no_false_alarm(first):
    """`python -m tests.kit.test_check_gradients` runs 1,000 trials."""
    for seed in [*range(first, first + 30), 489]:
        trial(seed)


def test_a_tie_passes_but_only_ties_do_not():
    check_gradients(lambda x: layers.max_pool(x, 2), np.array([1.0, 1, 1, 8]).reshape(1, 4, 1))
    for f in (jax.nn.relu, jnp.abs, jnp.max):
        with pytest.raises(AssertionError, match="nothing was checked"):
            check_gradients(f, np.zeros(5))
    with pytest.raises(AssertionError, match="no argument holds floating"):
        check_gradients(jnp.sin, np.arange(3))


def test_a_function_that_rounds_too_coarsely_is_not_passed():
    with pytest.raises(AssertionError, match="nothing was checked"):
        check_gradients(lambda x: x + jnp.sin(x.astype(jnp.bfloat16)).astype(x.dtype), normal(5))


def test_other_arguments_pass_through_and_x64_is_restored():
    def f(x, ids, key, name, flag):
        assert x.dtype == jnp.float64
        return {"y": x[ids] * jax.random.normal(key, (2,)), "count": ids.sum(), name: flag}

    check_gradients(f, [1.0, 2.0], np.array([1, 1]), jax.random.key(0), "name", None)
    with pytest.raises(AssertionError):
        check_gradients(planted(*FAULTS["wrong sign"][:2]), 1.0)
    assert not jax.config.jax_enable_x64


def test_a_function_that_branches_on_its_values():
    check_gradients(lambda x: x**2 if x.sum() > 0 else -x, np.ones(3))


def with_jvp(f, tangent):
    g = jax.custom_jvp(f)
    g.defjvp(lambda primals, tangents: (f(*primals), tangent(*primals, *tangents)))
    return g


@pytest.mark.parametrize(
    ("f", "where"),
    [
        (planted(jnp.sin, on_first(jnp.negative)), "the gradient"),
        (lambda x: x * (2 if isinstance(jax.numpy.zeros(()) + 0, jax.core.Tracer) else 3), "jit"),
        (with_jvp(jnp.sin, lambda x, dx: jax.lax.stop_gradient(jnp.cos(x)) * dx), "the second derivative"),
        (lambda x: (x + 300) - 300, "float32|bfloat16"),
        (lambda x: jnp.exp(x + 12) / jnp.exp(12.0), "bfloat16|float16"),
    ],
)
def test_check_layer_names_the_check_that_failed(f, where):
    with pytest.raises(AssertionError, match=f"failed at ({where})"):
        check_layer(f, normal(3, 4))


def test_check_layer_takes_a_custom_vjp():
    check_layer(planted(jnp.sin, lambda gradients, *_: gradients), normal(3, 4))


if __name__ == "__main__":
    for number in range(1000):
        trial(number)
    print("1,000 trials raised no false alarm")
