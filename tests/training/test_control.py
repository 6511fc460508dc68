"""Optimisers, averages, metrics on the host, and when a run ends."""

import inspect
import signal
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.metrics import roc_auc_score

import fnet
from fnet import Padded, losses
from fnet.layers.kernels.native import cpu
from fnet.testing import assert_close

from ..support import KEY, normal

X, Y = normal(12, 3), normal(12, 2, seed=1)
MODEL = fnet.Dense(2)
PARAMS = MODEL.init(KEY, X)[0]
fit = partial(
    fnet.fit,
    model=MODEL,
    data=(X, Y),
    loss=losses.squared_error,
    optimizer=optax.adam(0.1),
    params=PARAMS,
    batch_size=4,
    shuffle=False,
    progress=False,
)


def loss_on(rows):
    return lambda params: jnp.square(MODEL.apply(params, {}, X[rows])[0] - Y[rows]).mean()


def by_hand(optimizer, params=PARAMS, extras=lambda f, params, gradients: {}):
    """Each step's parameters, and the last state."""
    state, seen = optimizer.init(params), []
    for f in map(loss_on, np.split(np.arange(12), 3)):
        gradients = jax.grad(f)(getattr(params, "fast", params))
        updates, state = optimizer.update(gradients, state, params, **extras(f, params, gradients))
        seen.append(params := optax.apply_updates(params, updates))
    return seen, state


READING_THE_LOSS = {
    "plateau": (optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)), ["value"]),
    "accumulated Polyak": (optax.MultiSteps(optax.polyak_sgd(), 2), ["value"]),
    "L-BFGS": (optax.lbfgs(), ["value", "grad", "value_fn"]),
    "Sophia": (optax.contrib.sophia(0.1), ["obj_fn"]),
    "SAM": (optax.contrib.sam(optax.sgd(0.1), optax.sgd(0.05), opaque_mode=True), ["grad_fn"]),
}


@pytest.mark.parametrize("name", READING_THE_LOSS)
def test_optimisers_that_read_the_loss(name):
    def extras(f, params, gradients):
        known = {
            "value": f(params),
            "grad": gradients,
            "value_fn": f,
            "obj_fn": f,
            "grad_fn": lambda p, _: jax.grad(f)(p),
        }
        return {name: known[name] for name in names}

    optimizer, names = READING_THE_LOSS[name]
    assert_close(fit(optimizer=optimizer).params, by_hand(optimizer, extras=extras)[0][-1], tolerance=1e-4)


def assert_uses(run, expected):
    assert_close((run.params, run.history[0]["val_loss"]), (expected, loss_on(slice(None))(expected)), tolerance=1e-4)


def test_lookahead_is_used_at_its_slow_parameters():
    optimizer = optax.lookahead(optax.sgd(0.1), 2, 0.5)
    run = fit(optimizer=optimizer, validation=(X, Y))
    expected = by_hand(optimizer, optax.LookaheadParams.init_synced(PARAMS))[0][-1]
    assert_uses(run, expected.slow)
    assert_close(run.training_params, expected)


def test_schedule_free_is_used_at_its_average():
    inner = optax.contrib.schedule_free_adamw(0.1, weight_decay=0.1)
    seen, state = by_hand(optimizer := optax.chain(optax.clip(1.0), inner))
    assert_uses(
        fit(optimizer=optimizer, validation=(X, Y)), optax.contrib.schedule_free_eval_params(state[1], seen[-1])
    )
    assert_close(fit(model=fnet.freeze(MODEL, "w"), optimizer=optimizer).params["w"], PARAMS["w"], tolerance=0)


def test_ema_is_optaxs_debiased_average():
    seen, average = by_hand(optax.adam(0.1))[0], optax.ema(0.9)
    state = average.init(PARAMS)
    for params in seen:
        expected, state = average.update(params, state)
    run = fit(ema=0.9, validation=(X, Y))
    assert_uses(run, expected)
    assert_close(run.training_params, seen[-1])


def aliases():
    for package in (optax, optax.contrib):
        for name, make in vars(package).items():
            parameters = inspect.signature(make).parameters if inspect.isfunction(make) else {}
            needed = [p.name for p in parameters.values() if p.default is p.empty]
            is_optimizer = {"learning_rate", "max_learning_rate"} & parameters.keys() and not name.startswith(
                "scale_by"
            )
            if is_optimizer and set(needed) <= {"learning_rate"}:
                options = {"key": 0} if "key" in parameters else {}
                yield pytest.param(partial(make, *[0.01] * len(needed), **options), id=name)


@pytest.mark.slow
@pytest.mark.parametrize("make", list(aliases()))
def test_every_optimiser_trains_and_resumes(make, tmp_path):
    fit(optimizer=make(), checkpoint_dir=tmp_path)
    resumed, whole = fit(optimizer=make(), checkpoint_dir=tmp_path, epochs=2), fit(optimizer=make(), epochs=2)
    assert_close(resumed.params, whole.params, tolerance=0)
    assert (whole.params["w"] != PARAMS["w"]).any()


def test_per_example_gradients_are_refused():
    with pytest.raises(ValueError, match="each example's gradient"):
        fit(optimizer=optax.contrib.dpsgd(0.1, 1.0, 1.0, 0))


