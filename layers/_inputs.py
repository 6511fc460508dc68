"""Turning what users pass into checked arrays."""

import numbers
from collections.abc import Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from . import _engines


def array(x: Any) -> Array:
    """`x` as a JAX array, at no cost if it is one."""
    if isinstance(x, jax.Array):
        return x
    if isinstance(x, list | tuple) and any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(x)):
        return jnp.asarray(x)
    # A view, because once JAX has traced an int64 array under `enable_x64`, that very object breaks `jit` outside it.
    return jnp.asarray(narrowed(on_host(x)).view())


def on_host(x: Any) -> np.ndarray:
    """`x` as a NumPy array. Refuses values that are marked as missing, which `np.asarray` would keep or box."""
    parts = x if isinstance(x, list | tuple) else (x,)
    if any(isinstance(part, np.ma.MaskedArray) and np.ma.is_masked(part) for part in parts):
        raise ValueError("got a masked array with hidden values; fill them with .filled(), or drop those rows")
    if not (hasattr(x, "isna") and hasattr(x, "dtypes")):
        return np.asarray(x)
    if x.ndim == 1:  # of pandas
        return _of_column(x.name, x)
    is_plain = all(isinstance(dtype, np.dtype) and dtype.kind in "iuf" for dtype in x.dtypes)
    return np.asarray(x) if is_plain else np.stack([_of_column(*named) for named in x.items()], 1)


def _of_column(name: Any, column: Any) -> np.ndarray:
    if not isinstance(column.dtype, np.dtype) and column.isna().any():
        raise ValueError(f"column {name!r} has missing values; fill them, or drop those rows")
    values = np.asarray(column)
    if values.dtype.kind in "UMm" or (values.dtype == object and any(isinstance(value, str) for value in values[:1])):
        raise ValueError(f"column {name!r} is {column.dtype}, but needs numbers")
    return values


def narrowed(x: np.ndarray) -> np.ndarray:
    """`x` in the dtype that JAX gives it, on the host. JAX itself would wrap large integers around silently."""
    if x.dtype.kind in "OUSMm":
        raise ValueError(f"got an array of {x.dtype}, but needs numbers")
    dtype = jax.dtypes.canonicalize_dtype(x.dtype.newbyteorder("=") if not x.dtype.isnative else x.dtype)
    result = x.astype(dtype, copy=False)
    if x.dtype.kind in "iu" and dtype.itemsize < x.dtype.itemsize and (result != x).any():
        raise ValueError(f"the integer {x[result != x][0]} does not fit {dtype}")
    return result


def is_float(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jnp.floating)


def floating(layer: str, x: Any, what: str = "x") -> Array:
    """`x` as an array, which must hold floats."""
    x = array(x)
    if not is_float(x):
        raise ValueError(f"{layer}: {what} is {x.dtype}, but needs a floating dtype; cast it first")
    return x


def shaped(layer: str, what: str, value: Any, shape: Sequence[int | str]) -> Array:
    """`value` as an array of `shape`, in which a string names an axis of any size."""
    value = array(value)
    if value.ndim != len(shape) or any(
        not isinstance(needed, str) and got != needed for got, needed in zip(value.shape, shape)
    ):
        needs = ", ".join(map(str, shape)) + ("," if len(shape) == 1 else "")
        raise ValueError(f"{layer}: {what} has shape {value.shape}, but needs ({needs})")
    return value


def optional(layer: str, what: str, value: Any, shape: Sequence[int | str]) -> Array | None:
    return None if value is None else shaped(layer, what, value, shape)


