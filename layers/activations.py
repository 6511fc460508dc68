"""Elementwise activations and softmax. Narrow floats are computed in float32, and NaN stays NaN."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from . import _inputs
from .kernels.affine import expand
from .kernels.scheduling import stored
from .kernels.versions import MAXIMUM_KEEPS_NAN


def relu(x: ArrayLike, negative_slope: float = 0.0, *, keep_output: bool = False) -> Array:
    """`x` where it is positive, `negative_slope · x` elsewhere. The gradient at 0 is the slope.

    With `keep_output` and no slope, the gradient is taken from the output, so `x` need not be kept. That saves
    memory between two dense layers or convolutions, where `Sequential` sets it.
    """
    if isinstance(negative_slope, int | float) and negative_slope == 0:  # a product would turn -inf into NaN
        return (_rectify_keeping_output if keep_output else _rectify)(_inputs.array(x))
    return _apply(_leaky, x, negative_slope)


def prelu(x: ArrayLike, slope: ArrayLike, *, engine: str = "auto") -> Array:
    """`relu` with a learned slope: a scalar, (1,), or (C,) for one a channel (He et al., 2015)."""
    x, slope = _inputs.floating("prelu", x), _inputs.array(slope)
    if slope.size != 1:
        _inputs.shaped("prelu", "slope", slope, x.shape[-1:])
    return _apply(_prelu_by(_inputs.engine("prelu", engine)), x, slope)


def relu6(x: ArrayLike) -> Array:
    """`x` clipped to 0 to 6."""
    return _apply(_relu6, x)


def elu(x: ArrayLike, alpha: float = 1.0) -> Array:
    """`x` where it is positive, `alpha · (exp(x) - 1)` elsewhere (Clevert et al., 2015)."""
    return _apply(jax.nn.elu, x, alpha)


def gelu(x: ArrayLike, approximate: bool = False) -> Array:
    """`x · Φ(x)`, exactly unless `approximate` asks for the tanh form (Hendrycks and Gimpel, 2016)."""
    return _apply(jax.nn.gelu if approximate else _exact_gelu, x)


def silu(x: ArrayLike) -> Array:
    """`x · sigmoid(x)`."""
    return _apply(jax.nn.silu, x)


def sigmoid(x: ArrayLike) -> Array:
    """`1 / (1 + exp(-x))`."""
    return _apply(jax.nn.sigmoid, x)


def tanh(x: ArrayLike) -> Array:
    """The hyperbolic tangent."""
    return _apply(jnp.tanh, x)


def softplus(x: ArrayLike) -> Array:
    """`log(1 + exp(x))`, without overflow."""
    return _apply(jax.nn.softplus, x)


def softmax(x: ArrayLike, axis: int = -1, mask: ArrayLike | None = None) -> Array:
    """`exp(x) / Σ exp(x)` along `axis`, over the entries where `mask`, shaped like `x`, is true.

    Masked entries get probability 0 and gradient 0, even if all are masked.
    """
    x = _inputs.array(x)
    mask = _inputs.optional("softmax", "mask", mask, x.shape)
    return _apply(_softmax_along(_inputs.axis("softmax", axis, x.ndim)), x, mask)


def _apply(f: Callable[..., Array], x: Any, *arguments: Any) -> Array:
    return _widened(f, _inputs.array(x), *arguments)


@functools.partial(jax.jit, static_argnums=0)
def _widened(f: Callable[..., Array], x: Array, *arguments: Any) -> Array:
    y = f(_inputs.widen(x), *arguments)
    return y.astype(x.dtype) if _inputs.is_float(x) else y


def _rectifier(keeps_output: bool = False, top: int | None = None) -> Callable[[Array], Array]:
    """Each form is one operation on one array, which XLA computes again where it is needed instead of storing it."""

    @jax.custom_jvp
    def rectify(x: Array) -> Array:
        reaches_library = _inputs.is_float(x) and x.dtype.itemsize > 1  # 8-bit floats may lack an infinity, too
        if top is None and (MAXIMUM_KEEPS_NAN or not reaches_library):
            return jnp.maximum(x, 0)
        return lax.clamp(np.zeros((), x.dtype), x, np.array(top or np.inf, x.dtype))

    @rectify.defjvp
    def rule(inputs: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
        y = stored(rectify(*inputs)) if keeps_output else rectify(*inputs)
        seen = y if keeps_output else inputs[0]
        return y, jnp.where(seen <= 0 if top is None else (seen <= 0) | (seen >= top), 0, *tangents)

    return jax.jit(rectify)


_rectify, _rectify_keeping_output, _relu6 = _rectifier(), _rectifier(keeps_output=True), _rectifier(top=6)


def _leaky(x: Array, slope: Array) -> Array:
    return jnp.where(x <= 0, slope * x, x)


@functools.cache
def _prelu_by(engine: str) -> Callable[[Array, Array], Array]:
    def prelu(x: Array, slope: Array) -> Array:
        return _leaky(x, expand(engine, x.shape, _inputs.leading(slope.astype(x.dtype).squeeze(), x.ndim)))

    return prelu


def _exact_gelu(x: Array) -> Array:
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


@functools.cache
def _softmax_along(axis: int) -> Callable[[Array, Array | None], Array]:
    def along(x: Array, mask: Array | None) -> Array:
        if mask is None:
            return jax.nn.softmax(x, axis)
        mask = mask.astype(bool)
        # A row with nothing to count gets zeros, so that no NaN is made that a gradient could pick up.
        fill = jnp.where(mask.any(axis, keepdims=True), -jnp.inf, 0).astype(x.dtype)
        return jnp.where(mask, jax.nn.softmax(jnp.where(mask, x, fill), axis), 0)

    return along
