"""Random models whose batch, steps, features and classes have one size. Each row must give what it gives alone."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet import AvgPool, Conv, Dense, MaxPool, Parallel, Residual, Resize, Sequential, layers, losses
from fnet.testing import assert_close

from ..support import normal
from .alone import assert_rows_are_as_alone, weights_for, with_nan_padding

SIZE = 6
LENGTHS = [6, 5, 0, 5, 3, 3]
ROWS = [0, 1, 4]
X = normal(SIZE, SIZE, SIZE)

ELEMENTWISE = [layers.relu, jnp.tanh, jax.nn.softplus, lambda x: 0.5 * x + 1, lambda x: jnp.log(x * x + jnp.abs(x) + 1)]
PER_STEP = [Dense(SIZE), fnet.LayerNorm(), fnet.BatchNorm(), fnet.PReLU(), fnet.Scale(), fnet.Dropout(0.5)]
CAUSAL = [
    Conv(SIZE, 3, padding="causal"),
    Conv(SIZE, 2, dilation=2, groups=SIZE, padding="causal"),
    fnet.LSTM(SIZE),
    fnet.GRU(SIZE, layers=2),
    fnet.MultiHeadAttention(3, causal=True, rotary=True, max_steps=64),
    fnet.PositionEmbed(64),
]
SAME_STEPS = [
    Conv(SIZE, 3),
    fnet.RNN(SIZE // 2, bidirectional=True),
    fnet.MultiHeadAttention(2),
    fnet.GroupNorm(2),
    MaxPool(3, stride=1, padding=1),
    AvgPool(3, stride=1, padding=1, count_padding=False),
]
OTHER_STEPS = [
    Conv(SIZE, 3, stride=2),
    Conv(SIZE, 2, stride=2, padding="causal"),
    Conv(SIZE, 4, stride=2, padding="same_upper"),
    MaxPool(2, ceil_mode=True),
    AvgPool(3, stride=2, padding=1),
    Resize(factor=2),
    Resize(SIZE),
    fnet.ConvTranspose(SIZE, 2, stride=2),
    Sequential(MaxPool(2, ceil_mode=True), Resize(factor=2, method="nearest")),
]
SUMMARIES = [fnet.GlobalAvgPool(), fnet.GRU(SIZE, last=True), fnet.LSTM(SIZE // 2, bidirectional=True, last=True)]

# Plain functions that work along time, some of which cannot be followed.
OWN_SAME_STEPS = [
    lambda x: x * jax.nn.sigmoid(x.mean(1, keepdims=True)),
    lambda x: x[:, ::-1],
    lambda x: jnp.cumsum(x, 1),
    lambda x: jax.nn.softmax(x @ x.mT) @ x,
    lambda x: jnp.tanh(x.reshape(-1, SIZE) + 1).reshape(x.shape),
    lambda x: jnp.cos(x.swapaxes(0, 1)).swapaxes(0, 1),
    lambda x: jnp.sort(x, 1),
    lambda x: x / x.shape[1],
]
OWN_OTHER_STEPS = [
    lambda x: x[:, ::2],
    lambda x: x[:, -2:],
    lambda x: jnp.concatenate([x, x[:, :1]], 1),
    lambda x: jnp.repeat(x, 2, 1),
]
OWN_SUMMARIES = [lambda x: x.sum(1), lambda x: x.max(1), lambda x: x.mean(1), lambda x: x[:, -1], lambda x: x[:, 0]]


def forecast(y):
    return y[..., None] * jnp.ones((1, 1, SIZE))


def excited(branches):
    return branches[0] * branches[1][:, None]


class Maker:
    """With `own`, it uses plain functions along time. With `causal`, few layers that cannot stream."""

    def __init__(self, seed):
        self.random = np.random.default_rng(seed)
        self.own, self.causal = seed % 2 == 1, seed % 3 == 0

    def pick(self, *groups):
        group = self.random.choice(len(groups := [group for group in groups if group]))
        return groups[group][self.random.integers(len(groups[group]))]

    def step_for_step(self, depth):
        kind = self.random.integers(8) if depth else 7
        inner = functools.partial(self.step_for_step, depth - 1)
        if kind == 0:
            return Residual(Sequential(inner(), inner()))
        if kind == 1:
            return Sequential(
                Parallel(inner(), inner(), merge=functools.partial(jnp.concatenate, axis=-1)), Dense(SIZE)
            )
        if kind == 2:
            return fnet.Remat(Sequential(inner(), inner()))
        if kind == 3 and self.random.random() < (0.2 if self.causal else 1):
            return Parallel(inner(), Sequential(self.summary(), Dense(SIZE), layers.sigmoid), merge=excited)
        others = [SAME_STEPS, OWN_SAME_STEPS * self.own] * (self.random.random() < (0.1 if self.causal else 1))
        return self.pick(ELEMENTWISE, PER_STEP, CAUSAL, *others)

    def sequence(self):
        parts = [self.step_for_step(2) for _ in range(self.random.integers(1, 3))]
        if self.random.random() < 0.6:
            change = self.pick(OTHER_STEPS[1:2] if self.causal else OTHER_STEPS, OWN_OTHER_STEPS * self.own)
            parts.insert(self.random.integers(len(parts) + 1), change)
        return Sequential(*parts)

    def summary(self):
        return self.pick(SUMMARIES, OWN_SUMMARIES * self.own)

    def model(self):
        kind, pooled = self.random.integers(5), Sequential(self.sequence(), self.summary())
        if kind < 2 or self.causal:
            return Sequential(self.sequence(), Dense(SIZE))
        if kind == 2:
            return Sequential(pooled, Dense(SIZE))
        if kind == 3:
            return Sequential(pooled, Dense(SIZE), forecast, self.pick(CAUSAL, SAME_STEPS))
        return Sequential(Parallel(pooled, Sequential(self.sequence(), self.summary()), merge=sum), Dense(SIZE))


def assert_the_loss_is_as_alone(model, y):
    weights, is_sequence = weights_for(model, X), isinstance(y, fnet.Padded)
    targets = normal(*(y.values if is_sequence else y).shape, seed=5)
    alone = [model.apply(*weights, X[row : row + 1, : LENGTHS[row]], train=False)[0][0] for row in ROWS]
    errors = np.concatenate([np.ravel(own - targets[row, : len(own)]) for row, own in zip(ROWS, alone)])
    data = {
        "x": with_nan_padding(X, LENGTHS),
        "y": with_nan_padding(targets, y.lengths) if is_sequence else targets,
        "lengths": LENGTHS,
        "weight": np.isin(np.arange(SIZE), ROWS),
    }
    scores = fnet.evaluate(model, *weights, data, loss=losses.squared_error)
    assert_close(scores["loss"], np.square(errors).mean(), tolerance=1e-4)


def streams_as_a_whole(model):
    weights, lengths = weights_for(model, X), np.array(LENGTHS)
    try:
        carry = model.zero_carry(fnet.Padded(X[:, :2], lengths.clip(0, 2)))
    except ValueError as error:
        assert "stream" in str(error)
        return False
    whole, chunks = model.apply(*weights, fnet.Padded(X, lengths), train=False)[0], []
    for start in range(0, SIZE, 2):
        chunk = fnet.Padded(X[:, start : start + 2], (lengths - start).clip(0, 2))
        y, _, carry = model.stream(*weights, carry, chunk, train=False)
        chunks.append(y)
    if isinstance(whole, fnet.Padded):
        joined = np.concatenate([y.values for y in chunks], 1), sum(y.lengths for y in chunks)
        assert_close(joined, (whole.values, whole.lengths), tolerance=1e-4)
    else:
        assert_close(chunks[-1][0], whole[0], tolerance=1e-4)
    return True


def outcome(seed):
    maker = Maker(seed)
    model = maker.model()
    try:
        y = assert_rows_are_as_alone(model, X, LENGTHS, ROWS, tolerance=3e-4)
    except ValueError as error:
        assert maker.own and "must call scope.pass_on" in str(error), (seed, model)
        return "refused"
    assert_the_loss_is_as_alone(model, y)
    return "streamed" if streams_as_a_whole(model) else "right"


def test_a_few_random_models():
    assert {"right", "streamed"} <= set(map(outcome, range(4)))


@pytest.mark.slow
@pytest.mark.parametrize("first", range(4, 304, 50))
def test_many_random_models(first):
    outcomes = list(map(outcome, range(first, first + 50)))
    print({kind: outcomes.count(kind) for kind in set(outcomes)})
    assert outcomes.count("refused") < 15
    assert outcomes.count("streamed") > 5
