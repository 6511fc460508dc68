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
