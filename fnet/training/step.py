"""One step of training or evaluation, as a pure function."""

import inspect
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
from ..data.batches import Batch, as_batch, sides_of
from ..layers import _inputs
from ..sequences.inputs import Stepped, values_of
from . import optimizing, scoring
from .scoring import Metric

Totals = dict[str, Array]
"""For each metric, a pair: its weighted sum over a batch, and the sum of the weights."""
Transform = Callable[..., Any]
"""`f(key, x) -> x`, or `f(key, x, y) -> (x, y)`."""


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
    """A model with the things that are measured on its outputs. Those named in `on_host` see a whole data set."""

    model: Module
    metrics: tuple[tuple[str, Metric], ...]
    compute_dtype: DTypeLike | None
    on_host: frozenset[str] = frozenset()

    @staticmethod
    def of(
        model: Module,
        loss: Metric | None,
        metrics: Mapping[str, Metric] | None,
        compute_dtype: DTypeLike | None,
        host_metrics: Mapping[str, Metric] | None = None,
    ) -> "Objective":
        named = {} if loss is None else {"loss": loss}
        for what, more in {"metrics": metrics or {}, "host_metrics": host_metrics or {}}.items():
            if not isinstance(more, Mapping) or named.keys() & more.keys():
                raise ValueError(f"{what} is {more!r}, but needs to be a dict of functions, none named {list(named)}")
            named |= more
        if compute_dtype is not None and not jnp.issubdtype(compute_dtype, jnp.floating):
            raise ValueError(f"compute_dtype is {compute_dtype}, but needs to be a floating dtype")
        return Objective(model, tuple(named.items()), compute_dtype, frozenset(host_metrics or ()))

    def outputs(self, params: Tree, state: Tree, batch: Batch, **options: Any) -> tuple[Any, Pass]:
        """`options` are those of `module.run`."""
        x, params = self.cast(batch["x"]), self._cast_tables(params)
        return module.run(self.model, params, state, x, sides_of(batch), **options)

    def measure(self, params: Tree, state: Tree, batch: Batch, **options: Any) -> tuple[Totals, Any, Pass]:
        """The totals of the metrics that can be traced, the outputs, and the pass."""
        outputs, done = self.outputs(params, state, batch, **options)
        if any(isinstance(leaf, Stepped) for leaf in jax.tree.leaves(outputs)):
            done.unused.discard("lengths")
        module.check_used(done)
        return self.totals(outputs, batch), outputs, done

    def totals(self, outputs: Any, batch: Batch) -> Totals:
        rows, totals = len(jax.tree.leaves(module.as_inputs(batch["x"]))[0]), {}
        weight = _inputs.array(values_of(batch["weight"])) if "weight" in batch else None
        for name, metric in self.metrics:
            try:
                if name not in self.on_host:
                    totals[name] = scoring.total(name, metric, outputs, batch.get("y"), weight, rows)
            except Exception as error:
                if name == "loss" or not scoring.needs_concrete_values(error):
                    raise
        return totals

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
    transform: Transform | None = None,
    compute_dtype: DTypeLike | None = None,
) -> Callable[..., Step]:
    """The step that `fit` repeats: a pure `step(params, state, opt_state, batch, key=None, carry=None) -> Step`.

    `batch` is `(x, y)`, a dict or `x` alone, and the other options are as in `fit`. With a `carry`, the model streams,
    and no gradient flows into earlier chunks. For `optax.lookahead`, `params` are its `LookaheadParams`. A row of
    weight 0 cannot be dropped here, so a row that counts stands in for it. Wrap the step in `jax.jit`.
    """
    return step_of(Objective.of(model, loss, metrics, compute_dtype), optimizer, transform)


def step_of(
    objective: Objective, optimizer: optax.GradientTransformation, transform: Transform | None
) -> Callable[..., Step]:
    def step(
        params: Tree, state: Tree, opt_state: Any, batch: Any, key: Array | None = None, carry: Tree | None = None
    ) -> Step:
        batch, key = transformed(_harmless(as_batch(batch), is_streamed=carry is not None), transform, key)
        frozen = set()

        def mean_loss(params: Tree) -> tuple[Array, Any]:
            totals, _, done = objective.measure(params, state, batch, train=True, key=key, carry=carry)
            frozen.update(done.frozen)
            summed, weight = totals["loss"]
            after = trees.nest(done.state), None if carry is None else module.next_carry(done)
            return summed / jnp.where(weight > 0, weight, 1), (after, totals)

        (mean, (after, totals)), gradients = jax.value_and_grad(mean_loss, has_aux=True)(
            optimizing.differentiated(params)
        )
        if "weight" in batch:  # if no row counts, none could stand in for the others
            gradients = jax.tree.map(lambda gradient: jnp.where(totals["loss"][1] > 0, gradient, 0), gradients)
        changes, opt_state = optimizing.updates(
            optimizer, params, opt_state, mean, gradients, lambda p: mean_loss(p)[0]
        )
        return Step(optimizing.applied(params, changes, frozen), after[0], opt_state, after[1], mean, totals)

    return step


def _harmless(batch: Batch, is_streamed: bool) -> Batch:
    """Without anything in the rows of weight 0 that could put a NaN into a gradient."""
    if "weight" not in batch:
        return batch
    rest = module.as_inputs(dict(batch))
    weight = values_of(rest.pop("weight"))
    counts = (weight != 0).reshape(len(weight), -1).any(1)

    def replaced(leaf: Array) -> Array:
        # A stream's row of weight 0 may be there to warm its carry up.
        other = jnp.nan_to_num(leaf, posinf=0, neginf=0) if is_streamed else leaf[counts.argmax()][None]
        return jnp.where(_inputs.trailing(counts, leaf.ndim), leaf, other)

    return {**jax.tree.map(replaced, rest), "weight": weight}


def transformed(batch: Batch, transform: Transform | None, key: Array | None) -> tuple[Batch, Any]:
    """The batch after `transform`, and a key that is left for the model."""
    if transform is None:
        return batch, key
    if key is None:
        raise ValueError("transform needs a key for the step")
    own, left = jax.random.split(key)
    if not _takes_targets(transform):
        return {**batch, "x": transform(own, batch["x"])}, left
    result = transform(own, batch["x"], batch.get("y"))
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ValueError(f"transform takes (key, x, y), so it must give (x, y), but gave a {type(result).__name__}")
    return {**batch, "x": result[0], "y": result[1]}, left


def _takes_targets(transform: Transform) -> bool:
    """Whether it needs a third argument, or has one called `y`."""
    third = list(inspect.signature(transform).parameters.values())[2:3]
    return any(p.kind <= p.POSITIONAL_OR_KEYWORD and (p.default is p.empty or p.name == "y") for p in third)
