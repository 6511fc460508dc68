from functools import partial

import jax
import numpy as np
import pytest

from fnet import layers
from fnet.testing import assert_close, check_gradients, shapes

from .. import reference
from ..support import engines, need_torch, normal, value_and_gradients


def random_case(seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 3

    def draw(low, high):
        return random.integers(low, high + 1, rank).tolist()

    size, dilation = draw(1, 4 if rank < 3 else 3), draw(1, 2)
    sizes = [d * (k - 1) + extra for k, d, extra in zip(size, dilation, draw(1, 7))]
    # Whole numbers, so that there are ties.
    x = np.round(normal(2, *sizes, 3))
    return x, size, {"stride": draw(1, 4), "dilation": dilation, "padding": list(zip(draw(0, 3), draw(0, 3)))}


@pytest.mark.parametrize("seed", range(18))
def test_random_configurations_against_numpy_and_the_plain_engine(seed):
    x, size, options = random_case(seed)
    x = x.astype(["float32", "float32", "bfloat16", "float16"][seed % 4])
    for name, more in (("max_pool", {}), ("avg_pool", {"count_padding": bool(seed % 2)})):
        f = partial(getattr(layers, name), window=size, **options, **more)
        assert_close(f(x), getattr(reference, name)(x, size, **options, **more))
        check_gradients(f, x, against=partial(f, engine="plain"))


@pytest.mark.parametrize("seed", range(100, 136))
def test_random_configurations_against_pytorch(seed):
    torch, name = need_torch(), "max_pool" if seed % 2 else "avg_pool"
    x, size, options = random_case(seed)
    options |= {
        "padding": [min(low, k // 2) for (low, _), k in zip(options["padding"], size)],
        "ceil_mode": seed % 8 < 6,
    }
    ours, theirs = dict(options), dict(options)
    if name == "avg_pool":
        del ours["dilation"], theirs["dilation"]
        ours["count_padding"] = theirs["count_include_pad"] = seed % 4 == 0
    y, dy, (dx,) = value_and_gradients(partial(getattr(layers, name), window=size, **ours), x)
    tensor = torch.tensor(x, requires_grad=True)
    expected = getattr(torch.nn.functional, f"{name}{len(size)}d")(tensor.movedim(-1, 1), size, **theirs).movedim(1, -1)
    expected.backward(torch.tensor(np.array(dy)))
    assert_close((y, dx), (expected.detach().numpy(), tensor.grad.numpy()))


@pytest.mark.parametrize(
    ("shape", "size", "stride"),
    [
        *((shape, 3, 2) for shape in (*shapes.SMALL[:3], *shapes.MEDIUM[3:5], shapes.LARGE[3])),
        ((2, 40, 37, 2), 31, 3),
        ((2, 1201, 3), 512, 50),
    ],
    ids=str,
)
def test_shape_sets_and_large_windows(shape, size, stride):
    x, rank = np.round(normal(*shape) * 2), len(shape) - 2
    for name in ("max_pool", "avg_pool"):
        f = partial(getattr(layers, name), window=size, stride=stride, padding=1)
        assert_close(f(x), getattr(reference, name)(x, [size] * rank, [stride] * rank, [1] * rank, [(1, 1)] * rank))
        check_gradients(f, x, against=partial(f, engine="plain"))


@engines
def test_cases_that_other_libraries_got_wrong(engine):
    pool = partial(layers.max_pool, engine=engine)
    assert pool(np.ones((1, 8, 8, 8)), [2, 2]).shape == (1, 4, 4, 8)
    x = normal(1, 8, 10, 1)
    assert_close(pool(x, 3, stride=4, ceil_mode=True), reference.max_pool(x, (3, 3), (4, 4), (1, 1), [(0, 0), (0, 1)]))
    assert pool(x, 3, stride=4, ceil_mode=True).shape == (1, 2, 3, 1)
    assert jax.grad(lambda x: pool(x, 2).sum())(np.ones((1, 2, 2, 1))).ravel().tolist() == [1, 0, 0, 0]


@engines
@pytest.mark.parametrize("window", [2, 60])
def test_integers_and_nan(engine, window):
    for dtype in (np.uint8, np.int16, np.int32):
        x = np.random.default_rng(0).integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (1, 120, 2), dtype)
        y = layers.max_pool(x, window, padding=1, engine=engine)
        assert y.dtype == dtype
        assert (y == reference.max_pool(x, [window], [window], [1], [(1, 1)])).all()
    for position in (0, 1):
        x = normal(1, 60, 1)
        x[0, position] = np.nan
        assert np.isnan(layers.max_pool(x, window, engine=engine)[0, 0, 0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"window": 6}, "larger than the input"),
        ({"window": 2, "stride": 0}, "stride is 0"),
        ({"window": (1, 2, 2, 1)}, "2 spatial axes"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        layers.max_pool(np.ones((1, 5, 5, 1)), **options)


def test_a_large_max_pool_keeps_a_nan_at_any_tap():
    x = normal(4, 32, 32, 64)
    x[0, 0, 0, 0] = x[0, 0, 1, 1] = x[0, 1, 0, 2] = x[0, 1, 1, 3] = np.nan
    expected = np.maximum(x, 0).reshape(4, 16, 2, 16, 2, 64).max((2, 4))
    np.testing.assert_array_equal(jax.jit(lambda x: layers.max_pool(layers.relu(x), 2))(x), expected)
