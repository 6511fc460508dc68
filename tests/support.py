"""Helpers that the tests share."""

import os
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

ROOT = Path(__file__).parent.parent
KEY = jax.random.key(0)
ENVIRONMENT = {**os.environ, "PYTHONPATH": str(ROOT)}

engines = pytest.mark.parametrize("engine", ["auto", "plain"])
needs_pallas = pytest.mark.skipif(jax.__version_info__ < (0, 11), reason="the fused engine needs JAX 0.11")


def normal(*shape, seed=0, scale=1.0, dtype=np.float32):
    return (np.random.default_rng([seed, *shape]).standard_normal(shape) * scale).astype(dtype)


def recurrent_weights(cell, features, hidden, static=0, dtype=np.float32):
    width = {"lstm": 4, "gru": 3, "rnn": 1}[cell] * hidden
    shapes = {"wx": (features, width), "wh": (hidden, width), "b": (width,)}
    shapes |= {"bh": (width,)} if cell == "gru" else {}
    shapes |= {"ws": (static, width)} if static else {}
    return {name: normal(*shape, seed=n, scale=0.3, dtype=dtype) for n, (name, shape) in enumerate(shapes.items())}


def need_torch():
    return pytest.importorskip("torch", reason="PyTorch is not installed (the torch extra)")


def value_and_gradients(f, *args):
    """The output, a fixed cotangent, and the gradients under it."""

    def both(*args):
        y, pull_back = jax.vjp(f, *args)
        dy = normal(*y.shape, seed=9, dtype=y.dtype)
        return y, dy, pull_back(jax.numpy.asarray(dy))

    return jax.jit(both)(*args)


def run_python(*arguments, **options):
    result = subprocess.run([sys.executable, *arguments], env=ENVIRONMENT, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout
