"""Convolution, pooling, resizing and normalisation against stock JAX, as Flax calls it, and PyTorch."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial
from typing import Any

import jax

import fnet
from fnet import AvgPool, Conv, ConvTranspose, MaxPool, Resize

from . import harness, single
from .harness import Case, Program
from .peers import with_flax

NORM = fnet.Sequential(fnet.BatchNorm(), fnet.layers.relu)

# Each kind of layer with a large input, a small one, and one that was not tuned on.
KINDS: list[tuple[str, fnet.Module, *tuple[tuple[int, ...], ...]]] = [
    ("max pool 2/2", MaxPool(2), (32, 56, 56, 64), (8, 14, 14, 32), (11, 45, 37, 24)),
    ("max pool 3/2", MaxPool(3, stride=2, padding=1), (32, 56, 56, 64), (8, 14, 14, 32), (11, 45, 37, 24)),
    ("average pool 3/1", AvgPool(3, stride=1, padding=1), (32, 28, 28, 64), (8, 14, 14, 32), (11, 45, 37, 24)),
    ("batch norm, ReLU", NORM, (32, 56, 56, 64), (16, 14, 14, 64), (11, 45, 37, 24)),
    ("bilinear to 224", Resize(224), (8, 512, 512, 3), (1, 300, 300, 3), (3, 375, 500, 3)),
    ("bilinear to 1440", Resize(1440), (1, 1080, 1080, 3), (1, 360, 360, 1), (1, 720, 1280, 3)),
    ("1x1 to 64", Conv(64, 1), (32, 16, 16, 256), (8, 8, 8, 32), (11, 19, 23, 144)),
    ("depthwise 3x3", Conv(96, 3, groups=96), (16, 56, 56, 96), (4, 14, 14, 96), (11, 19, 23, 96)),
    ("3x3 in 32 groups", Conv(128, 3, groups=32), (16, 28, 28, 128), (2, 8, 8, 128), (5, 19, 23, 256)),
    ("7x7/2 to 64", Conv(64, 7, stride=2), (8, 224, 224, 3), (4, 32, 32, 3), (5, 97, 131, 1)),
    ("3x3 to 128", Conv(128, 3), (32, 16, 16, 128), (8, 8, 8, 32), (11, 19, 23, 80)),
    ("1-D 5 to 64", Conv(64, 5), (16, 1024, 64), (8, 128, 8), (11, 701, 40)),
    ("3-D 3 to 32", Conv(32, 3), (2, 16, 32, 32, 32), (2, 8, 8, 8, 4), (3, 9, 19, 23, 12)),
    ("3x3 dilated to 64", Conv(64, 3, dilation=2), (8, 32, 32, 64), (4, 16, 16, 16), (11, 19, 23, 48)),
    (
        "transposed 4x4/2 to 64",
        ConvTranspose(64, 4, stride=2, padding=1),
        (16, 16, 16, 128),
        (4, 8, 8, 32),
        (5, 19, 23, 48),
    ),
    ("3x3 to 64 in a scan", Conv(64, 3), (8, 16, 16, 64), (2, 8, 8, 64), (3, 11, 13, 64)),
]


def scanned(model: fnet.Module, shape: tuple[int, ...], backward: bool) -> Iterator[Program]:
    x = harness.normal(*shape)
    params, _ = model.init(jax.random.key(0), x)
    flax = with_flax.build(model, params)

    def twice(f: Any) -> Any:
        return lambda weights, x: jax.lax.scan(lambda x, _: (f(weights, x)[0], None), x, length=2)[0]

    yield from harness.layer_programs("fnet", twice(lambda p, x: model.apply(p, {}, x)), params, x, backward)
    yield from harness.layer_programs(
        "flax", twice(lambda p, x: flax.apply(p, None, x, True, {})), flax.weights, x, backward
    )
    if harness.HAS_TORCH:
        from .peers import with_torch

        conv, own_x = with_torch.build(model, params, 2, {}), with_torch.layout(model, with_torch.tensor(x))
        ours = partial(with_torch.layout, model, back=True)
        yield harness.torch_layer_program(lambda x: conv(conv(x)), list(conv.parameters()), own_x, backward, ours)


def cases(options: Namespace) -> Iterator[Case]:
    for name, model, *shapes in KINDS:
        for shape in shapes[2:] if options.fresh else shapes[:2]:
            programs: Any = scanned if "scan" in name else partial(single.programs, peers=["flax"])
            yield Case(
                f"{name}, {'x'.join(map(str, shape))}", partial(programs, model, shape, backward=not options.forward)
            )
