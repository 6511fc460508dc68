"""Reading examples, in any form that users hold them, as batches on the host."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from ..core.module import SIDES
from ..layers import _inputs

Batch = dict[str, Any]
"""Holds "x" and "y", and perhaps side inputs and "weight". Every array is batch first."""

KEYS = ("x", "y", *SIDES, "weight")


def as_batch(data: Any, needs: tuple[str, ...] = ("x", "y")) -> Batch:
    """`(x, y)` or a dict, as a checked dict."""
    if isinstance(data, tuple | list) and len(data) == 2:
        data = {"x": data[0], "y": data[1]}
    if not isinstance(data, Mapping):
        raise ValueError(f"data is a {type(data).__name__}, but needs to be (x, y), a dict, or a source of those")
    batch = {name: value for name, value in data.items() if value is not None}
    if batch.keys() - KEYS or set(needs) - batch.keys():
        raise ValueError(f"data has {list(batch)}, but needs {' and '.join(needs)}, and nothing outside {KEYS}")
    return batch


def _as_array(value: Any) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError as error:
        raise ValueError("data has rows of different shapes; pad them with fnet.pad") from error


def _as_arrays(batch: Batch) -> tuple[Batch, int]:
    """The batch as NumPy arrays, without copying those that already are, and its number of rows."""
    arrays = jax.tree.map(_as_array, batch, is_leaf=lambda value: isinstance(value, list))
    rows = {
        jax.tree_util.keystr(path, simple=True, separator="."): len(leaf) if leaf.ndim else "no"
        for path, leaf in jax.tree.leaves_with_path(arrays)
    }
    counts = set(rows.values())
    if len(counts) > 1 or "no" in counts:
        raise ValueError(
            f"data has arrays of different lengths: {', '.join(f'{k} has {n} rows' for k, n in rows.items())}"
        )
    return arrays, int(counts.pop())


class Dataset:
    """Arrays, or a source with `len()` and `source[indices]`, behind one interface."""

    def __init__(self, data: Any, needs: tuple[str, ...] = ("x", "y")) -> None:
        self._needs, self._source = needs, data
        self.arrays: Batch | None = None
        if is_source(data):
            self.size = len(data)
        else:
            self.arrays, self.size = _as_arrays(as_batch(data, needs))
        leaves = jax.tree.leaves(self.arrays)
        self.is_in_memory = bool(leaves) and not any(isinstance(leaf.base, np.memmap) for leaf in leaves)
        if self.size == 0:
            raise ValueError("data is empty")

    def read(self, indices: np.ndarray) -> Batch:
        """The rows at `indices`, in the dtypes that JAX uses."""
        if self.arrays is not None:
            batch = jax.tree.map(lambda array: array[indices], self.arrays)
        else:
            batch, rows = _as_arrays(as_batch(self._source[indices], self._needs))
            if rows != len(indices):
                raise ValueError(f"the source gave {rows} rows for {len(indices)} indices")
        if "weight" in batch and not np.all((batch["weight"] >= 0) & np.isfinite(batch["weight"])):
            raise ValueError("data has a negative or non-finite weight")
        return jax.tree.map(_inputs.narrowed, batch)


def is_source(data: Any) -> bool:
    is_container = isinstance(data, tuple | list | Mapping | str) or hasattr(data, "__array__")
    return not is_container and hasattr(data, "__len__") and hasattr(data, "__getitem__")


def sides_of(batch: Batch) -> dict[str, Any]:
    return {name: batch[name] for name in SIDES if name in batch}
