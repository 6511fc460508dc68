import jax.numpy as jnp
import numpy as np
import pytest

from fnet.testing import TOLERANCES, assert_close

from ..support import normal


@pytest.mark.parametrize("size", [1e-3, 1, -1e3])
def test_rounding_passes_and_a_planted_error_does_not(dtype, size):
    exact = size * (1 + np.abs(normal(100, dtype=np.float64)))
    assert_close(exact.astype(dtype), exact)
    wrong = exact.copy()
    wrong[37] *= 1 + 5 * TOLERANCES[dtype.name]
    with pytest.raises(AssertionError, match=r"1 of 100 elements.*index \(37,\)"):
        assert_close(wrong.astype(dtype), exact)
    assert_close(wrong.astype(dtype), exact, mismatches=0.01)


@pytest.mark.parametrize(
    ("actual", "expected", "message"),
    [
        ([np.nan, 1.0], [np.nan, 1.0], "NaN"),
        (np.ones((3, 1)), np.ones(3), "shape"),
        ({"a": 1.0}, {"b": 1.0}, "structure"),
        ({"a": [1.0]}, {"a": [np.inf]}, r"value\['a'\]"),
        ([2**60 + 1], [2**60], "1 of 1"),
        ([1.0, 1.0, 1.0, 1e9], [1.1, 1.1, 1.1, 1e9], "3 of 4"),
        (jnp.array([1j]), jnp.array([-1j]), "1 of 1"),
    ],
)
def test_what_never_passes(actual, expected, message):
    with pytest.raises(AssertionError, match=message):
        assert_close(actual, expected, mismatches=0.6)


def test_the_plugin_reports_devices_and_skips_absent_ones(pytester, monkeypatch, pytestconfig):
    monkeypatch.setenv("PYTHONPATH", str(pytestconfig.rootpath))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    pytester.makepyfile("import jax\ndef test_it(device, dtype): assert jax.numpy.ones(1, dtype).dtype == dtype")
    result = pytester.runpytest_subprocess("-p", "fnet.testing.plugin", "-rs")
    result.assert_outcomes(passed=4, skipped=4)
    result.stdout.fnmatch_lines(["*platform*kind*", "*cpu*", "*JAX sees no GPU*"])
