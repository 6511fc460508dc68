import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fnet
from fnet import MultiHeadAttention, Padded, PositionEmbed, layers
from fnet.testing import assert_close, check_gradients

from ..support import KEY, engines, need_torch, normal
from .alone import weights_for

Q, K, V = normal(2, 4, 2, 6), normal(2, 5, 2, 6, seed=1), normal(2, 5, 2, 3, seed=2)
MASK, BIAS = normal(2, 1, 4, 5) > -0.5, normal(2, 4, 5)


@engines
@pytest.mark.parametrize("causal", [False, True])
def test_values_and_gradients_are_pytorchs(causal, engine):
    torch = need_torch()
    visible = MASK & np.tri(4, 5, 0 if causal else 5, bool) & (np.arange(5) < np.array([5, 3])[:, None, None, None])
    visible[..., 0] = True
    tensors = [torch.tensor(a, requires_grad=True) for a in (Q, K, V, BIAS)]
    added = tensors[3].masked_fill(~torch.tensor(visible), -np.inf)
    y = torch.nn.functional.scaled_dot_product_attention(*(t.transpose(1, 2) for t in tensors[:3]), added).transpose(
        1, 2
    )
    expected = torch.autograd.grad(y.sin().sum(), tensors)

    def f(q, k, v, bias):
        mask = MASK | (np.arange(5) == 0)
        return layers.attention(q, k, v, causal=causal, key_lengths=[5, 3], mask=mask, bias=bias, engine=engine)

    assert_close(f(Q, K, V, BIAS), y.detach().numpy())
    got = jax.grad(lambda *args: jnp.sin(f(*args)).sum(), range(4))(Q, K, V, BIAS)
    assert_close(got, tuple(g.numpy() for g in expected), tolerance=1e-4)


HIDING_THE_LAST = {
    "causal": {"causal": True},
    "lengths": {"lengths": [3, 3]},
    "cont": {"cont": [[1, 1, 1, 0]] * 2},
    "mask": {"mask": np.arange(4) < 3},
    "bias": {"bias": np.where(np.arange(4) < 3, 0, -np.inf)},
}


@engines
@pytest.mark.parametrize("how", HIDING_THE_LAST)
def test_what_a_step_may_not_see_reaches_neither_its_output_nor_a_gradient(how, engine):
    def early(*operands):
        y = layers.attention(*operands, **HIDING_THE_LAST[how], engine=engine)[:, :3]
        return jnp.sin(y).sum(), y

    clean, f = (Q, K[:, :4], V[:, :4]), jax.jit(jax.grad(early, range(3), has_aux=True))
    for operand, value in itertools.product(range(3), [np.nan, np.inf, -np.inf, 3e38]):
        operands = [a.copy() for a in clean]
        operands[operand][:, 3] = value
        assert_close(f(*operands), f(*clean), tolerance=0)


def test_a_nan_that_is_seen_stays_in_its_own_sequence():
    v = V[:, :4].copy()
    v[0, 3] = np.nan
    y, pull_back = jax.vjp(lambda q, k, v: layers.attention(q, k, v, cont=[[1, 1, 0, 1]] * 2), Q, K[:, :4], v)
    for result in (y, *pull_back(y), *pull_back(jnp.ones_like(y))):
        assert np.isnan(result).all((2, 3)).tolist() == np.isnan(result).any((2, 3)).tolist() == [[0, 0, 1, 1], [0] * 4]


def test_a_query_that_sees_nothing_gives_zeros():
    y, pull_back = jax.vjp(lambda *operands: layers.attention(*operands, key_lengths=[0, 0]), Q, K, V)
    assert not any(a.any() for a in (y, *pull_back(jnp.ones_like(y))))


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_hidden_steps_reach_no_parameters_gradient(value):
    x, broken = normal(2, 4, 4), normal(2, 4, 4)
    broken[:, 3] = value
    for model, given in [
        (MultiHeadAttention(2, causal=True), lambda x: (x, {})),
        (MultiHeadAttention(2), lambda context: (x, {"context": context, "mask": np.arange(4) < 3})),
    ]:
        params, _ = weights_for(model, x)

        def early(params, x, keywords, model=model):
            return model.apply(params, {}, x, **keywords)[0][:, :3].sum()

        assert_close(*(jax.grad(early)(params, *given(a)) for a in (broken, x.copy())), tolerance=0)


def test_dropout_drops_attention_weights_in_training():
    ones = np.broadcast_to(np.eye(64, dtype="f")[None, :, None], (4, 64, 2, 64))
    weights = layers.attention(0 * ones, ones, ones, dropout=0.25, dropout_key=KEY)
    assert_close(np.unique(weights), [0, 1 / 64 / 0.75])
    assert abs((weights == 0).mean() - 0.25) < 0.01
    check_gradients(
        lambda *args: layers.attention(*args[:3], bias=args[3], dropout=0.5, dropout_key=KEY), Q, K, V, BIAS
    )
    model, x = MultiHeadAttention(2, dropout=0.5), normal(2, 4, 4)
    params, _ = model.init(KEY, x)
    assert_close(model.apply(params, {}, x, train=False), without := MultiHeadAttention(2).apply(params, {}, x))
    assert not np.allclose(model.apply(params, {}, x, train=True, key=KEY)[0], without[0])


def test_rotary_is_a_complex_rotation():
    positions = np.array([[0, 1, 2, 3], [5, 6, 0, 1]])
    turned = (Q[..., :3] + 1j * Q[..., 3:]) * np.exp(1j * positions[..., None, None] * 1e4 ** (-np.arange(3) / 3))
    assert_close(layers.rotary(Q, positions), np.concatenate([turned.real, turned.imag], -1))
    assert_close(layers.rotary(Q)[0], layers.rotary(Q, positions)[0])


