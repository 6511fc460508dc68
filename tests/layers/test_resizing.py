import itertools
from functools import partial

import numpy as np
import pytest

from fnet import layers
from fnet.testing import assert_close, check_gradients, shapes

from .. import reference
from ..support import need_torch, normal, value_and_gradients

MODES = [
    {"method": method, "sampling": sampling, "antialias": antialias, "border": border}
    for method, sampling, antialias, border in itertools.product(
        ["nearest", "linear", "cubic", "area"],
        ["center", "corners", "top_left"],
        [False, True],
        ["replicate", "constant"],
    )
    if method in ("linear", "cubic") or (not antialias and border == "replicate")
]


@pytest.mark.parametrize("seed", range(len(MODES)))
def test_every_mode_against_numpy_and_the_plain_engine(seed):
    random, rank = np.random.default_rng(seed), 1 + seed % 3
    x, size = (
        normal(2, *random.integers(1, 40 // rank, rank), 2 + seed % 2 * 7),
        random.integers(1, 40 // rank, rank).tolist(),
    )
    f = partial(layers.resize, size=size, **MODES[seed], fill=0.5)
    assert_close(f(x), reference.resize(x, size, **MODES[seed], fill=0.5))
    check_gradients(f, x, against=partial(f, engine="plain"))


@pytest.mark.parametrize("target", [{"size": (7, 23)}, {"size": (30, 4)}, {"factor": (1.5, 0.75)}], ids=str)
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"method": "nearest"}, {"mode": "nearest-exact"}),
        ({"method": "nearest", "sampling": "top_left"}, {"mode": "nearest"}),
        ({"method": "area"}, {"mode": "area"}),
        ({}, {"mode": "bilinear"}),
        ({"sampling": "corners"}, {"mode": "bilinear", "align_corners": True}),
        ({"antialias": True}, {"mode": "bilinear", "antialias": True}),
        ({"method": "cubic"}, {"mode": "bicubic"}),
        ({"method": "cubic", "sampling": "corners"}, {"mode": "bicubic", "align_corners": True}),
        ({"method": "cubic", "antialias": True}, {"mode": "bicubic", "antialias": True}),
    ],
    ids=str,
)
def test_against_pytorch(ours, theirs, target):
    torch, x = need_torch(), normal(2, 13, 11, 3)
    y, dy, (dx,) = value_and_gradients(partial(layers.resize, **target, **ours), x)
    tensor = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    expected = torch.nn.functional.interpolate(
        tensor.movedim(-1, 1), target.get("size"), target.get("factor"), **theirs
    ).movedim(1, -1)
    expected.backward(torch.tensor(np.array(dy)).double())
    assert_close((y, dx), (expected.detach().numpy(), tensor.grad.numpy()))


@pytest.mark.parametrize("shape", [*shapes.SMALL[1::2], *shapes.MEDIUM[::2], *shapes.LARGE[:2]], ids=str)
def test_shape_sets(shape):
    x, size = normal(*shape), (shape[1] * 3 // 2, shape[2] // 3)
    assert_close(layers.resize(x, size), reference.resize(x, size, "linear", "center"))
    assert_close(layers.resize(x, size, method="nearest"), reference.resize(x, size, "nearest", "center"), tolerance=0)


@pytest.mark.parametrize(("n", "m"), [(1, 50), (300, 1), (300, 7), (300, 4), (3, 200)])
def test_extreme_ratios(n, m):
    x = normal(2, n, 2)
    for method in ("area", "cubic"):
        f = partial(layers.resize, size=m, method=method, antialias=True)
        assert_close(f(x), reference.resize(x, [m], method, "center", True))
        check_gradients(f, x, against=partial(f, engine="plain"))


def test_aligned_corners():
    y = layers.resize((np.arange(10) / 9).reshape(1, 2, 5, 1), (4, 10), sampling="corners")
    i, j = np.indices((4, 10))
    assert_close(y[0, ..., 0], (5 * i / 3 + 4 * j / 9) / 9)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_integers_are_rounded_and_clamped(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).choice([limits.min, limits.max, 7], (1, 9, 9, 2)).astype(dtype)
    y, exact = layers.resize(x, (20, 13), method="cubic"), reference.resize(x, (20, 13), "cubic", "center")
    assert y.dtype == dtype
    assert exact.max() > limits.max
    assert np.abs(y - np.clip(exact, limits.min, limits.max)).max() <= 0.51


def test_nearest_keeps_large_labels_exact():
    x = np.array([2**31 - 1, 2**24 + 1], np.int32).reshape(1, 2, 1)
    assert layers.resize(x, 4, method="nearest").ravel().tolist() == x.repeat(2).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"size": (4, 4, 3)}, "2 spatial axes"),
        ({"size": 0}, "size is 0"),
        ({}, "exactly one"),
        ({"factor": 0.01}, "leaves nothing"),
        ({"size": 4, "method": "bilinear"}, "'linear'"),
        ({"size": 4, "method": "nearest", "antialias": True}, "antialias"),
    ],
)
def test_errors_name_the_cause(options, message):
    with pytest.raises(ValueError, match=message):
        layers.resize(np.ones((1, 5, 5, 1)), **options)
