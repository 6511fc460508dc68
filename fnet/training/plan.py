"""The arguments of `fit` that decide what a run computes."""

import functools
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax

from ..core import module, trees
from ..core.trees import Path, Tree
from ..data import Data
from ..data.batches import Batch, row_count, sides_of
from ..data.indexed import Batching, Indexed
from ..data.iterables import Batches
from ..layers import _inputs
from ..weights.native import check_matches
from . import optimizing
from .record import Monitor
from .step import Objective, Transform, transformed


@dataclass(frozen=True, kw_only=True)
class Plan:
    objective: Objective
    optimizer: optax.GradientTransformation
    data: Data
    validation: Data | None
    batching: Batching
    params: Any
    state: Tree | None
    opt_state: Any
    transform: Transform | None
    ema: float | None
    monitor: Monitor | None

    def __post_init__(self) -> None:
        batching, names = self.batching, [name for name, _ in self.objective.metrics]
        figures = [name for name in names if name not in self.objective.on_host]
        figures += [f"val_{name}" for name in names if self.validation]
        if self.monitor and self.monitor.name not in figures:
            need = "so it needs validation=" if self.monitor.name.removeprefix("val_") in names else f"not in {figures}"
            raise ValueError(f"fit: the best epoch goes by {self.monitor.name!r}, {need}")
        if self.objective.on_host and self.validation is None:
            raise ValueError("fit: host_metrics are computed on the validation set, so they need validation=")
        if batching.stateful and batching.shuffle:
            raise ValueError("fit: stateful batches continue one another, so they cannot be shuffled")
        if isinstance(self.data, Batches) and (batching.shuffle or batching.drop_last):
            raise ValueError("fit: data comes in batches, so shuffle and drop_last are up to what makes those")
        if self.ema is not None and (isinstance(self.ema, bool) or not 0 <= self.ema < 1):
            raise ValueError(f"fit: ema is {self.ema!r}, but needs to be a decay from 0 to below 1, such as 0.999")
        if self.opt_state is not None and self.params is None:
            raise ValueError("fit: opt_state needs the params= that it belongs to")

    def check_lasts(self, epochs: int) -> None:
        for name, data in (("data", self.data), ("validation", self.validation)):
            if epochs > 1 and isinstance(data, Batches) and data.is_one_shot:
                raise ValueError(
                    f"fit: {name} is an iterator, which lasts one epoch of the {epochs}; give a function that makes it"
                )

    @property
    def rows(self) -> int:
        """In a full batch."""
        if isinstance(self.data, Indexed):
            return min(self.batching.size, self.data.size)
        return row_count(self.data.first)

    @functools.cached_property
    def batches_per_epoch(self) -> int | None:
        return self.data.batch_count(self.batching)

    def keys(self) -> jax.Array:
        """One for the first weights, and one from which each step's key is derived."""
        return jax.random.split(jax.random.key(self.batching.seed))

    def first_arrays(self) -> tuple[dict[str, Any], set[Path]]:
        """The "params", "state", "opt_state" and any "ema" before the first step, and which paths are frozen."""
        example, key = self.data.example, self.keys()[0]
        frozen: set[Path] = set()
        initialize = functools.partial(self._initialize, frozen)
        if self.params is None and self.state is None:
            arrays = jax.jit(initialize)(example, key)
        else:
            given = {"params": self.params or {}, "state": self.state or {}}
            arrays = jax.tree.map(_inputs.array, given, is_leaf=trees.is_number_list)
            found = {**arrays, "params": optimizing.differentiated(arrays["params"])}
            needed = jax.eval_shape(initialize, example, key)
            check_matches("fit: params= with state=", trees.flatten(found), trees.flatten(needed))
            arrays["params"] = jax.tree.map(_inputs.widen, arrays["params"])
        if not isinstance(arrays["params"], optax.LookaheadParams):
            arrays["params"] = optimizing.first_iterate(self.optimizer, arrays["params"])
        arrays["opt_state"] = self._first_opt_state(arrays["params"])
        if self.ema is not None:
            arrays["ema"] = optimizing.evaluated(arrays["params"], arrays["opt_state"], frozen)
        return arrays, frozen

    def _first_opt_state(self, params: Any) -> Any:
        if self.opt_state is None:
            return jax.jit(self.optimizer.init)(params)
        needed = jax.eval_shape(self.optimizer.init, params)
        got, needs = (
            (jax.tree.structure(s), list(map(jnp.shape, jax.tree.leaves(s)))) for s in (self.opt_state, needed)
        )
        if got != needs:
            raise ValueError(f"fit: opt_state is not this optimiser's for these parameters: it is {got}, not {needs}")
        return self.opt_state

    def _initialize(self, frozen: set[Path], example: Batch, key: jax.Array) -> dict[str, Any]:
        batch = jax.tree.map(lambda row: jnp.broadcast_to(row, (self.rows, *row.shape[1:])), example)
        batch, _ = transformed(batch, self.transform, key)
        x, sides = self.objective.cast(batch["x"]), sides_of(batch)
        _, done = module.run(self.objective.model, {}, {}, x, sides, train=True, key=key, initializing=True)
        frozen.update(done.frozen)
        return {"params": trees.nest(done.params), "state": trees.nest(done.state)}
