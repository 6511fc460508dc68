"""`with fnet.engine(...)`."""

from functools import partial

import jax
import numpy as np
import pytest

import fnet
from fnet import layers, losses

from ..support import normal, recurrent_weights
from .catalogue import FUNCTIONS, with_gradients

LOSSES = {
    "cross_entropy": (partial(losses.cross_entropy, labels=np.array([0, 2])), normal(2, 3)),
    "ctc": (partial(losses.ctc, labels=np.array([[1], [2]])), normal(2, 4, 3)),
}


def is_tuned(f, *arguments):
    text = str(jax.make_jaxpr(lambda *a: f(*a))(*arguments))
    return "fnet_kernel" in text


@pytest.mark.parametrize("name", FUNCTIONS | LOSSES)
def test_no_tuned_path_runs_inside(name):
    f, *arguments = (FUNCTIONS | LOSSES)[name]
    function = getattr(losses if name in LOSSES else layers, name.split("/")[0])
    assert not is_tuned(f, *arguments) or "engine" in (function.__kwdefaults__ or {})
    with fnet.engine("plain"):
        assert not is_tuned(f, *arguments)


def test_a_jitted_function_follows_the_setting():
    f, arguments = jax.jit(with_gradients(layers.lstm)), (normal(2, 3, 4), recurrent_weights("lstm", 4, 5))

    def is_native():
        return "custom_call @fnet_" in f.lower(*arguments).as_text()

    assert is_native()
    with fnet.engine("plain"):
        assert not is_native()
        with fnet.engine("auto"):
            assert is_native()
    assert is_native()


def test_an_unknown_engine_is_refused():
    with pytest.raises(ValueError, match="'fast', but needs one of 'auto', 'plain'"):
        fnet.engine("fast")
