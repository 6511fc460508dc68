"""Matrix products in the forms that reach XLA's fast CPU library. All accumulate in at least float32."""

import math
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from .._inputs import leading, wide
from .affine import sum_to
from .kernel import Kernel
from .scheduling import LARGE, barrier, on_cpu, when_needed
from .versions import TAKES_TRANSPOSED


def product(a: Array, b: Array) -> Array:
    """`a @ b`, for a matrix `b`."""
    return jnp.dot(a, b, preferred_element_type=wide(a.dtype))


def product_nt(a: Array, b: Array) -> Array:
    """`a @ b.T`, for a matrix `b`."""
    return lax.dot_general(a, b, (((a.ndim - 1,), (1,)), ((), ())), preferred_element_type=wide(a.dtype))


def transposed(a: Array) -> Array:
    """`a.T` as a real copy. Without the barrier, XLA folds the transpose into a slower kind of product."""
    return barrier(a.T)


def _pieces(rows: int, results: int) -> int:
    """Into how many equal pieces to cut a sum over `rows`, so that each is long and their results stay small."""
    most = min(rows // 256, 2**17 // results, 32) if TAKES_TRANSPOSED else 1
    return next((pieces for pieces in range(most, 1, -1) if rows % pieces == 0), 1)


def product_tn(a: Array, b: Array, in_place: bool = False) -> Array:
    """`a.T @ b` over all leading axes: a weight's gradient.

    An operand that has yet to be computed is transposed on the way. Stored ones are best read `in_place`.
    """
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    if in_place and a.dtype == wide(a.dtype):
        a, b = barrier((a, b))
        if (pieces := _pieces(len(a), a.shape[1] * b.shape[1])) == 1:
            return barrier(a.T @ b)
        return barrier(a.reshape(pieces, -1, a.shape[1]).mT @ b.reshape(pieces, -1, b.shape[1])).sum(0)
    rows, left, right = *a.shape, b.shape[1]
    if (rows + left) * right < rows * left:  # the other way round moves fewer elements
        return barrier(product(transposed(b), a)).T
    return product(transposed(a), b)


def _gradients(x: Array, w: Array, dy: Array) -> tuple[Array, Array]:
    return product_nt(dy, w), product_tn(x, dy, in_place=True)


matmul = Kernel(
    lambda _, x, w: product(x, w),
    lambda _, x, w: (product(x, w), None),
    lambda _, x, w, residuals, dy: when_needed(_gradients, x, w, dy.astype(x.dtype)),
)


def repays_joining(x: Array, w: Array) -> bool:
    """Whether the output, such as logits, is so large that XLA should not store it both with and without a bias."""
    if x.dtype != wide(x.dtype) or not all(isinstance(size, int) for size in (*x.shape, *w.shape)):
        return False
    return math.prod(x.shape[:-1]) * w.shape[1] > max(2 * (x.size + w.size), 16 * LARGE)


def _plus_bias(_: None, x: Array, weights: tuple[Array, Array]) -> Array:
    return product(x, weights[0]) + leading(weights[1], x.ndim)


def _joined(_: None, x: Array, weights: tuple[Array, Array]) -> tuple[Array, None]:
    def as_last_row(x: Array, weights: tuple[Array, Array]) -> Array:
        return product(jnp.concatenate([x, jnp.ones_like(x[..., :1])], -1), jnp.vstack(weights))

    return on_cpu(as_last_row, partial(_plus_bias, None), x, weights), None


def _joined_backward(_: None, x: Array, weights: tuple[Array, Array], residuals: None, dy: Array) -> tuple[Array, Any]:
    dx, dw = when_needed(_gradients, x, weights[0], dy)
    return dx, (dw, sum_to(dy, leading(weights[1], dy.ndim).shape).ravel())


matmul_plus_bias = Kernel(_plus_bias, _joined, _joined_backward)
