"""`fit`: the training loop."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np
import optax
from jax.typing import DTypeLike

from ..core.module import Module
from ..core.trees import Tree
from ..layers import _inputs
from . import interrupts, workers
from .checkpointer import Checkpointer
from .data import Dataset
from .plan import Plan
from .progress import Progress
from .record import Run
from .scoring import Metric
from .step import Objective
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
    epochs = _inputs.whole("fit", "epochs", epochs, least=0)
    if (
        checkpoint_every is not None
        and _inputs.whole("fit", "checkpoint_every", checkpoint_every)
        and checkpoint_dir is None
    ):
        raise ValueError("fit: checkpoint_every needs checkpoint_dir=")
    plan = Plan(
        objective=Objective.of(model, loss, metrics, compute_dtype),
        optimizer=optimizer,
        dataset=Dataset(data),
        validation=None if validation is None else Dataset(validation),
        batch_size=_inputs.whole("fit", "batch_size", batch_size),
        seed=_inputs.whole("fit", "seed", seed, least=0),
        params=params,
        state=state,
        transform=transform,
        shuffle=not stateful if shuffle is None else bool(shuffle),
        stateful=bool(stateful),
        patience=None if patience is None else _inputs.whole("fit", "patience", patience),
    )
    with contextlib.ExitStack() as stack:
        checkpoints = None if checkpoint_dir is None else stack.enter_context(Checkpointer(checkpoint_dir))
        trainer = Trainer(plan)
        if checkpoints:
            trainer.resume(checkpoints)
        record = trainer.record
        if record.step > epochs * plan.steps_per_epoch:
            raise ValueError(f"fit: epochs is {epochs}, but the run in {checkpoint_dir} has gone further than that")
        signals = stack.enter_context(interrupts.Interrupts(enabled=checkpoints is not None))
        bar = stack.enter_context(Progress(progress, record.step, epochs, plan.steps_per_epoch))
        trainer.on_step = bar.step

        def save() -> None:
            if checkpoints:
                trainer.save(checkpoints)
            if trainer.agreed_signal:
                workers.wait_for_leader()  # a worker that left now could end it in the middle of the save
                interrupts.stop(trainer.agreed_signal)

        while len(record.history) < epochs and not record.is_out_of(patience):
            for indices, batch in trainer.rest_of_epoch():
                trainer.step(indices, batch, signals.received)
                is_due = trainer.agreed_signal or (checkpoint_every and record.step % checkpoint_every == 0)
                if is_due and record.step % plan.steps_per_epoch:  # an epoch's last step is saved with its figures
                    save()
            bar.show(trainer.finish_epoch())
            save()
            if callback and isinstance(verdict := callback(trainer.run()), bool | np.bool_) and verdict:
                break
        if signals.received and jax.process_count() == 1:  # it came after the last step
            interrupts.stop(signals.received)
    return trainer.run()
