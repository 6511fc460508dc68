from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from fnet import layers
from fnet.testing import assert_close, check_gradients, shapes

from .. import reference
from ..support import engines, need_torch, normal, value_and_gradients

CHANNELS = [(3, 5, 1), (2, 20, 1), (18, 20, 1), (70, 9, 1), (6, 6, 6), (4, 8, 4), (8, 6, 2), (1, 1, 1)]
"""(in, out, groups) that reach each method."""


def random_case(seed):
    random = np.random.default_rng(seed)
    rank, (channels, features, groups) = 1 + seed % 3, CHANNELS[seed % len(CHANNELS)]

    def draw(low, high):
        return random.integers(low, high + 1, rank).tolist()

    kernel, dilation = draw(1, 4 if rank < 3 else 3), draw(1, 2)
    sizes = [d * (k - 1) + extra for k, d, extra in zip(kernel, dilation, draw(1, 6))]
    options = {
        "stride": draw(1, 3 if seed % 5 else 1),
        "dilation": dilation,
        "padding": list(zip(draw(0, 3), draw(0, 3))),
        "groups": groups,
    }
    return normal(2, *sizes, channels), normal(*kernel, channels // groups, features), options


@pytest.mark.parametrize("seed", range(48))
def test_random_configurations_against_numpy_and_the_plain_engine(seed):
    x, w, options = random_case(seed)
    dtype = ["float32", "float64", "float32", "bfloat16", "float32", "float32", "float16"][seed % 7]
    with jax.enable_x64(dtype == "float64"):
        x, w = x.astype(dtype), w.astype(dtype)
        y, _, gradients = value_and_gradients(partial(layers.conv, **options), x, w)
        assert y.dtype == dtype
        assert_close(y, reference.conv(x, w, **options))
        assert_close(
            gradients,
            value_and_gradients(partial(layers.conv, **options, engine="plain"), x, w)[2],
            tolerance=1e-4 if dtype == "float32" else None,
        )


@pytest.mark.parametrize("seed", range(100, 132))
def test_random_configurations_against_pytorch(seed):
    torch, transposed = need_torch(), seed >= 108
    x, w, options = random_case(seed)
    options["padding"] = [low for low, _ in options["padding"]]
    b = normal(w.shape[-1])
    if transposed:
        x, b = normal(2, *(n + 6 for n in x.shape[1:-1]), w.shape[-1]), normal(x.shape[-1])
        options["output_padding"] = [(seed // 2) % stride for stride in options["stride"]]
    f = partial(layers.conv_transpose if transposed else layers.conv, **options)
    y, dy, gradients = value_and_gradients(f, x, w, b)
    tensors = [torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in (x, w, b)]
    theirs = getattr(torch.nn.functional, f"conv{'_transpose' * transposed}{x.ndim - 2}d")
    kernel = tensors[1].permute(-1, -2, *range(x.ndim - 2))
    expected = theirs(tensors[0].movedim(-1, 1), kernel, tensors[2], **options).movedim(1, -1)
    expected.backward(torch.tensor(np.array(dy)).double())
    assert_close((y, f(x, w, b, engine="plain")), (expected.detach().numpy(),) * 2)
    assert_close(gradients, tuple(t.grad.numpy() for t in tensors), tolerance=1e-4)


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "groups", "stride"),
    [
        *((shape, (3, 3, shape[-1], 21), 1, 1) for shape in shapes.CONVOLUTION),
        ((5, 131, 133, 3), (5, 5, 3, 19), 1, 2),
        ((3, 67, 69, 67), (3, 3, 67, 33), 1, 1),
        ((3, 61, 63, 34), (3, 3, 17, 38), 2, 1),
        ((1, 32769, 3), (1, 3, 3), 1, 1),
        ((2, 33, 35, 3), (31, 31, 1, 3), 3, 1),
        ((2, 700, 2), (509, 1, 2), 2, 3),
        ((2, 600, 2), (512, 2, 3), 1, 1),
        ((2, 9, 11, 20), (1, 1, 20, 7), 1, 2),
    ],
    ids=str,
)
def test_large_odd_sizes_and_large_kernels(x_shape, w_shape, groups, stride):
    x, w, rank = normal(*x_shape), normal(*w_shape), len(x_shape) - 2
    f = partial(layers.conv, groups=groups, stride=stride)
    padding = [((k - 1) // 2, k // 2) for k in w_shape[:-2]]
    assert_close(f(x, w), reference.conv(x, w, [stride] * rank, [1] * rank, padding, groups))
    check_gradients(f, x, w, against=partial(f, engine="plain"))


@engines
@pytest.mark.parametrize(
    ("name", "pair"), [("same", (3, 3)), ("same_upper", (2, 3)), ("causal", (6, 0)), ("valid", (0, 0))]
)
def test_named_paddings(engine, name, pair):
    x, w = normal(1, 224, 224, 1), normal(7, 7, 1, 2)
    assert_close(
        layers.conv(x, w, stride=2, padding=name, engine=engine), reference.conv(x, w, (2, 2), (1, 1), [pair] * 2)
    )


@engines
@pytest.mark.parametrize("kernel", [1, 2, 5])
def test_a_causal_transposed_convolution_does_not_look_ahead(engine, kernel):
    x, w = normal(1, 6, 2), normal(kernel, 3, 2)
    f = partial(layers.conv_transpose, w=w, stride=2, padding="causal", engine=engine)
    assert f(x).shape == (1, 12, 3)
    assert_close(f(x)[:, :8], f(x[:, :4]))


@engines
def test_padding_beyond_the_kernel(engine):
    """The input's gradient, which is also the transposed convolution, then has to crop."""
    x, w, padding = normal(22, 33, 27, 7), normal(3, 3, 7, 12), [(3, 1), (4, 4)]
    _, dy, (dx, _) = value_and_gradients(partial(layers.conv, padding=padding, engine=engine), x, w)
    full = reference.conv(np.asarray(dy), w[::-1, ::-1].swapaxes(2, 3), (1, 1), (1, 1), [(2, 2)] * 2)
    assert_close((dx, layers.conv_transpose(dy, w, padding=padding, engine=engine)), (full[:, 3:-1, 4:-4],) * 2)


def test_gradients_inside_a_scan_use_no_slow_convolution():
    def loss(w, x):
        return jax.lax.scan(lambda x, _: (layers.conv(x, w), None), x, length=2)[0].sum()

    text = jax.jit(jax.grad(loss)).lower(jnp.ones((1, 1, 1000, 1000)), jnp.ones((1, 4, 4, 1000))).as_text()
    assert "stablehlo.convolution" not in text


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"padding": "SAME"}, "'same'.*'same_upper'"),
        ({"padding": "reflect"}, "needs one of"),
        ({"padding": -1}, "padding is -1"),
        ({"padding": (1, 1, 1)}, "2 spatial axes"),
        ({"padding": "valid", "dilation": 3}, "larger than the input"),
        ({"stride": 0}, "stride is 0"),
        ({"stride": 1.0}, "integer"),
        ({"groups": 3}, "3 groups do not divide the 4 input"),
        ({"groups": 2, "w": np.ones((3, 3, 2, 5))}, "2 groups do not divide the 5 output"),
        ({"w": np.ones((3, 3, 5, 2))}, r"w has shape \(3, 3, 5, 2\), but needs \(k, k, 4, O\)"),
        ({"b": np.ones(3)}, "b has shape"),
        ({"x": np.ones((1, 5, 5, 4), np.uint8)}, "uint8"),
        ({"x": np.ones((5, 4))}, "spatial axes"),
    ],
)
def test_errors_name_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        layers.conv(**{"x": np.ones((1, 5, 5, 4)), "w": np.ones((3, 3, 4, 2)), **change})


