import itertools
from functools import partial

import jax
import numpy as np
import optax
import pytest

import fnet
from fnet import Padded
from fnet.losses import ctc
from fnet.testing import assert_close, check_layer

from ..support import KEY, need_torch, normal
from .alone import with_nan_padding

LABELS = Padded([[1, 1, 2, 3], [3, 2, -1, 99], [0, 0, 0, 0], [2, 2, 2, 0], [1, 0, 0, 0]], [4, 2, 0, 3, 1])
LOGITS = Padded(with_nan_padding(3 * normal(5, 9, 4), [9, 6, 3, 5, 1]), [9, 6, 3, 5, 1])


def spelled(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def test_it_sums_over_every_path():
    logits = normal(1, 5, 3, dtype=np.float64)
    probabilities = np.exp(logits[0]) / np.exp(logits[0]).sum(1, keepdims=True)
    for labels, blank in [([1, 1], 0), ([0, 1, 0], 2), ([], 0)]:
        paths = [path for path in itertools.product(range(3), repeat=5) if spelled(path, blank) == labels]
        expected = -np.log(sum(probabilities[range(5), path].prod() for path in paths))
        assert_close(ctc(logits, np.array([labels], int), blank=blank), [expected])


@pytest.mark.parametrize("long", [False, True])
def test_values_and_gradients_are_pytorchs(long):
    torch, logits, labels = need_torch(), LOGITS, LABELS
    if long:
        logits = Padded(5 * normal(2, 500, 30), [500, 333])
        labels = Padded(np.random.default_rng(0).integers(1, 30, (2, 120)), [120, 77])
    tensor = torch.tensor(np.nan_to_num(logits.values), dtype=torch.float64, requires_grad=True)
    targets = torch.tensor(np.concatenate(labels.unpad()))
    lengths = logits.lengths.tolist(), labels.lengths.tolist()
    expected = torch.nn.functional.ctc_loss(tensor.log_softmax(-1).transpose(0, 1), targets, *lengths, reduction="none")
    assert_close(ctc(logits, labels), expected.detach().numpy())
    loss = partial(ctc, labels=labels.values, output_lengths=logits.lengths, target_lengths=labels.lengths)
    gradient = jax.grad(lambda values: loss(values).sum())(logits.values)
    np.testing.assert_allclose(gradient, torch.autograd.grad(expected.sum(), tensor)[0], atol=2e-3 if long else 1e-5)


def test_every_transformation():
    check_layer(lambda values: ctc(Padded(values, LOGITS.lengths), LABELS), normal(5, 9, 4))


def test_too_few_steps_give_infinity_and_no_gradient():
    losses, pull_back = jax.vjp(lambda x: ctc(x, [[1, 1], [1, 2], [1, 2]], output_lengths=[2, 2, 0]), normal(3, 2, 3))
    assert np.isinf(losses).tolist() == [True, False, True]
    assert pull_back(np.ones(3, "f"))[0].any((1, 2)).tolist() == [False, True, False]


def test_a_class_may_be_ruled_out_and_a_nan_is_kept():
    logits = np.zeros((2, 2, 3), "f")
    logits[0, :, 2], logits[1, 0, 2] = -np.inf, np.nan
    losses, pull_back = jax.vjp(lambda x: ctc(x, [[1], [1]]), logits)
    assert_close(losses[0], -np.log(0.75))
    assert np.isnan(losses[1])
    assert np.isnan(pull_back(np.ones(2, "f"))[0]).any((1, 2)).tolist() == [False, True]


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        ([[1, 4]], {}, "label 4 is outside 0 to 3"),
        ([[1, 0]], {}, "has the blank, 0, among its labels"),
        ([[1, 3]], {"blank": -1}, "has the blank, 3"),
        ([[1, 2]], {"target_lengths": np.array([3])}, "length 3 is outside"),
        ([[1, 2]], {"output_lengths": np.array([6])}, "length 6 is outside"),
    ],
)
def test_bad_values_raise_or_give_nan(labels, options, message):
    with pytest.raises(ValueError, match=message):
        ctc(normal(1, 5, 4), labels, **options)
    assert np.isnan(jax.jit(ctc, static_argnames="blank")(normal(1, 5, 4), np.array(labels), **options)).all()


@pytest.mark.parametrize("blank", [0, 3])
def test_greedy_decoding(blank):
    expected = [spelled(row.argmax(-1), blank) for row in LOGITS.unpad()]
    for decode in (fnet.ctc_decode, jax.jit(fnet.ctc_decode, static_argnums=1)):
        assert [row.tolist() for row in decode(LOGITS, blank).unpad()] == expected
    with pytest.raises(ValueError, match="row 1 of the logits holds a NaN"):
        fnet.ctc_decode(LOGITS.values)


def test_fit_gives_it_the_lengths_that_the_strides_leave(device_count):
    model = fnet.Sequential(fnet.Conv(8, 3, stride=2), fnet.GRU(4, bidirectional=True), fnet.Dense(4))
    x = Padded(normal(5, 18, 2), [18, 11, 6, 9, 2])
    params, _ = model.init(KEY, x)
    alone = [ctc(model.apply(params, {}, row[None])[0], labels[None]) for row, labels in zip(x.unpad(), LABELS.unpad())]
    run = fnet.fit(model, (x, LABELS), loss=ctc, optimizer=optax.sgd(0.0), params=params, batch_size=3, progress=False)
    assert_close(run.history[0]["loss"], np.mean(alone))