def test_a_rotary_module_turns_queries_and_keys():
    model, x = MultiHeadAttention(2, rotary=True, bias=False), normal(2, 4, 8)
    params, _ = model.init(KEY, x)
    q, k, v = (part.reshape(2, 4, 2, 4) for part in np.split(x @ params["in_proj"]["w"], 3, -1))
    expected = layers.attention(layers.rotary(q), layers.rotary(k), v).reshape(x.shape) @ params["out_proj"]["w"]
    assert_close(model.apply(params, {}, x)[0], expected, tolerance=1e-4)


@pytest.mark.parametrize("features", [4, 6])
@pytest.mark.parametrize("bias", [True, False])
def test_cross_attention_loads_from_pytorch(features, bias):
    torch = need_torch()
    theirs = torch.nn.MultiheadAttention(4, 2, bias=bias, kdim=features, vdim=features, batch_first=True)
    for tensor in theirs.state_dict().values():
        tensor.normal_(0, 0.5)
    x, context, ours = normal(2, 4, 4), Padded(normal(2, 5, features), [5, 2]), MultiHeadAttention(2, bias=bias)
    padding = np.where(np.arange(5) < context.lengths[:, None], 0, -np.inf).astype("f")
    expected = theirs(
        *map(torch.tensor, (x, context.values, context.values, padding)), attn_mask=torch.tensor(BIAS[0])
    )[0]
    weights = fnet.load_torch(theirs.state_dict(), ours, x, context=context)
    assert_close(ours.apply(*weights, x, context=context, bias=BIAS[0])[0], expected.detach().numpy(), tolerance=1e-4)


def test_sequences_of_a_row_attend_to_their_own_context():
    class Both(fnet.Module):
        def forward(self, scope, x):
            return scope("attend", MultiHeadAttention(2, causal=True), x, context=jnp.cos(x))

    x = normal(1, 5, 4)
    weights = weights_for(Both(), x)
    apart = [Both().apply(*weights, part)[0] for part in (x[:, :2], x[:, 2:])]
    assert_close(Both().apply(*weights, x, cont=[[0, 1, 0, 1, 1]])[0], np.concatenate(apart, 1))


DECODER = fnet.Sequential(PositionEmbed(5), MultiHeadAttention(2, causal=True, rotary=True, max_steps=5))


@pytest.mark.parametrize("size", [1, 3, 4])
def test_a_cache_gives_what_each_sequence_gives_alone(size):
    x, starts = normal(2, 12, 4), [[5, 7], [1, 2, 6, 11]]
    weights, cont = weights_for(DECODER, x[:, :5]), np.array([~np.isin(np.arange(12), row) for row in starts])
    parts = [[DECODER.apply(*weights, part[None])[0][0] for part in np.split(row, own)] for row, own in zip(x, starts)]
    expected = np.stack([np.concatenate(row) for row in parts])
    x[0, 6] = expected[0, 6] = np.nan  # it stays in the cache after its sequence has ended

    def step(carry, inputs):
        y, _, carry = DECODER.stream(*weights, carry, inputs[0], cont=inputs[1])
        return carry, y

    chunks = [np.stack(np.split(a, 12 // size, 1)) for a in (x, cont)]
    _, ys = jax.lax.scan(step, DECODER.zero_carry(x[:, :size]), chunks)
    for got in (np.concatenate(ys, 1), DECODER.apply(*weights, x, cont=cont)[0]):
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("model", [PositionEmbed(3), MultiHeadAttention(2, causal=True, max_steps=3)], ids=repr)
def test_a_step_beyond_max_steps_raises_or_is_nan(model):
    x = normal(1, 2, 4)
    weights = model.init(KEY, x)
    carry = model.stream(*weights, model.zero_carry(x), x)[2]
    with pytest.raises(ValueError, match=r"position 3 is outside 0 to 2 \(max_steps is 3\)"):
        model.stream(*weights, carry, x)
    assert np.isnan(jax.jit(model.stream)(*weights, carry, x)[0]).all(2).tolist() == [[False, True]]


def test_positions_need_room_for_real_steps_only():
    model, x = PositionEmbed(3), normal(2, 4, 2)
    params, _ = model.init(KEY, x, lengths=[3, 1])
    assert_close(model.apply(params, {}, x, lengths=[3, 1])[0][0, :3], x[0, :3] + params["table"])
    with pytest.raises(ValueError, match="max_steps is 3"):
        model.init(KEY, x)


X = normal(2, 4, 4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: layers.attention(Q, K, V, lengths=[1, 1]), "give key_lengths"),
        (lambda: layers.attention(Q, K, V, mask=BIAS[0]), "needs booleans"),
        (lambda: layers.attention(Q, K, V, mask=MASK[:, 0]), "could be rows or heads"),
        (lambda: layers.attention(Q, K, V, mask=MASK[..., :4]), r"needs to broadcast to \(2, 2, 4, 5\)"),
        (lambda: layers.attention(Q, K, V, dropout=0.1), "needs a dropout_key"),
        (lambda: layers.rotary(V), "even"),
        (lambda: MultiHeadAttention(2).init(KEY, X, context=X[:1]), r"context has shape \(1, 4, 4\)"),
        (lambda: MultiHeadAttention(2, causal=True).zero_carry(X), "set max_steps"),
        (lambda: MultiHeadAttention(2, max_steps=9).zero_carry(X), "causal=True"),
        (lambda: MultiHeadAttention(2, causal=True, max_steps=9).zero_carry(X, bias=X[0]), "covers the chunk alone"),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
