import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import fnet
from fnet.testing import assert_close

from ..support import KEY, normal, run_python

X = normal(2, 3)
MODEL = fnet.Sequential(fnet.Dense(10), fnet.BatchNorm())


def test_weights_come_back_and_other_tools_can_read_them(tmp_path):
    params, state = MODEL.init(KEY, X)
    params["0"]["w"] = normal(10, 3).T
    fnet.save(str(tmp_path / "a"), params, state)
    assert_close(fnet.load(tmp_path / "a", MODEL, X), (params, state), tolerance=0)
    assert_close(safetensors.numpy.load_file(tmp_path / "a")["params.0.w"], normal(10, 3).T, tolerance=0)
    fnet.save(tmp_path / "a", jax.tree.map(lambda p: p.astype(jnp.bfloat16), params), state)
    assert fnet.load(tmp_path / "a", MODEL, X)[0]["0"]["w"].dtype == jnp.bfloat16


def test_errors_name_the_cause(tmp_path):
    path = tmp_path / "weights.safetensors"
    with pytest.raises(FileNotFoundError):
        fnet.load(path, MODEL, X)
    fnet.save(path, *MODEL.init(KEY, X))
    with pytest.raises(
        ValueError, match=r"(?s)unused: state.1.mean.*params.0.w has shape \(3, 10\), but the model needs \(3, 20\)"
    ):
        fnet.load(path, fnet.Sequential(fnet.Dense(20)), X)
    for load in (fnet.load, fnet.load_torch):
        for contents, message in ((path.read_bytes()[:-4], "cut short"), (pickle.dumps({"a": 1}), "pickle")):
            (tmp_path / "bad").write_bytes(contents)
            with pytest.raises(ValueError, match=message):
                load(tmp_path / "bad", MODEL, X)


def test_a_trained_model_runs_exported_without_fnet(tmp_path):
    import optax

    model, x = (
        fnet.Sequential(fnet.Conv(4, 3), fnet.BatchNorm(), fnet.MaxPool(2), fnet.LSTM(2, last=True)),
        normal(4, 6, 3),
    )
    run = fnet.fit(model, (x, normal(4, 2)), loss=fnet.losses.squared_error, optimizer=optax.sgd(0.1), progress=False)
    exported = jax.export.export(jax.jit(lambda x: model.apply(run.params, run.state, x, train=False)[0]))(x)
    (tmp_path / "model").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", x)
    program = (
        "import sys, jax, numpy as np\n"
        "np.save('y.npy', jax.export.deserialize(open('model', 'rb').read()).call(np.load('x.npy')))\n"
        "assert 'fnet' not in sys.modules"
    )
    run_python("-c", program, cwd=tmp_path)
    assert_close(np.load(tmp_path / "y.npy"), fnet.predict(model, run.params, run.state, x))
