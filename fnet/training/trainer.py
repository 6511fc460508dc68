"""A run in progress: its arrays on the devices, and the compiled step that advances them."""

import dataclasses
import functools
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.trees import Tree
from . import evaluation, signature
from .checkpointer import Checkpointer
from .data import Batch
from .placement import Placement
from .plan import Plan
from .record import Record, Run
from .step import train_step, transformed

IN_FLIGHT = 2  # steps that the devices may run ahead of the host


class Trainer:
    """Steps run ahead of their results, which are collected a little later.

    Attributes:
        record: where the run stands.
        agreed_signal: a signal that some worker received and that all know of, or 0.
        on_step: is told the epoch's mean loss so far, as each step's result arrives.
    """

    def __init__(self, plan: Plan) -> None:
        self.record, self.agreed_signal = Record(), 0
        self.on_step: Callable[[float], None] = lambda loss: None
        self._plan, self._placement = plan, Placement()
        self._arrays = self._placement.put(plan.first_arrays(), self._placement.copied)
        rows = self._placement.padded(plan.rows)
        self._zero_carry = evaluation.zero_carry(plan.objective, plan.dataset, rows) if plan.stateful else None
        self._carry: Tree | None = None
        self._best: dict[str, Any] | None = None
        self._pending: deque[tuple[int, np.ndarray, Any]] = deque()
        self._advance = self._compile()

    def _compile(self) -> Callable[..., Any]:
        plan, placement, metrics = self._plan, self._placement, dict(self._plan.objective.metrics)
        step = train_step(
            plan.objective.model,
            loss=metrics.pop("loss"),
            optimizer=plan.optimizer,
            metrics=metrics,
            transform=plan.transform,
            compute_dtype=plan.objective.compute_dtype,
        )

        def advance(arrays: dict[str, Any], carry: Tree | None, batch: Batch, number: Any, signals: Any) -> Any:
            done = step(**arrays, batch=batch, key=jax.random.fold_in(plan.keys()[1], number), carry=carry)
            report = plan.objective.stacked(done.totals), None if signals is None else jnp.max(signals)
            return {name: getattr(done, name) for name in arrays}, done.carry, report

        shardings = (placement.copied, placement.by_rows, placement.copied)
        return placement.jit(advance, donate_argnums=(0, 1), out_shardings=shardings)

    def rest_of_epoch(self) -> Iterator[tuple[np.ndarray, Batch]]:
        epoch, done = divmod(self.record.step, self._plan.steps_per_epoch)
        if not done:
            self._carry = self._placement.put(self._zero_carry, self._placement.by_rows)
        return self._placement.batches(self._plan.dataset, self._plan.order(epoch), self._plan.rows, done)

    def step(self, indices: np.ndarray, batch: Batch, signal: int) -> None:
        """Starts a step. `signal` is one that this worker has received, or 0."""
        signals = None
        if jax.process_count() > 1:  # the step itself tells the other workers
            own = np.full(jax.local_device_count(), signal, np.int32)
            signals = jax.make_array_from_process_local_data(self._placement.by_rows, own)
        else:
            self.agreed_signal = signal
        self.record.step += 1
        number = np.uint32(self.record.step)
        self._arrays, self._carry, report = self._advance(self._arrays, self._carry, batch, number, signals)
        self._pending.append((self.record.step, indices, report))
        self._collect(leave=IN_FLIGHT)

    def finish_epoch(self) -> dict[str, float]:
        """Validates, adds the epoch to the history, and returns its figures."""
        self._collect()
        plan, record, params, state = self._plan, self.record, self._arrays["params"], self._arrays["state"]
        figures = plan.objective.means(record.sums)
        if plan.validation:
            scores = evaluation.means(
                plan.objective, self._placement, params, state, plan.validation, plan.rows, plan.stateful
            )
            figures |= {f"val_{name}": score for name, score in scores.items()}
        record.history.append({"epoch": len(record.history) + 1, **figures})
        record.sums = None
        if plan.patience and record.best_epoch == len(record.history):
            self._best = self._placement.fetch({"params": params, "state": state})
        return figures

    def run(self) -> Run:
        """A copy of the run so far, which later steps leave alone."""
        arrays, best = jax.device_put((self._fetch(), self._best))
        history = [dict(entry) for entry in self.record.history]
        return Run(**arrays, history=history, best=best and Run(**best, history=history[: self.record.best_epoch]))

    def save(self, checkpoints: Checkpointer) -> None:
        self._collect()
        # Without the filling, which depends on the number of devices.
        carry = jax.tree.map(lambda rows: rows[: self._plan.rows], self._placement.fetch(self._carry))
        notes = {"run": self._signature, "record": dataclasses.asdict(self.record)}
        checkpoints.save(self.record.step, {**self._fetch(), "best": self._best, "carry": carry}, notes)

    def resume(self, checkpoints: Checkpointer) -> None:
        this_run = self._signature

        def like(notes: Any) -> Any:
            signature.check(notes["run"], this_run, checkpoints.directory)
            return {**self._arrays, "best": None, "carry": None}

        if saved := checkpoints.restore(like):
            self.record, self._best = Record(**saved.notes["record"]), saved.tree.pop("best")
            filled = jax.tree.map(
                lambda rows, zeros: np.concatenate([rows, zeros[len(rows) :]]),
                saved.tree.pop("carry"),
                self._zero_carry,
            )
            self._carry = self._placement.put(filled, self._placement.by_rows)
            self._arrays = self._placement.put(saved.tree, self._placement.copied)

    @functools.cached_property
    def _signature(self) -> signature.Signature:
        return signature.of_run(self._plan, self._arrays["params"], self._arrays["state"])

    def _collect(self, leave: int = 0) -> None:
        """Adds up the results of all but the last `leave` steps. Raises at a non-finite loss."""
        while len(self._pending) > leave:
            number, indices, (totals, signal) = self._pending.popleft()
            totals = np.asarray(totals, np.float64)
            if signal is not None:
                self.agreed_signal = max(self.agreed_signal, int(signal))
            if not np.isfinite(totals).all():
                self._raise_for_bad_values(indices)
                if not np.isfinite(totals[0]).all():
                    hint = "; for CTC, a row has too few steps for its labels" if totals[0, 0] == np.inf else ""
                    raise FloatingPointError(f"the loss is {totals[0, 0]} at step {number}{hint}")
            sums = self.record.sums = (totals if self.record.sums is None else totals + self.record.sums).tolist()
            self.on_step(sums[0][0] / (sums[0][1] or 1))

    def _fetch(self) -> dict[str, Any]:
        """The arrays on the host, once the parameters are known to be sound."""
        arrays = self._placement.fetch(self._arrays)
        for path, leaf in jax.tree.leaves_with_path(arrays["params"]):
            if not np.isfinite(leaf).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise FloatingPointError(f"parameter {name!r} is not finite after step {self.record.step}")
        return arrays

    def _raise_for_bad_values(self, indices: np.ndarray) -> None:
        """Runs the batch without `jit`, so that a label, id or length out of range raises its own error."""
        batch, key = transformed(self._plan.dataset.read(indices), self._plan.transform, self._plan.keys()[1])
        params, state = self._placement.fetch((self._arrays["params"], self._arrays["state"]))
        self._plan.objective.measure(params, state, batch, train=True, key=key)
