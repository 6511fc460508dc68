"""What a user's own `forward` may do to a sequence. Every axis has the same size, so none can be told by that."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fnet
from fnet import Conv, Dense, Sequential, layers
from fnet.testing import assert_close

from ..support import KEY, normal, recurrent_weights
from .alone import assert_rows_are_as_alone, module_of, weights_for

X, LENGTHS = normal(4, 4, 4), [4, 2, 3, 0]
W, KERNEL, TABLE = normal(4, 4), normal(3, 4, 4), normal(64, 4)
LSTM_WEIGHTS = recurrent_weights("lstm", 4, 4)


def smoothed(x, reverse=False):
    def step(h, x):
        return (h := jnp.tanh(h @ W + x)), h

    h, ys = lax.scan(step, jnp.zeros((len(x), 4)), x.swapaxes(0, 1), reverse=reverse)
    return ys.swapaxes(0, 1) + h[:, None]


@jax.custom_vjp
def clipped_gradient(x):
    return x


clipped_gradient.defvjp(lambda x: (x, None), lambda _, dy: (jnp.clip(dy, -0.1, 0.1),))

SEQUENCES = {
    "arithmetic": lambda x: jnp.where(x > 0, 2 * x + 1, jnp.exp(x)) ** 2,
    "infinite on zeros": lambda x: jnp.log(x * x) + x / jnp.linalg.norm(x, axis=-1, keepdims=True),
    "divided into a summary": lambda x: x.max(1, keepdims=True) / (x * x + abs(x)),
    "activations": lambda x: jax.nn.relu(x) + jax.nn.gelu(x) + layers.relu6(x) + layers.softmax(x) + jax.nn.softplus(x),
    "own gradient": clipped_gradient,
    "features": lambda x: jnp.concatenate([x[..., ::2], jnp.sort(x)[..., -1:], x[..., jnp.array([1])]], -1),
    "gated": lambda x: jnp.multiply(*jnp.split(x, 2, -1)),
    "stacked": lambda x: jnp.stack([x, -x], 2).at[:, :, 0, 1].set(3.0),
    "one hot": lambda x: jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1) * jax.nn.one_hot(x.argmin(-1), 4),
    "product": lambda x: jnp.einsum("ntd,de->nte", x, W) @ W,
    "functions": lambda x: layers.layer_norm(layers.dense(layers.prelu(x, W[0]), W, W[1]), W[2], W[3]),
    "time major and back": lambda x: jnp.tanh(x.swapaxes(0, 1) + 1).swapaxes(0, 1),
    "channels first and back": lambda x: jnp.moveaxis(W @ jnp.moveaxis(x, 1, 2), 2, 1),
    "folded and back": lambda x: (x.reshape(-1, 4) @ W + 1).reshape(x.shape),
    "mapped": lambda x: jax.vmap(jax.vmap(lambda step: W @ step + step.sum()))(x),
    "mapped over rows": jax.vmap(lambda row: row - row.max(0, keepdims=True)),
    "jitted": jax.jit(lambda x: jnp.cos(x) * x.sum(1, keepdims=True)),
    "checkpointed": jax.checkpoint(lambda x: jnp.cos(x) * x.max(1, keepdims=True)),
    "branch": lambda x: lax.cond(True, jnp.cos, jnp.sin, x),
    "repeated": lambda x: lax.scan(lambda x, _: (jnp.cos(x @ W), None), x, length=2)[0],
    "squeeze and excite": lambda x: x * jax.nn.sigmoid(x.mean(1) @ W)[:, None],
    "standardised": lambda x: (x - x.mean(1, keepdims=True)) / jnp.sqrt(x.var(1, keepdims=True) + 1),
    "softmax over time": lambda x: jax.nn.softmax(x, 1) + jax.nn.log_softmax(x, 1) + layers.softmax(x, 1),
    "attention": lambda x: jax.nn.softmax(x @ x.mT / 2) @ x,
    "causal attention": lambda x: jax.nn.softmax(jnp.where(jnp.tri(x.shape[1], dtype=bool)[None], x @ x.mT, -9)) @ x,
    "positions": lambda x: x + TABLE[None, : x.shape[1]] + jnp.sin(jnp.arange(x.shape[1]))[None, :, None],
    "from the second": lambda x: x[:, 1:],
    "all but the last": lambda x: x[:, :-1],
    "all but the last, by size": lambda x: x[:, : x.shape[1] - 1],
    "the first three": lambda x: x[:, :3],
    "the first four": lambda x: x[:, :4],
    "the last three": lambda x: x[:, -3:],
    "every other": lambda x: x[:, ::2],
    "every other, from the second": lambda x: x[:, 1::2, :3],
    "differences": lambda x: jnp.diff(x, axis=1) * (x[:, 1:] - x[:, :-1]),
    "relative to the ends": lambda x: x - x[:, :1] * x[:, -1:],
    "reversed": lambda x: x[:, ::-1] + 2 * jnp.flip(x, (1, 2)),
    "rolled": lambda x: jnp.roll(x, 1, 1),
    "running": lambda x: jnp.cumsum(x, 1) + lax.cummax(x, 1) + lax.cumsum(x, 1, True) + lax.cummin(x, 1, True),
    "token in front": lambda x: jnp.concatenate([jnp.ones((len(x), 1, 4)), x], 1),
    "token behind": lambda x: jnp.concatenate([x, jnp.ones((len(x), 1, 4))], 1),
    "twice": lambda x: jnp.concatenate([x, x[:, :1], -x], 1),
    "shifted": lambda x: jnp.concatenate([jnp.zeros_like(x[:, :1]), x[:, :-1]], 1),
    "padded": lambda x: jnp.pad(x, ((0, 0), (2, 1), (0, 0)), constant_values=3),
    "padded and cut": lambda x: jnp.pad(x, ((0, 0), (2, 2), (0, 0)))[:, : x.shape[1]],
    "each step twice": lambda x: jnp.repeat(x, 2, 1),
    "twice in two ways": lambda x: jnp.repeat(x, 2, 1)[:, 1:] + jnp.stack([x, -x], 2).reshape(len(x), -1, 4)[:, :-1],
    "flattened and back": lambda x: jnp.cos(x.reshape(len(x), -1)).reshape(x.shape),
    "features into steps": lambda x: x.reshape(len(x), -1, 2),
    "a summary for each step": lambda x: jnp.repeat(x.sum(1)[:, None], x.shape[1], 1),
    "scan": smoothed,
    "scan backwards": lambda x: smoothed(x, reverse=True),
    "layers.conv": lambda x: layers.conv(x, KERNEL, W[0]),
    "layers.avg_pool": lambda x: layers.avg_pool(x, 3, stride=1, padding=1),
    "layers.lstm": lambda x: layers.lstm(x, LSTM_WEIGHTS, reverse=True)[0],
    "two batches in one": lambda x: jnp.subtract(*jnp.split(jnp.cos(jnp.concatenate([x, 2 * x])), 2)),
}
SUMMARIES = {
    "sum": lambda x: x.sum(1),
    "mean": lambda x: x.mean((1, 2))[:, None],
    "mean where": lambda x: x.mean(1, where=(x > -9)),
    "mean of all but the first": lambda x: x.mean(1, where=jnp.indices((*x.shape[:2], 1))[1] > 0),
    "deviation": lambda x: x.std(1, ddof=1),
    "extremes": lambda x: x.max(1) + 2 * x.min(1) + x.prod(1) + x.argmax(1) + (x > -1).all(1) + (x == 0).any(1),
    "logsumexp": lambda x: jax.nn.logsumexp(x, 1),
    "first and last": lambda x: x[:, 0] + 2 * x[:, -1] + 3 * x[:, -2, :] + x[:, x.shape[1] - 1],
    "third": lambda x: x[:, 2],
    "last, time major": lambda x: x.swapaxes(0, 1)[-1],
    "attention pooling": lambda x: jnp.einsum("nt,ntd->nd", jax.nn.softmax(x @ W[0]), x),
    "covariance": lambda x: (x.mT @ x).reshape(len(x), -1),
    "a forecast": lambda x: jnp.repeat(x.sum(1)[:, None], 4, 1),
}


@pytest.mark.parametrize("name", SEQUENCES)
def test_sequences_are_followed(name):
    """The layers around it fill the padding, and read it."""
    y = assert_rows_are_as_alone(Sequential(Dense(4), SEQUENCES[name], Conv(4, 3)), X, LENGTHS)
    assert isinstance(y, fnet.Padded)


@pytest.mark.parametrize("name", SUMMARIES)
def test_summaries_are_of_the_real_steps(name):
    y = assert_rows_are_as_alone(Sequential(Dense(4), SUMMARIES[name], Dense(4)), X, [4, 2, 3, 2])
    assert not isinstance(y, fnet.Padded)


@pytest.mark.parametrize("shape", [(1, 4, 4), (4, 1, 4), (1, 1, 4)], ids=str)
@pytest.mark.parametrize("name", ["folded and back", "one hot", "functions", "attention", "a summary for each step"])
def test_a_single_row_or_step(name, shape):
    lengths = [min(length, shape[1]) for length in [3, 0, 1, 1][: shape[0]]]
    y = assert_rows_are_as_alone(Sequential(Dense(4), SEQUENCES[name], Conv(4, 3)), normal(*shape), lengths)
    assert y.lengths.tolist() == lengths


@pytest.mark.parametrize("name", ["sum", "mean", "deviation", "extremes", "attention pooling"])
def test_an_empty_row_spoils_no_gradient(name):
    assert_rows_are_as_alone(Sequential(Dense(4), SUMMARIES[name], Dense(4)), X, LENGTHS)


def test_frames_are_stacked():
    model = Sequential(Dense(4), lambda x: x.reshape(len(x), -1, 8), Conv(4, 3))
    assert assert_rows_are_as_alone(model, X, LENGTHS, rows=[0, 1]).lengths.tolist() == [2, 1, 2, 0]


def with_loop(x):
    h = 0
    for t in range(x.shape[1]):
        h = jnp.tanh(h + x[:, t])
    return h


REFUSED = {
    "sort": lambda x: jnp.sort(x, 1),
    "median": lambda x: jnp.median(x, 1),
    "Fourier transform": lambda x: jnp.fft.fft(x, axis=1).real,
    "associative scan": lambda x: lax.associative_scan(jnp.add, x, reverse=True, axis=1),
    "second half": lambda x: x[:, x.shape[1] // 2 :],
    "chosen steps": lambda x: x[:, jnp.array([0, 3])],
    "tiled": lambda x: jnp.tile(x, (1, 2, 1)),
    "divided by the width": lambda x: x.sum(1) / x.shape[1],
    "scaled by the width": lambda x: x / jnp.sqrt(x.shape[1]),
    "a mean that jit has inlined": jax.jit(lambda x: x.mean(1)),
    "relative positions": lambda x: x + jnp.linspace(0, 1, x.shape[1])[None, :, None],
    "relative positions from NumPy": lambda x: x + np.linspace(0, 1, x.shape[1], dtype="f")[None, :, None],
    "a mean of some features": lambda x: x.mean((1, 2), where=np.arange(4)[None, None] > 0)[:, None],
    "divided by a count of ones": lambda x: x.sum(1) / jnp.ones_like(x).sum(1),
    "weights that sum to one": lambda x: x * jax.nn.softmax(jnp.arange(x.shape[1]) / 2)[None, :, None],
    "positions from the end": lambda x: x + jnp.arange(x.shape[1])[None, ::-1, None],
    "a loop in Python": with_loop,
    "across rows": lambda x: x - x.mean(0, keepdims=True),
    "rows in another order": lambda x: x[::-1],
    "a strided function": lambda x: layers.max_pool(x, 2),
    "resized": lambda x: jax.image.resize(x, (len(x), 6, 4), "linear"),
    "a window of the width": module_of(lambda scope, x: scope("pool", fnet.MaxPool(x.shape[1]), x)),
    "resized to the width": module_of(lambda scope, x: scope("up", fnet.Resize(x.shape[1]), x[:, ::2])),
    "cleared, then averaged": module_of(lambda scope, x: scope.steps(x).clear(x).mean(1)),
    "asked, then reversed": module_of(lambda scope, x: (scope.steps(x), jnp.flip(x, 1))[1]),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_followed_is_refused(name):
    model = Sequential(Dense(4), own=REFUSED[name], head=Dense(4))
    with pytest.raises(ValueError, match=r"cannot follow the time axis .* in layer 'own.* must call scope.pass_on"):
        weights_for(model, X, lengths=LENGTHS)


@pytest.mark.parametrize("change", [lambda x: x.swapaxes(0, 1), lambda x: x.mT, lambda x: x[:, None]])
def test_a_layer_along_time_needs_it_on_axis_1(change):
    with pytest.raises(ValueError, match=r"in layer '1'.*needs to be \(N, T, ...\)"):
        weights_for(Sequential(change, Conv(2, 3)), X, lengths=LENGTHS)


def test_rows_of_different_lengths_are_not_cut_to_the_shortest():
    with pytest.raises(ValueError, match="in row 0 they have 4 and 3 steps"):
        Sequential(lambda x: x[:2] - x[2:]).apply({}, {}, X, lengths=LENGTHS)


def test_what_is_not_used_is_not_refused():
    assert_rows_are_as_alone(Sequential(fnet.Parallel(REFUSED["sort"], Conv(2, 3)), lambda both: both[1]), X, LENGTHS)


def with_steps(f):
    """Calls `f(x, lengths)`, with full rows when the model has no lengths."""

    def forward(scope, x):
        steps = scope.steps(x)
        return f(x, jnp.full(len(x), x.shape[1]) if steps is None else steps.lengths)

    return module_of(forward)


def real(x, lengths):
    return (jnp.arange(x.shape[1])[None] < lengths[:, None])[..., None]


def halved(scope, x):
    steps, y = scope.steps(x), lax.slice_in_dim(x, 0, None, 2, 1)
    scope.pass_on(y, steps and fnet.Steps((steps.lengths + 1) // 2))
    return y


def scanned(scope, x):
    return scope.pass_on(lax.associative_scan(jnp.add, x, axis=1), scope.steps(x))


def masked_mean(scope, x):
    mask = scope.mask(x)
    return x.mean(1, where=None if mask is None else mask[..., None])


BY_HAND = {
    "sum over lengths": with_steps(lambda x, n: fnet.Steps(n).clear(x).sum(1) / jnp.maximum(n, 1)[:, None]),
    "rescaled mean": with_steps(lambda x, n: (x * real(x, n)).mean(1) * x.shape[1] / jnp.maximum(n, 1)[:, None]),
    "last step": with_steps(lambda x, n: x[jnp.arange(len(x)), n - 1]),
    "maximum": with_steps(lambda x, n: layers.max_pool(jnp.where(real(x, n), x, -9.0), x.shape[1])),
    "reversed": with_steps(lambda x, n: jax.vmap(lambda row, k: jnp.roll(row, k, 0))(jnp.flip(x, 1), n)),
    "layers.lstm": with_steps(lambda x, n: layers.lstm(x, LSTM_WEIGHTS, lengths=n, reverse=True)[0]),
    "layers.conv": with_steps(lambda x, n: layers.conv(fnet.Steps(n).clear(x), KERNEL, W[0])),
    "a forecast": with_steps(lambda x, n: layers.lstm(x, LSTM_WEIGHTS, lengths=n)[1][0][..., None]),
    "asked, but not masked": with_steps(lambda x, n: x.mean(1) + n[:, None]),
    "mask": module_of(masked_mean),
    "passed on": module_of(halved),
    "associative scan": module_of(scanned),
}


@pytest.mark.parametrize("name", BY_HAND)
def test_a_module_may_see_to_the_padding_itself(name):
    after = Sequential(Dense(4), lambda y: y + y.mean(1, keepdims=True))
    assert_rows_are_as_alone(Sequential(Dense(4), BY_HAND[name], after), X, [4, 2, 3, 1])


def test_passing_on_in_one_branch_leaves_the_other_alone():
    cut = module_of(lambda scope, x: scope.pass_on(x, fnet.Steps(scope.steps(x).lengths - 1)))
    first, second = fnet.Parallel(cut, lambda x: x).apply({}, {}, fnet.Padded(X, LENGTHS))[0]
    assert (first.lengths.tolist(), second.lengths.tolist()) == ([3, 1, 2, 0], LENGTHS)


def test_a_module_may_make_lengths_where_none_were_given():
    def embed(scope, ids):
        return scope.pass_on(scope("embed", fnet.Embed(5, 3), ids), fnet.Steps((ids != 0).sum(1)))

    ids, model = np.array([[1, 2, 0], [3, 4, 1]]), Sequential(module_of(embed), fnet.GRU(2, last=True))
    weights = model.init(KEY, ids)
    assert_close(model.apply(*weights, ids)[0][:1], model.apply(*weights, ids[:1, :2])[0])
    for steps in (None, fnet.Steps()):
        model = Sequential(module_of(lambda scope, x, steps=steps: scope.pass_on(x[:, ::2], steps)), fnet.GRU(2))
        assert model.apply(*model.init(KEY, X), X)[0].shape == (4, 2, 2)


def per_frame(scope, x):
    cnn = Sequential(Conv(2, 3), fnet.BatchNorm(momentum=1.0), fnet.MaxPool(2), fnet.Flatten())
    return scope("cnn", cnn, x.reshape(-1, *x.shape[2:])).reshape(*x.shape[:2], -1)


def per_channel(scope, x):
    rows = scope("cnn", Sequential(Conv(2, 3, stride=2), fnet.GRU(1, reverse=True)), x.mT.reshape(-1, x.shape[1], 1))
    return rows.reshape(len(x), x.shape[2], -1).mT


SHAPED = {
    "video": (module_of(per_frame), (4, 4, 4, 4, 4)),
    "video in three dimensions": (Sequential(Conv(2, 3), fnet.MaxPool((1, 2, 2)), lambda x: x.mean((2, 3))), (4,) * 5),
    "spectrogram": (Sequential(Conv(2, 3, stride=2), lambda x: x.reshape(*x.shape[:2], -1)), (4, 4, 4, 1)),
    "channels as rows": (module_of(per_channel), (4, 4, 4)),
    "signal": (Sequential(lambda x: x[..., None], Conv(2, 3)), (4, 4)),
}


@pytest.mark.parametrize("name", SHAPED)
def test_other_layouts(name):
    front, shape = SHAPED[name]
    assert_rows_are_as_alone(Sequential(front, fnet.GRU(4, bidirectional=True)), normal(*shape), LENGTHS)


def test_padded_frames_stay_out_of_the_statistics():
    model, x = module_of(per_frame), normal(4, 4, 4, 4, 4)
    weights = model.init(KEY, x)
    frames = np.concatenate([row[:length] for row, length in zip(x, LENGTHS)])[None]
    assert_close(model.apply(*weights, x, train=True, lengths=LENGTHS)[1], model.apply(*weights, frames, train=True)[1])


def test_values_stay_concrete_without_jit():
    seen = []
    model = Sequential(lambda ids: seen.append((ids, bool(ids.max() > 2))) or ids - 1, fnet.Embed(3, 2))
    weights = fnet.Sequential(jnp.abs, fnet.Embed(3, 2)).init(KEY, [[1]])
    model.apply(*weights, [[3, 1, 9]], lengths=[2])
    assert (np.asarray(seen[0][0]).tolist(), seen[0][1]) == ([[3, 1, 0]], True)
    with pytest.raises(ValueError, match="id 3 is outside"):
        model.apply(*weights, [[4, 1, 9]], lengths=[2])


def test_forward_runs_once_a_call_and_compiles_once(caplog):
    calls, factor = [], [2.0]
    model = Sequential(Conv(4, 3, stride=2), lambda x: calls.append(1) or factor[0] * x[:, 1:], fnet.GRU(2, last=True))
    weights, x = model.init(KEY, X), jnp.asarray(X)
    model.apply(*weights, x, lengths=LENGTHS)
    calls.clear()
    with jax.log_compiles():
        model.apply(*weights, x, lengths=LENGTHS[::-1])
    assert (len(calls), "Compiling" in caplog.text) == (1, False)
    factor[0] = 3.0  # another constant is still a constant
    assert_close(model.apply(*weights, x, lengths=LENGTHS)[0][:1], model.apply(*weights, x[:1])[0])
