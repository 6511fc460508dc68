"""A run is known by what it computes."""

import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnet
from fnet.training import behaviour

from ..support import normal

X, Y = normal(8, 3), normal(8, 2, seed=1)


def own(f, name="Own"):
    return type(name, (fnet.Module,), {"forward": lambda self, scope, x: f(scope("dense", fnet.Dense(2), x))})()


def scaled(factor, table=(1.0, 2.0)):
    table = np.array([table])
    return own(lambda h: jnp.clip(factor * h * table, max=1e6))


def with_slope(slope):
    identity = jax.custom_vjp(lambda h: h)
    identity.defvjp(lambda h: (h, None), lambda _, dh: (slope * dh,))
    return own(identity)


def schedule(step=3000, every=40):
    return optax.MultiSteps(optax.sgd(optax.piecewise_constant_schedule(0.1, {step: 0.1})), every)


def arguments():
    return {
        "model": scaled(2.0),
        "data": (X, Y),
        "validation": (X, -Y),
        "loss": lambda outputs, y: (outputs - y) ** 2,
        "metrics": {"size": lambda outputs, y: abs(outputs)},
        "transform": lambda key, x: x + 0.1 * jax.random.normal(key, x.shape),
        "optimizer": schedule(),
        "batch_size": 4,
        "progress": False,
    }


@pytest.fixture(scope="module")
def first_epoch(tmp_path_factory):
    fnet.fit(**arguments(), checkpoint_dir=(folder := tmp_path_factory.mktemp("first")))
    return folder


@pytest.fixture
def resume(first_epoch, tmp_path):
    return partial(fnet.fit, **arguments(), epochs=2, checkpoint_dir=shutil.copytree(first_epoch, tmp_path / "run"))


PLAIN_TO_SEE = {
    "a constant in a closure": ("model", {"model": scaled(2.1)}),
    "an array in a closure": ("model", {"model": scaled(2.0, (1.0, 3.0))}),
    "an edited forward": ("model", {"model": own(jnp.tanh)}),
    "another lambda": ("loss", {"loss": lambda outputs, y: abs(outputs - y)}),
    "another metric": ("metric 'size'", {"metrics": {"size": lambda outputs, y: outputs}}),
    "more noise": ("transform", {"transform": lambda key, x: x + 0.2 * jax.random.normal(key, x.shape)}),
    "another optimiser": ("optimizer", {"optimizer": optax.MultiSteps(optax.sgd(0.1), 2)}),
    "other validation data": ("validation", {"validation": (X, Y)}),
    "no validation data": ("validation", {"validation": None}),
    "an average": ("ema", {"ema": 0.9}),
    "a dropped batch": ("drop_last", {"drop_last": True}),
}
HARD_TO_SEE = {
    "a bound that is never reached": (
        "model",
        {"model": own(lambda h: jnp.clip(2.0 * h * np.array([[1.0, 2]]), max=1e7))},
    ),
    "a frozen part": ("model", {"model": fnet.freeze(scaled(2.0), "dense.b")}),
    "a later step of a schedule": ("optimizer", {"optimizer": schedule(step=3001)}),
    "another accumulation": ("optimizer", {"optimizer": schedule(every=80)}),
}


def assert_refused(resume, name, change):
    with pytest.raises(ValueError, match="belongs to another run") as raised:
        resume(**change)
    assert [line.split(":")[0].strip() for line in str(raised.value).splitlines()[1:]] == [name]


@pytest.mark.parametrize("case", PLAIN_TO_SEE | HARD_TO_SEE)
def test_each_change_is_refused_by_its_name_alone(resume, case):
    assert_refused(resume, *(PLAIN_TO_SEE | HARD_TO_SEE)[case])


def test_an_edited_gradient_is_refused(tmp_path):
    fit = partial(fnet.fit, **arguments(), checkpoint_dir=tmp_path)
    fit(model=with_slope(0.5))
    fit(model=with_slope(0.5), epochs=2)
    assert_refused(fit, "model", {"model": with_slope(0.25), "epochs": 3})


def test_the_same_program_resumes_under_other_names(resume):
    def renamed(prediction, target):
        return jax.jit(lambda error: error**2)(prediction - target)

    model = fnet.Remat(own(lambda h: jnp.clip(h * 2.0 * np.array([[1.0, 2.0]]), max=1e6), name="Moved"))
    assert resume(model=model, loss=renamed).history == fnet.fit(**arguments(), epochs=2).history


def test_after_an_upgrade_it_goes_by_results(resume, monkeypatch):
    monkeypatch.setattr(behaviour, "libraries", lambda: "newer ones")
    for name, change in PLAIN_TO_SEE.values():
        assert_refused(resume, name, change)
    assert len(resume(loss=lambda outputs, y: jnp.square(y - outputs)).history) == 2


def test_an_optimiser_with_a_mask_of_the_parameters_shapes(tmp_path):
    def pruned(kept):
        mask = {"w": np.arange(6).reshape(3, 2) < kept, "b": np.ones(2)}
        return optax.chain(
            optax.sgd(0.1), optax.stateless(lambda updates, _: jax.tree.map(jnp.multiply, updates, mask))
        )

    fit = partial(fnet.fit, **arguments() | {"model": fnet.Dense(2)}, checkpoint_dir=tmp_path)
    assert [len(fit(optimizer=pruned(4), epochs=epochs).history) for epochs in (1, 2)] == [1, 2]
    assert_refused(fit, "optimizer", {"optimizer": pruned(5), "epochs": 3})
