"""Operands that lie along chosen axes of a larger array."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _inputs
from .kernels.affine import Affine, affine, expand


def scale(
    x: ArrayLike, factor: ArrayLike, bias: ArrayLike | None = None, *, axis: int | None = None, engine: str = "auto"
) -> Array:
    """`x · factor + bias`. The shape of `factor` is exactly that of x's axes from `axis` on, by default the last.

    `bias` has the shape of `factor`.
    """
    engine = _inputs.engine("scale", engine)
    x, factor = _inputs.floating("scale", x), _inputs.array(factor)
    start = max(x.ndim - factor.ndim, 0) if axis is None else _inputs.axis("scale", axis, x.ndim)
    if factor.shape != x.shape[start : start + factor.ndim]:
        raise ValueError(f"scale: factor has shape {factor.shape}, but must match x's {x.shape} from axis {start} on")
    return _scale(x, factor, _inputs.optional("scale", "bias", bias, factor.shape), start, engine)


@partial(jax.jit, static_argnums=(3, 4))
def _scale(x: Array, factor: Array, bias: Array | None, start: int, engine: str) -> Array:
    values, axes = _inputs.widen(x), tuple(range(start, start + factor.ndim))
    terms = jax.tree.map(lambda term: _along(term.astype(values.dtype), axes, x.ndim), Affine(None, factor, bias))
    return affine(engine, None, values, terms).astype(x.dtype)


def broadcast(
    op: Callable[[Array, Array], Any], x: ArrayLike, y: ArrayLike, axes: int | Sequence[int], *, engine: str = "auto"
) -> Any:
    """`op(x, y)`, with each dimension of `y` lying along the axis of `x` that `axes` names, in any order.

    A dimension of size 1 stretches. A floating `y` is cast to the dtype of a floating `x`.

    >>> broadcast(jnp.add, jnp.zeros((2, 3, 4)), jnp.ones((2, 4)), (0, 2)).shape
    (2, 3, 4)
    """
    engine = _inputs.engine("broadcast", engine)
    x, y = _inputs.array(x), _inputs.array(y)
    axes = tuple(_inputs.axis("broadcast", axis, x.ndim) for axis in np.atleast_1d(axes).tolist())
    if len(set(axes)) != len(axes) or len(axes) != y.ndim:
        raise ValueError(f"broadcast: axes is {axes}, but needs a different axis for each of y's {y.ndim}")
    shape = list(x.shape)
    for axis, size in zip(axes, y.shape):
        if 1 != size != shape[axis] != 1:
            raise ValueError(f"broadcast: y has shape {y.shape}, but axes {axes} of x's {x.shape} must match it")
        shape[axis] = shape[axis] if size == 1 else size
    return op(*_stretch(x, y, axes, tuple(shape), engine))


@partial(jax.jit, static_argnums=(2, 3, 4))
def _stretch(x: Array, y: Array, axes: tuple[int, ...], shape: tuple[int, ...], engine: str) -> tuple[Array, Array]:
    y = _along(y.astype(x.dtype) if _inputs.is_float(x) and _inputs.is_float(y) else y, axes, x.ndim)
    x, y = (expand(engine, shape, a) if _inputs.is_float(a) and a.shape != shape else a for a in (x, y))
    return x, y


def _along(y: Array, axes: tuple[int, ...], ndim: int) -> Array:
    return jnp.expand_dims(y.transpose(np.argsort(axes)), [axis for axis in range(ndim) if axis not in axes])
