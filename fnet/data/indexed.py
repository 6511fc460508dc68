"""Data whose rows can be read in any order: arrays, a dataset of examples, or a source of batches."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from ..sequences.inputs import has_padded
from . import batches
from .batches import Batch, Loaded, Ragged, Share

PREFETCHED = 2
MOST_WIDTHS = 6
LEAST_SAVING = 0.05
"""The share of all steps that a width must save, to be worth compiling."""
SAMPLED_ROWS = 16
DIGESTED_ROWS = 256


@dataclass(frozen=True, kw_only=True)
class Batching:
    """How rows are made into batches. `stateful` ones continue one another, so no row may leave its place.

    If it `closes_gaps`, rows of weight 0 are left out beforehand, so that batches keep one size.
    """

    size: int
    shuffle: bool = False
    drop_last: bool = False
    stateful: bool = False
    closes_gaps: bool = False
    seed: int = 0


class Buckets:
    """Groups sequences of similar length, so that batches have little padding and few shapes.

    Args:
        lengths: every row's, for each ragged column by the index of its leaf.
    """

    def __init__(self, lengths: Mapping[int, np.ndarray]) -> None:
        total = np.sum(list(lengths.values()), 0)
        ordered, edges = np.sort(total), [total.max()]
        while len(edges) < MOST_WIDTHS:  # each further width goes where it saves the most padding
            above = np.searchsorted(edges, ordered)
            shorter = np.searchsorted(ordered, ordered, "right") - np.searchsorted(above, above)
            saved = shorter * (np.take(edges, above) - ordered)
            if saved.max() <= LEAST_SAVING * total.sum():
                break
            edges = sorted([*edges, ordered[saved.argmax()]])
        self.of_row = np.searchsorted(edges, total)
        self._widths = {
            bucket: {leaf: max(int(own[self.of_row <= bucket].max()), 1) for leaf, own in lengths.items()}
            for bucket in np.unique(self.of_row)
        }

    def widths(self, indices: np.ndarray) -> Mapping[int, int]:
        return self._widths[self.of_row[indices].max()]


class Indexed:
    """
    Attributes:
        counted: which rows have any weight, if that is known without reading them.
        is_slow: whether batches are read ahead, in a thread.
    """

    size: int
    buckets: Buckets | None = None
    counted: np.ndarray | None = None
    is_slow = False

    def columns(self, indices: np.ndarray) -> Batch:
        """The rows at `indices`, not yet padded."""
        raise NotImplementedError

    def read(self, indices: np.ndarray, among: np.ndarray | None = None) -> Batch:
        """The rows at `indices`, padded as they are in the batch `among`."""
        widths = self.buckets.widths(indices if among is None else among) if self.buckets else {}
        return batches.padded(self.columns(indices), widths)

    @functools.cached_property
    def example(self) -> Batch:
        """One row."""
        return self.read(self._rows(leaves_out_idle=True)[:1])

    def describe(self) -> tuple[str, bool]:
        """What it holds, and whether it gives the same every time. It could be far too large to read whole."""
        few, many = (np.unique(np.linspace(0, self.size - 1, n).astype(int)) for n in (SAMPLED_ROWS, DIGESTED_ROWS))
        if batches.digest(self.columns(few)) != batches.digest(self.columns(few)):
            return f"a source of {self.size} rows", False
        chunks = (self.columns(many[first : first + SAMPLED_ROWS]) for first in range(0, len(many), SAMPLED_ROWS))
        digest = functools.reduce(lambda so_far, chunk: batches.digest(chunk, so_far), chunks, 0)
        return f"a source of {self.size} rows with digest {digest:08x}", True

    def batch_count(self, batching: Batching) -> int:
        return len(self.plan(batching, 0))

    def plan(self, batching: Batching, epoch: int) -> list[np.ndarray]:
        """The indices of each batch of an epoch."""
        random = np.random.default_rng((batching.seed, epoch))
        order = self._rows(batching.closes_gaps)
        order = order[random.permutation(len(order))] if batching.shuffle else order
        if batching.drop_last:
            if len(order) < batching.size:
                raise ValueError(f"drop_last leaves nothing of {len(order)} rows in batches of {batching.size}")
            order = order[: len(order) // batching.size * batching.size]
        if not (batching.shuffle and self.buckets):
            return np.split(order, range(batching.size, len(order), batching.size))
        order = order[np.argsort(self.buckets.of_row[order], kind="stable")]
        planned = np.split(order, range(batching.size, len(order), batching.size))
        return [planned[index] for index in random.permutation(len(planned))]

    def batches(self, batching: Batching, share: Share, epoch: int = 0, start: int = 0) -> Iterator[Loaded]:
        """From batch `start` on. One whose rows all have weight 0 has no rows."""
        planned = self.plan(batching, epoch)[start:]

        def load(indices: np.ndarray) -> Loaded:
            if self.counted is not None and not batching.stateful:
                indices = indices[self.counted[indices]]
            if len(indices) == 0:
                return Loaded(0, {}, dict)
            if self._is_read_whole:
                return Loaded.of(batches.without_idle_rows(self.read(indices), batching.stateful), share)
            own = indices[share(len(indices))]
            batch = self.read(own, indices) if len(own) else batches.take(self.read(indices[:1], indices), slice(0))
            if len(own) < len(indices) and not self.buckets and _types(batch) != _types(self.example):
                raise ValueError("data has batches of different widths, so with several workers give it `Padded` ones")
            return Loaded(len(indices), batch, functools.partial(self.read, indices))

        return _prefetched(load, planned) if self.is_slow else map(load, planned)

    @functools.cached_property
    def _is_read_whole(self) -> bool:
        """Whether a batch's shape is known only once all of its rows are read."""
        return self.counted is None and ("weight" in self.example or (has_padded(self.example) and not self.buckets))

    def _rows(self, leaves_out_idle: bool) -> np.ndarray:
        return np.flatnonzero(self.counted) if leaves_out_idle and self.counted is not None else np.arange(self.size)


