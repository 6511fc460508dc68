"""`fit`: the training loop."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import DTypeLike

from ..core import identity, module, trees
from ..core.module import Module
from ..core.sides import NAMES as SIDES
from ..core.trees import Tree
from ..layers import _inputs
from ..weights.native import check_matches
from . import evaluation, interrupts, signature
from .checkpointer import Checkpointer
from .data import Dataset, epoch_order
from .progress import Progress
from .record import Record, Run
from .step import Metric, Objective, transformed
from .trainer import Trainer


def fit(
    model: Module,
    data: Any,
    *,
    loss: Metric,
    optimizer: optax.GradientTransformation,
    epochs: int = 1,
    batch_size: int = 32,
    seed: int = 0,
    validation: Any = None,
    metrics: Mapping[str, Metric] | None = None,
    params: Tree | None = None,
    state: Tree | None = None,
    transform: Callable[[jax.Array, Any], Any] | None = None,
    compute_dtype: DTypeLike | None = None,
    shuffle: bool | None = None,
    stateful: bool = False,
    patience: int | None = None,
    callback: Callable[[Run], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains `model` on every device of every process.

    Args:
        data: `(x, y)`; a dict of "x", "y" and any of "lengths", "cont", "static" and "weight"; or a source with
            `len()` and `source[indices]`, which returns either. `validation` takes the same forms.
        loss: `f(outputs, y)`, giving a value for each example or step. So does each of `metrics`.
        batch_size: over all devices and processes. A last, short batch counts too.
        seed: decides the first weights, the order of the data and the dropout masks.
        params: weights to start from, with their `state`. They are not modified.
        transform: `f(key, x) -> x`, run on the devices for each training batch.
        compute_dtype: the dtype of activations. Parameters and losses stay float32.
        shuffle: by default true, unless `stateful`.
        stateful: row i of each batch continues row i of the batch before, and each epoch starts afresh.
        patience: stop after this many epochs without a lower validation loss, and keep `run.best`.
        callback: gets the `Run` after each epoch, and may return True to stop.
        checkpoint_dir: save after each epoch, on SIGTERM or Ctrl-C, and every `checkpoint_every` steps. The same
            call on the same folder resumes, bit for bit.
    """
    shuffle = not stateful if shuffle is None else bool(shuffle)
    _check_options(
        epochs, batch_size, seed, patience, checkpoint_every, checkpoint_dir, validation, stateful and shuffle
    )
    dataset, held_out = Dataset(data), None if validation is None else Dataset(validation)
    size = min(int(batch_size), dataset.size)
    steps_per_epoch = -(-dataset.size // size)
    objective = Objective.of(model, loss, metrics, compute_dtype)
    init_key, step_key = jax.random.split(jax.random.key(seed))
    trainer = Trainer(objective, optimizer, transform, dataset, step_key)
    placement = trainer.placement
    arrays = _starting_weights(objective, dataset, transform, init_key, params, state)
    arrays["opt_state"] = jax.jit(optimizer.init)(arrays["params"])
    fresh_carry = evaluation.zero_carry(objective, dataset, placement.padded(size)) if stateful else None
    record, best, carry = Record(), None, fresh_carry

    with contextlib.ExitStack() as stack:
        checkpoints = None if checkpoint_dir is None else stack.enter_context(Checkpointer(checkpoint_dir))
        if checkpoints:
            this_run = {
                "model": f"{model!r} with shapes {jax.tree.map(jnp.shape, (arrays['params'], arrays['state']))}",
                "seed": int(seed),
                "batch_size": int(batch_size),
                "data": signature.of_data(dataset),
                "optimizer": signature.of_optimizer(optimizer, arrays["params"]),
                "starting params": None if params is None else signature.of_arrays((params, state)),
                "metrics": [name for name, _ in objective.metrics],
                "loss": identity.describe(loss),
                "transform": identity.describe(transform),
                "compute_dtype": compute_dtype and jnp.dtype(compute_dtype).name,
                "shuffle": shuffle,
                "stateful": bool(stateful),
                "early stopping (patience and validation)": patience and held_out and signature.of_data(held_out),
                "machine": signature.of_machine(),
            }

            def like(notes: Any) -> Any:
                signature.check(notes["run"], this_run, checkpoint_dir)
                return {**arrays, "best": None, "carry": None}

            if saved := checkpoints.restore(like):
                record, arrays = Record(**saved.notes["record"]), saved.tree
                best, carry = arrays.pop("best"), arrays.pop("carry")
                carry = jax.tree.map(lambda rows, blank: np.concatenate([rows, blank[size:]]), carry, fresh_carry)
        if record.step > epochs * steps_per_epoch:
            raise ValueError(f"fit: epochs is {epochs}, but the run in {checkpoint_dir} has gone further than that")
        trainer.arrays = placement.put(arrays, placement.copied)
        signals = stack.enter_context(interrupts.Interrupts(enabled=checkpoints is not None))
        bar = stack.enter_context(Progress(progress, record.step, epochs, steps_per_epoch))

        def collect(wait: bool) -> None:
            for totals in trainer.results(wait):
                record.sums = (totals if record.sums is None else totals + record.sums).tolist()
                bar.step(record.sums[0][0] / (record.sums[0][1] or 1))

        def save() -> None:
            collect(wait=True)
            if checkpoints:
                carry = jax.tree.map(lambda rows: rows[:size], placement.fetch(trainer.carry))
                tree = {**trainer.fetch(record.step), "best": best, "carry": carry}
                checkpoints.save(record.step, tree, {"run": this_run, "record": dataclasses.asdict(record)})
            if trainer.agreed_signal:
                interrupts.stop(trainer.agreed_signal)

        while len(record.history) < epochs and not record.is_out_of(patience):
            epoch, done = divmod(record.step, steps_per_epoch)
            trainer.carry = placement.put(carry if done else fresh_carry, placement.by_rows)
            order = epoch_order(dataset.size, seed, epoch, shuffle)
            for indices, batch in placement.batches(dataset, order, size, done):
                record.step += 1
                trainer.step(record.step, indices, batch, signals.received)
                collect(wait=False)
                is_due = trainer.agreed_signal or (checkpoint_every and record.step % checkpoint_every == 0)
                if is_due and record.step % steps_per_epoch:
                    save()
            collect(wait=True)
            figures = objective.means(record.sums)
            weights = {name: trainer.arrays[name] for name in ("params", "state")}
            if held_out:
                scores = evaluation.means(
                    objective, placement, weights["params"], weights["state"], held_out, size, stateful
                )
                figures |= {f"val_{name}": score for name, score in scores.items()}
            bar.show(figures)
            record.history, record.sums = [*record.history, {"epoch": epoch + 1, **figures}], None
            if patience and record.best_epoch == epoch + 1:
                best = placement.fetch(weights)
            save()
            if callback and callback(_run(trainer.fetch(record.step), record, best)) is True:
                break
        if signals.received and jax.process_count() == 1:  # it came after the last step
            interrupts.stop(signals.received)
    return _run(trainer.fetch(record.step), record, best)


def _check_options(
    epochs: int,
    batch_size: int,
    seed: int,
    patience: Any,
    every: Any,
    directory: Any,
    validation: Any,
    shuffled_streams: bool,
) -> None:
    _inputs.whole("fit", "epochs", epochs, least=0)
    _inputs.whole("fit", "batch_size", batch_size)
    _inputs.whole("fit", "seed", seed, least=0)
    if patience is not None and _inputs.whole("fit", "patience", patience) and validation is None:
        raise ValueError("fit: patience watches the validation loss, so it needs validation=")
    if every is not None and _inputs.whole("fit", "checkpoint_every", every) and directory is None:
        raise ValueError("fit: checkpoint_every needs checkpoint_dir=")
    if shuffled_streams:
        raise ValueError("fit: stateful batches continue one another, so they cannot be shuffled")


def _starting_weights(
    objective: Objective, dataset: Dataset, transform: Any, key: jax.Array, params: Tree | None, state: Tree | None
) -> dict[str, Any]:
    def initialize(example: Any, key: jax.Array) -> dict[str, Any]:
        batch, _ = transformed(example, transform, key)
        sides = {name: batch[name] for name in SIDES if name in batch}
        _, done = module.run(
            objective.model, {}, {}, objective.cast(batch["x"]), sides, train=True, key=key, initializing=True
        )
        return {"params": trees.nest(done.params), "state": trees.nest(done.state)}

    example = dataset.read(np.arange(1))
    if params is None and state is None:
        return jax.jit(initialize)(example, key)
    needed = jax.eval_shape(initialize, example, key)
    given = jax.tree.map(_inputs.array, {"params": params or {}, "state": state or {}}, is_leaf=trees.is_number_list)
    check_matches("fit: params= with state=", trees.flatten(given), trees.flatten(needed))
    return jax.tree.map(_inputs.widen, {"params": given["params"]}) | {"state": given["state"]}


def _run(arrays: dict[str, Any], record: Record, best: dict[str, Any] | None) -> Run:
    arrays, best = jax.tree.map(jnp.asarray, (arrays, best))
    history = [dict(entry) for entry in record.history]
    return Run(**arrays, history=history, best=best and Run(**best, history=history[: record.best_epoch]))  # type: ignore[arg-type]
