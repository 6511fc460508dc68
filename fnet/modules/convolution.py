"""Convolution modules. Their parameters are `w` and `b`, as the functions take them."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sealing import over_steps
from ..layers import _inputs, _window
from ..layers._window import Padding, Sizes, Window
from ..sequences.steps import Steps
from . import _time
from ._defaults import weight_and_bias


class _Convolution(Module):
    features: int
    kernel: Sizes
    _: KW_ONLY
    stride: Sizes = 1
    dilation: Sizes = 1
    groups: int = 1
    bias: bool = True
    w_init: Initializer | None = None
    b_init: Initializer | None = None
    engine: str = "auto"

    def _kernel(self, x: Array) -> tuple[int, ...]:
        name = type(self).__name__
        channels = _inputs.channels(name, x), _inputs.whole(name, "features", self.features)
        if any(count % _inputs.whole(name, "groups", self.groups) for count in channels):
            raise ValueError(f"{name}: {self.groups} groups do not divide the input and output channels, {channels}")
        return _window.per_axis(name, "kernel", self.kernel, _window.spatial_rank(name, x.shape))


class Conv(_Convolution):
    """`layers.conv`, in as many dimensions as its input has. With `padding="causal"` it can stream."""

    _: KW_ONLY
    padding: Padding = "same"

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        kernel = self._kernel(x)
        w, b = weight_and_bias(scope, self, (*kernel, x.shape[-1] // self.groups, self.features))
        window = _window.resolve("Conv", x.shape[1:-1], kernel, self.stride, self.dilation, self.padding)
        _window.check_fits("Conv", window, x.shape[1:-1])

        def convolve(x: Array, window: Window) -> Array:
            return layers.conv(x, w, b, **window.options(), groups=self.groups, engine=self.engine)

        return _time.slide(scope, x, _time.Sliding("Conv", window, upper=self.padding == "same_upper"), convolve)


class ConvTranspose(_Convolution):
    """`layers.conv_transpose`."""

    _: KW_ONLY
    padding: Padding = 0
    output_padding: Sizes = 0

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        kernel = self._kernel(x)
        w, b = weight_and_bias(scope, self, (*kernel, self.features // self.groups, x.shape[-1]))
        steps = _time.refuse("ConvTranspose", scope, x, "the outputs of neighbouring steps overlap")
        y = layers.conv_transpose(
            x,
            w,
            b,
            stride=self.stride,
            padding=self.padding,
            output_padding=self.output_padding,
            dilation=self.dilation,
            groups=self.groups,
            engine=self.engine,
        )
        if steps.lengths is None:
            return y
        stride = _window.per_axis("ConvTranspose", "stride", self.stride, len(kernel))[0]
        lengths = jnp.maximum(y.shape[1] - (x.shape[1] - steps.lengths) * stride, 0)
        return scope.pass_on(y, Steps(jnp.where(steps.lengths > 0, lengths, 0)))
