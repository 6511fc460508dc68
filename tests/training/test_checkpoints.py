import errno
import os
import shutil
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnet
from fnet.testing import assert_close

from ..support import KEY, normal

X, Y = normal(20, 3, 2), normal(20, 3, 2, seed=1)
MODEL = fnet.Sequential(fnet.Dense(4), fnet.BatchNorm(), fnet.Dropout(0.2), fnet.Dense(2))
ARGUMENTS = {
    "model": MODEL,
    "data": (X, Y),
    "loss": fnet.losses.squared_error,
    "optimizer": optax.adam(1e-3),
    "batch_size": 3,
    "epochs": 2,
    "progress": False,
}
fit = partial(fnet.fit, **ARGUMENTS)


def saved(folder):
    return sorted(folder.glob("*.safetensors"))


def assert_identical(a, b):
    assert_close(*((r.params, r.state, r.opt_state, r.training_params) for r in (a, b)), tolerance=0)
    assert a.history == b.history


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("finished")
    return folder, fit(checkpoint_dir=folder)


@pytest.fixture
def folder(finished, tmp_path):
    return Path(shutil.copytree(finished[0], tmp_path / "run"))


@pytest.mark.parametrize(
    "options",
    [
        {"validation": (X, Y), "patience": 5},
        {"model": fnet.Sequential(fnet.LSTM(2), fnet.Dropout(0.2)), "stateful": True},
        {
            "validation": (X, Y),
            "host_metrics": {"median": lambda outputs, y: np.median(outputs - y)},
            "monitor": "val_median",
            "maximize": True,
            "ema": 0.9,
            "drop_last": True,
            "transform": lambda key, x, y: (x + jax.random.normal(key, x.shape), -y),
            "optimizer": optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        },
        {"data": {"x": X, "y": Y, "lengths": 1 + np.arange(20) % 3, "weight": np.arange(20) > 0}},
        {"optimizer": optax.lookahead(optax.sgd(0.1), 3, 0.5)},
        {"optimizer": optax.contrib.schedule_free_adamw(0.1)},
        {"data": [(x[: 1 + n % 3], y[: 1 + n % 3]) for n, (x, y) in enumerate(zip(X, Y))]},
    ],
    ids=["early stopping", "stateful", "every control", "weights", "lookahead", "schedule-free", "ragged"],
)
def test_resuming_in_mid_epoch_is_exact(tmp_path, device_count, options):
    whole = fit(**options, checkpoint_dir=str(tmp_path), checkpoint_every=2)
    assert len(saved(tmp_path)) == 5
    for path in saved(tmp_path)[-2:]:
        path.unlink()
    resumed = fit(**options, checkpoint_dir=tmp_path)
    assert_identical(resumed, whole)
    if whole.best:
        assert_identical(resumed.best, whole.best)


def test_more_epochs_go_on_and_fewer_are_refused(folder, finished):
    assert_identical(fit(checkpoint_dir=folder, data=(X.astype(np.float64), np.asfortranarray(Y))), finished[1])
    assert_identical(fit(checkpoint_dir=folder, epochs=3), fit(epochs=3))
    with pytest.raises(ValueError, match="gone further"):
        fit(checkpoint_dir=folder)


def test_a_checkpoint_loads_as_weights(finished):
    assert_close(fnet.load(saved(finished[0])[-1], MODEL, X), (finished[1].params, finished[1].state), tolerance=0)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (
            {"model": fnet.Sequential(fnet.Dense(4), fnet.BatchNorm(), fnet.Dropout(0.3), fnet.Dense(2))},
            "model.*0.2.*0.3",
        ),
        ({"seed": 1}, "seed: 0 is now 1"),
        ({"batch_size": 4}, "batch_size: 3 is now 4"),
        ({"data": (X, np.where(Y.max() == Y, 0, Y))}, "data"),
        ({"optimizer": optax.adam(1e-2)}, "optimizer"),
        ({"optimizer": optax.adam(1e-3, b2=0.99)}, "optimizer"),
        ({"optimizer": optax.adamw(1e-3)}, "optimizer"),
        ({"optimizer": optax.adam(optax.piecewise_constant_schedule(1e-3, {5000: 0.1}))}, "optimizer"),
        ({"loss": optax.huber_loss}, "loss"),
    ],
)
def test_another_run_is_refused_by_name(folder, change, name):
    before = [path.read_bytes() for path in saved(folder)]
    with pytest.raises(ValueError, match=f"(?s)another run.*Changed:.*{name}"):
        fit(checkpoint_dir=folder, **change)
    assert [path.read_bytes() for path in saved(folder)] == before


