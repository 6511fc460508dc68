"""Files that released versions wrote. Never regenerate them: add a folder for a new version."""

import shutil
from pathlib import Path

import numpy as np
import optax
import pytest

import fnet
from fnet.testing import assert_close

FOLDER = Path(__file__).parent
X = np.sin(np.arange(48, dtype=np.float32)).reshape(8, 3, 2).round(2)
MODEL = fnet.Sequential(
    fnet.Conv(3, 2, bias=False), fnet.BatchNorm(), fnet.layers.relu, fnet.Dropout(0.25), fnet.LSTM(2)
)


def train(epochs, folder=None):
    options = {"loss": fnet.losses.squared_error, "optimizer": optax.adam(1e-2), "batch_size": 4, "progress": False}
    return fnet.fit(MODEL, (X, -X), epochs=epochs, checkpoint_dir=folder, **options)


@pytest.mark.filterwarnings("ignore:.*bits may differ")
@pytest.mark.parametrize("version", [1])
def test_weights_load_and_a_run_resumes(version, tmp_path):
    folder = shutil.copytree(FOLDER / f"version-{version}", tmp_path / "run")
    with pytest.warns(UserWarning, match=f"fnet {fnet.__version__}, so its bits may differ"):
        as_saved = train(1, folder)
    assert_close(fnet.load(folder / "weights.safetensors", MODEL, X), (as_saved.params, as_saved.state), tolerance=0)
    resumed, whole = train(2, folder), train(2)
    assert_close((resumed.params, resumed.history), (whole.params, whole.history), tolerance=1e-4)
    assert not list(folder.glob("*.damaged"))


def train_on_sequences(epochs, folder=None, rate=1e-2):
    rows = [row[: 1 + n % 3] for n, row in enumerate(X)]
    options = {"loss": lambda outputs, y: abs(outputs - y), "optimizer": optax.adam(rate), "batch_size": 3, "ema": 0.5}
    return fnet.fit(MODEL, (rows, rows), epochs=epochs, checkpoint_dir=folder, progress=False, **options)


@pytest.mark.filterwarnings("ignore:.*bits may differ")
def test_a_run_of_version_2_resumes_under_any_libraries(tmp_path):
    folder = shutil.copytree(FOLDER / "version-2", tmp_path / "run")
    assert_close(
        fnet.load(folder / "step-000000003.safetensors", MODEL, X)[0], train_on_sequences(1).params, tolerance=1e-4
    )
    with pytest.raises(ValueError, match="optimizer"):
        train_on_sequences(2, folder, rate=2e-2)
    resumed, whole = train_on_sequences(2, folder), train_on_sequences(2)
    assert_close((resumed.params, resumed.history), (whole.params, whole.history), tolerance=1e-4)


def test_another_run_does_not_resume_one_of_version_1(tmp_path):
    with pytest.raises(ValueError, match=r"(?s)batch_size: 4 is now 3.*loss: squared_error is now <lambda>.*optimizer"):
        train_on_sequences(2, shutil.copytree(FOLDER / "version-1", tmp_path / "run"), rate=2e-2)
