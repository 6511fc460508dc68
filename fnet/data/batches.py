"""A batch: its forms, and its arrays."""

import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from ..core.module import SIDES
from ..layers import _inputs
from ..sequences.inputs import values_of
from ..sequences.padded import Padded, pad

Batch = dict[str, Any]
"""Holds "x", and perhaps "y", side inputs and "weight". Every array is batch first."""

KEYS = ("x", "y", *SIDES, "weight")
CHUNK_BYTES = 2**24

Share = Callable[[int], slice]
"""Which rows of a batch of so many this process holds."""


class Loaded(NamedTuple):
    """A batch of `rows` rows, of which this process has read its `share`. `whole()` gives all of them."""

    rows: int
    share: Batch
    whole: Callable[[], Batch]

    @staticmethod
    def of(batch: Batch, share: Share) -> "Loaded":
        rows = row_count(batch)
        return Loaded(rows, take(batch, share(rows)), lambda: batch)


class Ragged:
    """Sequences of different lengths that are still to be padded. A pytree's leaf."""

    def __init__(self, rows: Sequence[Any]) -> None:
        self.rows = [_inputs.on_host(row) for row in rows]
        typed = next((row for row in self.rows if row.shape != (0,)), self.rows[0])
        self.rows = [typed[:0] if row.shape == (0,) else row for row in self.rows]
        if len(shapes := {row.shape[1:] if row.ndim else "a number" for row in self.rows}) > 1:
            raise ValueError(
                f"data has rows whose steps have different shapes, {' and '.join(map(str, list(shapes)[:2]))}; only "
                "the number of steps may differ"
            )

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, indices: Any) -> "Ragged":
        chosen = object.__new__(Ragged)
        chosen.rows = self.rows[indices] if isinstance(indices, slice) else [self.rows[index] for index in indices]
        return chosen


def has_base(value: Any, name: str) -> bool:
    """Whether it is of another library's class, which need not be imported for that."""
    libraries = ("torch", "torchdata", "grain", "datasets")
    return any(c.__name__ == name and c.__module__.partition(".")[0] in libraries for c in type(value).__mro__)


def is_container(data: Any) -> bool:
    return isinstance(data, tuple | list | Mapping | str) or hasattr(data, "__array__")


def as_batch(data: Any) -> Batch:
    """`(x, y)`, `x` alone or a dict, as a checked dict."""
    if isinstance(data, tuple) or (isinstance(data, list) and len(data) == 2):
        if len(data) not in (1, 2):
            raise ValueError(f"data has {len(data)} parts, but needs to be (x, y); x and y may be tuples themselves")
        data = dict(zip("xy", data))
    elif not isinstance(data, Mapping):
        data = {"x": data}
    batch = {name: value for name, value in data.items() if value is not None}
    if batch.keys() - KEYS or "x" not in batch:
        raise ValueError(
            f"data has {list(batch)}, but needs 'x', and nothing outside {KEYS}; rename or drop the other columns"
        )
    return batch


def collated(examples: Sequence[Any]) -> Batch:
    """Single examples, each `(x, y)`, a dict or `x`, as a batch of lists."""
    first = examples[0]
    if isinstance(first, list) and any(hasattr(part, "shape") for part in first) and len(first) == 2:
        examples = list(map(tuple, examples))
    columns = _transposed(examples)
    return as_batch(columns if isinstance(columns, tuple | Mapping) else {"x": columns})


def _transposed(items: Sequence[Any]) -> Any:
    first = items[0]
    if not isinstance(first, tuple | Mapping):
        return None if first is None else list(items)
    keys = range(len(first)) if isinstance(first, tuple) else first
    try:
        if any(len(item) != len(first) for item in items):
            raise KeyError
        columns = [_transposed([item[key] for item in items]) for key in keys]
    except (KeyError, TypeError):
        raise ValueError("data has examples with different parts") from None
    return tuple(columns) if isinstance(first, tuple) else dict(zip(first, columns))


