"""Dense layers, matrix products and embeddings."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _inputs
from .kernels.affine import add_bias, expand
from .kernels.lookup import lookup
from .kernels.matmul import matmul, matmul_plus_bias, repays_joining


def dense(x: ArrayLike, w: ArrayLike, b: ArrayLike | None = None, *, engine: str = "auto") -> Array:
    """`x @ w + b`, for `x` (..., in), `w` (in, out) and `b` (out,)."""
    engine = _inputs.engine("dense", engine)
    x = _inputs.floating("dense", x)
    if x.ndim == 0:
        raise ValueError("dense: x is a scalar, but needs shape (..., in)")
    w = _inputs.shaped("dense", "w", w, (x.shape[-1], "out"))
    return _dense(x, w, _inputs.optional("dense", "b", b, w.shape[1:]), engine)


@partial(jax.jit, static_argnums=3)
def _dense(x: Array, w: Array, b: Array | None, engine: str) -> Array:
    if x.ndim == 1:
        return _dense(x[None], w, b, engine)[0]
    if b is not None and repays_joining(x, w):
        return matmul_plus_bias(engine, None, x, (w.astype(x.dtype), b.astype(x.dtype)))
    return add_bias(matmul(engine, None, x, w.astype(x.dtype)), b, engine).astype(x.dtype)


def gemm(
    a: ArrayLike,
    b: ArrayLike,
    c: ArrayLike | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transpose_a: bool = False,
    transpose_b: bool = False,
    engine: str = "auto",
) -> Array:
    """`alpha · a @ b + beta · c` on the last two axes, in the dtype of `a`. The other axes, and `c`, broadcast."""
    engine = _inputs.engine("gemm", engine)
    a, b = _inputs.floating("gemm", a, "a"), _inputs.array(b)
    got = f"a has shape {a.shape} and b {b.shape}"
    if min(a.ndim, b.ndim) < 2:
        raise ValueError(f"gemm: {got}, but each needs at least two axes")
    rows, inner = a.shape[-2:][:: -1 if transpose_a else 1]
    other, columns = b.shape[-2:][:: -1 if transpose_b else 1]
    if inner != other:
        raise ValueError(f"gemm: {got}, so the inner sizes {inner} and {other} differ")
    if any(1 != left != right != 1 for left, right in zip(a.shape[-3::-1], b.shape[-3::-1])):
        raise ValueError(f"gemm: {got}, whose leading axes do not broadcast")
    if c is not None:
        c = _inputs.array(c)
        _inputs.check_broadcasts(
            "gemm", "c", c.shape, (*jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2]), rows, columns)
        )
    return _gemm(a, b, c, alpha, beta, bool(transpose_a), bool(transpose_b), engine)


@partial(jax.jit, static_argnums=(5, 6, 7))
def _gemm(a: Array, b: Array, c: Array | None, alpha: Any, beta: Any, flip_a: bool, flip_b: bool, engine: str) -> Array:
    a, b = a.mT if flip_a else a, (b.mT if flip_b else b).astype(a.dtype)
    wide, rank = _inputs.wide(a.dtype), max(a.ndim, b.ndim)
    if b.ndim == 2:
        y = matmul(engine, None, a, b)
    else:
        y = jnp.matmul(_inputs.leading(a, rank), _inputs.leading(b, rank), preferred_element_type=wide)
    y *= jnp.asarray(alpha, wide)
    if c is not None:
        y += expand(engine, y.shape, _inputs.leading(c.astype(wide) * jnp.asarray(beta, wide), rank))
    return y.astype(a.dtype)


def embed(ids: ArrayLike, table: ArrayLike, *, engine: str = "auto") -> Array:
    """The rows of `table` (vocabulary, features) that the integers `ids` name.

    An id out of range raises, or gives NaN under `jit`.
    """
    table = _inputs.shaped("embed", "table", _inputs.floating("embed", table, "table"), ("vocabulary", "features"))
    ids = _inputs.indices("embed", "id", ids, len(table), f"the table has {len(table)} rows")
    return _embed(ids, table, _inputs.engine("embed", engine))


@partial(jax.jit, static_argnums=2)
def _embed(ids: Array, table: Array, engine: str) -> Array:
    rows = lookup(engine, None, ids, _inputs.widen(table))  # wide, because the gradient sums over every use of a row
    return (rows * _inputs.nan_outside(ids, len(table), rows.dtype)[..., np.newaxis]).astype(table.dtype)
