"""`Padded` inputs and targets, and which arrays count as sequences, from `apply` to `fit`."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnet
from fnet import GRU, Conv, Dense, Padded, Parallel, Sequential, losses
from fnet.testing import assert_close

from ..support import KEY, normal
from .alone import assert_rows_are_as_alone, module_of, weights_for, with_nan_padding

X, LENGTHS = normal(4, 4, 4), np.array([4, 2, 3, 1])
ROWS = [row[None, :length] for row, length in zip(X, LENGTHS)]


def test_pad_and_unpad():
    rows = [normal(3, 2, dtype=np.float64), [], normal(1, 2).tolist()]
    batch = fnet.pad(rows, width=5)
    assert (batch.values.shape, batch.lengths.tolist()) == ((3, 5, 2), [3, 0, 1])
    assert not batch.values[0, 3:].any()
    assert_close(batch[[2, 0]].unpad(), [np.array(rows[2]), rows[0]])
    assert fnet.pad([[1, 2], []]).values.dtype.kind == "i"
    assert jax.tree.map(np.shape, jax.jit(lambda batch: batch)(batch)).values == (3, 5, 2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fnet.pad([]), "one or more"),
        (lambda: fnet.pad([normal(2, 3), normal(2, 4)]), r"shapes \[\(3,\), \(4,\)\]"),
        (lambda: fnet.pad([[1, 2, 3]], width=2), "width is 2"),
        (lambda: GRU(2).init(KEY, Padded(X, [4, 5, 1, 1])), "length 5 is outside 0 to 4"),
        (lambda: GRU(2).init(KEY, Padded(X, [4, 1])), r"lengths has shape \(2,\), but needs \(4,\)"),
        (lambda: GRU(2).init(KEY, Padded(X, LENGTHS / 1)), "integer dtype"),
        (lambda: GRU(2).init(KEY, Padded(X[:, 0, 0], LENGTHS)), r"needs \(N, T, ...\)"),
        (lambda: GRU(2).init(KEY, Padded(X, LENGTHS), lengths=LENGTHS), "both lengths= and a Padded"),
        (lambda: fnet.layers.relu(Padded(X, LENGTHS)), "pass its .values"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_only_sequences_come_back_padded():
    model = Parallel(Conv(4, 3, stride=2), Sequential(GRU(4, last=True), lambda h: h[..., None]))
    weights = model.init(KEY, X)
    for apply in (model.apply, jax.jit(model.apply), lambda *args: (fnet.predict(model, *args, batch_size=3),)):
        sequence, forecast = apply(*weights, Padded(X, LENGTHS))[0]
        assert sequence.lengths.tolist() == [2, 1, 2, 1]
        assert_close((sequence.values, forecast), model.apply(*weights, X, lengths=LENGTHS)[0])
        assert not sequence.values[1, 1:].any()


def test_a_source_may_pad_each_batch_on_its_own():
    class Source:
        def __len__(self):
            return 4

        def __getitem__(self, indices):
            return {"x": fnet.pad([ROWS[index][0] for index in indices])}

    model = GRU(2)
    weights = model.init(KEY, X)
    got = fnet.predict(model, *weights, Source(), batch_size=2)
    assert_close(got.unpad(), [model.apply(*weights, row)[0][0] for row in ROWS])


def test_branches_keep_their_own_lengths():
    there_and_back = Sequential(fnet.MaxPool(2), fnet.Resize(factor=2), fnet.GlobalAvgPool())
    x = np.arange(1.0, 13).reshape(1, 12, 1)
    assert_close(Parallel(there_and_back, fnet.GlobalAvgPool()).apply({}, {}, x, lengths=[7])[0], ([[4.0]], [[4.0]]))
    halvings = (Sequential(layer, fnet.GlobalAvgPool()) for layer in (Conv(2, 3, stride=2), fnet.MaxPool(2)))
    assert_rows_are_as_alone(Parallel(*halvings, merge=partial(jnp.concatenate, axis=-1)), normal(1, 12, 2), [7])


def mean_alone(model, weights, y, loss):
    values = [loss(out := model.apply(*weights, row)[0], y(n, out.shape[1])) for n, row in enumerate(ROWS)]
    return np.concatenate([np.ravel(value) for value in values]).mean()


TARGETS = normal(4, 4, 4, seed=1)
LOSSES = {
    "for each step": losses.squared_error,
    "infinite on zeros": optax.losses.cosine_distance,
    "for each example": lambda out, y: jnp.abs(out - y).mean((1, 2)),
    "summing the targets apart": lambda out, y: (out * y).sum((1, 2)) / jnp.square(y).sum((1, 2)),
    "totals": lambda out, y: jnp.square(out.sum(1) - y.sum(1)),
    "last step": lambda out, y: jnp.square(out - y)[:, -1],
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("form", ["lengths", "Padded"])
def test_each_rows_loss_is_what_it_is_alone(name, form):
    model = Sequential(GRU(4), Dense(4))
    x, y, weights = with_nan_padding(X, LENGTHS), with_nan_padding(TARGETS, LENGTHS), model.init(KEY, X)
    data = {"x": x, "y": y, "lengths": LENGTHS} if form == "lengths" else (Padded(x, LENGTHS), Padded(y, LENGTHS))
    run = fnet.fit(model, data, loss=LOSSES[name], optimizer=optax.sgd(0.1), params=weights[0], progress=False)
    expected = mean_alone(model, weights, lambda row, steps: TARGETS[row : row + 1, :steps], LOSSES[name])
    assert_close(run.history[0]["loss"], expected)


@pytest.mark.parametrize(
    "head", [lambda h: h.sum(1), Sequential(GRU(4, last=True), lambda h: h[..., None] * jnp.ones((1, 1, 4)))]
)
def test_classes_and_forecasts_are_not_taken_for_steps(head):
    model = Sequential(GRU(4), head, Dense(4))
    weights = model.init(KEY, X)
    y = normal(*model.apply(*weights, X)[0].shape, seed=2)
    got = fnet.evaluate(model, *weights, {"x": X, "y": y, "lengths": LENGTHS}, loss=losses.squared_error)
    assert_close(got["loss"], mean_alone(model, weights, lambda row, _: y[row : row + 1], losses.squared_error))


def repeated(scope, x):
    code = scope("encoder", GRU(3, last=True), x)
    return scope("decoder", GRU(4, reverse=True), jnp.repeat(code[:, None], x.shape[1], 1))


@pytest.mark.parametrize(
    "model",
    [module_of(repeated), Sequential(Conv(3, 3), fnet.MaxPool(2, ceil_mode=True), fnet.Resize(factor=2), Dense(4))],
)
def test_an_autoencoder_is_scored_on_real_steps(model):
    lengths, weights = np.array([4, 2, 2, 4]), model.init(KEY, X)
    errors = [model.apply(*weights, row[None, :n])[0][0] - row[:n] for row, n in zip(X, lengths)]
    x = with_nan_padding(X, lengths)
    got = fnet.evaluate(model, *weights, {"x": x, "y": x, "lengths": lengths}, loss=losses.squared_error)
    assert_close(got["loss"], np.square(np.concatenate(errors)).mean())


def test_a_target_that_is_no_sequence_beside_one_that_is():
    model = Sequential(GRU(4), Parallel(Dense(4), Sequential(fnet.GlobalAvgPool(), Dense(4))))
    weights, y = model.init(KEY, X), (TARGETS, TARGETS[:, 0])

    def loss(outputs, y):
        return jnp.square(outputs[0] - y[0]).mean((1, 2)) + jnp.square(outputs[1] - y[1]).sum(1)

    alone = [
        loss(model.apply(*weights, x)[0], (y[0][n : n + 1, : x.shape[1]], y[1][n : n + 1])) for n, x in enumerate(ROWS)
    ]
    assert_close(fnet.evaluate(model, *weights, (Padded(X, LENGTHS), y), loss=loss)["loss"], np.mean(alone))


def test_a_padded_target_of_a_forecast():
    model = Sequential(GRU(4, last=True), Dense(4))
    weights, y = model.init(KEY, X), Padded(with_nan_padding(TARGETS[..., 0], LENGTHS), LENGTHS)
    errors = np.asarray(model.apply(*weights, X)[0] - y.values)
    assert_close(fnet.evaluate(model, *weights, (X, y), loss=losses.squared_error)["loss"], np.nanmean(errors**2))


def test_a_loss_that_cannot_be_followed_is_told_to_take_the_lengths():
    model, data = GRU(4), (Padded(X, LENGTHS), Padded(TARGETS, [1, 2, 3, 4]))
    evaluate = partial(fnet.evaluate, model, *model.init(KEY, X), data)
    with pytest.raises(ValueError, match=r"sort along time, in the loss.*output_lengths"):
        evaluate(loss=lambda out, y: jnp.sort(out, 1) - y)
    got = evaluate(loss=lambda out, y, *, output_lengths, target_lengths: 10.0 * output_lengths + target_lengths)
    assert got == {"loss": 27.5}


def two_inputs(join):
    return module_of(lambda scope, x: scope("rnn", GRU(4, reverse=True), join(scope, *x)))


ALIGNED = {
    "two sequences": (two_inputs(lambda scope, a, b: jnp.concatenate([a, scope("b", Conv(2, 3), b)], -1)), TARGETS),
    "a number for each step": (
        two_inputs(lambda scope, a, b: a + scope("b", GRU(4, reverse=True), b[..., None])),
        TARGETS[..., 0],
    ),
    "frames": (two_inputs(lambda scope, a, b: a * scope("b", Conv(4, 3), b).mean(2)), normal(4, 4, 4, 4)),
}
APART = {
    "features": (two_inputs(lambda scope, a, b: a + scope("b", Dense(4), b)[:, None]), TARGETS[..., 0]),
    "an image": (
        two_inputs(lambda scope, a, b: a + scope("b", Sequential(Conv(1, 3, stride=2), fnet.Flatten()), b)[:, None]),
        normal(4, 4, 4, 4),
    ),
}


@pytest.mark.parametrize("name", [*ALIGNED, *APART])
def test_a_second_input_is_a_sequence_if_it_is_used_as_one(name):
    model, second = {**ALIGNED, **APART}[name]
    weights = weights_for(model, (X, second))
    given = with_nan_padding(second, LENGTHS) if name in ALIGNED else second
    got = model.apply(*weights, (X, given), lengths=LENGTHS)[0]
    for row, n in enumerate(LENGTHS):
        own = second[row : row + 1, : n if name in ALIGNED else None]
        assert_close(got[row : row + 1, :n], model.apply(*weights, (ROWS[row], own))[0], tolerance=1e-4)


def test_inputs_that_are_lined_up_need_the_same_lengths():
    model, x = Sequential(sum), (Padded(X, LENGTHS), Padded(X, [4, 2, 1, 1]))
    with pytest.raises(ValueError, match="in row 2 they have 3 and 1 steps"):
        model.apply({}, {}, x)
    assert np.isnan(jax.jit(model.apply)({}, {}, x)[0].values).any((1, 2)).tolist() == [False, False, True, False]


def test_one_lengths_for_a_source_and_a_target_is_refused():
    model = two_inputs(lambda scope, source, target: target + scope("encoder", GRU(4, last=True), source)[:, None])
    with pytest.raises(ValueError, match=r"make each a fnet\.Padded"):
        model.init(KEY, (X, TARGETS), lengths=LENGTHS)


def test_two_towers_may_share_lengths():
    model = module_of(lambda scope, x: scope("rnn", GRU(4, last=True), x[0]) * scope("rnn", GRU(4, last=True), x[1]))
    weights = model.init(KEY, (X, TARGETS))
    assert_close(
        model.apply(*weights, (X, TARGETS), lengths=LENGTHS)[0][1],
        model.apply(*weights, (X[:, :2], TARGETS[:, :2]))[0][1],
    )


def test_transformations_and_export():
    model = Sequential(Conv(4, 3, stride=2), lambda x: x[:, 1:] - x.mean(1, keepdims=True), fnet.Remat(GRU(2)))
    x = Padded(X, LENGTHS)
    params, _ = model.init(KEY, x)

    def f(params, x):
        return model.apply(params, {}, x)[0]

    expected = f(params, x)
    assert_close(
        jax.tree.map(lambda a: a[1], jax.vmap(f, (None, 0))(params, jax.tree.map(lambda a: np.stack([a, a]), x))),
        expected,
    )
    assert_close(jax.checkpoint(f)(params, x), expected)
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,))
    by_rows = jax.shard_map(f, mesh=mesh, in_specs=(jax.P(), jax.P("rows")), out_specs=jax.P("rows"))
    assert_close(jax.jit(by_rows)(params, x), expected)
    batch, steps = jax.export.symbolic_shape("N, T")
    types = jax.ShapeDtypeStruct((batch, steps, 4), X.dtype), jax.ShapeDtypeStruct((batch,), np.int32)
    simple = Sequential(Dense(4), jnp.tanh, GRU(2), lambda h: h.mean(1))
    weights = simple.init(KEY, X)
    exported = jax.export.export(jax.jit(lambda x, n: simple.apply(*weights, x, lengths=n)[0]))(*types)
    assert_close(exported.call(X, LENGTHS.astype(np.int32)), simple.apply(*weights, x)[0])


def test_summary_and_profile_take_padded_inputs():
    model = Sequential(Conv(4, 3, stride=2), lambda x: x - x.mean(1, keepdims=True), GRU(2))
    assert [row["output"] for row in fnet.summary(model, Padded(X, LENGTHS)).rows][1:] == ["(4, 2, 4)"] * 2 + [
        "(4, 2, 2)"
    ]
    assert len(fnet.profile(model, Padded(X, LENGTHS), seconds=0).rows) == 4


@pytest.mark.parametrize(
    "own",
    [
        lambda x: x - x.mean(1, keepdims=True),
        lambda x: x[:, 1:],
        lambda x: jnp.cumsum(x, 1),
        lambda x: x * x[:, -1:],
        Parallel(Dense(4), GRU(4, last=True), merge=lambda both: both[0] + both[1][:, None]),
    ],
)
def test_own_code_along_time_refuses_chunks_and_cont(own):
    model = Sequential(own, GRU(2))
    with pytest.raises(ValueError, match="cannot stream"):
        model.zero_carry(X)
    with pytest.raises(ValueError, match="mix the sequences that cont separates"):
        model.init(KEY, X, cont=X[..., 0] > 0)


@pytest.mark.parametrize(
    "own",
    [
        lambda x: jnp.repeat(x, 2, 1),
        lambda x: x.reshape(len(x), -1, 2),
        lambda x: jnp.tanh(x.reshape(-1, 4)).reshape(x.shape),
        module_of(lambda scope, x: x + jnp.asarray(normal(8, 4))[scope.positions(x)]),
    ],
)
@pytest.mark.parametrize("batch", [1, 4])
def test_own_code_streams_one_step_at_a_time(own, batch):
    model, x, cont = Sequential(own, Conv(2, 3, padding="causal"), GRU(2)), X[:batch], np.array([[1, 1, 0, 1]] * batch)
    weights, carry, ys = model.init(KEY, x), model.zero_carry(x[:, :1]), []
    for t in range(4):
        y, _, carry = model.stream(*weights, carry, x[:, t : t + 1], cont=cont[:, t : t + 1])
        ys.append(y)
    assert_close(
        np.concatenate(ys, 1), np.concatenate([model.apply(*weights, part)[0] for part in np.split(x, 2, 1)], 1)
    )


def test_a_forecast_is_not_carried_from_chunk_to_chunk():
    model = Sequential(GRU(4, last=True), lambda h: jnp.repeat(h[:, None], 2, 1), GRU(3, bidirectional=True))
    weights, carry = model.init(KEY, X), model.zero_carry(X[:, :2])
    for chunk in np.split(X, 2, 1):
        y, _, carry = model.stream(*weights, carry, chunk)
    assert_close(y, model.apply(*weights, X)[0])
