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

X, Y = normal(23, 3), normal(23, 2, seed=1)
LABELS = (X[:, 0] > 0).astype(int)
LINEAR = fnet.Dense(2)
fit = partial(fnet.fit, loss=losses.squared_error, optimizer=optax.sgd(0.1), batch_size=5, progress=False)


class Source:
    def __init__(self):
        self.asked = []

    def __len__(self):
        return len(X)

    def __getitem__(self, indices):
        self.asked.append(indices)
        return X[indices], Y[indices]


def test_it_is_gradient_descent_on_weighted_batches(device_count):
    params, _ = LINEAR.init(KEY, X)
    weight = np.arange(23) % 3
    run = fit(LINEAR, {"x": X, "y": Y, "weight": weight}, params=params, shuffle=False, validation=(X, Y))
    w, b, total = np.array(params["w"], np.float64), np.array(params["b"], np.float64), 0
    for start in range(0, 23, 5):
        x, y, share = (a[start : start + 5] for a in (X, Y, weight[:, None]))
        error = x @ w + b - y
        total += (share * error**2).sum()
        slope = 2 * share * error / (2 * share.sum())
        w, b = w - 0.1 * x.T @ slope, b - 0.1 * slope.sum(0)
    assert_close(run.params, {"w": w, "b": b})
    expected = {"epoch": 1, "loss": total / (2 * weight.sum()), "val_loss": ((X @ w + b - Y) ** 2).mean()}
    assert_close(run.history, [expected], tolerance=1e-5)
    assert_close(fnet.predict(LINEAR, run.params, run.state, X, batch_size=7), X @ w + b)


def test_a_short_batch_has_its_own_statistics(device_count):
    run = fit(fnet.BatchNorm(momentum=1.0), (X, X), shuffle=False)
    assert_close(run.state, {"mean": X[20:].mean(0), "var": X[20:].var(0, ddof=1)})


def test_it_learns_and_reports_metrics(capsys):
    model = fnet.Sequential(fnet.Dense(8), fnet.layers.relu, fnet.Dropout(0.1), fnet.Dense(2))
    metrics = {"accuracy": losses.accuracy}
    run = fit(
        model,
        (X, LABELS),
        loss=losses.cross_entropy,
        optimizer=optax.adam(0.05),
        epochs=15,
        validation=(X, LABELS),
        metrics=metrics,
        progress=True,
    )
    assert list(run.history[-1]) == ["epoch", "loss", "accuracy", "val_loss", "val_accuracy"]
    assert run.history[-1]["val_accuracy"] == 1
    assert fnet.evaluate(model, run.params, run.state, (X, LABELS), metrics=metrics) == {"accuracy": 1}
    assert "75/75" in (bar := capsys.readouterr().err)
    assert "val_accuracy=1" in bar


def test_every_example_counts_once_an_epoch_in_a_new_order():
    source = Source()
    fit(LINEAR, source, epochs=2)
    first, second = (np.concatenate(part).tolist() for part in (source.asked[-10:-5], source.asked[-5:]))
    assert sorted(first) == sorted(second) == list(range(23))
    assert first != second


def test_data_as_users_hold_it(tmp_path):
    np.save(tmp_path / "x.npy", X)
    expected = fit(LINEAR, (X, Y)).params
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for data in (
        [X.tolist(), list(Y)],
        (np.asfortranarray(X, np.float64), jnp.asarray(Y)),
        {"x": mapped, "y": Y},
        Source(),
    ):
        assert_close(fit(LINEAR, data).params, expected, tolerance=0)


def test_the_step_is_traced_once_for_each_size_of_batch(device_count):
    traces = []

    def loss(outputs, y):
        traces.append(len(y))
        return losses.squared_error(outputs, y)

    fit(fnet.Sequential(fnet.BatchNorm(), LINEAR), (X, Y), loss=loss, optimizer=optax.adam(0.1), epochs=3)
    assert traces == [5, 3]


def test_padded_steps_do_not_count(device_count):
    model, x, lengths = fnet.Sequential(fnet.GRU(4), fnet.Dense(3)), normal(3, 5, 2), np.array([5, 2, 0])
    real = np.arange(5) < lengths[:, None]
    data = {"x": np.where(real[..., None], x, np.nan), "y": np.where(real, 1, -100), "lengths": lengths}
    params, state = model.init(KEY, x)
    expected = losses.cross_entropy(model.apply(params, state, x)[0][real], np.ones(7, int)).mean()
    run = fit(model, data, loss=losses.cross_entropy, params=params)
    assert_close(run.history[0]["loss"], expected)
    assert fnet.predict(model, run.params, run.state, data["x"], lengths=lengths).shape == (3, 5, 3)


