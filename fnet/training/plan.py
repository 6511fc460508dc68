"""The arguments of `fit` that decide what a run computes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
import optax

from ..core import module, trees
from ..core.trees import Tree
from ..layers import _inputs
from ..weights.native import check_matches
from .data import Batch, Dataset, sides_of
from .step import Objective, transformed


@dataclass(frozen=True, kw_only=True)
class Plan:
    objective: Objective
    optimizer: optax.GradientTransformation
    dataset: Dataset
    validation: Dataset | None
    batch_size: int
    seed: int
    params: Tree | None
    state: Tree | None
    transform: Callable[..., Any] | None
    shuffle: bool
    stateful: bool
    patience: int | None

    def __post_init__(self) -> None:
        if self.patience and self.validation is None:
            raise ValueError("fit: patience watches the validation loss, so it needs validation=")
        if self.stateful and self.shuffle:
            raise ValueError("fit: stateful batches continue one another, so they cannot be shuffled")

    @property
    def rows(self) -> int:
        """In a full batch."""
        return min(self.batch_size, self.dataset.size)

    @property
    def steps_per_epoch(self) -> int:
        return -(-self.dataset.size // self.rows)

    def keys(self) -> jax.Array:
        """One for the first weights, and one from which each step's key is derived."""
        return jax.random.split(jax.random.key(self.seed))

    def order(self, epoch: int) -> np.ndarray:
        size = self.dataset.size
        return np.random.default_rng((self.seed, epoch)).permutation(size) if self.shuffle else np.arange(size)

    def first_arrays(self) -> dict[str, Any]:
        """The "params", "state" and "opt_state" before the first step."""
        example, key = self.dataset.read(np.arange(1)), self.keys()[0]
        if self.params is None and self.state is None:
            arrays = jax.jit(self._initialize)(example, key)
        else:
            given = {"params": self.params or {}, "state": self.state or {}}
            arrays = jax.tree.map(_inputs.array, given, is_leaf=trees.is_number_list)
            needed = jax.eval_shape(self._initialize, example, key)
            check_matches("fit: params= with state=", trees.flatten(arrays), trees.flatten(needed))
            arrays["params"] = jax.tree.map(_inputs.widen, arrays["params"])
        return {**arrays, "opt_state": jax.jit(self.optimizer.init)(arrays["params"])}

    def _initialize(self, example: Batch, key: jax.Array) -> dict[str, Any]:
        batch, _ = transformed(example, self.transform, key)
        x, sides = self.objective.cast(batch["x"]), sides_of(batch)
        _, done = module.run(self.objective.model, {}, {}, x, sides, train=True, key=key, initializing=True)
        return {"params": trees.nest(done.params), "state": trees.nest(done.state)}
