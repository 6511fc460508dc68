"""Predictions and metrics over a whole data set."""

import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import jax
import numpy as np
from jax.typing import DTypeLike

from .. import data as reading
from ..core import module
from ..core.module import Module
from ..core.trees import Tree
from ..data import Data
from ..data.batches import Batch, is_container, row_count, sides_of, take
from ..data.indexed import Batching
from ..layers import _inputs
from ..sequences.inputs import to_padded
from ..sequences.padded import Padded, is_padded
from . import scoring, workers
from .placement import Placement
from .programs import KEPT_BETWEEN_CALLS, Programs
from .record import Sums, added, means_of, stacked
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
    """The model's outputs in the test phase, as NumPy arrays. `x` may also be a dataset or batches, as in `fit`.

    If an input is `Padded`, or a list of sequences of different lengths, the outputs that are sequences are `Padded`.
    """
    if not is_container(x) and sides:
        raise ValueError(f"predict: a source gives its own side inputs, but got {list(sides)} too")
    data, placement = reading.opened({"x": x, **sides} if is_container(x) else x), Placement()
    objective = Objective(model, (), compute_dtype)
    programs = Programs(functools.partial(_compiled, _outputs, objective))
    batching = Batching(size=_inputs.whole("predict", "batch_size", batch_size), stateful=True)  # every row stays
    weights, pieces = placement.put((params, state), placement.copied), []
    with workers.together():
        for loaded in data.batches(batching, placement.share):
            pieces.append(outputs := placement.fetch(programs[loaded](placement.spread(loaded), *weights)))
            if any(leaf.shape[:1] != (loaded.rows,) for leaf in jax.tree.leaves(outputs)):
                shapes = jax.tree.map(np.shape, outputs)
                raise ValueError(f"predict: the outputs have shapes {shapes}, but need the batch first")
            if any(np.isnan(leaf).any() for leaf in jax.tree.leaves(outputs)):
                _outputs(objective, loaded.whole(), params, state)  # without jit, a bad id or length raises
    return _joined(pieces)


def _joined(pieces: list[Any]) -> Any:
    """The batches' trees as one. Sequences of different widths become a `Padded`."""

    def join(*parts: Any) -> Any:
        if not any(map(is_padded, parts)) and len({part.shape[1:] for part in parts}) == 1:
            return np.concatenate(parts)
        parts = tuple(p if is_padded(p) else Padded(p, np.full(len(p), p.shape[1], np.int32)) for p in parts)
        width = max(part.values.shape[1] for part in parts)
        values = [
            np.pad(v, [(0, 0), (0, width - v.shape[1])] + [(0, 0)] * (v.ndim - 2)) for v in (p.values for p in parts)
        ]
        return Padded(np.concatenate(values), np.concatenate([part.lengths for part in parts]))

    structure = jax.tree.structure(pieces[0], is_leaf=is_padded)
    return jax.tree.unflatten(structure, map(join, *(jax.tree.leaves(piece, is_leaf=is_padded) for piece in pieces)))


def evaluate(
    model: Module,
    params: Tree,
    state: Tree,
    data: Any,
    *,
    metrics: Mapping[str, Metric] | None = None,
    loss: Metric | None = None,
    host_metrics: Mapping[str, Metric] | None = None,
    batch_size: int = 256,
    compute_dtype: DTypeLike | None = None,
    stateful: bool = False,
) -> dict[str, float]:
    """The weighted mean of each metric over `data`, in the test phase. The options are as in `fit`."""
    objective = Objective.of(model, loss, metrics, compute_dtype, host_metrics)
    if not objective.metrics:
        raise ValueError("evaluate: it needs metrics=, such as {'accuracy': fnet.losses.accuracy}, or loss=")
    size = _inputs.whole("evaluate", "batch_size", batch_size)
    evaluator = Evaluator(objective, reading.opened(data), size, stateful)
    with workers.together():
        return evaluator.means(*evaluator.placement.put((params, state), evaluator.placement.copied))


class Evaluator:
    """`evaluate` on one data set, for weights that are on the devices."""

    def __init__(self, objective: Objective, data: Data, batch_size: int, stateful: bool) -> None:
        self._objective, self._data, self.placement = objective, data, Placement()
        self._batching = Batching(size=batch_size, stateful=stateful, closes_gaps=not stateful)
        self._programs = Programs(functools.partial(_compiled, _totals, objective))

    def means(self, params: Tree, state: Tree) -> dict[str, float]:
        objective, placement = self._objective, self.placement
        sums: Sums = {}
        carry, seen = None, []
        for loaded in self._data.batches(self._batching, placement.share):
            if not loaded.rows:
                continue
            if self._batching.stateful and carry is None:
                carry = placement.put(zero_carry(objective, self._data, loaded.rows), placement.for_rows(loaded.rows))
            totals, for_host, carry = self._programs[loaded](placement.spread(loaded), params, state, carry)
            totals, for_host = placement.fetch((totals, for_host))
            sums = added(sums, totals)
            seen += [for_host] if for_host else []
            if not all(np.isfinite(part).all() for part in totals.values()):  # without jit, a bad label or id raises
                objective.measure(
                    placement.fetch(params), placement.fetch(state), loaded.whole(), train=False, key=None
                )
        if not sums and not seen:
            raise ValueError("nothing in the data counts: it is empty, or every weight is 0")
        scores, whole = means_of(sums), _joined(seen) if seen else ()
        return {
            name: scores[name] if name in scores else scoring.on_host(name, metric, *whole)
            for name, metric in objective.metrics
        }


def zero_carry(objective: Objective, data: Data, rows: int) -> Tree:
    example = take(data.example, np.zeros(rows, int))
    return objective.model.zero_carry(objective.cast(example["x"]), **sides_of(example))


def for_batch(carry: Tree | None, batch: Batch) -> Tree | None:
    """A short last batch continues the first rows."""
    return carry and take(carry, slice(row_count(batch)))


def _outputs(objective: Objective, batch: Batch, params: Tree, state: Tree) -> Any:
    return module.as_outputs(*objective.outputs(params, state, batch, train=False, key=None))


def _totals(objective: Objective, batch: Batch, params: Tree, state: Tree, carry: Tree | None) -> Any:
    carry = for_batch(carry, batch)
    totals, outputs, done = objective.measure(params, state, batch, train=False, key=None, carry=carry)
    outputs = jax.tree.map(lambda leaf: _inputs.widen(leaf) if _inputs.is_float(leaf) else leaf, to_padded(outputs))
    for_host = (outputs, batch.get("y"), batch.get("weight")) if len(totals) < len(objective.metrics) else None
    return stacked(totals), for_host, None if carry is None else module.next_carry(done)


@functools.lru_cache(maxsize=KEPT_BETWEEN_CALLS)
def _compiled(f: Callable[..., Any], objective: Objective, rows: int, shape: Hashable) -> Callable[..., Any]:
    return Placement().jit(functools.partial(f, objective), rows)