def test_a_damaged_newest_checkpoint_is_set_aside(folder, finished):
    newest = saved(folder)[-1]
    newest.write_bytes(newest.read_bytes()[:-9])
    with pytest.warns(UserWarning, match="set aside"):
        assert_identical(fit(checkpoint_dir=folder), finished[1])
    assert len(list(folder.glob("*.damaged"))) == 1


def test_no_flipped_bit_gives_wrong_values(tmp_path):
    with fnet.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, {"a": np.float32([1, 2])})
        checkpoints.save(2, {"a": np.float32([3, 4])}, notes=[1.5])
        newest = saved(tmp_path)[-1]
        intact = newest.read_bytes()
        for position in range(len(intact)):
            damaged = bytearray(intact)
            damaged[position] ^= 1 << position % 8
            newest.write_bytes(damaged)
            with pytest.warns(UserWarning, match="set aside"):
                assert checkpoints.restore().step == 1


def test_a_full_disk_raises_and_leaves_earlier_checkpoints_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with fnet.Checkpointer(tmp_path, keep=1) as checkpoints:
        checkpoints.save(1, [1.0])
        monkeypatch.setattr(os, "fsync", full)
        for step in (1, 2):
            with pytest.raises(OSError, match="No space"):
                checkpoints.save(step, [2.0])
        assert checkpoints.restore().tree == [1.0]
    assert {path.name for path in tmp_path.iterdir()} <= {".lock", "step-000000001.safetensors"}


def test_a_second_run_on_the_folder_is_refused_and_other_files_are_left_alone(tmp_path):
    (tmp_path / "mine.safetensors").write_text("mine")
    with fnet.Checkpointer(tmp_path, keep=1) as checkpoints:
        with pytest.raises(RuntimeError, match="another run is using it"):
            fit(checkpoint_dir=tmp_path)
        assert checkpoints.restore() is None
        checkpoints.save(1, 0)
    assert (tmp_path / "mine.safetensors").read_text() == "mine"
    fnet.Checkpointer(tmp_path).close()


def test_any_pytree_comes_back(tmp_path):
    tree = {
        "key": jax.random.split(KEY, 2),
        "by_number": {10: jnp.ones(2, jnp.bfloat16), 2: (None, [True, 2**70, 0.1, "<b>"], {})},
        "host": (np.arange(6.0).reshape(2, 3).T, np.int64(2**40), np.zeros((0, 2), bool)),
    }
    optimiser = optax.adam(1e-3).init({"w": jnp.ones(2)})
    with fnet.Checkpointer(tmp_path) as checkpoints:
        checkpoints.save(1, tree)
        back = checkpoints.restore().tree
        checkpoints.save(2, optimiser)
        assert_close(checkpoints.restore(like=optimiser).tree, optimiser, tolerance=0)
        with pytest.raises(ValueError, match="pass like="):
            checkpoints.restore()
        with pytest.raises(ValueError, match=r"shape \(2,\) in the file, but needs \(3,\)"):
            checkpoints.restore(like=optax.adam(1e-3).init({"w": jnp.ones(3)}))
        with pytest.raises(ValueError, match="cannot store the object"):
            checkpoints.save(3, {"a": object()})
    assert jax.tree.structure(back) == jax.tree.structure(tree)
    for a, b in zip(jax.tree.leaves(back), jax.tree.leaves(tree)):
        assert (type(a), getattr(a, "dtype", None)) == (type(b), getattr(b, "dtype", None))
        assert np.all(a == b)


def test_a_file_system_without_locks_or_folder_syncs(tmp_path, monkeypatch, finished):
    def refuse(number):
        raise OSError(number, os.strerror(number))

    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: refuse(errno.EINVAL) if os.path.isdir(file) else sync(file))
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", lambda *_: refuse(errno.ENOLCK))
    for epochs in (1, 2):
        with pytest.warns(UserWarning, match="cannot be locked"):
            run = fit(checkpoint_dir=tmp_path, epochs=epochs)
    assert_identical(run, finished[1])