def one_of(layer: str, what: str, value: Any, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{layer}: {what} is {value!r}, but needs one of {', '.join(map(repr, choices))}")


def engine(layer: str, value: Any, others: Sequence[str] = ()) -> str:
    """The engine to use, for one that a call names. Inside `with fnet.engine("plain")` it is that."""
    one_of(layer, "engine", value, (*_engines.NAMES, *others))
    return "plain" if _engines.chosen.value == "plain" else value


def whole(layer: str, what: str, value: Any, least: int = 1) -> int:
    """`value` as an int of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"{layer}: {what} is {value!r}, but needs an integer of at least {least}")
    return int(value)


def concrete(values: Any) -> np.ndarray | None:
    """`values` on the host, or None where they are not known yet, as under `jit`."""
    if isinstance(values, jax.core.Tracer):
        values = values.to_concrete_value()
    elif any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values)):
        return None
    return None if values is None else np.asarray(values)


def indices(layer: str, what: str, values: Any, stop: int, meaning: str) -> Array:
    """`values` as integers. Concrete ones must lie in `[0, stop)`; callers turn bad traced ones into NaN."""
    known = concrete(values)
    values = array(values) if known is None or isinstance(values, jax.Array) else known
    if values.size and not jnp.issubdtype(values.dtype, jnp.integer):
        raise ValueError(f"{layer}: {what}s are {values.dtype}, but need an integer dtype")
    if known is not None and known.size and isinstance(stop, int):
        for extreme in (int(known.min()), int(known.max())):
            if not 0 <= extreme < stop:
                raise ValueError(f"{layer}: {what} {extreme} is outside 0 to {stop - 1} ({meaning})")
    return array(values if values.dtype in (np.int32, np.int64) else values.astype(np.int32))


def blank(layer: str, value: Any, classes: int) -> int:
    """The blank's class, which may be counted from the end."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not -classes <= int(value) < classes:
        raise ValueError(f"{layer}: blank is {value!r}, but needs to be one of the {classes} classes")
    return int(value) % classes


def nan_outside(values: Array, stop: int, dtype: DTypeLike) -> Array:
    """A factor that is 1 where `values` lie in `[0, stop)` and NaN elsewhere, so it spoils gradients too."""
    return jnp.where((values >= 0) & (values < stop), 1, jnp.nan).astype(dtype)


def wide(dtype: DTypeLike) -> np.dtype:
    """The dtype in which values of `dtype` are summed: at least float32."""
    return np.dtype(np.float64 if np.dtype(dtype) == np.float64 else np.float32)


def widen(x: Array) -> Array:
    return x.astype(wide(x.dtype))


def trailing(x: Array, ndim: int) -> Array:
    """`x` with axes of size 1 appended, up to `ndim`."""
    return x.reshape(x.shape + (1,) * (ndim - x.ndim))


def leading(x: Array, ndim: int) -> Array:
    """`x` with axes of size 1 prepended, up to `ndim`; this keeps layers legal under strict rank promotion."""
    return x.reshape((1,) * (ndim - x.ndim) + x.shape)


def lengths(layer: str, values: Any, batch: int, steps: int) -> Array:
    """The checked lengths of `batch` rows that are padded to `steps`."""
    return shaped(layer, "lengths", indices(layer, "length", values, steps + 1, f"x has {steps} steps"), (batch,))


def real_steps(lengths: Array, steps: int) -> Array:
    """(N, T), true before the padding."""
    return jnp.arange(steps, dtype=lengths.dtype)[None] < lengths[:, None]


def within(layer: str, what: str, value: Any, low: float, high: float) -> None:
    """Checks a number, unless it is traced."""
    if not isinstance(value, jax.core.Tracer) and not (np.ndim(value) == 0 and low <= value <= high):
        raise ValueError(f"{layer}: {what} is {value!r}, but needs a number from {low} to {high}")


def flag(layer: str, what: str, value: Any) -> bool:
    if isinstance(value, jax.core.Tracer):
        raise ValueError(f"{layer}: {what} is traced, but needs a Python bool; give jit static_argnames={what!r}")
    if value not in (True, False):
        raise ValueError(f"{layer}: {what} is {value!r}, but needs True or False")
    return bool(value)


def axis(layer: str, value: Any, ndim: int) -> int:
    """A possibly negative axis as a non-negative one."""
    if not isinstance(value, numbers.Integral) or not -ndim <= int(value) < ndim:
        raise ValueError(f"{layer}: axis {value!r} is not one of the {ndim} axes of x")
    return int(value) % ndim


def check_broadcasts(layer: str, what: str, shape: Sequence[int], target: Sequence[int]) -> None:
    if len(shape) > len(target) or any(size not in (1, full) for size, full in zip(shape[::-1], target[::-1])):
        raise ValueError(f"{layer}: {what} has shape {tuple(shape)}, but needs to broadcast to {tuple(target)}")


def channels(layer: str, x: Any) -> int:
    """The size of the last axis of `x`."""
    if not getattr(x, "shape", None):
        got = "a scalar" if hasattr(x, "shape") else f"a {type(x).__name__}"
        raise ValueError(f"{layer}: x is {got}, but needs to be an array of shape (..., C)")
    return x.shape[-1]
