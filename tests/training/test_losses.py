import jax
import numpy as np
import pytest

from fnet import losses
from fnet.testing import assert_close, check_gradients

from .. import reference
from ..support import normal


def test_values(dtype):
    logits, labels, targets = (
        normal(5, 4).astype(dtype),
        np.array([0, 3, 1, 1, 2]),
        reference.sigmoid(normal(5, 4, seed=1)),
    )
    z = logits.astype(np.float64)
    logs, p = z - np.log(np.exp(z).sum(1, keepdims=True)), reference.sigmoid(z)
    assert_close(losses.cross_entropy(logits, labels), -logs[range(5), labels])
    assert_close(losses.cross_entropy(logits, targets), -(targets * logs).sum(1))
    assert_close(
        losses.binary_cross_entropy(logits, targets),
        -targets * np.log(p) - (1 - targets.astype(np.float64)) * np.log(1 - p),
    )
    assert_close(losses.squared_error(logits, targets), (z - targets) ** 2)
    assert_close(losses.accuracy(logits, labels), 1.0 * (z.argmax(1) == labels))
    assert_close(losses.accuracy(logits[:, 0], labels > 1), 1.0 * ((z[:, 0] > 0) == (labels > 1)))
    assert losses.cross_entropy(logits, labels).dtype.itemsize >= 4


def test_gradients():
    check_gradients(losses.cross_entropy, normal(2, 3, 4), np.array([[0, 3, 1], [1, 1, 2]]))
    check_gradients(lambda z: losses.binary_cross_entropy(z, np.array([0, 1, 0.3])), np.array([0.0, 0.0, 2.0]))


def test_extreme_logits():
    assert_close(losses.cross_entropy([[1e4, 0, -np.inf]], [1]), [1e4])
    assert_close(losses.binary_cross_entropy([-200.0, 200.0, np.inf], [1, 1, 1]), [200.0, 0, 0])
    assert np.isnan(losses.accuracy([[np.nan, 0]], [0]))


@pytest.mark.parametrize("f", [losses.cross_entropy, losses.accuracy])
@pytest.mark.parametrize("label", [4, -1])
def test_a_label_out_of_range(f, label):
    with pytest.raises(ValueError, match=f"label {label} .* 4 classes"):
        f(np.zeros((1, 4)), [label])
    assert np.isnan(jax.jit(f)(np.zeros((2, 4)), np.array([label, 0]))).tolist() == [True, False]


def test_a_binary_label_out_of_range():
    with pytest.raises(ValueError, match="label -1 is outside 0 to 1"):
        losses.binary_cross_entropy([0.0], [-1])
    assert np.isnan(jax.jit(losses.binary_cross_entropy)(np.zeros(1), np.array([2])))


@pytest.mark.parametrize("f", [losses.squared_error, losses.binary_cross_entropy])
def test_shapes_are_never_broadcast(f):
    with pytest.raises(ValueError, match=r"\(100, 1\).*\(100,\)"):
        f(np.zeros((100, 1)), np.zeros(100))


def test_cross_entropy_of_one_example_and_under_vmap():
    logits, labels = normal(3, 4), np.array([2, 0, 3])
    probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
    expected = -np.log(probabilities[np.arange(3), labels]), probabilities - np.eye(4)[labels]
    both = jax.value_and_grad(losses.cross_entropy)
    assert_close(both(logits[0], 2), (expected[0][0], expected[1][0]))
    assert_close(jax.vmap(both)(logits, labels), expected)
