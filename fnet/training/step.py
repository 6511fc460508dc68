"""One step of training or evaluation, as a pure function."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array
from jax.typing import DTypeLike

from ..core import module, trees
from ..core.module import Module
from ..core.scope import Pass
from ..core.trees import Tree
from ..layers import _inputs
from ..sequences.inputs import Stepped, values_of
from .data import Batch, as_batch, sides_of
from .scoring import Metric, total

Totals = dict[str, Array]
"""For each metric, a pair: its weighted sum over a batch, and the sum of the weights."""


class Step(NamedTuple):
    """What a training step returns. `loss` is the batch's weighted mean; `totals` holds the loss and the metrics."""

    params: Tree
    state: Tree
    opt_state: Any
    carry: Tree | None
    loss: Array
    totals: Totals


@dataclass(frozen=True)
class Objective:
    """A model with the things that are measured on its outputs."""

    model: Module
    metrics: tuple[tuple[str, Metric], ...]
    compute_dtype: DTypeLike | None

    @staticmethod
    def of(
        model: Module, loss: Metric | None, metrics: Mapping[str, Metric] | None, compute_dtype: DTypeLike | None
    ) -> "Objective":
        metrics = {} if metrics is None else metrics
        if not isinstance(metrics, Mapping) or (loss is not None and "loss" in metrics):
            raise ValueError(f"metrics is {metrics!r}, but needs to be a dict of functions, none of them named 'loss'")
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise ValueError(f"compute_dtype is {compute_dtype}, but needs to be a floating dtype")
        return Objective(model, (*[("loss", loss)] * (loss is not None), *metrics.items()), compute_dtype)  # type: ignore[arg-type]

    def stacked(self, totals: Totals) -> Array:
        """(metrics, 2), which takes a single transfer to the host."""
        return jnp.stack([totals[name] for name, _ in self.metrics])

    def means(self, sums: Any) -> dict[str, float]:
        if any(weight == 0 for _, weight in sums):
            raise ValueError("nothing in the data counts: every weight or length is 0")
        return {name: float(total / weight) for (name, _), (total, weight) in zip(self.metrics, sums)}

    def outputs(self, params: Tree, state: Tree, batch: Batch, **options: Any) -> tuple[Any, Pass]:
        """`options` are those of `module.run`."""
        x, params = self.cast(batch["x"]), self._cast_tables(params)
        return module.run(self.model, params, state, x, sides_of(batch), rows=batch.get("rows"), **options)

    def measure(self, params: Tree, state: Tree, batch: Batch, **options: Any) -> tuple[Totals, Pass]:
        outputs, done = self.outputs(params, state, batch, **options)
        if any(isinstance(leaf, Stepped) for leaf in jax.tree.leaves(outputs)):
            done.unused.discard("lengths")
        module.check_used(done)
        weights = [_inputs.array(values_of(batch[name])) for name in ("rows", "weight") if name in batch]
        return {name: total(name, metric, outputs, batch["y"], weights) for name, metric in self.metrics}, done

    def cast(self, x: Any) -> Any:
        if self.compute_dtype is None:
            return x
        return jax.tree.map(lambda leaf: leaf.astype(self.compute_dtype) if _inputs.is_float(leaf) else leaf, x)

    def _cast_tables(self, params: Tree) -> Tree:
        """Layers follow their input's dtype; an embedding has no floating input, so it follows its table's."""
        return trees.nest(
            {path: self.cast(p) if path[-1] == "table" else p for path, p in trees.flatten(params).items()}
        )


def train_step(
    model: Module,
    *,
    loss: Metric,
    optimizer: optax.GradientTransformation,
    metrics: Mapping[str, Metric] | None = None,
    transform: Callable[[Array, Any], Any] | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Callable[..., Step]:
    """The step that `fit` repeats: a pure `step(params, state, opt_state, batch, key=None, carry=None) -> Step`.

    `batch` is `(x, y)` or a dict, and the other options are as in `fit`. With a `carry`, the model streams, and
    no gradient flows into earlier chunks. Wrap the step in `jax.jit`.
    """
    objective = Objective.of(model, loss, metrics, compute_dtype)

    def step(
        params: Tree, state: Tree, opt_state: Any, batch: Any, key: Array | None = None, carry: Tree | None = None
    ) -> Step:
        batch, key = transformed(
            batch if isinstance(batch, dict) and "rows" in batch else as_batch(batch), transform, key
        )
        frozen = set()

        def mean_loss(params: Tree) -> tuple[Array, Any]:
            totals, done = objective.measure(params, state, batch, train=True, key=key, carry=carry)
            frozen.update(done.frozen)
            summed, weight = totals["loss"]
            after = trees.nest(done.state), None if carry is None else module.next_carry(done)
            return summed / jnp.where(weight > 0, weight, 1), (after, totals)

        (mean, ((state, carry), totals)), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        # Weight decay would move a frozen parameter although its gradient is zero.
        new = jax.tree.map_with_path(
            lambda path, old, new: old if trees.is_under(tuple(entry.key for entry in path), frozen) else new,
            params,
            optax.apply_updates(params, updates),
        )
        return Step(new, state, opt_state, carry, mean, totals)

    return step


def transformed(batch: Batch, transform: Callable[[Array, Any], Any] | None, key: Array | None) -> tuple[Batch, Any]:
    """The batch with `x = transform(key, x)`, and a key that is left for the model."""
    if transform is None:
        return batch, key
    if key is None:
        raise ValueError("transform needs a key for the step")
    own, left = jax.random.split(key)
    return {**batch, "x": transform(own, batch["x"])}, left
