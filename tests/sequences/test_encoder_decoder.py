"""Keywords on a child's call, and the recurrent modules' carries."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import fnet
from fnet import Padded
from fnet.testing import assert_close, check_layer

from ..support import KEY, need_torch, normal
from .alone import module_of, with_nan_padding


class Translator(fnet.Module):
    def forward(self, scope, x):
        memory, carry = scope("encoder", fnet.LSTM(4, return_carry=True), x[0])
        h = scope("decoder", fnet.LSTM(4), x[1], carry=carry)
        return h + scope("attend", fnet.Remat(fnet.MultiHeadAttention(2)), h, context=memory)


SOURCE, TARGET = Padded(normal(4, 4, 4), [4, 1, 2, 3]), Padded(normal(4, 4, 4, seed=1), [2, 4, 3, 3])


def test_source_and_target_have_their_own_lengths(device_count):
    x = tuple(Padded(with_nan_padding(side.values, side.lengths), side.lengths) for side in (SOURCE, TARGET))
    params, _ = Translator().init(KEY, x)
    pairs = list(zip(SOURCE.unpad(), TARGET.unpad()))

    def loss(params):
        errors = [Translator().apply(params, {}, (a[None], b[None]))[0][0] - b for a, b in pairs]
        return jnp.square(jnp.concatenate(errors)).mean()

    expected, gradients = jax.jit(jax.value_and_grad(loss))(params)
    options = {"loss": fnet.losses.squared_error, "optimizer": optax.sgd(1.0), "progress": False}
    run = fnet.fit(Translator(), (x, x[1]), params=params, **options)
    assert_close(run.history[0]["loss"], expected)
    assert_close(run.params, jax.tree.map(jnp.subtract, params, gradients), tolerance=1e-4)
    assert fnet.predict(Translator(), params, {}, x, batch_size=3).lengths.tolist() == [2, 4, 3, 3]


def test_a_plain_target_is_not_cut_at_the_sources_lengths():
    weights = Translator().init(KEY, (SOURCE, TARGET.values))
    got = Translator().apply(*weights, (SOURCE, TARGET.values))[0]
    assert_close(got[1:2], Translator().apply(*weights, (SOURCE.values[1:2, :1], TARGET.values[1:2]))[0])


def test_it_needs_padded_inputs_and_cannot_stream():
    x = SOURCE.values, TARGET.values
    with pytest.raises(ValueError, match=r"make each a fnet\.Padded"):
        Translator().init(KEY, x, lengths=SOURCE.lengths)
    with pytest.raises(ValueError, match="cannot stream"):
        Translator().zero_carry(x)


@pytest.mark.parametrize("kind", ["LSTM", "GRU", "RNN"])
def test_carries_are_pytorchs(kind):
    torch = need_torch()
    theirs = getattr(torch.nn, kind)(4, 3, 2, batch_first=True, bidirectional=True)
    ours = getattr(fnet, kind)(3, 2, bidirectional=True, return_carry=True)
    first = [normal(4, 4, 3, seed=seed) for seed in range(1 + (kind == "LSTM"))]

    def by_child(parts):
        names = enumerate(["l0", "l0_reverse", "l1", "l1_reverse"])
        return {name: tuple(part[n] for part in parts) if len(parts) > 1 else parts[0][n] for n, name in names}

    packed = torch.nn.utils.rnn.pack_padded_sequence(torch.tensor(SOURCE.values), SOURCE.lengths, True, False)
    with torch.no_grad():
        y, last = theirs(packed, tuple(map(torch.tensor, first)) if kind == "LSTM" else torch.tensor(first[0]))
    (got, carry), _ = ours.apply(*fnet.load_torch(theirs.state_dict(), ours, SOURCE), SOURCE, carry=by_child(first))
    assert_close(got.values, torch.nn.utils.rnn.pad_packed_sequence(y, True)[0].numpy())
    assert_close(carry, by_child([part.numpy() for part in (last if kind == "LSTM" else [last])]))


def test_one_layers_carry_is_its_functions():
    model, x = fnet.LSTM(3, last=True, return_carry=True), SOURCE.values
    params, _ = model.init(KEY, x)
    (y, (h, c)), _ = model.apply(params, {}, x)
    assert_close((y, h, c), (h, *fnet.layers.lstm(x, params["l0"])[1]))


def decode(self, scope, x, *, memory, first):
    h = scope("rnn", fnet.GRU(4), x, carry=first)
    return scope("attend", fnet.Residual(fnet.MultiHeadAttention(2, causal=True, rotary=True)), h, context=memory)


def test_a_decoder_streams_from_a_carry_and_attends_to_a_whole_context():
    decoder = type("Decoder", (fnet.Module,), {"forward": decode})()
    check_layer(decoder, TARGET, memory=SOURCE, first=normal(4, 4), dtypes=["float32"])
    given = {"memory": SOURCE, "first": normal(4, 4)}
    weights, x = decoder.init(KEY, TARGET, **given), TARGET.values
    carry, ys = decoder.zero_carry(x[:, :1], **given), []
    for t in range(4):
        y, _, carry = decoder.stream(*weights, carry, x[:, t : t + 1], **given)
        ys.append(y)
    assert_close(np.concatenate(ys, 1), decoder.apply(*weights, x, **given)[0])


def test_attending_inside_a_scan():
    def forward(scope, x):
        def step(h, _):
            return scope("attend", fnet.MultiHeadAttention(2), h, context=x), None

        return jax.lax.scan(step, step(x[:, :1].sum(1)[:, None], None)[0], length=2)[0][:, 0]

    model = module_of(forward)
    weights = model.init(KEY, SOURCE)
    assert_close(model.apply(*weights, SOURCE)[0][2:3], model.apply(*weights, SOURCE.values[2:3, :2])[0])


@pytest.mark.parametrize(
    ("layer", "keywords", "message"),
    [
        (fnet.Dense(2), {"carry": 1}, r"in layer 'child': Dense: got the keywords \['carry'\]"),
        (fnet.Remat(fnet.GRU(2)), {"cary": 1}, r"GRU: got the keywords \['cary'\]"),
        (fnet.GRU(2, layers=2), {"carry": normal(4, 2)}, r"needs to be a dict with \['l0', 'l1'\]"),
        (fnet.LSTM(2), {"carry": normal(4, 2)}, r"needs to be a pair \(h, c\)"),
        (fnet.GRU(2), {"carry": normal(4, 3)}, r"has shape \(4, 3\), but needs \(4, 2\)"),
    ],
)
def test_errors_name_the_cause(layer, keywords, message):
    with pytest.raises(ValueError, match=message):
        module_of(lambda scope, x: scope("child", layer, x, **keywords)).init(KEY, SOURCE)


def test_keywords_reach_a_function_and_a_frozen_child():
    model = module_of(
        lambda scope, x: scope("f", jnp.sum, scope("g", fnet.freeze(fnet.GRU(2)), x, carry=x[:, 0, :2]), axis=1)
    )
    assert model.apply(*model.init(KEY, SOURCE), SOURCE)[0].shape == (4, 2)
