"""Data as people hold it."""

import gc
import warnings
from functools import partial

import datasets
import grain
import jax
import numpy as np
import optax
import pandas as pd
import pytest

import fnet
from fnet import losses
from fnet.testing import assert_close
from fnet.training import programs

from ..support import KEY, need_torch, normal

X, Y = normal(11, 3, 3), normal(11, 2, seed=1)
MODEL = fnet.Sequential(fnet.Flatten(), fnet.Dense(2))
fit = partial(fnet.fit, loss=losses.squared_error, optimizer=optax.adam(0.1), batch_size=3, epochs=2, progress=False)


def indexed(read, base=object, **attributes):
    return type("Own", (base,), {"__len__": lambda _: len(X), "__getitem__": lambda _, i: read(i), **attributes})()


def in_batches():
    return ((X[n : n + 3], Y[n : n + 3]) for n in range(0, 11, 3))


def tensors():
    torch = need_torch()
    return torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(Y))


EXAMPLES = [{"x": x, "y": y} for x, y in zip(X, Y)]
DATASETS = {
    "a list of pairs": lambda: list(zip(X, Y)),
    "a list of dicts": lambda: EXAMPLES,
    "either way": lambda: indexed(lambda i: (X[i], Y[i])),
    "examples only": lambda: indexed(lambda i: (X.mT[i].T, Y[i])),
    "batches only": lambda: indexed(lambda i: (X[i].reshape(len(i), 3, 3), Y[i])),
    "batches of an int": lambda: indexed(lambda i: (X[np.atleast_1d(i)], Y[np.atleast_1d(i)])),
    "declared examples": lambda: indexed(lambda i: (X[:, ::-1][i][::-1], Y[i]), batched=False),
    "declared batches": lambda: indexed(lambda i: (X[:, ::-1][i][:, ::-1], Y[i]), batched=True),
    "PyTorch": lambda: indexed(lambda i: (X[:, ::-1][i][::-1], Y[i]), need_torch().utils.data.Dataset),
    "Subset": lambda: need_torch().utils.data.Subset(tensors() + tensors(), range(11, 22)),
    "Grain": lambda: grain.MapDataset.source(EXAMPLES).map(lambda example: (example["x"], example["y"])),
    "Hugging Face": lambda: datasets.Dataset.from_dict({"x": X, "y": Y}),
    "Hugging Face as NumPy": lambda: datasets.Dataset.from_list(EXAMPLES).with_format("numpy"),
}


class StartsOver:
    def __iter__(self):
        self.batches = in_batches()
        return self

    def __next__(self):
        return next(self.batches)


def in_one_buffer():
    buffer = np.empty_like(X[:3])
    for x, y in in_batches():
        buffer[: len(x)] = x
        yield buffer[: len(x)], y


BATCHES = {
    "one buffer": lambda: in_one_buffer,
    "an iterator that starts over": StartsOver,
    "a function": lambda: in_batches,
    "DataLoader": lambda: need_torch().utils.data.DataLoader(tensors(), 3),
    "Grain": lambda: grain.MapDataset.source(EXAMPLES).batch(3).map(dict),
    "Grain, iterated": lambda: grain.MapDataset.source(EXAMPLES).to_iter_dataset().batch(3),
    "Hugging Face": lambda: partial(datasets.Dataset.from_list(EXAMPLES).to_iterable_dataset().iter, 3),
}


@pytest.fixture(scope="module")
def expected():
    return {shuffle: fit(MODEL, (X, Y), shuffle=shuffle, validation=(X, Y)) for shuffle in (False, True)}


@pytest.mark.parametrize("name", DATASETS)
def test_a_dataset_trains_as_its_arrays_do(name, expected):
    run = fit(MODEL, DATASETS[name](), validation=DATASETS[name]())
    assert_close((run.params, run.history), (expected[True].params, expected[True].history), tolerance=0)


@pytest.mark.parametrize("name", BATCHES)
def test_batches_train_as_their_arrays_do_and_resume_exactly(name, expected, tmp_path):
    for _ in range(2):
        run = fit(MODEL, BATCHES[name](), validation=BATCHES[name](), checkpoint_dir=tmp_path, checkpoint_every=1)
        assert_close((run.params, run.history), (expected[False].params, expected[False].history), tolerance=0)
        for path in sorted(tmp_path.glob("step*"))[-2:]:
            path.unlink()
    assert_close(fnet.predict(MODEL, run.params, {}, BATCHES[name]()), MODEL.apply(run.params, {}, X)[0])


def test_a_generator_lasts_an_epoch(expected):
    assert fit(MODEL, in_batches(), validation=in_batches(), epochs=1).history == expected[False].history[:1]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: indexed(lambda i: (X[i][::-1], Y[i])), "set its attribute `batched`"),
        (lambda: indexed(lambda i: (X[i] / X[i].max(), Y[i])), "set its attribute `batched`"),
        (lambda: datasets.Dataset.from_dict({"image": X, "label": Y}), "rename or drop"),
        (lambda: datasets.Dataset.from_list(EXAMPLES).to_iterable_dataset(), "examples or batches"),
    ],
)
def test_two_readings_are_never_guessed_between(make, message):
    with pytest.raises(ValueError, match=message):
        fit(MODEL, make())


