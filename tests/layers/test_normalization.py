from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from fnet import layers
from fnet.testing import assert_close, check_gradients, shapes

from .. import reference
from ..support import engines, need_torch, normal, value_and_gradients


def fresh(channels):
    return {"mean": np.zeros(channels, np.float32), "var": np.ones(channels, np.float32)}


@pytest.mark.parametrize("shape", [(7, 3), (32769, 3), (2, 3, 4, 5, 6), *shapes.SMALL[1::2], shapes.LARGE[1]], ids=str)
def test_batch_norm(shape):
    x, scale, bias = normal(*shape) * 2 + 1, normal(shape[-1], seed=1), normal(shape[-1], seed=2)
    rows = x.reshape(-1, shape[-1]).astype(np.float64)
    f = partial(layers.batch_norm, stats=fresh(shape[-1]), train=True)
    y, stats = f(x, scale, bias)
    assert_close(y, reference.standardize(rows, 0).reshape(shape) * scale + bias)
    assert_close(stats, {"mean": 0.1 * rows.mean(0), "var": 0.9 + 0.1 * rows.var(0, ddof=1)})
    check_gradients(f, x, scale, bias, against=partial(f, engine="plain"))
    y, unchanged = layers.batch_norm(x, scale, bias, stats, train=False)
    assert_close(y, (x - np.asarray(stats["mean"])) / np.sqrt(np.asarray(stats["var"]) + 1e-5) * scale + bias)
    assert_close(unchanged, stats, tolerance=0)


@engines
def test_masked_positions_touch_nothing(engine):
    x, mask = normal(3, 5, 2), normal(3, 5) > 0
    x[~mask] = np.nan
    f = partial(layers.batch_norm, scale=normal(2), bias=normal(2), stats=fresh(2), train=True, engine=engine)
    (y, stats), (alone, alone_stats) = f(x, mask=mask), f(x[mask])
    assert_close((y[mask], stats), (alone, alone_stats))
    gradient = jax.grad(lambda x: jnp.sin(f(x, mask=mask)[0]).sum())(x)
    assert_close(gradient[mask], jax.grad(lambda x: jnp.sin(f(x)[0]).sum())(x[mask]), tolerance=1e-4)
    assert not y[~mask].any()
    assert not gradient[~mask].any()


@engines
def test_a_large_mean(engine):
    x = np.float32(-11) + np.array([[0], [1e-6], [2e-6]], np.float32)
    for y in (
        layers.batch_norm(x, None, None, fresh(1), train=True, engine=engine)[0],
        layers.layer_norm(x.T, None, None, engine=engine),
    ):
        assert np.abs(y).max() < 1e-3
    x = normal(100_001, 2) + 1e4
    _, stats = layers.batch_norm(x, None, None, fresh(2), train=True, momentum=1, engine=engine)
    assert_close(stats["var"], x.astype(np.float64).var(0, ddof=1), tolerance=1e-4)


@engines
def test_values_whose_squares_overflow_when_summed(engine):
    x = (1 + normal(1, 1000) / 10) * np.float32(1e18)
    assert_close(layers.layer_norm(x, None, None, engine=engine), reference.standardize(x, -1))


def test_a_single_value_leaves_the_running_variance():
    _, stats = layers.batch_norm([[5.0]], None, None, fresh(1), train=True)
    assert_close(stats, {"mean": [0.5], "var": [1.0]})


@pytest.mark.parametrize("across", ["vmap", "shard_map"])
def test_statistics_across_workers_are_weighted_by_count(across):
    x, local = normal(6, 2), partial(layers.batch_norm, scale=normal(2), bias=normal(2), stats=fresh(2), train=True)

    def synchronised(x, mask):
        def worker(x, mask):
            return local(x, mask=mask, axis_name="workers")

        if across == "vmap":
            y, stats = jax.vmap(worker, out_axes=(0, None), axis_name="workers")(x.reshape(2, 3, 2), mask.reshape(2, 3))
            return y.reshape(6, 2), stats
        mesh = jax.make_mesh((2,), ("workers",), (AxisType.Auto,), devices=jax.devices("cpu"))
        return jax.shard_map(worker, mesh=mesh, in_specs=P("workers"), out_specs=(P("workers"), P()))(x, mask)

    for count in (3, 5):
        mask = np.arange(6) < count
        assert_close(jax.jit(synchronised)(x, mask)[1], local(x[:count])[1])
        check_gradients(synchronised, x, mask, against=lambda x, mask: local(x, mask=mask))
    y, stats = jax.jit(synchronised)(x, np.zeros(6, bool))
    assert_close((y, stats), (np.zeros((6, 2)), fresh(2)), tolerance=0)


