"""Matrix products in the forms that reach XLA's fast CPU library. All accumulate in at least float32."""

import jax.numpy as jnp
from jax import Array, lax

from .._inputs import wide
from .kernel import Kernel
from .scheduling import barrier, when_needed


def product(a: Array, b: Array) -> Array:
    """`a @ b`, for a matrix `b`."""
    return jnp.dot(a, b, preferred_element_type=wide(a.dtype))


def product_nt(a: Array, b: Array) -> Array:
    """`a @ b.T`, for a matrix `b`."""
    return lax.dot_general(a, b, (((a.ndim - 1,), (1,)), ((), ())), preferred_element_type=wide(a.dtype))


def transposed(a: Array) -> Array:
    """`a.T` as a real copy. Without the barrier, XLA folds the transpose into a slower kind of product."""
    return barrier(a.T)


def product_tn(a: Array, b: Array, in_place: bool = False) -> Array:
    """`a.T @ b` over all leading axes: a weight's gradient.

    An operand that has yet to be computed is transposed on the way. Stored ones are best read `in_place`.
    """
    a, b = a.reshape(-1, a.shape[-1]), b.reshape(-1, b.shape[-1])
    if in_place and a.dtype == wide(a.dtype):
        a, b = barrier((a, b))
        return barrier(a.T @ b)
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
