"""Data that comes as one batch after another: a `DataLoader`, a generator, or a function that returns one."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np

from . import batches
from .batches import Batch, Loaded, Share
from .indexed import Batching


class Batches:
    """Each epoch goes through it once. The iterator that gave `example` serves the first.

    Attributes:
        is_one_shot: it is a generator or the like, and so has one epoch in it.
        tracks_position: whether to keep `position` and `digest` up to date, for checkpoints.
        position: what its own means say of the last batch that was taken, if it has such means.
        digest: of the batches that were taken in this epoch.
        has_diverged: the batches that a restart skipped were not those that the run had taken.
    """

    def __init__(self, data: Any) -> None:
        self._data, self.is_one_shot = data, _is_one_shot(data)
        self.tracks_position, self.position, self.digest, self.has_diverged = False, None, 0, False
        self._is_fresh, self._first_pass = True, self._begin()
        first = next(self._first_pass, None)
        if first is None:
            raise ValueError("data is empty; a generator may have been used up")
        self.first, self._first_position = self._converted(first), self._position_of(self._first_pass)
        self.example = batches.take(self.first, slice(1))

    def _begin(self) -> Iterator[Any]:
        made = self._data if hasattr(self._data, "__iter__") else self._data()
        if isinstance(made, Mapping) or hasattr(made, "__array__") or not hasattr(made, "__iter__"):
            raise ValueError(f"data() gave a {type(made).__name__}, but needs to give an iterable of batches")
        return iter(made)

    def _converted(self, batch: Any) -> Batch:
        if getattr(getattr(self._data, "collate_fn", None), "__name__", "") == "default_collate":
            batch = _with_tuples(batch)
        elif isinstance(batch, list) and len(batch) == 1:
            batch = tuple(batch)
        # A copy, since a step may still be reading it when the iterable fills the same buffer again.
        return jax.tree.map(np.array, batches.padded(batches.as_columns(batches.as_batch(batch)), {}))

    def _rest(self, iterator: Iterator[Any]) -> Iterator[Batch]:
        while (batch := next(iterator, None)) is not None:  # `for` would call `iter`, at which some start over
            yield self._converted(batch)

    def batch_count(self, batching: Batching) -> int | None:
        try:
            return len(self._data)
        except TypeError:
            return None

    def describe(self) -> tuple[str, bool]:
        """What it holds, and whether a restart can give the same batches."""
        steps = [leaf.shape[2:] for leaf in jax.tree.leaves(self.first)]
        kind = f"batches of {jax.tree.structure(self.first)} with {steps} beyond axis 1"
        if hasattr(self._data, "load_state_dict"):  # a second pass would move its generator on
            return kind, True
        if isinstance(self._data, Iterator) or (_is_one_shot(again := self._begin()) and again is self._first_pass):
            return kind, True  # a second look would use it up, so it is checked as it is skipped
        first, second = self.first, self._converted(next(again))
        if again is self._first_pass:  # it has started over, as a DataLoader with persistent workers does
            self.first = second
        if (digest := batches.digest(first)) != batches.digest(second):
            return kind, self._first_position is not None
        return f"{kind}, the first with digest {digest:08x}", True

    def _position_of(self, iterator: Any) -> Any:
        """The protocols of torchdata's `StatefulDataLoader` and of Grain's iterators."""
        if hasattr(self._data, "load_state_dict"):
            generator = getattr(self._data, "generator", None)  # later epochs' orders depend on it too
            return _storable((self._data.state_dict(), generator and generator.get_state()))
        return _storable(iterator.get_state()) if hasattr(iterator, "set_state") else None

    def batches(self, batching: Batching, share: Share, epoch: int = 0, start: int = 0) -> Iterator[Loaded]:
        """From batch `start` on. After a restart, `position` and `digest` must be the checkpoint's."""
        iterator, remaining = self._resumed(start)

        def load(batch: Batch) -> Loaded:
            if self.tracks_position:
                self.digest = batches.digest(batch, self.digest)
                self.position = self._first_position if batch is self.first else self._position_of(iterator)
            return Loaded.of(batches.without_idle_rows(batch, batching.stateful), share)

        return map(load, remaining)

    def _resumed(self, start: int) -> tuple[Iterator[Any], Iterator[Batch]]:
        is_fresh, self._is_fresh = self._is_fresh, False
        if is_fresh and self.position is not None and hasattr(self._data, "load_state_dict"):
            state, generator = _restored(self.position)
            self._data.load_state_dict(state)
            iterator = self._begin()
            if generator is not None:
                self._data.generator.set_state(generator)
            if not start:  # that was the end of an epoch, which the next one follows
                next(iterator, None)
                iterator = self._begin()
        elif is_fresh and self.position is not None and start:
            iterator = self._first_pass
            iterator.set_state(_restored(self.position))  # type: ignore[attr-defined]
        else:
            iterator = self._first_pass if is_fresh else self._begin()
            remaining = itertools.chain([self.first] * is_fresh, self._rest(iterator))
            saved, self.digest = self.digest, 0
            for batch in itertools.islice(remaining, start):
                self.digest = batches.digest(batch, self.digest)
            self.has_diverged = bool(start) and saved != self.digest
            return iterator, remaining
        self.digest = self.digest if start else 0
        return iterator, self._rest(iterator)


def _is_one_shot(data: Any) -> bool:
    """An iterator of a user's own class may well start over."""
    return isinstance(data, Iterator) and type(data).__module__ in ("builtins", "itertools")


def _with_tuples(batch: Any) -> Any:
    """PyTorch's default collation makes a list of each tuple."""
    if isinstance(batch, Mapping):
        return {name: _with_tuples(part) for name, part in batch.items()}
    return tuple(map(_with_tuples, batch)) if isinstance(batch, list | tuple) else batch


def _storable(position: Any) -> Any:
    """With bytes and PyTorch's tensors, such as a generator's state, as marked arrays."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, bytes):
            return {"fnet bytes": np.frombuffer(leaf, np.uint8)}
        return {"fnet tensor": leaf.numpy().copy()} if batches.has_base(leaf, "Tensor") else leaf

    return jax.tree.map(convert, position)


def _restored(position: Any) -> Any:
    def is_marked(node: Any) -> bool:
        return isinstance(node, dict) and list(node) in (["fnet bytes"], ["fnet tensor"])

    def convert(node: Any) -> Any:
        if not is_marked(node):
            return node
        if "fnet bytes" in node:
            return node["fnet bytes"].tobytes()
        import torch

        return torch.tensor(node["fnet tensor"])

    return jax.tree.map(convert, position, is_leaf=is_marked)