METHODS = {
    "folded rows": ((16, 12, 13, 6), (5, 5, 6, 7), {"padding": "valid"}),
    "folded rows, strided and dilated": ((30, 9, 11, 2), (3, 3, 2, 5), {"stride": 2, "dilation": 2, "padding": 3}),
    "folded columns": ((2, 33, 67, 3), (3, 3, 3, 12), {}),
    "folded columns, strided": ((3, 61, 67, 1), (3, 4, 1, 16), {"stride": 2}),
    "channels as width": ((2, 9, 11, 3), (3, 2, 3, 20), {"stride": (1, 2), "padding": [(0, 2), (3, 1)]}),
    "side by side": ((9, 5, 21, 60), (3, 3, 60, 50), {}),
    "side by side, valid": ((9, 5, 23, 60), (3, 3, 60, 50), {"padding": "valid"}),
    "side by side, strided": ((11, 7, 47, 40), (3, 3, 40, 64), {"stride": 2, "padding": [(1, 0), (0, 2)]}),
    "side by side, gaps between windows": ((40, 4, 47, 64), (2, 2, 64, 64), {"stride": 3, "padding": 1}),
    "side by side, in chunks": ((23, 31, 33, 64), (3, 3, 64, 48), {"dilation": 2}),
    "product then shifts": ((3, 800, 20), (3, 20, 9), {"dilation": 4, "padding": "causal"}),
    "one long row": ((2, 70, 20), (7, 20, 70), {"stride": 2}),
    "map smaller than the kernel": ((3, 1, 2, 20), (3, 5, 20, 20), {"stride": 2}),
    "side by side, padded beyond the kernel": ((40, 4, 29, 64), (2, 2, 64, 64), {"stride": 3, "padding": [1, (4, 3)]}),
    "no window reaches a row": ((33, 2, 29, 10), (4, 4, 10, 4), {"stride": (3, 2), "padding": [(4, 0), (1, 0)]}),
    "a few positions": ((2, 3, 5, 20), (3, 3, 20, 40), {"padding": [(2, 0), (1, 1)]}),
    "patches for a strided gradient, in chunks": ((7, 45, 47, 64), (3, 3, 64, 64), {"stride": 2}),
    "shifted planes in 1-D": ((3, 50, 2), (5, 2, 20), {"stride": 2, "dilation": 2}),
    "shifted planes in 3-D": ((2, 5, 6, 7, 2), (2, 3, 4, 2, 17), {"stride": (2, 1, 3), "dilation": (1, 2, 1)}),
    "only padding": ((2, 1, 1, 3), (2, 2, 3, 4), {"dilation": 2, "padding": 1}),
}


