"""Whether `data[...]` takes one index and gives an example, or takes an array of them and gives a batch."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from .batches import Batch, as_batch, as_columns, collated, digest, has_base, row_count
from .indexed import Examples, Indexed, Source

OF_EXAMPLES = ("Dataset", "MapDataset")
"""The base classes of PyTorch, Hugging Face and Grain."""


def indexed(data: Any) -> Indexed:
    """By its `batched` attribute, by its class, or else by trying both readings. Raises if they disagree."""
    if isinstance(declared := getattr(data, "batched", None), bool):
        return Source(data) if declared else Examples(data)
    single = _attempt(lambda: collated([data[0]]))
    if isinstance(single, Exception):
        source = Source(data)
        if isinstance(batch := _attempt(lambda: source.example), Exception):
            single.add_note(f"That was data[0], as an example. For data[indices], as a batch, fnet got {batch!r:.200}")
            raise single
        return source
    is_known = any(has_base(data, name) for name in OF_EXAMPLES)
    return Source(data) if not is_known and _takes_arrays(data, single) else Examples(data)


def _takes_arrays(data: Any, single: Batch) -> bool:
    """For data that gives something for an index."""
    indices, counts = np.array([len(data) - 1, 0, len(data) // 2]), (1, 2, 3, 3)
    batches = [_attempt(lambda count=count: as_batch(data[indices[:count]])) for count in counts]  # type: ignore[misc]
    if any(isinstance(batch, Exception) or row_count(batch) != count for batch, count in zip(batches, counts)):
        return False
    examples = _attempt(lambda: collated([data[index] for index in indices.tolist()]))
    if isinstance(examples, Exception) or digest(examples) == digest(batches[2]):
        return True
    if _shapes(examples) == _shapes(batches[2]) and digest(batches[2]) != digest(batches[3]):
        return False  # random values cannot be compared, and an index does give an example
    if _shapes(single) == [(1, *shape) for shape in _shapes(batches[0])]:  # it makes an array of the index
        return True
    raise ValueError(
        f"data, a {type(data).__name__}, gives one thing for an index and another for an array of indices; set its "
        "attribute `batched` to False if data[i] is an example, or to True if data[indices] is a batch"
    )


def _shapes(columns: Batch) -> list[tuple[int, ...]]:
    return [getattr(leaf, "shape", ()) for leaf in jax.tree.leaves(columns)]


def _attempt(read: Callable[[], Batch]) -> Any:
    """The columns, or what was raised."""
    try:
        return as_columns(read())
    except Exception as error:
        return error
