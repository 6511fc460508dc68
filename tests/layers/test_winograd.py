"""The convolution that serves while a kernel of 3 or 3x3 taps is being trained."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnet import layers
from fnet.layers._window import Window
from fnet.layers.kernels import winograd
from fnet.testing import assert_close, check_gradients

from .. import reference
from ..support import normal, value_and_gradients

CASES = {
    "whole tiles": ((24, 8, 12, 64), 64, 1, [(1, 1), (1, 1)]),
    "ragged tiles, in chunks with a remainder": ((7, 43, 39, 64), 67, 1, [(1, 1), (1, 1)]),
    "valid": ((19, 17, 14, 70), 64, 1, [(0, 0), (0, 0)]),
    "padded beyond the kernel": ((19, 9, 10, 80), 80, 1, [(4, 3), (0, 6)]),
    "a sequence": ((9, 403, 150), 147, 1, [(1, 1)]),
    "dilated and causal, in chunks": ((7, 1001, 128), 128, 6, [(12, 0)]),
    "dilated and valid": ((29, 135, 150), 150, 4, [(0, 0)]),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_values_and_gradients(case, dtype):
    shape, features, dilation, padding = CASES[case]
    rank = len(padding)
    x, w = normal(*shape, dtype=dtype), normal(*[3] * rank, shape[-1], features, dtype=dtype)
    assert winograd.gain(x, w, Window((3,) * rank, (1,) * rank, (dilation,) * rank, padding)) >= winograd.WORTH_ALONE
    f = partial(layers.conv, dilation=dilation, padding=padding)
    with jax.enable_x64(dtype == "float64"):
        y = value_and_gradients(f, x, w)[0]
        check_gradients(f, x, w, against=partial(f, engine="plain"))
    exact = reference.conv(x.astype("float64"), w.astype("float64"), [1] * rank, [dilation] * rank, padding)
    assert np.std(np.asarray(y) - exact) < 16 * np.finfo(dtype).eps * np.std(exact)


def test_narrow_floats_are_transformed_in_float32():
    x, w = normal(24, 8, 12, 64, dtype=jnp.bfloat16), normal(3, 3, 64, 64, dtype=jnp.bfloat16)
    y, _, gradients = value_and_gradients(layers.conv, x, w)
    assert (y.dtype, gradients[0].dtype, gradients[1].dtype) == (jnp.bfloat16,) * 3
    assert_close(y, reference.conv(x, w, (1, 1), (1, 1), [(1, 1)] * 2))


def test_a_fixed_kernel_has_an_exact_receptive_field():
    x, w = normal(24, 8, 12, 64), normal(3, 3, 64, 64)
    reached = jax.grad(lambda x: layers.conv(x, w)[2, 5, 6].sum())(x).any(-1)
    expected = np.zeros(reached.shape, bool)
    expected[2, 4:7, 5:8] = True
    np.testing.assert_array_equal(reached, expected)


def test_a_nan_stays_a_nan_and_in_its_own_image():
    x, w = normal(24, 8, 12, 64), normal(3, 3, 64, 64)
    x[2, 7, 11, 0] = np.nan
    spoiled = np.isnan(value_and_gradients(layers.conv, x, w)[0])
    assert spoiled[2, 6:, 10:].all()
    assert not np.delete(spoiled, 2, 0).any()
