"""Each operation that a cell may use, against NumPy in float64."""

import operator

import jax
import numpy as np
import pytest
from scipy.special import expit

from fnet.layers.kernels.elementwise import JAX_OPERATIONS
from fnet.layers.kernels.native.arrays import vectors
from fnet.layers.kernels.native.elementary import OPERATIONS
from fnet.layers.kernels.native.launch import Plan
from fnet.layers.kernels.native.routine import Routine

EXPECTED = {name: getattr(np, name) for name in ("exp", "expm1", "log", "log1p", "tanh", "sqrt", "floor", "abs")}
EXPECTED |= {"logistic": expit, "neg": operator.neg, "max": np.maximum, "min": np.minimum}


def body(name, count, inputs, outputs, _):
    for part in vectors(0, count):
        values = [array[0, part] for array in inputs]
        outputs[0][0, part] = OPERATIONS[name](*values) if name else values[0]


ROUTINE = Routine(None, lambda name, machine, inputs, outputs: Plan(name, 1, inputs[0].shape[1], None), body)


def test_both_engines_have_the_same_operations():
    assert OPERATIONS.keys() == JAX_OPERATIONS.keys()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", EXPECTED)
def test_accuracy_and_special_values(name, dtype):
    info = np.finfo(dtype)
    magnitudes = np.geomspace(info.tiny * 8, info.max / 8, 4001), np.linspace(0, 0.7 * info.maxexp, 40001)
    x = np.concatenate([*magnitudes, np.linspace(0, 2, 20001), [1, np.inf, np.nan, info.max]]).astype(dtype)
    x = np.concatenate([x, -x])
    arguments = (x, np.roll(x, 1)) if name in ("max", "min") else (x,)
    with jax.enable_x64(True), np.errstate(all="ignore"):
        (actual,) = jax.jit(lambda *a: ROUTINE(name, a, a[:1]))(*arguments)
        expected = EXPECTED[name](*(a.astype(np.float64) for a in arguments)).astype(dtype)
    np.testing.assert_allclose(actual, expected, rtol=3 * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrow_floats_are_rounded_as_numpy_rounds_them(dtype):
    bits = np.random.default_rng(0).integers(0, 2**32, 100_000, np.uint32)
    x = np.concatenate([bits, bits & 0xFFFF8000, bits & 0xFFFFF000, np.uint32([0x7F800000, 0x7F800001])]).view("f")
    (actual,) = jax.jit(lambda x: ROUTINE("", (x,), (jax.ShapeDtypeStruct(x.shape, dtype),)))(x)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(np.float32(actual), np.float32(x.astype(dtype)))
