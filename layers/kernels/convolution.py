"""The rule that picks a CPU method for a convolution and for each of its gradients.

| Convolution | Forward | Weight gradient |
|---|---|---|
| depthwise | shifted multiply-adds | one reduction over shifted products |
| one tap | a matrix product | a matrix product |
| grouped, or a few positions | patches | patches |
| narrow | folded columns | folded columns, or XLA's convolution |
| small 1-D | a product, then shifted sums | XLA's convolution |
| other 1-D | XLA's convolution | XLA's convolution |
| under 8 input channels | XLA's convolution | shifted planes |
| other | XLA's convolution | patches |

The input's gradient is a forward convolution of stride 1, so it follows the first column, unless patches repay.
While a kernel is being trained, `winograd` comes before all of these.
"""

import math
from collections.abc import Sequence
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from .._inputs import widen
from .._window import Window
from . import depthwise, folding, library, patches
from .library import FEW_CHANNELS, SHORT_ROW, THIN, TILE_FEATURES
from .matmul import product, product_nt, product_tn
from .scheduling import if_sound
from .taps import MAX_GATHERS, MAX_TAPS, Phases, add_up, placed, sliced
from .versions import SHARES_BATCH


def _is_depthwise(channels: int, features: int, groups: int) -> bool:
    return channels == features == groups


def _is_small(x: Array, w: Array) -> bool:
    """Whether XLA would leave the outputs to one thread, and a product with all taps would be shared and cached."""
    on_one_thread = x.shape[-1] > FEW_CHANNELS and w.shape[-1] <= TILE_FEATURES and not SHARES_BATCH
    return on_one_thread and 2**17 <= x.size * len(w) <= 2**22


def _is_mostly_kernel(x: Array, w: Array, window: Window) -> bool:
    """Whether the patches are smaller than the kernel, which XLA would read again for each short row."""
    output = window.output(x.shape[1:-1])
    return output[-1] < SHORT_ROW and 1 < len(x) * math.prod(output) <= w.shape[-1]


def _repays_patches(dy: Array, window: Window) -> bool:
    """For an input's gradient: whether a convolution would have to rearrange a large kernel, or multiply zeros."""
    features, is_ragged = dy.shape[-1], any(size % stride for size, stride in zip(window.size, window.stride))
    return dy.size <= 2 * features**2 or (is_ragged and features >= TILE_FEATURES and window.taps <= 9)


def _suits_xla(x: Array, dy: Array, window: Window) -> bool:
    """For a weight's gradient: whether moving patches would cost more than it saves."""
    return max(x.shape[-1], dy.shape[-1]) <= FEW_CHANNELS or window.stride == (1,)


def correlate(x: Array, w: Array, window: Window, groups: int) -> Array:
    """The forward pass, in at least float32."""
    if _is_depthwise(x.shape[-1], w.shape[-1], groups):
        return depthwise.correlate(widen(x), widen(w)[..., 0, :], window)
    if groups > 1 or (window.taps > 1 and _is_mostly_kernel(x, w, window)):
        return patches.correlate(x, w, window, groups)
    if window.taps == 1:
        (seen,) = sliced(x, window)
        return product(seen, w.reshape(w.shape[-2:]))
    if window.stride == (1,) and window.taps <= 5 and _is_small(x, w):
        return _product_then_shifts(x, w, window)
    x, w = widen(x), widen(w)
    direct, columns = partial(library.correlate, x, w, window), folding.columns_at_once(x.shape, w.shape[-1], window)
    if columns == 1:
        return direct()
    return if_sound(jnp.isfinite(x.sum()), partial(folding.correlate, x, w, window, columns), direct)


def _product_then_shifts(x: Array, w: Array, window: Window) -> Array:
    """All taps in one wide product, which threads share even when it is small."""
    taps = lax.optimization_barrier(w.swapaxes(0, 1).reshape(x.shape[-1], -1))
    terms = jnp.split(lax.optimization_barrier(product(x, taps)), window.taps, -1)
    return add_up([sliced(term, window)[tap] for tap, term in enumerate(terms)])


def input_gradient(dy: Array, w: Array, window: Window, groups: int, sizes: Sequence[int]) -> Array:
    """The gradient for an input of spatial `sizes`, which is also the transposed convolution."""
    rank, output, (*_, per_group, features) = window.rank, dy.shape[1:-1], w.shape
    if math.prod(window.stride) > 1 and window.taps <= MAX_TAPS and _is_depthwise(per_group * groups, features, groups):
        return depthwise.strided_input_gradient(widen(dy), widen(w)[..., 0, :], window, sizes)
    if window.taps == 1 and math.prod(window.stride) > 1:
        return placed(input_gradient(dy, w, window.only([]), groups, output), window, (0,) * rank, sizes)
    if groups == 1 and window.taps == 1:
        return placed(product_nt(dy, w.reshape(w.shape[-2:])), window, (0,) * rank, sizes)
    if groups == 1 and window.taps <= MAX_GATHERS and _repays_patches(dy, window):
        return patches.input_gradient(dy, w, window, sizes)
    # (taps, features of a group, groups, channels of a group)
    swapped = w.reshape(window.taps, per_group, groups, -1).transpose(0, 3, 2, 1)
    if math.prod(window.stride) == 1:
        flipped = swapped[::-1].reshape(*window.size, -1, groups * per_group)
        return correlate(dy, lax.optimization_barrier(flipped), window.transposed(sizes), groups)
    # Each stride phase of the input becomes channels of its own, so no inserted zero is multiplied.
    transposed, table, _ = phases = Phases.of(window, sizes)
    kernel = jnp.concatenate([swapped, jnp.zeros_like(swapped[:1])])[table.reshape(transposed.taps, -1)]
    kernel = kernel.transpose(0, 2, 3, 1, 4).reshape(*transposed.size, features // groups, -1)
    dx = correlate(dy, lax.optimization_barrier(kernel), transposed, groups)
    dx = dx.reshape(*dx.shape[:-1], groups, *window.stride, per_group)
    interleaved = [index for axis in range(1, rank + 1) for index in (axis, rank + 1 + axis)]
    dx = dx.transpose(0, *interleaved, rank + 1, dx.ndim - 1)
    return phases.merge(dx.reshape(*dx.shape[:-2], -1))


def weight_gradient(x: Array, dy: Array, window: Window, groups: int) -> Array:
    channels, features = x.shape[-1], dy.shape[-1]
    if _is_depthwise(channels, features, groups):
        return depthwise.weight_gradient(widen(x), widen(dy), window)[..., None, :]
    if groups == 1 and window.taps == 1:
        return product_tn(sliced(x, window)[0], dy, in_place=True).reshape(*window.size, channels, features)
    if groups == 1 and 1 < folding.columns_at_once(x.shape, features, window) == dy.shape[-2]:
        return folding.weight_gradient(widen(x), widen(dy), window)
    if groups == 1 and channels < THIN and features >= FEW_CHANNELS and window.taps <= MAX_TAPS:
        return patches.thin_weight_gradient(x, dy, window)
    if groups > 1 or window.rank == 3 or not _suits_xla(x, dy, window):
        return patches.weight_gradient(x, dy, window, groups)
    return library.weight_gradient(widen(x), widen(dy), window)