@pytest.mark.parametrize("optimizer", [optax.adam(0.1), optax.lookahead(optax.adam(0.1), 2, 0.5)])
def test_a_run_goes_on_from_its_opt_state(optimizer):
    first = fit(optimizer=optimizer)
    second = fit(optimizer=optimizer, params=first.training_params, opt_state=first.opt_state)
    assert_close(second.params, fit(optimizer=optimizer, epochs=2).params, tolerance=0)


def test_drop_last():
    assert_close(fit(batch_size=5, drop_last=True).params, fit(data=(X[:10], Y[:10]), batch_size=5).params, tolerance=0)


def test_a_transform_may_change_the_targets():
    run = fit(transform=lambda key, x, y: (x[::-1], 2 * y[::-1]))
    assert_close(run.params, fit(data=(X, 2 * Y)).params)
    assert_close(fit(data=X, transform=lambda key, x, y=None: (x, x[:, :2])).params, fit(data=(X, X[:, :2])).params)
    assert_close(fit(transform=lambda key, x, factor=2: factor * x).params, fit(data=(2 * X, Y)).params)


@pytest.mark.parametrize("keyword", ["metrics", "host_metrics"])
def test_the_best_epoch_by_a_metric_on_the_host(keyword, device_count):
    labels, runs = (X[:, 0] > 0).astype(int), []
    metrics = {keyword: {"auc": lambda logits, y: roc_auc_score(y, logits[:, 1] - logits[:, 0])}}
    options = {"monitor": "val_auc", "maximize": True, "patience": 2, "callback": runs.append, **metrics}
    run = fit(data=(X, labels), loss=losses.cross_entropy, validation=(X[:11], labels[:11]), epochs=20, **options)
    scores = [roc_auc_score(labels[:11], X[:11] @ (each.params["w"] @ np.array([-1, 1]))) for each in runs]
    assert_close([entry["val_auc"] for entry in run.history], scores)
    assert len(run.history) == np.argmax(scores) + 3
    assert_close(run.best.params, runs[np.argmax(scores)].params, tolerance=0)


def test_metrics_on_the_host_see_no_padding():
    x, y = [normal(n, 2) for n in (1, 9, 3)], [np.arange(n) % 2 for n in (1, 9, 3)]
    metrics = {
        "steps": lambda outputs, y: len(outputs) + y.sum() / 10,
        "longest": lambda outputs, y, output_lengths, target_lengths: (output_lengths * target_lengths).max(),
    }
    for data in ((x, y), (fnet.pad(x), fnet.pad(y).values)):
        got = fnet.evaluate(fnet.Sequential(), {}, {}, data, host_metrics={"steps": metrics["steps"]}, batch_size=2)
        assert got == {"steps": 13.5}
    assert fnet.evaluate(fnet.Sequential(), {}, {}, (x, y), host_metrics=metrics, batch_size=1)["longest"] == 81
    labels = Padded([[1, 1]] * 3, [1, 2, 0])
    counted = {"labels": lambda outputs, y: len(fnet.ctc_decode(outputs).unpad()) + y.lengths.sum()}
    assert fnet.evaluate(fnet.Sequential(), {}, {}, (x, labels), host_metrics=counted) == {"labels": 6}


def test_plot():
    run = fit(epochs=3, validation=(X, -Y), host_metrics={"a $b$_": lambda outputs, y: 1.0})
    figure = run.plot()
    figure.canvas.draw()
    assert [axis.get_title() for axis in figure.axes] == ["loss", "a $b$_"]
    lines = [line.get_ydata().tolist() for line in figure.axes[0].lines]
    assert lines == [[entry[name] for entry in run.history] for name in ("loss", "val_loss")]


def test_a_run_that_a_callback_ended_stays_ended(tmp_path):
    asked = []

    def callback(run):
        asked.append(len(run.history))
        return len(run.history) == 2

    options = {"checkpoint_dir": tmp_path, "callback": callback}
    fit(checkpoint_dir=tmp_path)
    assert [len(fit(epochs=epochs, **options).history) for epochs in (1, 1, 9, 9)] == [1, 1, 2, 2]
    assert asked == [2]


def test_a_callback_that_was_killed_is_asked_again(tmp_path):
    fit(epochs=2, checkpoint_dir=tmp_path, callback=lambda run: False)
    (tmp_path / ".answered").write_text("3")  # as it stood after the first epoch
    assert len(fit(epochs=9, checkpoint_dir=tmp_path, callback=lambda run: len(run.history) == 2).history) == 2


def test_the_programs_own_handler_is_called_after_the_save(tmp_path):
    def batches():
        yield X, Y
        signal.raise_signal(signal.SIGTERM)
        yield from [(X, Y)] * 5

    seen = []
    before = signal.signal(signal.SIGTERM, lambda number, _: seen.append(sorted(tmp_path.glob("step*"))[-1].name))
    try:
        with pytest.raises(SystemExit, match="143"):
            fit(data=batches, checkpoint_dir=tmp_path)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert seen == ["step-000000002.safetensors"]


@pytest.mark.parametrize(
    ("files", "cores"),
    [
        ({}, 64),
        ({"cpu.max": "max 100000"}, 64),
        ({"cpu.max": "250000 100000"}, 3),
        ({"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 64),
    ],
)
def test_cores_are_counted_within_a_quota(tmp_path, monkeypatch, files, cores):
    for name, text in {"own": "0::/pod/job", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(cpu, "CGROUPS", tmp_path)
    monkeypatch.setattr(cpu, "OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(cpu.os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert cpu.usable_cores() == cores
