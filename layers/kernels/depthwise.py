"""Depthwise convolution as shifted multiply-adds. Kernels are (*size, C)."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from .._inputs import leading
from .._window import Window
from .chunks import over_chunks
from .sharding import zeros
from .taps import MAX_TAPS, Phases, add_up, gathered, of_padded, pad, sliced, spread

Body = Callable[[Window, tuple[Any, ...], Array], Array]


def _over_blocks(body: Body, state: Array, window: Window, first: tuple[Any, ...], axis: int = 0) -> Array:
    """Folds `body(block, index of its first tap, state)` over blocks of at most `MAX_TAPS` taps."""
    if window.taps <= MAX_TAPS:
        return body(window, first, state)

    def chunk(start: Any, size: int, state: Array) -> Array:
        block = window._replace(size=(*window.size[:axis], size, *window.size[axis + 1 :]))
        return _over_blocks(body, state, block, (*first[:axis], start, *first[axis + 1 :]), axis + 1)

    # A chunk can be half as large again as its target.
    return over_chunks(chunk, state, window.size[axis], MAX_TAPS * 2 // 3 * window.size[axis] // window.taps)


def correlate(x: Array, w: Array, window: Window) -> Array:
    def weigh(seen: list[Array], weights: Array) -> Array:
        weights = weights.reshape(len(seen), -1)
        return add_up([tap * leading(weights[index], x.ndim) for index, tap in enumerate(seen)])

    if window.taps <= MAX_TAPS:
        return weigh(gathered(x, window), w)
    padded, output = pad(x, window.padding), window.output(x.shape[1:-1])

    def add_block(block: Window, first: tuple[Any, ...], y: Array) -> Array:
        weights = lax.dynamic_slice(w, (*first, 0), (*block.size, w.shape[-1]))
        return y + weigh(of_padded(padded, block, output, first), weights)

    return _over_blocks(add_block, zeros((len(x), *output, x.shape[-1]), x.dtype, x), window, (0,) * window.rank)


def strided_input_gradient(dy: Array, w: Array, window: Window, sizes: Sequence[int]) -> Array:
    """For kernels of up to `MAX_TAPS` taps."""
    weights = jnp.concatenate([w.reshape(window.taps, -1), jnp.zeros_like(w, shape=(1, w.shape[-1]))])
    return spread(lambda tap, dy: dy * weights[tap[..., 0]], Phases.of(window, sizes), dy)


def weight_gradient(x: Array, dy: Array, window: Window) -> Array:
    def sums(seen: list[Array], size: tuple[int, ...]) -> Array:
        # One reduction with many results reads its inputs once, and stores no product.
        products, start = tuple(tap * dy for tap in seen), (np.zeros((), x.dtype),) * len(seen)
        by_row = lax.reduce(products, start, lambda a, b: tuple(map(lax.add, a, b)), range(1, x.ndim - 1))
        return jnp.stack(by_row).sum(1).reshape(*size, -1)

    if window.taps <= MAX_TAPS:
        return sums(sliced(x, window), window.size)
    padded = pad(x, window.padding)

    def fill_block(block: Window, first: tuple[Any, ...], dw: Array) -> Array:
        piece = sums(of_padded(padded, block, dy.shape[1:-1], first), block.size)
        return lax.dynamic_update_slice(dw, piece, (*first, 0))

    return _over_blocks(fill_block, zeros((*window.size, x.shape[-1]), x.dtype, x), window, (0,) * window.rank)
