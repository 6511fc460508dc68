"""Whole models, made only of combinators so that every peer can rebuild them."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import fnet
from fnet import BatchNorm, Conv, Dense, Flatten, GlobalAvgPool, MaxPool, Parallel, Residual, Sequential, demo
from fnet.layers import relu, relu6, tanh
from fnet.models import MOBILENET_STAGES

from .peers.jax_model import join_channels


class Entry(NamedTuple):
    """`shapes` are two sizes of input, then one that was not tuned on. With a `vocabulary`, inputs are ids."""

    name: str
    model: fnet.Module
    shapes: tuple[tuple[int, ...], ...]
    vocabulary: int = 0
    side: str = ""


def normed(features: int, kernel: int, activation: Any = relu, **options: Any) -> Sequential:
    return Sequential(Conv(features, kernel, bias=False, **options), BatchNorm(), *[activation] * bool(activation))


def resnet18() -> Iterator[Any]:
    yield from (normed(64, 7, stride=2), MaxPool(3, stride=2, padding=1))
    for width, stride in zip((64, 64, 128, 128, 256, 256, 512, 512), (1, 1, 2, 1, 2, 1, 2, 1)):
        body = Sequential(normed(width, 3, stride=stride), normed(width, 3, None))
        yield from (Residual(body, normed(width, 1, None, stride=2) if stride > 1 else None), relu)
    yield from (GlobalAvgPool(), Dense(10))


def resnet50() -> Iterator[Any]:
    yield from (normed(64, 7, stride=2), MaxPool(3, stride=2, padding=1))
    for width, depth in zip((64, 128, 256, 512), (3, 4, 6, 3)):
        for block in range(depth):
            stride = 1 if block or width == 64 else 2
            body = Sequential(normed(width, 1), normed(width, 3, stride=stride), normed(4 * width, 1, None))
            yield from (Residual(body, None if block else normed(4 * width, 1, None, stride=stride)), relu)
    yield from (GlobalAvgPool(), Dense(10))


def mobilenet_v2() -> Iterator[Any]:
    yield normed(channels := 32, 3, relu6, stride=2)
    for features, expansion, depth, stride in MOBILENET_STAGES:
        for block in range(depth):
            wide = channels * expansion
            depthwise = normed(wide, 3, relu6, groups=wide, stride=1 if block else stride)
            body = Sequential(*[normed(wide, 1, relu6)] * (expansion > 1), depthwise, normed(features, 1, None))
            yield Residual(body) if block else body
            channels = features
    yield from (normed(1280, 1, relu6), GlobalAvgPool(), Dense(10))


def u_net(width: int, depth: int) -> Sequential:
    if depth == 0:
        return Sequential(normed(width, 3), normed(width // 2, 3))
    deeper = Sequential(MaxPool(2), u_net(2 * width, depth - 1), fnet.Resize(factor=2))
    return Sequential(
        normed(width, 3), Parallel(Sequential(), deeper, merge=join_channels), normed(max(width // 2, 16), 3)
    )


SMALL_CNN = Sequential(
    Conv(32, 3), BatchNorm(), relu, MaxPool(2), Conv(64, 3), BatchNorm(), relu, MaxPool(2), Flatten(), Dense(10)
)
VGG = Sequential(
    *(Sequential(normed(width, 3), normed(width, 3), MaxPool(2)) for width in (32, 64, 128)), Flatten(), Dense(10)
)
DILATED = Sequential(
    Conv(64, 1),
    *(Residual(Sequential(Conv(64, 3, dilation=2**n, padding="causal"), relu, Conv(64, 1))) for n in range(6)),
    Conv(10, 1),
)
CHARACTERS = Sequential(
    *(layer for _, layer in demo.character_model(100).children if not isinstance(layer, fnet.Dropout))
)  # type: ignore[attr-defined]

ENTRIES = [
    Entry("small CNN", SMALL_CNN, ((64, 28, 28, 1), (256, 28, 28, 1), (48, 36, 36, 3))),
    Entry("demo LSTM", CHARACTERS, ((32, 64), (128, 64), (24, 90)), 100),
    Entry("LeNet", fnet.models.lenet(), ((32, 28, 28, 1), (256, 28, 28, 1), (100, 32, 32, 3))),
    Entry("VGG-like", VGG, ((16, 32, 32, 3), (64, 32, 32, 3), (24, 40, 40, 3))),
    Entry("ResNet-18", Sequential(*resnet18()), ((32, 32, 32, 3), (8, 224, 224, 3), (12, 96, 96, 3))),
    Entry("MobileNetV2", Sequential(*mobilenet_v2()), ((32, 32, 32, 3), (4, 224, 224, 3), (12, 96, 96, 3))),
    Entry("U-Net", Sequential(u_net(16, 3), Conv(10, 1)), ((4, 64, 64, 3), (8, 128, 128, 3), (6, 80, 96, 1))),
    Entry("dilated 1-D", DILATED, ((8, 256, 8), (16, 2048, 8), (12, 700, 3))),
    Entry(
        "word LSTM",
        Sequential(fnet.Embed(10_000, 650), fnet.LSTM(650, layers=2), Dense(10_000)),
        ((20, 35), (64, 35), (12, 50)),
        10_000,
    ),
    Entry(
        "padded BiGRU",
        Sequential(fnet.GRU(128, bidirectional=True), Dense(10)),
        ((16, 50, 64), (64, 200, 64), (40, 77, 30)),
        side="lengths",
    ),
    Entry(
        "policy",
        Sequential(Dense(64), tanh, fnet.LSTM(64), Dense(10)),
        ((8, 128, 16), (64, 128, 16), (20, 300, 9)),
        side="cont",
    ),
]
