"""Well-known image models, untrained. Their names are timm's, so `fnet.load_torch` takes its weights as they are."""

from jax import Array

from .core.module import Module
from .core.scope import Scope
from .layers import relu, relu6
from .modules.basic import Dense, Flatten
from .modules.composition import Sequential
from .modules.convolution import Conv
from .modules.normalization import BatchNorm
from .modules.pooling import GlobalAvgPool, MaxPool

__all__ = ["lenet", "mobilenet_v2", "resnet18", "resnet50"]


def lenet(classes: int = 10) -> Module:
    """LeNet-5 (LeCun et al., 1998) with ReLU and max pooling, for images of 28x28 or 32x32."""
    return Sequential(
        conv1=Conv(6, 5, padding=0),
        act1=relu,
        pool1=MaxPool(2),
        conv2=Conv(16, 5, padding=0),
        act2=relu,
        pool2=MaxPool(2),
        flatten=Flatten(),
        fc1=Dense(120),
        act3=relu,
        fc2=Dense(84),
        act4=relu,
        fc3=Dense(classes),
    )


class ResNetBlock(Module):
    """Convolutions of the given `(features, kernel)`, around a shortcut. The first 3x3 has the stride."""

    convolutions: tuple[tuple[int, int], ...]
    stride: int

    def forward(self, scope: Scope, x: Array) -> Array:
        y, strided = x, [kernel for _, kernel in self.convolutions].index(3) + 1
        for n, (features, kernel) in enumerate(self.convolutions, 1):
            conv = Conv(features, kernel, stride=self.stride if n == strided else 1, bias=False)
            y = scope(f"bn{n}", BatchNorm(), scope(f"conv{n}", conv, relu(y) if n > 1 else y))
        if self.stride > 1 or x.shape[-1] != features:
            x = scope("downsample", Sequential(Conv(features, 1, stride=self.stride, bias=False), BatchNorm()), x)
        return relu(x + y)


def _resnet(depths: tuple[int, ...], bottleneck: bool, classes: int) -> Module:
    stages = {}
    for stage, depth in enumerate(depths):
        width = 64 * 2**stage
        convolutions = ((width, 1), (width, 3), (4 * width, 1)) if bottleneck else ((width, 3), (width, 3))
        blocks = (ResNetBlock(convolutions, 2 if stage and not block else 1) for block in range(depth))
        stages[f"layer{stage + 1}"] = Sequential(*blocks)
    return Sequential(
        conv1=Conv(64, 7, stride=2, bias=False),
        bn1=BatchNorm(),
        act1=relu,
        maxpool=MaxPool(3, stride=2, padding=1),
        **stages,
        global_pool=GlobalAvgPool(),
        fc=Dense(classes),
    )


def resnet18(classes: int = 1000) -> Module:
    """ResNet-18 (He et al., 2016)."""
    return _resnet((2, 2, 2, 2), False, classes)


def resnet50(classes: int = 1000) -> Module:
    """ResNet-50 (He et al., 2016), with the stride on the 3x3 convolution."""
    return _resnet((3, 4, 6, 3), True, classes)


class InvertedResidual(Module):
    """Widens by `expansion`, filters each channel, and projects to `features`."""

    features: int
    expansion: int
    stride: int

    def forward(self, scope: Scope, x: Array) -> Array:
        wide = x.shape[-1] * self.expansion
        convolutions = {"conv_pw": Conv(wide, 1, bias=False)} if self.expansion > 1 else {}
        convolutions["conv_dw"] = Conv(wide, 3, stride=self.stride, groups=wide, bias=False)
        convolutions["conv_pwl" if self.expansion > 1 else "conv_pw"] = Conv(self.features, 1, bias=False)
        y = x
        for n, (name, conv) in enumerate(convolutions.items(), 1):
            y = scope(f"bn{n}", BatchNorm(), scope(name, conv, relu6(y) if n > 1 else y))
        return x + y if self.stride == 1 and x.shape == y.shape else y


MOBILENET_STAGES = (
    (16, 1, 1, 1),
    (24, 6, 2, 2),
    (32, 6, 3, 2),
    (64, 6, 4, 2),
    (96, 6, 3, 1),
    (160, 6, 3, 2),
    (320, 6, 1, 1),
)
"""Each stage's features, expansion, depth and stride."""


def mobilenet_v2(classes: int = 1000) -> Module:
    """MobileNetV2 (Sandler et al., 2018)."""
    stages = (
        Sequential(*(InvertedResidual(features, expansion, 1 if block else stride) for block in range(depth)))
        for features, expansion, depth, stride in MOBILENET_STAGES
    )
    return Sequential(
        conv_stem=Conv(32, 3, stride=2, bias=False),
        bn1=BatchNorm(),
        act1=relu6,
        blocks=Sequential(*stages),
        conv_head=Conv(1280, 1, bias=False),
        bn2=BatchNorm(),
        act2=relu6,
        global_pool=GlobalAvgPool(),
        classifier=Dense(classes),
    )