def test_lengths_do_not_mask_as_many_outputs_as_there_are_steps():
    model, x, y = fnet.LSTM(4, last=True), normal(2, 4, 2), normal(2, 4)
    params, state = model.init(KEY, x)
    scores = fnet.evaluate(model, params, state, {"x": x, "y": y, "lengths": [1, 2]}, loss=losses.squared_error)
    assert_close(scores["loss"], ((model.apply(params, state, x, lengths=[1, 2])[0] - y) ** 2).mean())


def test_stateful_batches_continue_one_another(device_count):
    model, x, y = fnet.LSTM(2), normal(3, 12, 2), normal(3, 12, 2, seed=1)
    data = tuple(np.concatenate(np.split(a, 4, 1)) for a in (x, y))
    run = fit(model, data, optimizer=optax.sgd(0.0), batch_size=3, stateful=True, epochs=2, validation=data)
    expected = ((model.apply(run.params, run.state, x)[0] - y) ** 2).mean()
    assert_close([[entry["loss"], entry["val_loss"]] for entry in run.history], np.full((2, 2), expected))


def test_frozen_parts_do_not_decay_and_given_weights_are_not_consumed():
    model = fnet.Sequential(stem=fnet.Sequential(fnet.Dense(3), fnet.BatchNorm()), head=LINEAR)
    params, state = model.init(KEY, X)
    run = fit(
        fnet.freeze(model, "stem"), (X, Y), params=params, state=state, optimizer=optax.adamw(0.1, weight_decay=0.5)
    )
    assert_close((run.params["stem"], run.state), (params["stem"], state), tolerance=0)
    assert not np.allclose(run.params["head"]["w"], params["head"]["w"])


def test_transform_applies_to_training_only_with_a_new_key_each_step():
    def noise(key, x):
        return x + jax.random.normal(key, ())

    run = fit(fnet.Scale(), (X * 0, X * 0), optimizer=optax.sgd(0.0), transform=noise, epochs=2, validation=(X, X))
    assert 0 < run.history[0]["loss"] != run.history[1]["loss"]
    assert run.history[0]["val_loss"] == 0


def test_compute_dtype_narrows_activations_but_not_parameters():
    seen = []
    model = fnet.Sequential(fnet.Embed(2, 3), lambda x: seen.append(x.dtype) or x, LINEAR)
    run = fit(model, (LABELS, Y), compute_dtype=jnp.bfloat16)
    assert seen[-1] == jnp.bfloat16
    assert {leaf.dtype.name for leaf in jax.tree.leaves(run.params)} == {"float32"}


def test_early_stopping_and_callbacks():
    runs = []
    run = fit(LINEAR, (X, X[:, :2]), validation=(X, -X[:, :2]), epochs=20, patience=2, callback=runs.append)
    assert [len(each.history) for each in runs] == [1, 2, 3]
    assert_close((run.best.params, run.best.history), (runs[0].params, run.history[:1]), tolerance=0)
    assert len(fit(LINEAR, (X, Y), epochs=5, callback=lambda run: np.equal(len(run.history), 2)).history) == 2


def test_train_step_serves_a_loop_of_ones_own():
    optimizer, (params, state) = optax.sgd(0.1), LINEAR.init(KEY, X)
    step = jax.jit(fnet.train_step(LINEAR, loss=losses.squared_error, optimizer=optimizer))
    done = step(params, state, optimizer.init(params), (X, Y))
    run = fit(LINEAR, (X, Y), params=params, batch_size=23)
    assert_close((done.params, done.loss), (run.params, run.history[0]["loss"]))


