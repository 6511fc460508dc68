"""A run in progress: its arrays on the devices, and the compiled step that advances them."""

import contextlib
import dataclasses
import functools
import math
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core.trees import Tree
from ..data.batches import Batch, Loaded, digest
from ..data.iterables import Batches
from . import evaluation, migration, optimizing, signature, workers
from .checkpointer import Checkpointer
from .placement import Placement
from .plan import Plan
from .programs import Programs
from .record import Record, Run, added, means_of, stacked
from .step import step_of, transformed

IN_FLIGHT = 2  # steps that the devices may run ahead of the host
ANSWERED = ".answered"
"""A file beside the checkpoints, with the step at which the callback last answered."""


class Trainer:
    """Steps run ahead of their results, which are collected a little later.

    Attributes:
        record: where the run stands.
        agreed_signal: a signal that some worker received and that all know of, or 0.
        awaits_verdict: the callback has not yet answered for the last epoch.
        on_step: is told the epoch's mean loss so far, as each step's result arrives.
    """

    def __init__(self, plan: Plan, checkpoints: Checkpointer | None) -> None:
        self.record, self.agreed_signal, self.awaits_verdict = Record(), 0, False
        self.on_step: Callable[[float], None] = lambda loss: None
        self._plan, self._placement, self._checkpoints = plan, Placement(), checkpoints
        arrays, self._frozen = plan.first_arrays()
        self._arrays = self._placement.put(arrays, self._placement.copied)
        self._zero_carry = (
            evaluation.zero_carry(plan.objective, plan.data, plan.rows) if plan.batching.stateful else None
        )
        self._carry: Tree | None = None
        self._best: dict[str, Any] | None = None
        self._pending: deque[tuple[int, Loaded, Any]] = deque()
        self._has_warned = False
        self._programs = Programs(functools.partial(_compile, plan, self._placement, self._frozen))
        stateful = plan.batching.stateful
        self._evaluator = plan.validation and evaluation.Evaluator(
            plan.objective, plan.validation, plan.rows if stateful else plan.batching.size, stateful
        )
        if isinstance(plan.data, Batches) and len(set(workers.gathered(digest(plan.data.first)))) > 1:
            raise ValueError("fit: the workers' first batches differ, but each needs the same ones; seed the shuffle")
        if checkpoints:
            self._resume(checkpoints)

    def is_finished(self, epochs: int) -> bool:
        history, monitor = self.record.history, self._plan.monitor
        return len(history) >= epochs or self.record.is_stopped or bool(monitor and monitor.has_run_out(history))

    def rest_of_epoch(self) -> Iterator[Loaded]:
        plan, record = self._plan, self.record
        if not record.batches:
            self._carry = self._placement.put(self._zero_carry, self._placement.for_rows(plan.rows))
        batches = plan.data.batches(plan.batching, self._placement.share, len(record.history), record.batches)
        if isinstance(plan.data, Batches) and plan.data.has_diverged:
            self._warn_of_inexact_data()
        return batches

    def step(self, loaded: Loaded, signal: int) -> None:
        """Starts a step, if the batch has any rows. `signal` is one that this worker has received, or 0."""
        self.record.batches += 1
        if not loaded.rows:
            return
        signals = None
        if jax.process_count() > 1:  # the step itself tells the other workers
            own = np.full(jax.local_device_count(), signal, np.int32)
            signals = jax.make_array_from_process_local_data(self._placement.by_rows, own)
        else:
            self.agreed_signal = signal
        self.record.step += 1
        self._arrays, self._carry, report = self._programs[loaded](
            self._placement.spread(loaded), self._arrays, self._carry, np.uint32(self.record.step), signals
        )
        self._pending.append((self.record.step, loaded, report))
        self._collect(leave=IN_FLIGHT)

    def finish_epoch(self) -> dict[str, float]:
        """Validates, adds the epoch to the history, and returns its figures."""
        self._collect()
        plan, record, weights = self._plan, self.record, self._weights(self._arrays)
        if not record.sums:
            raise ValueError(f"fit: nothing in the data counts in epoch {len(record.history) + 1}; it may be used up")
        scores = means_of(record.sums)
        figures = {name: scores[name] for name, _ in plan.objective.metrics if name in scores}
        if self._evaluator:
            figures |= {f"val_{name}": score for name, score in self._evaluator.means(*weights).items()}
        record.history.append({"epoch": len(record.history) + 1, **figures})
        record.batches, record.sums, self.awaits_verdict = 0, {}, True
        if plan.monitor and plan.monitor.best_epoch(record.history) == len(record.history):
            self._best = dict(zip(("params", "state"), self._placement.fetch(weights)))
        return figures

    def run(self) -> Run:
        """A copy of the run so far, which later steps leave alone."""
        arrays, best = jax.device_put((self._fetch(), self._best))
        history, monitor = [dict(entry) for entry in self.record.history], self._plan.monitor
        best = Run(**best, history=history[: monitor.best_epoch(history)]) if best and monitor else None
        return Run(**{"training_params": arrays["params"], **arrays}, history=history, best=best)

    @contextlib.contextmanager
    def asking(self) -> Iterator[None]:
        """Around a call of the callback, which a restart repeats only if the process was killed in it."""
        try:
            yield
        finally:
            self.awaits_verdict = False
            if self._checkpoints and workers.is_leader():
                (self._checkpoints.directory / ANSWERED).write_text(str(self.record.step))

    def save(self) -> None:
        if self._checkpoints is None:
            return
        self._collect()
        tree = {**self._fetch(), "best": self._best, "carry": self._placement.fetch(self._carry), "position": None}
        if isinstance(data := self._plan.data, Batches):
            tree["position"], self.record.digest = data.position, data.digest
        notes = {"run": self._signature, "record": dataclasses.asdict(self.record)}
        self._checkpoints.save(self.record.step, tree, notes)

    def _resume(self, checkpoints: Checkpointer) -> None:
        this_run = signature.Signature(self._plan, self._placement.fetch(self._arrays))

        def like(notes: Any) -> Any:
            this_run.check(notes["run"], checkpoints.directory)
            free = ["best", "carry"] if migration.is_version_1(notes["run"]) else ["best", "carry", "position"]
            return self._stored(self._arrays) | dict.fromkeys(free)

        if saved := checkpoints.restore(like):
            self._restore(saved.tree, saved.notes)
            path = checkpoints.directory / ANSWERED
            answered = workers.from_leader(path.read_bytes() if workers.is_leader() and path.exists() else b"")
            self.awaits_verdict = not self.record.batches and 0 <= int(answered or -1) < self.record.step
        elif workers.is_leader():
            (checkpoints.directory / ANSWERED).write_text("0")
        if isinstance(self._plan.data, Batches):
            self._plan.data.tracks_position = True
        self._signature = this_run.stored()
        if not this_run.is_repeatable:
            self._warn_of_inexact_data()

    def _restore(self, tree: dict[str, Any], notes: dict[str, Any]) -> None:
        plan, placement = self._plan, self._placement
        fields = migration.record(notes["record"], plan) if migration.is_version_1(notes["run"]) else notes["record"]
        self.record, self._best = Record(**fields), tree["best"]
        rows = min((len(leaf) for leaf in jax.tree.leaves(tree["carry"])), default=0)
        self._carry = placement.put(tree["carry"], placement.for_rows(rows))
        named = tree | {"params": tree.get("training_params", tree["params"]), "ema": tree["params"]}
        self._arrays = placement.put({name: named[name] for name in self._arrays}, placement.copied)
        if isinstance(plan.data, Batches):
            plan.data.position, plan.data.digest = tree["position"], self.record.digest

    def _warn_of_inexact_data(self) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "fit: the data does not repeat its order or values, and cannot save its position, so a resumed run "
                "is not exact; give fit the dataset itself, and augment in transform=",
                stacklevel=4,
            )

    def _weights(self, arrays: dict[str, Any]) -> tuple[Tree, Tree]:
        """The parameters to use, and the state."""
        params = (
            arrays["ema"]
            if "ema" in arrays
            else optimizing.evaluated(arrays["params"], arrays["opt_state"], self._frozen)
        )
        return params, arrays["state"]

    def _stored(self, arrays: dict[str, Any]) -> dict[str, Any]:
        """As a checkpoint and a `Run` name them."""
        params, state = self._weights(arrays)
        own = {} if params is arrays["params"] else {"training_params": arrays["params"]}
        return {"params": params, "state": state, "opt_state": arrays["opt_state"], **own}

    def _collect(self, leave: int = 0) -> None:
        """Adds up the results of all but the last `leave` steps. Raises at a non-finite loss."""
        while len(self._pending) > leave:
            number, loaded, (totals, signal) = self._pending.popleft()
            sums = added(self.record.sums, totals)
            if signal is not None:
                self.agreed_signal = max(self.agreed_signal, int(signal))
            if len(sums) < len(self._plan.objective.metrics) and not self._plan.validation:
                names = [name for name, _ in self._plan.objective.metrics if name not in sums]
                raise ValueError(f"fit: the metrics {names} work on the host, so they need validation=")
            if any(
                not math.isfinite(total) and math.isfinite(self.record.sums.get(name, [0])[0])
                for name, (total, _) in sums.items()
            ):
                self._raise_for_bad_values(loaded.whole())
            if not math.isfinite(loss := sums["loss"][0]):
                hint = "; for CTC, a row has too few steps for its labels" if loss == math.inf else ""
                raise FloatingPointError(f"the loss is {loss} at step {number}{hint}")
            self.record.sums = sums
            self.on_step(loss / (sums["loss"][1] or 1))

    def _fetch(self) -> dict[str, Any]:
        """What `_stored` gives, on the host, once the parameters are known to be sound."""
        arrays = self._placement.fetch(self._stored(self._arrays))
        for path, leaf in jax.tree.leaves_with_path(arrays["params"]):
            if not np.isfinite(leaf).all():
                name = jax.tree_util.keystr(path, simple=True, separator=".")
                raise FloatingPointError(f"parameter {name!r} is not finite after step {self.record.step}")
        return arrays

    def _raise_for_bad_values(self, batch: Batch) -> None:
        """Runs the batch without `jit`, so that a label, id or length out of range raises its own error."""
        batch, key = transformed(batch, self._plan.transform, self._plan.keys()[1])
        params, state = self._placement.fetch(self._weights(self._arrays))
        self._plan.objective.measure(params, state, batch, train=True, key=key)


def _compile(plan: Plan, placement: Placement, frozen: Any, rows: int, shape: Hashable) -> Callable[..., Any]:
    step = step_of(plan.objective, plan.optimizer, plan.transform)

    def advance(batch: Batch, arrays: dict[str, Any], carry: Tree | None, number: Any, signals: Any) -> Any:
        key, carry = jax.random.fold_in(plan.keys()[1], number), evaluation.for_batch(carry, batch)
        done = step(arrays["params"], arrays["state"], arrays["opt_state"], batch, key, carry)
        after = {"params": done.params, "state": done.state, "opt_state": done.opt_state}
        if plan.ema is not None:
            share = (1 - plan.ema) / -jnp.expm1(number * (math.log(plan.ema) if plan.ema else -math.inf))  # debiased
            latest = optimizing.evaluated(done.params, done.opt_state, frozen)
            after["ema"] = jax.tree.map(lambda old, new: old + share * (new - old), arrays["ema"], latest)
        return after, done.carry, (stacked(done.totals), None if signals is None else jnp.max(signals))

    shardings = placement.copied, placement.for_rows(rows), placement.copied
    return placement.jit(advance, rows, donate_argnums=(1, 2) if rows == plan.rows else (1,), out_shardings=shardings)
