"""Convolution and transposed convolution in 1 to 3 dimensions."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _inputs, _window
from ._window import Padding, Sizes, Window
from .kernels import convolution as tuned
from .kernels import winograd
from .kernels.affine import add_bias
from .kernels.kernel import Kernel
from .kernels.library import general
from .kernels.scheduling import on_cpu, recomputed, when_needed
from .kernels.taps import pad


class _Options(NamedTuple):
    """`window` slides over the side of spatial `sizes`: a convolution's input, a transposed one's output.

    A convolution without a bias is taken to stand `among_norms`, where its input is cheap to compute again.
    """

    window: Window
    groups: int
    sizes: tuple[int, ...]
    among_norms: bool


def conv(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = "same",
    dilation: Sizes = 1,
    groups: int = 1,
    engine: str = "auto",
) -> Array:
    """Cross-correlates `x` (N, *spatial, C) with `w` (*kernel, C / groups, O), and adds `b` (O,).

    `padding` is an int, an int or a `(low, high)` pair for each axis, `"valid"`, `"causal"`, `"same"` (PyTorch's
    rule: `dilation·(k - 1)` in all, the odd one high) or `"same_upper"` (XLA's and TensorFlow's rule).
    """
    x, groups = _checked_input("conv", x, groups)
    w = _inputs.shaped("conv", "w", w, (*["k"] * (x.ndim - 2), x.shape[-1] // groups, "O"))
    if w.shape[-1] % groups:
        raise ValueError(f"conv: {groups} groups do not divide the {w.shape[-1]} output channels")
    sizes = x.shape[1:-1]
    window = _window.resolve("conv", sizes, w.shape[:-2], stride, dilation, padding)
    _window.check_fits("conv", window, sizes)
    b = _inputs.optional("conv", "b", b, w.shape[-1:])
    return _run(x, w, b, _conv, _Options(window, groups, sizes, b is None), _inputs.engine("conv", engine))


def conv_transpose(
    x: ArrayLike,
    w: ArrayLike,
    b: ArrayLike | None = None,
    *,
    stride: Sizes = 1,
    padding: Padding = 0,
    output_padding: Sizes = 0,
    dilation: Sizes = 1,
    groups: int = 1,
    engine: str = "auto",
) -> Array:
    """The transpose of `conv` with the same `w` (*kernel, O / groups, C), for `x` (N, *spatial, C).

    Each axis has `(n - 1)·stride + dilation·(k - 1) + 1 - padding + output_padding` outputs, where `padding` is
    what is cut from both ends. Named paddings cut what `conv` would add to an input of `n·stride`, except
    `"causal"`, which cuts the high end, so that no output depends on a later input.
    """
    layer = "conv_transpose"
    x, groups = _checked_input(layer, x, groups)
    w = _inputs.shaped(layer, "w", w, (*["k"] * (x.ndim - 2), "O / groups", x.shape[-1]))
    window, sizes = _window.resolve_transposed(
        layer, x.shape[1:-1], w.shape[:-2], stride, dilation, padding, output_padding
    )
    b = _inputs.optional(layer, "b", b, (w.shape[-2] * groups,))
    return _run(x, w, b, _conv_transpose, _Options(window, groups, sizes, b is None), _inputs.engine(layer, engine))


def _checked_input(layer: str, x: Any, groups: int) -> tuple[Array, int]:
    x, groups = _inputs.floating(layer, x), _inputs.whole(layer, "groups", groups)
    _window.spatial_rank(layer, x.shape)
    if x.shape[-1] % groups:
        raise ValueError(f"{layer}: {groups} groups do not divide the {x.shape[-1]} input channels")
    return x, groups


@partial(jax.jit, static_argnums=(3, 4, 5))
def _run(x: Array, w: Array, b: Array | None, kernel: Kernel, options: _Options, engine: str) -> Array:
    if engine != "plain" and kernel is _conv and all(isinstance(size, int) and size for size in options.sizes):
        window, taps = options.window.trimmed(options.sizes)  # deep layers often have maps smaller than their kernel
        options, w = options._replace(window=window), w[taps]
    return add_bias(kernel(engine, options, x, w.astype(x.dtype)), b, engine).astype(x.dtype)


def _within_reach(padding: Any, window: Window) -> tuple[Any, Any]:
    """The part of each padding that is from 0 to `span - 1`, and the rest.

    More would make the convolution or its gradient crop, at which JAX 0.10 can read memory that it never wrote.
    """
    within = np.clip(padding, 0, np.subtract(window.span, 1)[:, None])
    return within.tolist(), (padding - within).tolist()


def _plain_conv(options: _Options, x: Array, w: Array) -> Array:
    window = options.window
    padding, rest = _within_reach(window.padding, window)
    return _inputs.widen(general(pad(x, rest), w, options.groups, window.stride, padding, None, window.dilation))


def _plain_transpose(options: _Options, x: Array, w: Array) -> Array:
    window, groups = options.window, options.groups
    flipped = jnp.flip(w, range(window.rank)).reshape(*w.shape[:-1], groups, -1)
    flipped = flipped.swapaxes(-1, -3).reshape(*window.size, x.shape[-1] // groups, -1)
    padding = [(span - 1 - low, span - 1 - high) for span, (low, high) in zip(window.span, window.padding)]
    padding, rest = _within_reach(padding, window)
    return _inputs.widen(
        pad(general(x, flipped, groups, (1,) * window.rank, padding, window.stride, window.dilation), rest)
    )


def _tuned_conv(options: _Options, x: Array, w: Array) -> Array:
    return tuned.correlate(x, w, options.window, options.groups)


def _tuned_transpose(options: _Options, x: Array, w: Array) -> Array:
    return tuned.input_gradient(x, w, options.window, options.groups, options.sizes)


def _conv_gradients(options: _Options, x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
    return _tuned_transpose(options, dy, w), tuned.weight_gradient(x, dy, options.window, options.groups)


def _transpose_gradients(options: _Options, x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
    return _tuned_conv(options, dy, w), tuned.weight_gradient(dy, x, options.window, options.groups)


def _learning_conv(options: _Options, x: Array, w: Array) -> Array:
    if options.groups == 1 and winograd.repays_forward(x, w, options.window):
        return when_needed(partial(winograd.correlate, window=options.window), _inputs.widen(x), _inputs.widen(w))
    return _tuned_conv(options, x, w)


def _learning_gradients(options: _Options, x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
    if options.groups == 1 and winograd.repays_gradients(x, w, options.window):
        return winograd.gradients(_inputs.widen(x), _inputs.widen(w), _inputs.widen(dy), options.window)
    return _conv_gradients(options, x, w, dy)


def _passes(plain: Callable[..., Array], fast: Callable[..., Array], gradients: Callable[..., Any]) -> tuple[Any, Any]:
    """A kernel's `forward` and `backward`. Only the CPU takes the tuned methods."""

    def forward(options: _Options, x: Array, w: Array) -> tuple[Array, None]:
        return on_cpu(partial(fast, options), partial(plain, options), x, w), None

    def backward(options: _Options, x: Array, w: Array, _: None, dy: Array) -> tuple[Array, Array]:
        def tuned_gradients(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
            dx, dw = gradients(options, x, w, dy.astype(x.dtype))
            return dx.astype(x.dtype), dw.astype(w.dtype)

        def elsewhere(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
            return jax.vjp(partial(plain, options), x, w)[1](dy)

        def on_time(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
            rows = math.prod(options.window.size[:-1])  # patches repeat the input for each row of the kernel
            return when_needed(tuned_gradients, recomputed(x, dy) if options.among_norms else x, w, dy, growth=rows)

        return on_cpu(on_time, elsewhere, x, w, dy)

    return forward, backward


_conv = Kernel(
    _plain_conv,
    *_passes(_plain_conv, _tuned_conv, _conv_gradients),
    learning=_passes(_plain_conv, _learning_conv, _learning_gradients),
)
_conv_transpose = Kernel(_plain_transpose, *_passes(_plain_transpose, _tuned_transpose, _transpose_gradients))
