"""`Padded`: a batch of sequences of different lengths."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..layers import _inputs


@jax.tree_util.register_pytree_with_keys_class
@dataclass(frozen=True, eq=False)
class Padded:
    """Sequences that are padded to one width, with their lengths. It is a pytree of those two arrays.

    Any input or target may be one. A model that is given one returns its sequences as `Padded` too.

    Attributes:
        values: (N, T, ...). Row n is `values[n, :lengths[n]]`; the rest may hold anything, NaN included.
        lengths: (N,), integers from 0 to T.

    >>> batch = Padded([[1, 2, 3], [4, -1, -1]], [3, 1])
    >>> [row.tolist() for row in batch.unpad()]
    [[1, 2, 3], [4]]
    >>> batch[1:].lengths.tolist()
    [1]
    """

    values: Any
    lengths: Any

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, list | tuple | range):  # as a pytree, each number would be a leaf
                is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))
                object.__setattr__(self, name, jnp.asarray(value) if is_traced else np.asarray(value))

    def unpad(self) -> list[np.ndarray]:
        """Each row without its padding."""
        values, lengths = np.asarray(self.values), np.asarray(checked(self, "unpad").lengths)
        return [row[:length] for row, length in zip(values, lengths)]

    def __getitem__(self, rows: Any) -> "Padded":
        """The rows that a slice or an array of indices selects."""
        if not isinstance(rows, slice) and (isinstance(rows, tuple) or np.ndim(rows) != 1):
            raise TypeError("a Padded takes a slice or an array of rows; use .values, .lengths or .unpad() for more")
        return jax.tree.map(lambda array: array[rows if isinstance(rows, slice) else np.asarray(rows)], self)

    def __array__(self, *args: Any, **options: Any) -> np.ndarray:
        raise ValueError("got a Padded, but needs an array; pass its .values, and its .lengths where they belong")

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], None]:
        return [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in ("values", "lengths")], None

    @classmethod
    def tree_unflatten(cls, _: None, children: Iterable[Any]) -> "Padded":
        padded = object.__new__(cls)
        vars(padded).update(zip(("values", "lengths"), children))
        return padded


def is_padded(value: Any) -> bool:
    return isinstance(value, Padded)


def checked(padded: Padded, owner: str) -> Padded:
    """With JAX arrays of the right shapes. Concrete lengths must be in range."""
    values = _inputs.array(padded.values)
    if values.ndim < 2:
        raise ValueError(f"{owner}: a Padded has values of shape {values.shape}, but needs (N, T, ...)")
    return Padded(values, _inputs.lengths(owner, padded.lengths, *values.shape[:2]))


def with_lengths(owner: str, what: str, x: Any, lengths: Any, shape: Sequence[int | str]) -> tuple[Array, Array]:
    """The checked values and lengths of a `Padded`, or of an array whose rows have `lengths` or else are full."""
    if is_padded(x):
        if lengths is not None:
            raise ValueError(f"{owner}: {what} is a Padded, but its lengths are given a second time")
        x, lengths = x.values, x.lengths
    x = _inputs.shaped(owner, what, x, shape)
    return x, jnp.full(x.shape[0], x.shape[1]) if lengths is None else _inputs.lengths(owner, lengths, *x.shape[:2])


def pad(sequences: Iterable[Any], width: int | None = None) -> Padded:
    """Stacks sequences of shape (length, ...) into a `Padded` whose values are (N, width, ...), filled with zeros.

    `width` is the longest length by default. Each width is compiled once, so it pays to use only a few.

    >>> batch = pad([[1, 2, 3], [4]])
    >>> batch.values.tolist(), batch.lengths.tolist()
    ([[1, 2, 3], [4, 0, 0]], [3, 1])
    """
    rows = [_inputs.on_host(row) for row in sequences]
    if not rows or any(row.ndim == 0 for row in rows):
        raise ValueError("pad: it needs a list of one or more sequences, each of shape (length, ...)")
    typed = [row for row in rows if row.shape != (0,)] or rows  # an empty list has neither a dtype nor features
    if len(shapes := {row.shape[1:] for row in typed}) > 1:
        raise ValueError(f"pad: the sequences' steps have shapes {sorted(shapes)}, but need one shape")
    lengths = np.array([len(row) for row in rows], np.int32)
    width = int(lengths.max()) if width is None else _inputs.whole("pad", "width", width, least=int(lengths.max()))
    values = np.zeros((len(rows), width, *shapes.pop()), np.result_type(*{row.dtype for row in typed}))
    for padded, row in zip(values, rows):
        padded[: len(row)] = row.reshape(len(row), *values.shape[2:])
    return Padded(values, lengths)