def as_columns(batch: Batch) -> Batch:
    """With NumPy arrays, which are not copied, and `Ragged` for lists of different lengths."""
    columns = jax.tree.map(_column, batch, is_leaf=lambda value: isinstance(value, list))
    counts = {
        jax.tree_util.keystr(path, simple=True, separator="."): len(leaf) if getattr(leaf, "ndim", 1) else "no"
        for path, leaf in jax.tree.leaves_with_path(columns)
    }
    if len(set(counts.values())) > 1 or "no" in counts.values():
        listed = ", ".join(f"{name} has {count} rows" for name, count in counts.items())
        raise ValueError(f"data has arrays of different lengths: {listed}")
    return columns


def _column(value: Any) -> Any:
    if not hasattr(value, "__array__") and hasattr(value, "__len__") and not isinstance(value, str):
        rows = value if len(value) and np.isscalar(value[0]) else [_inputs.on_host(row) for row in value]
        if rows is not value and len({row.shape for row in rows}) > 1:
            return Ragged(rows)
        return np.asarray(rows)
    array = _inputs.on_host(value)
    return _column(list(array)) if array.dtype == object and array.ndim == 1 else array


def padded(columns: Batch, widths: Mapping[int, int]) -> Batch:
    """In the dtypes that JAX uses, with each ragged column as a `Padded`.

    `widths` has those that were planned, by the index of the leaf. Any other is rounded up to a power of two.
    """
    leaves, structure = jax.tree.flatten(columns)
    for index, leaf in enumerate(leaves):
        if index in widths or isinstance(leaf, Ragged):
            rows = leaf.rows if isinstance(leaf, Ragged) else leaf
            longest, width = max(map(len, rows)), widths.get(index, -1)
            leaf = pad(rows, width if longest <= width else max(8, 1 << (longest - 1).bit_length()))
            leaves[index] = Padded(_inputs.narrowed(leaf.values), leaf.lengths)
        else:
            leaves[index] = _inputs.narrowed(leaf)
    batch = jax.tree.unflatten(structure, leaves)
    return batch | {name: values_of(batch[name]) for name in ("cont", "weight") if name in batch}


def counted_rows(weight: Any) -> np.ndarray:
    """Which rows have any weight."""
    parts = weight.rows if isinstance(weight, Ragged) else [weight := values_of(weight)]
    if not all(np.all((part >= 0) & np.isfinite(part)) for part in parts):
        raise ValueError("data has a negative or non-finite weight")
    return (
        np.array([row.any() for row in parts]) if isinstance(weight, Ragged) else weight.reshape(len(weight), -1).any(1)
    )


def without_idle_rows(batch: Batch, keeps_rows: bool) -> Batch:
    """Without the rows of weight 0, unless it `keeps_rows`."""
    if "weight" not in batch:
        return batch
    counted = counted_rows(batch["weight"])
    return batch if keeps_rows or counted.all() else take(batch, np.flatnonzero(counted))


def take(batch: Batch, rows: Any) -> Batch:
    return jax.tree.map(lambda leaf: leaf[rows], batch)


def row_count(batch: Batch) -> int:
    return len(jax.tree.leaves(batch)[0])


def sides_of(batch: Batch) -> dict[str, Any]:
    return {name: batch[name] for name in SIDES if name in batch}


def digest(tree: Any, start: int = 0) -> int:
    """Of the paths, shapes and values, in the dtypes that JAX uses. Checkpoints store it, so it must not change."""
    for path, leaf in jax.tree.leaves_with_path(tree):
        for array in leaf.rows if isinstance(leaf, Ragged) else [np.atleast_1d(leaf)]:
            dtype = _inputs.narrowed(array[:0]).dtype
            start = zlib.crc32(f"{jax.tree_util.keystr(path)} {array.shape} {dtype.name}".encode(), start)
            rows = max(1, CHUNK_BYTES // max(array[:1].nbytes, 1))
            for first in range(0, len(array), rows):
                start = zlib.crc32(array[first : first + rows].astype(dtype).tobytes(), start)
    return start
