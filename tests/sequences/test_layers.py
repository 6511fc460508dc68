"""Side inputs and streaming through whole models."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet import AvgPool, Conv, MaxPool, Resize, Sequential
from fnet.testing import assert_close

from ..support import KEY, normal, recurrent_weights

KEEP_SEQUENCES = [
    fnet.LSTM(3, layers=2, bidirectional=True),
    fnet.MultiHeadAttention(2),
    fnet.MultiHeadAttention(2, causal=True),
    Conv(3, 3),
    Conv(3, 4, stride=2),
    Conv(4, 3, dilation=2, groups=4, padding="causal"),
    Conv(3, 4, stride=2, padding="same_upper"),
    MaxPool(3, stride=2, padding=1),
    AvgPool(3, stride=2, padding=1, count_padding=False),
    AvgPool(3, stride=1, padding=1),
    Resize(factor=2, method="cubic"),
    Resize(factor=3, method="nearest"),
    Resize(factor=2, sampling="corners"),
    fnet.GroupNorm(2),
    fnet.LayerNorm(),
    Sequential(fnet.Residual(Conv(2, 3, stride=2), Conv(2, 1, stride=2)), fnet.BatchNorm(), fnet.GRU(2, reverse=True)),
]
KEEP_LENGTHS = [
    Conv(3, 2, padding="valid"),
    Conv(3, 3, stride=3, padding=[(4, 1)]),
    fnet.ConvTranspose(3, 4, stride=2, padding=1),
    MaxPool(2, stride=3, ceil_mode=True),
    AvgPool(3, stride=2, padding=1, ceil_mode=True),
    AvgPool(4, stride=3, padding="same_upper"),
    Resize(5, antialias=True),
    Resize(factor=0.5, method="area"),
    Resize(factor=1.5, border="constant", fill=2.0),
    fnet.RNN(3, bidirectional=True, last=True),
]


def applied(model, x):
    params, state = model.init(KEY, x)
    return jax.jit(lambda x, **sides: model.apply(params, state, x, train=False, **sides)[0])


@pytest.mark.parametrize("layer", KEEP_SEQUENCES + KEEP_LENGTHS, ids=repr)
def test_a_padded_row_gives_what_it_gives_alone(layer):
    x, lengths = normal(4, 12, 4), np.array([12, 7, 2, 0], np.uint32)
    # The dense layer fills the padding, and the pool shows the lengths that were passed on.
    pooled = (lambda y: y) if getattr(layer, "last", False) else fnet.GlobalAvgPool()
    model = Sequential(fnet.Dense(4), layer, fnet.Parallel(lambda y: y, pooled))
    f, padded = applied(model, x), np.where(np.arange(12)[:, None] < lengths[:, None, None], x, np.nan)
    y, means = f(padded, lengths=lengths)
    for row, length in enumerate(lengths[:3]):
        alone, mean = f(x[row : row + 1, :length])
        assert_close((y[row, : alone.shape[1]], means[row]), (alone[0], mean[0]), tolerance=2e-5)
    assert not means[3].any()
    params, state = model.init(KEY, x)

    def loss(params, x):
        return model.apply(params, state, x, train=True, lengths=lengths)[0][1].sum()

    gradients = jax.jit(jax.grad(loss, (0, 1)))(params, padded)
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(gradients))
    assert not gradients[1][np.isnan(padded)].any()


@pytest.mark.parametrize("layer", KEEP_SEQUENCES, ids=repr)
def test_sequences_in_one_row_do_not_mix(layer):
    x, cont = normal(1, 13, 4), np.ones((1, 13))
    cont[0, [4, 12]] = 0
    f = applied(Sequential(layer, fnet.RNN(2, bidirectional=True)), x)
    expected = np.concatenate([f(x[:, :4]), f(x[:, 4:11])], 1)
    assert_close(f(x, cont=cont, lengths=np.array([11]))[:, : expected.shape[1]], expected, tolerance=2e-5)


def test_bidirectional_padded_rows_with_a_random_carry():
    x, lengths, weights = normal(8, 5, 8), [4, 5, 4, 1, 1, 1, 1, 1], recurrent_weights("lstm", 8, 4)
    h, c = normal(8, 4), normal(8, 4, seed=1)
    for reverse in (False, True):
        y, carry = fnet.layers.lstm(x, weights, (h, c), lengths=lengths, reverse=reverse)
        for row, n in enumerate(lengths):
            alone = fnet.layers.lstm(x[None, row, :n], weights, (h[None, row], c[None, row]), reverse=reverse)
            assert_close((y[None, row, :n], (carry[0][None, row], carry[1][None, row])), alone)


def test_batch_norm_trains_on_all_rows_real_steps():
    x, model = normal(2, 4, 3), fnet.BatchNorm()
    weights = model.init(KEY, x)
    y, state = model.apply(*weights, x, train=True, lengths=[4, 1])
    joined, expected = model.apply(*weights, np.concatenate([x[0], x[1, :1]]), train=True)
    assert_close((y[0], y[1, 0], state), (joined[:4], joined[4], expected))


def test_padding_may_hold_any_id_and_a_bad_traced_length_gives_nan():
    model, ids = Sequential(fnet.Embed(5, 2), Conv(2, 3), fnet.GlobalAvgPool()), np.array([[1, 2, -100], [3, 4, 0]])
    weights = model.init(KEY, ids)
    assert_close(model.apply(*weights, ids, lengths=[2, 3])[0][:1], model.apply(*weights, ids[:1, :2])[0])
    assert np.isnan(jax.jit(model.apply)(*weights, ids, lengths=np.array([2, 4]))[0]).all(1).tolist() == [False, True]
    with pytest.raises(ValueError, match="length 4 is outside 0 to 3"):
        model.apply(*weights, ids, lengths=[2, 4])


def test_static_is_an_input_to_every_step():
    x, static, model = normal(2, 4, 3), normal(2, 5), fnet.LSTM(3, layers=2)
    params, _ = model.init(KEY, x, static=static)
    joined = {**params, "l0": {**params["l0"], "wx": np.concatenate([params["l0"]["wx"], params["l0"]["ws"]])}}
    assert_close(
        model.apply(params, {}, x, static=static),
        model.apply(joined, {}, np.concatenate([x, np.stack([static] * 4, 1)], -1)),
    )


def test_dropout_between_layers_acts_in_training_only():
    x, model = normal(2, 4, 3), fnet.LSTM(8, layers=2, dropout=0.5)
    params, _ = model.init(KEY, x)
    without, _ = fnet.LSTM(8, layers=2).apply(params, {}, x)
    assert_close(model.apply(params, {}, x, train=False)[0], without)
    y, _ = model.apply(params, {}, x, train=True, key=KEY)
    assert y.all()
    assert not np.allclose(y, without)


class RunningSum(fnet.Module):
    def forward(self, scope, x):
        y = scope.carry("total", (len(x), x.shape[-1]), x.dtype)[:, None] + jnp.cumsum(x, 1)
        scope.set_carry("total", y[:, -1])
        return y


class SharedTwice(fnet.Module):
    def forward(self, scope, x):
        return scope("cell", fnet.GRU(4), scope("cell", fnet.GRU(4), x))


class PerFrame(fnet.Module):
    def forward(self, scope, x):
        frames = x.reshape(-1, 2, 2, 1)
        return scope("cnn", Sequential(Conv(2, 3), MaxPool(2), fnet.Flatten()), frames).reshape(*x.shape[:2], -1)


STREAMING = [
    Sequential(fnet.LSTM(3, layers=2), fnet.Dense(2), fnet.Remat(fnet.RNN(2))),
    Sequential(Conv(3, 3, dilation=3, padding="causal"), Conv(2, 4, stride=2, padding="causal"), fnet.GRU(2)),
    Sequential(Conv(2, 1), MaxPool(2), fnet.LayerNorm(), fnet.LSTM(2)),
    Sequential(PerFrame(), fnet.LSTM(2)),
    SharedTwice(),
]


@pytest.mark.parametrize(
    ("model", "has_cont"), [(RunningSum(), False), *((m, c) for m in STREAMING for c in (False, True))], ids=repr
)
def test_chunks_under_scan_give_what_the_whole_sequence_gives(model, has_cont):
    x = normal(3, 12, 4)
    sides = {"cont": normal(3, 12) > -0.8} if has_cont else {}
    params, state = model.init(KEY, x)

    def chunk(carry, inputs):
        y, _, carry = model.stream(params, state, carry, inputs[0], **inputs[1])
        return carry, y

    chunks = jax.tree.map(lambda a: np.stack(np.split(a, 3, 1)), (x, sides))
    carry, ys = jax.lax.scan(chunk, model.zero_carry(x[:, :4]), chunks)
    assert_close(np.concatenate(ys, 1), jax.jit(model.apply)(params, state, x, **sides)[0])
    assert all(len(leaf) == 3 for leaf in jax.tree.leaves(carry))


def test_a_stream_waits_through_padding():
    model, x = Sequential(Conv(2, 3, padding="causal"), fnet.LSTM(2)), normal(1, 5, 3)
    params, state = model.init(KEY, x)
    carry, ys = model.zero_carry(x), []
    for start, length in ((0, 1), (1, 0), (1, 4)):
        y, _, carry = model.stream(params, state, carry, np.roll(x, -start, 1), lengths=[length])
        ys.append(y[:, :length])
    assert_close(np.concatenate(ys, 1), model.apply(params, state, x)[0])


@pytest.mark.parametrize(
    "layer",
    [
        fnet.GRU(2, bidirectional=True),
        Conv(2, 3),
        Conv(2, 3, stride=3, padding="causal"),
        MaxPool(3, stride=1, padding="causal"),
        fnet.MultiHeadAttention(2),
        fnet.GlobalAvgPool(),
        fnet.GroupNorm(2),
        Resize(factor=2),
        fnet.Flatten(),
        fnet.ConvTranspose(2, 3),
    ],
    ids=repr,
)
def test_layers_that_cannot_stream_say_so(layer):
    with pytest.raises(ValueError, match="cannot stream"):
        layer.zero_carry(normal(1, 4, 4))


@pytest.mark.parametrize(
    ("model", "sides", "message"),
    [
        (Sequential(lambda x: jnp.sort(x, 1), fnet.LSTM(2)), {"lengths": [3]}, "must call scope.pass_on"),
        (fnet.Flatten(), {"lengths": [3]}, "cannot take lengths"),
        (fnet.GlobalAvgPool(), {"cont": [[0, 1, 0, 1]]}, "cannot take cont"),
        (Resize(factor=0.5), {"cont": [[0, 1, 0, 1]]}, "cannot take cont"),
        (Conv(2, 3), {"static": [[1.0]]}, "no layer used static"),
    ],
)
def test_side_inputs_that_cannot_be_honoured_raise(model, sides, message):
    with pytest.raises(ValueError, match=message):
        model.init(KEY, normal(1, 4, 4), **sides)


def test_a_carry_for_another_batch_size_is_named():
    model, x = fnet.LSTM(2), normal(3, 4, 4)
    with pytest.raises(ValueError, match=r"carry entry 'l0.h' has shape \(1, 2\), but this input needs \(3, 2\)"):
        model.stream(*model.init(KEY, x), model.zero_carry(x[:1]), x)