class Arrays(Indexed):
    """Columns of rows, or a list of examples."""

    def __init__(self, data: Any) -> None:
        if isinstance(data, list) and data and all(isinstance(item, tuple | Mapping) for item in data):
            if len(data) == 2 and not all(isinstance(item, Mapping) and "x" in item for item in data):
                raise ValueError(
                    "data is a list of two, which could be [x, y] or two examples; write (x, y) as a tuple"
                )
            data = batches.collated(data)
        self.arrays = batches.as_columns(batches.as_batch(data))
        self.size, leaves = batches.row_count(self.arrays), jax.tree.leaves(self.arrays)
        if self.size == 0:
            raise ValueError("data is empty")
        if lengths := {
            i: np.array(list(map(len, leaf.rows))) for i, leaf in enumerate(leaves) if isinstance(leaf, Ragged)
        }:
            self.buckets = Buckets(lengths)
        self.counted = (
            batches.counted_rows(self.arrays["weight"]) if "weight" in self.arrays else np.ones(self.size, bool)
        )
        if not self.counted.any():
            raise ValueError("nothing in the data counts: every weight is 0")
        self.is_slow = any(isinstance(getattr(leaf, "base", None), np.memmap) for leaf in leaves)

    def columns(self, indices: np.ndarray) -> Batch:
        return batches.take(self.arrays, indices)

    def describe(self) -> tuple[str, bool]:
        return f"{self.size} rows with digest {batches.digest(self.arrays):08x}", True


class Source(Indexed):
    """`source[indices]` gives a batch."""

    is_slow = True

    def __init__(self, source: Any) -> None:
        self._source, self.size = source, len(source)

    def columns(self, indices: np.ndarray) -> Batch:
        columns = batches.as_columns(batches.as_batch(self._source[indices]))
        if (rows := batches.row_count(columns)) != len(indices):
            raise ValueError(f"the source gave {rows} rows for {len(indices)} indices")
        return columns


class Examples(Indexed):
    """`dataset[i]` gives an example. If a few differ in length, all are read once for their lengths."""

    def __init__(self, dataset: Any) -> None:
        self._dataset, self.size = dataset, len(dataset)
        few = jax.tree.leaves(self.columns(np.linspace(0, self.size - 1, min(self.size, SAMPLED_ROWS)).astype(int)))
        if any(isinstance(leaf, Ragged) for leaf in few):
            chunks = np.split(np.arange(self.size), range(DIGESTED_ROWS, self.size, DIGESTED_ROWS))
            by_leaf = map(np.concatenate, zip(*(map(_lengths, jax.tree.leaves(self.columns(c))) for c in chunks)))
            self.buckets = Buckets({leaf: own for leaf, own in enumerate(by_leaf) if (own != own[0]).any()})

    def columns(self, indices: np.ndarray) -> Batch:
        many = getattr(self._dataset, "__getitems__", None)
        examples = many(indices.tolist()) if many else [self._dataset[index] for index in indices.tolist()]
        return batches.as_columns(batches.collated(examples))


def _lengths(column: Any) -> np.ndarray:
    if isinstance(column, Ragged):
        return np.array(list(map(len, column.rows)))
    return np.full(len(column), column.shape[1] if column.ndim > 1 else 0)


def _types(batch: Batch) -> Any:
    return [leaf.shape[1:] for leaf in jax.tree.leaves(batch)]


def _prefetched(load: Callable[[Any], Loaded], items: list[Any]) -> Iterator[Loaded]:
    with ThreadPoolExecutor(1) as reader:
        pending = deque(reader.submit(load, item) for item in items[:PREFETCHED])
        for item in items[PREFETCHED:]:
            pending.append(reader.submit(load, item))
            yield pending.popleft().result()
        for future in pending:
            yield future.result()