def with_value(array, value):
    array = array.copy()
    array[12] = value
    return array


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": (X, Y[:-1])}, "x has 23 rows, y has 22 rows"),
        ({"data": (X[:0], Y[:0])}, "empty"),
        ({"data": X}, r"needs to be \(x, y\)"),
        ({"data": {"x": X, "y": Y, "wieght": X}}, "wieght"),
        ({"data": {"x": X, "y": Y, "weight": -np.ones(23)}}, "negative"),
        ({"data": {"x": X, "y": Y, "weight": np.zeros(23)}}, "nothing in the data counts"),
        ({"data": ([[[1.0]], [[1.0, 2.0]]], [0, 1])}, "only the number of steps may differ"),
        ({"data": (X, ["cat"] * 23)}, "needs numbers"),
        ({"data": (X, with_value(LABELS, 2)), "loss": losses.cross_entropy}, "label 2 .* 2 classes"),
        ({"data": (X, with_value(LABELS, 2**32)), "loss": losses.cross_entropy}, "4294967296"),
        ({"data": (X, LABELS), "validation": (X, with_value(LABELS, -1)), "loss": losses.cross_entropy}, "label -1"),
        ({"model": fnet.Embed(2, 2), "data": (with_value(LABELS, 7), Y)}, "id 7"),
        (
            {"model": fnet.GRU(2, last=True), "data": {"x": X[..., None], "y": Y, "lengths": with_value(LABELS, 4)}},
            "length 4",
        ),
        ({"model": fnet.Dense(1), "data": (X, Y[:, 0]), "loss": lambda a, b: (a - b[None]) ** 2}, "broadcast"),
        ({"loss": lambda a, b: ((a - b) ** 2).mean(0)}, "one value for each example"),
        ({"params": fnet.Dense(3).init(KEY, X)[0]}, r"params.w has shape \(3, 3\), but the model needs \(3, 2\)"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"patience": 1}, "needs validation"),
        ({"checkpoint_every": 1}, "needs checkpoint_dir"),
        ({"data": (X, Y, Y)}, "has 3 parts"),
        ({"data": [(X[0], Y[0]), (X[1], Y[1])]}, "could be .x, y. or two examples"),
        ({"data": [(X[0], Y[0]), (X[1], Y[1]), (X[2],)]}, "examples with different parts"),
        ({"data": 3}, "data is a int"),
        ({"data": (np.ma.masked_greater(X, 1), Y)}, "hidden values"),
        ({"data": (list(np.ma.masked_greater(X, 1)), Y)}, "hidden values"),
        ({"data": iter([(X, Y)]), "epochs": 2}, "lasts one epoch"),
        ({"data": lambda: [(X, Y)], "shuffle": True}, "comes in batches"),
        ({"data": lambda: []}, "empty"),
        ({"data": {"x": X, "y": Y, "weight": np.arange(23)}, "loss": lambda a, b: (a - b).sum()}, "the weight's"),
        ({"batch_size": 24, "drop_last": True}, "leaves nothing"),
        ({"ema": 1}, "ema is 1"),
        ({"monitor": "val_acc", "validation": (X, Y)}, r"not in \['loss', 'val_loss'\]"),
        ({"host_metrics": {"m": np.subtract}}, "need validation"),
        ({"metrics": {"m": lambda a, b: np.median(a - b)}}, "need validation"),
        ({"optimizer": optax.adam}, "one of Optax's"),
        ({"opt_state": ()}, "needs the params"),
        ({"params": LINEAR.init(KEY, X)[0], "opt_state": optax.adam(1).init(X)}, "not this optimiser's"),
        ({"transform": lambda key, x, y: x}, r"must give \(x, y\)"),
        ({"stateful": True, "shuffle": True}, "cannot be shuffled"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"model": LINEAR, "data": (X, Y), **change})


def test_predict_names_a_bad_id():
    model = fnet.Embed(2, 2)
    with pytest.raises(ValueError, match="id 7"):
        fnet.predict(model, *model.init(KEY, LABELS), with_value(LABELS, 7))


def test_a_non_finite_loss_names_its_step_and_is_never_saved(tmp_path):
    with pytest.raises(FloatingPointError, match="at step 3"):
        fit(LINEAR, (with_value(X, np.nan), Y), shuffle=False, checkpoint_dir=tmp_path, checkpoint_every=1)
    assert sorted(path.name for path in tmp_path.glob("step*"))[-1] == "step-000000002.safetensors"


def test_a_non_finite_gradient_is_never_saved(tmp_path):
    with pytest.raises(FloatingPointError, match="not finite after step 1"):
        fit(LINEAR, (X, Y), loss=lambda a, _: jnp.sqrt(a - a), checkpoint_dir=tmp_path, checkpoint_every=1)
    assert not list(tmp_path.glob("step*"))