def stateful_loader(seed=0):
    torch, loaders = need_torch(), pytest.importorskip("torchdata.stateful_dataloader")
    return loaders.StatefulDataLoader(tensors(), 3, shuffle=True, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("lost", [2, 4], ids=["in an epoch", "between epochs"])
def test_a_loader_that_saves_its_position_resumes_exactly(tmp_path, lost):
    fit(MODEL, stateful_loader(), epochs=3, checkpoint_dir=tmp_path, checkpoint_every=1)
    for path in sorted(tmp_path.glob("step*"))[-lost:]:
        path.unlink()
    assert_close(
        fit(MODEL, stateful_loader(1), epochs=4, checkpoint_dir=tmp_path).params,
        fit(MODEL, stateful_loader(), epochs=4).params,
        tolerance=0,
    )


@pytest.mark.parametrize("kind", ["shuffled anew", "random after its first batch", "a random dataset"])
def test_data_that_cannot_resume_exactly_says_so_once(tmp_path, kind):
    random = np.random.default_rng(0)

    def batches():
        return ((x + random.normal() * (n > 0 or kind == "shuffled anew"), y) for n, (x, y) in enumerate(in_batches()))

    data = indexed(lambda i: (X[i] + random.normal(), Y[i])) if kind == "a random dataset" else batches
    counts = []
    for _ in range(2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            assert len(fit(MODEL, data, checkpoint_dir=tmp_path, checkpoint_every=1).history) == 2
        counts.append(sum("is not exact" in str(warning.message) for warning in caught))
        for path in sorted(tmp_path.glob("step*"))[-2:]:
            path.unlink()
    assert counts == [kind != "random after its first batch", 1]


def test_tuples_of_inputs_and_labels():
    torch, model = (
        need_torch(),
        fnet.Sequential(lambda x: x[0] + x[1], MODEL, fnet.Parallel(fnet.Dense(2), fnet.Dense(3))),
    )
    labels = np.arange(11) % 3

    def loss(outputs, y):
        return losses.squared_error(outputs[0], y[0]).sum(1) + losses.cross_entropy(outputs[1], y[1])

    examples = [((x, -2 * x), (y, label)) for x, y, label in zip(X, Y, labels)]
    runs = [
        fit(model, data, loss=loss, shuffle=False).params
        for data in (((X, -2 * X), (Y, labels)), examples, torch.utils.data.DataLoader(examples, 3))
    ]
    assert_close(runs[1:], runs[:1] * 2, tolerance=0)


def test_frames():
    frame = pd.DataFrame(
        {"a": [0.5, 1.5], "b": [True, False], "c": pd.array([1, 2], "Int64"), "d": pd.array([False, True], "boolean")},
        index=[7, 3],
    )
    plain, model = np.array([[0.5, 1, 1, 0], [1.5, 0, 2, 1]]), fnet.Dense(3)
    run, expected = (fit(model, data, loss=losses.cross_entropy) for data in ((frame, frame["c"]), (plain, [1, 2])))
    assert_close(run.params, expected.params, tolerance=0)
    assert_close(model.apply(run.params, {}, frame)[0], fnet.predict(model, run.params, {}, plain))
    for column, message in (
        (pd.array([1, None], "Int64"), "'c' has missing values"),
        (["p", "q"], "'c' is .* numbers"),
    ):
        with pytest.raises(ValueError, match=message):
            fit(model, (frame.assign(c=column), plain[:, :3]))


LENGTHS = np.random.default_rng(0).integers(0, 200, 90)
ROWS = [normal(n, 2, seed=row) for row, n in enumerate(LENGTHS)]
TAGS = [(row[::2, 0] > 0).astype(int) for row in ROWS]
TAGGER = fnet.Sequential(fnet.Conv(3, 3, stride=2), fnet.Dense(2))


@pytest.mark.parametrize("form", ["lists", "Series", "Hugging Face"])
def test_sequences_are_batched_by_length_in_a_few_widths(form):
    widths = set()
    model = fnet.Sequential(lambda x: widths.add(x.shape[1]) or x, TAGGER)
    data = {
        "lists": lambda: (ROWS, [tags.tolist() for tags in TAGS]),
        "Series": lambda: (pd.Series(ROWS), pd.Series(TAGS)),
        "Hugging Face": lambda: datasets.Dataset.from_dict({"x": [row.tolist() for row in ROWS], "y": TAGS}),
    }[form]()
    metrics = {"padding": lambda outputs, y, output_lengths: outputs.shape[1] - output_lengths}
    run = fit(model, data, loss=losses.cross_entropy, optimizer=optax.sgd(0.0), batch_size=8, metrics=metrics)
    padding = [entry["padding"] for entry in run.history]
    assert len(widths) <= 6
    assert max(padding) < 12  # at the full width, it would be 50
    outputs = fnet.predict(model, run.params, {}, ROWS, batch_size=45).unpad()
    assert_close(outputs[3], model.apply(run.params, {}, ROWS[3][None])[0][0])
    expected = losses.cross_entropy(np.concatenate(outputs), np.concatenate(TAGS)).mean()
    assert_close([entry["loss"] for entry in run.history], np.full(2, expected))


def test_a_new_length_in_each_call_takes_bounded_memory(monkeypatch):
    monkeypatch.setattr(programs, "SHAPES_BEFORE_CLEARING", 3)
    monkeypatch.setattr(programs, "_shapes", set())
    weights, counts = TAGGER.init(KEY, ROWS[0][None]), []
    for steps in range(3, 13):
        fnet.predict(TAGGER, *weights, normal(2, steps, 2))
        gc.collect()
        counts.append(len(jax.devices()[0].client.live_executables()))
    assert counts[9] <= counts[3] < counts[5]