@pytest.mark.parametrize("method", METHODS)
def test_each_method_gives_the_plain_values_and_keeps_a_nan_in_its_windows(method):
    x_shape, w_shape, options = METHODS[method]
    x, w, f = normal(*x_shape), normal(*w_shape), partial(layers.conv, **options)
    plain = partial(f, engine="plain")
    assert_close(f(x, w), plain(x, w))
    check_gradients(f, x, w, against=plain)
    check_gradients(lambda x: f(x, w), x, against=lambda x: plain(x, w))  # a fixed kernel can take another method
    for bad in (np.nan, np.inf):
        spoiled = jnp.asarray(x).at[(0, *(n // 2 for n in x_shape[1:]))].set(bad)
        np.testing.assert_array_equal(np.isfinite(f(spoiled, w)), np.isfinite(plain(spoiled, w)))


def test_a_nan_in_one_mapped_row_leaves_the_others_right():
    x_shape, w_shape, options = METHODS["folded rows"]
    x, f = normal(3, *x_shape), partial(layers.conv, w=normal(*w_shape), **options)
    x[1, 0, 0, 0, 0] = np.nan
    y, expected = jax.vmap(f)(x), jax.vmap(partial(f, engine="plain"))(x)
    np.testing.assert_array_equal(np.isnan(y), np.isnan(expected))
    assert_close(y[::2], expected[::2])


@pytest.mark.parametrize("method", ["folded rows", "folded columns", "side by side, in chunks"])
def test_guarded_and_chunked_methods_under_shard_map_and_second_derivatives(method):
    x_shape, w_shape, options = METHODS[method]
    x, w = normal(2 * x_shape[0], *x_shape[1:]), normal(*w_shape, scale=0.05)
    mesh = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    split = jax.shard_map(
        partial(layers.conv, **options), mesh=mesh, in_specs=(jax.P("batch"), jax.P()), out_specs=jax.P("batch")
    )

    def derivatives(f):
        gradient = jax.grad(lambda x, w: jnp.sin(f(x, w)).sum(), (0, 1))
        return jax.jit(lambda *args: jax.jvp(gradient, args, args))(x, w)

    assert_close(derivatives(split), derivatives(partial(layers.conv, **options, engine="plain")), tolerance=1e-4)