@engines
def test_other_norms_against_numpy(engine, dtype):
    x, scale, bias = normal(2, 5, 3, 6).astype(dtype), normal(6, seed=1), normal(6, seed=2)
    wide = x.astype(np.float64)
    assert_close(layers.layer_norm(x, scale, bias, engine=engine), reference.standardize(x, -1) * scale + bias)
    assert_close(
        layers.rms_norm(x, scale, engine=engine), wide / np.sqrt((wide**2).mean(-1, keepdims=True) + 1e-5) * scale
    )
    grouped = reference.standardize(x.reshape(2, 15, 2, 3), (1, 3)).reshape(x.shape)
    assert_close(layers.group_norm(x, scale, bias, 2, engine=engine), grouped * scale + bias)
    sums = np.stack([(wide[..., max(c - 1, 0) : c + 2] ** 2).sum(-1) for c in range(6)], -1)
    assert_close(layers.local_response_norm(x, 3, alpha=0.5, k=2.0), wide * (2 + 0.5 / 3 * sums) ** -0.75)


@pytest.mark.parametrize("name", ["batch", "layer", "rms", "group", "local"])
def test_against_pytorch(name):
    torch = need_torch()
    functional = torch.nn.functional

    def channels_first(f):
        return lambda x, *args: f(x.movedim(-1, 1), *args).movedim(1, -1)

    ours, theirs = {
        "batch": (
            lambda x, s, b: layers.batch_norm(x, s, b, fresh(6), train=True)[0],
            channels_first(lambda x, s, b: functional.batch_norm(x, None, None, s, b, True)),
        ),
        "layer": (layers.layer_norm, lambda x, s, b: functional.layer_norm(x, (6,), s, b)),
        "rms": (lambda x, s, b: layers.rms_norm(x, s * b), lambda x, s, b: functional.rms_norm(x, (6,), s * b, 1e-5)),
        "group": (
            partial(layers.group_norm, groups=3),
            channels_first(lambda x, s, b: functional.group_norm(x, 3, s, b)),
        ),
        "local": (
            lambda x, s, b: layers.local_response_norm(layers.scale(x, s, b), 4, alpha=0.3),
            lambda x, s, b: channels_first(functional.local_response_norm)(x * s + b, 4, 0.3),
        ),
    }[name]
    arrays = normal(3, 4, 5, 6), normal(6, seed=1), normal(6, seed=2)
    y, dy, gradients = value_and_gradients(ours, *arrays)
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays]
    expected = theirs(*tensors)
    expected.backward(torch.tensor(np.array(dy)).double())
    assert_close((y, gradients), (expected.detach().numpy(), tuple(t.grad.numpy() for t in tensors)))


def test_errors_name_the_cause():
    x = np.ones((2, 4))
    with pytest.raises(ValueError, match="3 groups do not divide the 4"):
        layers.group_norm(x, None, None, 3)
    with pytest.raises(ValueError, match=r"mask has shape \(2, 4\), but needs \(2,\)"):
        layers.batch_norm(x, None, None, fresh(4), train=True, mask=x)
    with pytest.raises(ValueError, match="'mean' and 'var'"):
        layers.batch_norm(x, None, None, {}, train=True)
    with pytest.raises(ValueError, match="static_argnames='train'"):
        jax.jit(layers.batch_norm)(x, None, None, fresh(4), train=True)


def test_a_stack_of_normalised_convolutions_keeps_one_array_a_layer():
    def loss(kernels, x):
        for w in kernels:
            stats = {"mean": np.zeros(32), "var": np.ones(32)}
            x = layers.relu(layers.batch_norm(layers.conv(x, w), None, None, stats, train=True)[0])
        return jnp.sin(x).sum()

    x, kernels = normal(8, 32, 32, 32), [normal(1, 1, 32, 32, seed=seed) for seed in range(12)]
    program = jax.jit(jax.grad(loss)).lower(kernels, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < (12 + 4) * x.nbytes


def test_masked_batch_norm_of_many_features():
    x, stats = normal(40, 9000), {"mean": np.zeros(9000, "f"), "var": np.ones(9000, "f")}
    _, got = layers.batch_norm(x, None, None, stats, train=True, momentum=1.0, mask=np.arange(40) < 30)
    assert_close(got, {"mean": x[:30].mean(0, "d"), "var": x[:30].var(0, "d", ddof=1)})
