from functools import partial

import jax
import numpy as np
import pytest

import fnet
from fnet import losses
from fnet.testing import assert_close, check_gradients

from .. import reference
from ..support import need_torch, normal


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


@pytest.mark.parametrize("smoothing", [0.0, 0.2, 1.0])
def test_smoothing_and_ignoring_are_pytorchs(smoothing):
    torch, logits, labels = need_torch(), normal(5, 4), np.array([0, -100, 3, 1, -100])
    probabilities = reference.sigmoid(normal(5, 4, seed=1)).astype("f")
    for given, options in ((labels, {"ignore_index": -100}), (probabilities, {})):
        tensor, loss = (
            torch.tensor(logits, requires_grad=True),
            partial(losses.cross_entropy, label_smoothing=smoothing, **options),
        )
        expected = torch.nn.functional.cross_entropy(
            tensor, torch.tensor(given), label_smoothing=smoothing, reduction="none"
        )
        assert_close(loss(logits, given), expected.detach().numpy())
        gradient = jax.jit(jax.grad(lambda z, y, loss=loss: loss(z, y).sum()))(logits, given)
        assert_close(gradient, torch.autograd.grad(expected.sum(), tensor)[0].numpy())


def test_ignored_labels_stay_out_of_means_and_gradients():
    logits, labels = normal(4, 3), np.array([2, 255, 0, 255], np.uint8)
    metrics = {f.__name__: partial(f, ignore_index=255) for f in (losses.cross_entropy, losses.accuracy)}
    got = fnet.evaluate(fnet.Sequential(), {}, {}, (logits, labels), metrics=metrics)
    assert_close(got, {name: f(logits[::2], labels[::2]).mean() for name, f in metrics.items()})
    logits[1] = np.nan
    assert np.isfinite(jax.grad(lambda z: metrics["cross_entropy"](z, labels).sum())(logits)).all()


def test_gradients_for_every_argument_at_the_ends_of_its_range():
    z, y = np.array([-2.0, 0.0, 3.0, 50.0], "f"), np.array([0.0, 1.0, 1.0, 0.0], "f")
    got = jax.grad(lambda *args: losses.binary_cross_entropy(*args).sum(), (0, 1))(z, y)
    assert_close(got, (reference.sigmoid(z) - y, -z))
    p, logs = np.eye(4, dtype="f")[1], z - np.log(np.exp(z.astype("d")).sum())
    for smoothing in (0.0, 1.0):
        got = jax.grad(lambda z, p, s: losses.cross_entropy(z, p, label_smoothing=s), (0, 1, 2))(z, p, smoothing)
        target = (1 - smoothing) * p + smoothing / 4
        assert_close(got, (np.exp(logs) - target, -(1 - smoothing) * logs, logs[1] - logs.mean()))
    assert_close(jax.grad(lambda *args: losses.squared_error(*args).sum(), (0, 1))(z, y), (2 * (z - y), 2 * (y - z)))
    impossible = np.array([0.0, -np.inf], "f")
    for labels in (0, np.array([1.0, 0.0])):
        assert_close(jax.value_and_grad(losses.cross_entropy)(impossible, labels), (0, [0.0, 0.0]))
    assert_close(
        jax.grad(lambda z: losses.binary_cross_entropy(z, [1.0, 0.0]).sum())(np.array([np.inf, -np.inf])), [0.0, 0.0]
    )


def test_accuracy_takes_the_labels_that_the_loss_takes():
    for labels in (np.eye(2), np.eye(2, dtype=int), [[0.9, 0.1], [0.2, 0.8]]):
        assert_close(losses.accuracy([[2.0, 1], [2, 1]], labels), [1.0, 0.0])


@pytest.mark.parametrize(
    ("f", "logits", "labels", "message"),
    [
        (losses.cross_entropy, normal(2, 1), [[0.0], [1.0]], "use binary_cross_entropy"),
        (losses.cross_entropy, normal(2, 1), [0, 0], "two or more classes"),
        (losses.accuracy, normal(2, 1), [0, 0], "use binary_accuracy"),
        (losses.ctc, normal(1, 2, 1), [[0]], "has the blank"),
        (partial(losses.cross_entropy, label_smoothing=1.5), normal(1, 2), [0], "label_smoothing is 1.5"),
        (partial(losses.cross_entropy, ignore_index=0), normal(1, 2), [[0.0, 1.0]], "for integer labels"),
    ],
)
def test_meaningless_inputs_are_refused(f, logits, labels, message):
    with pytest.raises(ValueError, match=message):
        f(logits, labels)


@pytest.mark.parametrize(
    ("f", "labels", "message"),
    [
        (losses.cross_entropy, [[7.0, -2, 0]], "label 7.0 is outside"),
        (losses.accuracy, [[1.0, 1, 0]], "do not sum to 1"),
    ],
)
def test_bad_probabilities_raise_or_give_nan(f, labels, message):
    with pytest.raises(ValueError, match=message):
        f(normal(1, 3), labels)
    assert np.isnan(jax.jit(f)(normal(1, 3), np.array(labels)))
