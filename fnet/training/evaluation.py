"""Predictions and metrics over a whole data set."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from ..core import module
from ..core.module import Module
from ..core.trees import Tree
from ..layers import _inputs
from ..sequences.padded import is_padded, pad
from .data import Batch, Dataset, is_source, sides_of
from .placement import Placement
from .scoring import Metric
from .step import Objective


def predict(
    model: Module,
    params: Tree,
    state: Tree,
    x: Any,
    *,
    batch_size: int = 256,
    compute_dtype: DTypeLike | None = None,
    **sides: Any,
) -> Any:
    """The model's outputs in the test phase, as NumPy arrays. `x` may also be a source, as in `fit`.

    If an input is `Padded`, so are the outputs that are sequences.
    """
    if is_source(x) and sides:
        raise ValueError(f"predict: a source gives its own side inputs, but got {list(sides)} too")
    dataset, placement = Dataset(x if is_source(x) else {"x": x, **sides}, needs=("x",)), Placement()
    objective, size = Objective(model, (), compute_dtype), _batch_size("predict", batch_size, dataset)
    weights, pieces = placement.put((params, state), placement.copied), []
    for indices, batch in placement.batches(dataset, np.arange(dataset.size), size):
        outputs = placement.fetch(_compiled(_outputs, objective)(*weights, batch))
        if any(leaf.shape[:1] != (placement.padded(size),) for leaf in jax.tree.leaves(outputs)):
            raise ValueError(
                f"predict: the outputs have shapes {jax.tree.map(np.shape, outputs)}, but need the batch first"
            )
        pieces.append(jax.tree.map(lambda leaf: leaf[: len(indices)], outputs))  # noqa: B023
        if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(pieces[-1])):
            _outputs(objective, params, state, dataset.read(indices))  # without jit, a bad id or length raises
    return jax.tree.map(_joined, *pieces, is_leaf=is_padded)


def _joined(*batches: Any) -> Any:
    if not is_padded(batches[0]):
        return np.concatenate(batches)
    width = max(batch.values.shape[1] for batch in batches)  # a source may pad each batch on its own
    return pad([row for batch in batches for row in batch.unpad()], width)


def evaluate(
    model: Module,
    params: Tree,
    state: Tree,
    data: Any,
    *,
    metrics: Mapping[str, Metric] | None = None,
    loss: Metric | None = None,
    batch_size: int = 256,
    compute_dtype: DTypeLike | None = None,
    stateful: bool = False,
) -> dict[str, float]:
    """The weighted mean of each metric over `data`, in the test phase. The options are as in `fit`."""
    objective = Objective.of(model, loss, metrics, compute_dtype)
    if not objective.metrics:
        raise ValueError("evaluate: it needs metrics=, such as {'accuracy': fnet.losses.accuracy}, or loss=")
    dataset, placement = Dataset(data), Placement()
    params, state = placement.put((params, state), placement.copied)
    return means(objective, placement, params, state, dataset, _batch_size("evaluate", batch_size, dataset), stateful)


def means(
    objective: Objective, placement: Placement, params: Tree, state: Tree, dataset: Dataset, size: int, stateful: bool
) -> dict[str, float]:
    """`evaluate`, for weights that are on the devices."""
    sums, carry = np.zeros((len(objective.metrics), 2)), None
    for indices, batch in placement.batches(dataset, np.arange(dataset.size), size):
        if stateful and carry is None:
            carry = placement.put(zero_carry(objective, dataset, placement.padded(size)), placement.by_rows)
        totals, carry = _compiled(_totals, objective)(params, state, batch, carry)
        sums += (totals := placement.fetch(totals))
        if not np.isfinite(totals).all():  # without jit, a bad label, id or length raises
            _totals(objective, placement.fetch(params), placement.fetch(state), dataset.read(indices), None)
    return objective.means(sums)


def zero_carry(objective: Objective, dataset: Dataset, rows: int) -> Tree:
    example = jax.tree.map(lambda leaf: leaf.repeat(rows, 0), dataset.read(np.arange(1)))
    return objective.model.zero_carry(objective.cast(example["x"]), **sides_of(example))


def _batch_size(name: str, batch_size: int, dataset: Dataset) -> int:
    return min(_inputs.whole(name, "batch_size", batch_size), dataset.size)


def _outputs(objective: Objective, params: Tree, state: Tree, batch: Batch) -> Any:
    outputs, done = objective.outputs(params, state, batch, train=False, key=None)
    return module.as_outputs(outputs, done)


def _totals(objective: Objective, params: Tree, state: Tree, batch: Batch, carry: Tree | None) -> Any:
    totals, done = objective.measure(params, state, batch, train=False, key=None, carry=carry)
    return objective.stacked(totals), None if carry is None else module.next_carry(done)


@functools.lru_cache(maxsize=32)
def _compiled(f: Callable[..., Any], objective: Objective) -> Callable[..., Any]:
    return Placement().jit(functools.partial(f, objective))
