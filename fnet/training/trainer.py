"""A run's arrays on the devices, and the compiled step that advances them."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core.trees import Tree
from .data import Batch, Dataset
from .placement import Placement
from .step import Objective, train_step, transformed

IN_FLIGHT = 2  # steps that the devices may run ahead of the host


class Trainer:
    """Holds "params", "state" and "opt_state" in `arrays`, and any `carry`. Steps run ahead of their results."""

    def __init__(
        self,
        objective: Objective,
        optimizer: optax.GradientTransformation,
        transform: Callable[..., Any] | None,
        dataset: Dataset,
        key: jax.Array,
    ) -> None:
        self.placement = placement = Placement()
        self.arrays: dict[str, Any] = {}
        self.carry: Tree | None = None
        self.agreed_signal = 0
        self._objective, self._transform, self._dataset, self._key = objective, transform, dataset, key
        self._pending: deque[tuple[int, np.ndarray, Any]] = deque()
        metrics = dict(objective.metrics)
        step = train_step(
            objective.model,
            loss=metrics.pop("loss"),
            optimizer=optimizer,
            metrics=metrics,
            transform=transform,
            compute_dtype=objective.compute_dtype,
        )
        key_data, impl = np.asarray(jax.random.key_data(key)), jax.random.key_impl(key)

        def advance(arrays: dict[str, Any], carry: Tree | None, batch: Batch, number: Any, signals: Any) -> Any:
            key = jax.random.fold_in(jax.random.wrap_key_data(jnp.asarray(key_data), impl=impl), number)
            done = step(arrays["params"], arrays["state"], arrays["opt_state"], batch, key, carry)
            arrays = {"params": done.params, "state": done.state, "opt_state": done.opt_state}
            return (arrays, done.carry, (objective.stacked(done.totals), None if signals is None else jnp.max(signals)))

        shardings = (placement.copied, placement.by_rows, placement.copied)
        self._advance = placement.jit(advance, donate_argnums=(0, 1), out_shardings=shardings)

    def step(self, number: int, indices: np.ndarray, batch: Batch, signal: int) -> None:
        """Starts step `number`, counted from 1."""
        signals = None
        if jax.process_count() > 1:  # the step itself tells every worker of a signal that one received
            own = np.full(jax.local_device_count(), signal, np.int32)
            signals = jax.make_array_from_process_local_data(self.placement.by_rows, own)
        else:
            self.agreed_signal = signal
        self.arrays, self.carry, report = self._advance(self.arrays, self.carry, batch, np.uint32(number), signals)
        self._pending.append((number, indices, report))

    def results(self, wait: bool) -> Iterator[np.ndarray]:
        """The totals of the older steps, or with `wait`, of all. Raises at a non-finite loss."""
        while len(self._pending) > (0 if wait else IN_FLIGHT):
            number, indices, (totals, signal) = self._pending.popleft()
            totals = np.asarray(totals, np.float64)
            if signal is not None:
                self.agreed_signal = max(self.agreed_signal, int(signal))
            if not np.isfinite(totals).all():
                self._raise_for_bad_values(indices)
                if not np.isfinite(totals[0]).all():
                    raise FloatingPointError(f"the loss is {totals[0, 0]} at step {number}")
            yield totals

    def fetch(self, number: int) -> dict[str, Any]:
        """`arrays` on the host, once they are known to be sound."""
        arrays = self.placement.fetch(self.arrays)
        for path, leaf in jax.tree.leaves_with_path(arrays["params"]):
            if not np.isfinite(leaf).all():
                raise FloatingPointError(f"parameter {jax.tree_util.keystr(path)} is not finite after step {number}")
        return arrays

    def _raise_for_bad_values(self, indices: np.ndarray) -> None:
        """Runs the batch without `jit`, so that a label, id or length out of range raises its own error."""
        batch, key = transformed(self._dataset.read(indices), self._transform, self._key)
        params, state = self.placement.fetch((self.arrays["params"], self.arrays["state"]))
        self._objective.measure(params, state, batch, train=True, key=key)
