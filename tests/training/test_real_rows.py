"""`fit` against a hand-written loop, for models and losses that look across the batch."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnet
from fnet import losses
from fnet.testing import assert_close

from ..support import KEY, normal

X, Y = normal(13, 3), normal(13, 3, seed=1)
fit = partial(fnet.fit, optimizer=optax.sgd(0.1), batch_size=5, shuffle=False, progress=False)


def by_hand(model, loss, batches):
    params, state = model.init(KEY, batches[0][0])

    def mean_loss(params, state, x, y):
        outputs, state = model.apply(params, state, x, train=True)
        return loss(outputs, y).mean(), state

    for x, y in batches:
        gradients, state = jax.grad(mean_loss, has_aux=True)(params, state, x, y)
        params = jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)
    return params, state


class Siamese(fnet.Module):
    def forward(self, scope, x):
        both = scope("net", fnet.Sequential(fnet.Dense(3, bias=False), fnet.BatchNorm(bias=False)), jnp.concatenate(x))
        return jnp.multiply(*jnp.split(both, 2))


def contrastive(outputs, y):
    return -jnp.diag(jax.nn.log_softmax(outputs @ y.T))


CASES = {
    "contrastive": (fnet.Dense(3), contrastive, X),
    "cosine": (fnet.Dense(3), optax.losses.cosine_distance, X),
    "one number a batch": (fnet.Dense(3), lambda outputs, y: jnp.square(outputs.T @ y).sum() / len(y), X),
    "Siamese": (Siamese(), losses.squared_error, (X, -Y)),
    "pooling over the batch": (fnet.Sequential(lambda x: x - x.max(0, keepdims=True), fnet.Dense(3)), contrastive, X),
}


@pytest.mark.parametrize("name", CASES)
def test_it_equals_a_hand_written_loop(name, device_count):
    model, loss, x = CASES[name]
    batches = [jax.tree.map(lambda a, n=n: a[n : n + 5], (x, Y)) for n in (0, 5, 10)]
    params, state = model.init(KEY, x)
    run = fit(model, (x, Y), loss=loss, params=params, state=state)
    assert_close((run.params, run.state), by_hand(model, loss, batches), tolerance=1e-4)
    values = [loss(model.apply(params, state, x, train=False)[0], y).mean() for x, y in batches]
    got = fnet.evaluate(model, params, state, (x, Y), loss=loss, batch_size=5)
    assert_close(got["loss"], np.average(values, weights=[5, 5, 3]), tolerance=1e-4)


@pytest.mark.parametrize("junk", [np.nan, 1e38, 0])
@pytest.mark.parametrize("form", ["arrays", "shuffled", "batches"])
def test_rows_of_weight_zero_are_not_seen_at_all(junk, form, device_count):
    model, weight = (
        fnet.Sequential(fnet.Dense(3, bias=False), fnet.BatchNorm()),
        np.isin(np.arange(13), [0, 2, 3, 11, 12]),
    )
    data = {"x": np.where(weight[:, None], X, junk), "y": np.where(weight[:, None], Y, junk), "weight": weight}
    groups = [[0, 2, 3, 11, 12]] if form == "shuffled" else [[0, 2, 3], [11, 12]]
    given = (
        (lambda: ({name: a[n : n + 5] for name, a in data.items()} for n in (0, 5, 10))) if form == "batches" else data
    )
    params, state = model.init(KEY, X)
    run = fit(model, given, loss=contrastive, params=params, state=state, shuffle=form == "shuffled")
    assert_close((run.params, run.state), by_hand(model, contrastive, [(X[g], Y[g]) for g in groups]), tolerance=1e-4)


@pytest.mark.parametrize("streams", [False, True])
@pytest.mark.parametrize("weight", [[1, 0], [[1, 1, 1], [0, 0, 0]], [[1, 0, 1], [0, 0, 0]], [0, 0]], ids=str)
def test_a_step_of_ones_own_takes_them_too(weight, streams):
    model, x, y, weight = fnet.GRU(2), normal(2, 3, 2), normal(2, 3, 2, seed=1), np.array(weight)
    x[1] = y[weight == 0] = np.nan
    (params, _), optimizer = model.init(KEY, x), optax.sgd(1.0)
    step = fnet.train_step(model, loss=optax.losses.cosine_distance, optimizer=optimizer)
    done = step(
        params,
        {},
        optimizer.init(params),
        {"x": x, "y": y, "weight": weight},
        None,
        model.zero_carry(x) if streams else None,
    )
    counted = np.broadcast_to(weight[0], 3) != 0

    def loss(params):
        values = optax.losses.cosine_distance(model.apply(params, {}, x[:1])[0][0, counted], y[0, counted])
        return values.sum() / max(counted.sum(), 1)

    assert_close(done.params, jax.tree.map(jnp.subtract, params, jax.grad(loss)(params)))


@pytest.mark.parametrize("loss", [lambda outputs: outputs**2, lambda outputs, y: outputs**2 if y is None else y])
def test_there_may_be_no_targets(loss):
    expected = fit(fnet.Dense(3), (X, 0 * Y), loss=losses.squared_error).params
    for data in (X, (X,), {"x": X}, (X, None)):
        assert_close(fit(fnet.Dense(3), data, loss=loss).params, expected)


def test_another_librarys_layer_is_refused():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # Flax can lag behind the newest JAX
    with pytest.raises(ValueError, match="Linear of flax, whose weights fnet would never train"):
        fnet.Sequential(nnx.Linear(3, 3, rngs=nnx.Rngs(0)))
