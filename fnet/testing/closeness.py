"""Comparing arrays, with a tolerance for each dtype."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.trees import is_number_list

TOLERANCES = {"float64": 1e-11, "float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}


def assert_close(
    actual: Any, expected: Any, *, tolerance: float | None = None, mismatches: float = 0.0, name: str = "value"
) -> None:
    """Checks two pytrees of arrays for the same structure, the same shapes, and close values.

    An element passes if `|actual - expected| <= tolerance · (|expected| + typical)`, where `typical` is the median
    size of the array's non-zero expected values, or 1 if it has none. NaN never passes.

    Args:
        tolerance: by default that of the less precise dtype in `TOLERANCES`. Integers must be equal.
        mismatches: the share of each array's elements that may be off, such as 0.01.
        name: what the message calls the tree.
    """
    if not 0 <= mismatches < 1:
        raise ValueError(f"mismatches is {mismatches}, but needs to be a share from 0 to below 1")
    got, structure = jax.tree.flatten_with_path(actual, is_leaf=is_number_list)
    wanted_structure: Any
    wanted, wanted_structure = jax.tree.flatten(expected, is_leaf=is_number_list)
    if wanted_structure != structure:
        raise AssertionError(f"{name} has the structure {structure}, but {wanted_structure} was expected")
    for (path, a), e in zip(got, wanted):
        compare(name + jax.tree_util.keystr(path), np.asarray(a), np.asarray(e), tolerance, mismatches)


def tolerance_of(*arrays: Any) -> float:
    floats = [jnp.finfo(array.dtype) for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]
    return max((TOLERANCES.get(info.dtype.name, 2 * float(info.eps)) for info in floats), default=0.0)


def compare(
    name: str, actual: np.ndarray, expected: np.ndarray, tolerance: float | None, mismatches: float = 0
) -> None:
    """`assert_close` for one array."""
    if actual.shape != expected.shape:
        raise AssertionError(f"{name} has shape {actual.shape}, but {expected.shape} was expected")
    tolerance = tolerance_of(actual, expected) if tolerance is None else tolerance
    wide = np.complex128 if np.iscomplexobj(actual) or np.iscomplexobj(expected) else np.float64
    a, e = actual.astype(wide), expected.astype(wide)
    nans = np.isnan(a) | np.isnan(e)
    sizes = np.abs(e[np.isfinite(e) & (e != 0)])
    with np.errstate(invalid="ignore"):
        error = np.where(a == e, 0, np.abs(a - e))
        allowed = tolerance * (np.where(np.isfinite(e), np.abs(e), 0) + (np.median(sizes) if sizes.size else 1))
        off = nans if nans.any() else actual != expected if tolerance == 0 else error > allowed
    if nans.any() or off.sum() > mismatches * off.size:
        worst = np.unravel_index(np.argmax(np.where(off, np.nan_to_num(error, nan=np.inf) + 1e-300, 0)), off.shape)
        fault = "are NaN" if nans.any() else f"are off by more than the tolerance of {tolerance:g}"
        raise AssertionError(
            f"{name}: {off.sum()} of {off.size} elements {fault}. "
            f"At index {tuple(map(int, worst))} it is {a[worst]:.10g}, but {e[worst]:.10g} was expected"
        )
