"""Reading data, in any form that users hold it, as batches on the host."""

from typing import Any

from . import reading
from .batches import has_base, is_container
from .indexed import Arrays, Indexed
from .iterables import Batches

Data = Indexed | Batches


def opened(data: Any) -> Data:
    """Any of the forms that `fit` takes."""
    if is_container(data):
        return Arrays(data)
    if has_base(data, "IterableDataset"):
        raise ValueError(
            "data is an IterableDataset, which may give examples or batches; wrap it in a DataLoader, or give a "
            "function that returns its batches"
        )
    if hasattr(data, "__len__") and hasattr(data, "__getitem__") and not _is_batched_by_grain(data):
        if len(data) == 0:
            raise ValueError("data is empty")
        return reading.indexed(data)
    if callable(data) or hasattr(data, "__iter__"):
        return Batches(data)
    raise ValueError(f"data is a {type(data).__name__}, but needs to be (x, y), a dict, a dataset or batches of those")


def _is_batched_by_grain(data: Any) -> bool:
    return has_base(data, "BatchMapDataset") or (
        has_base(data, "MapDataset") and any(map(_is_batched_by_grain, data.parents))
    )
