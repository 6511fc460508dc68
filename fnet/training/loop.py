"""`fit`: the training loop."""

import contextlib
import os
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import optax
from jax.typing import DTypeLike

from .. import data as reading
from ..core.module import Module
from ..core.trees import Tree
from ..data.indexed import Batching, Indexed
from ..layers import _inputs
from . import workers
from .checkpointer import Checkpointer
from .interrupts import Interrupts
from .plan import Plan
from .progress import Progress
from .record import Monitor, Run
from .scoring import Metric
from .step import Objective, Transform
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
    host_metrics: Mapping[str, Metric] | None = None,
    params: Tree | None = None,
    state: Tree | None = None,
    opt_state: Any = None,
    transform: Transform | None = None,
    compute_dtype: DTypeLike | None = None,
    shuffle: bool | None = None,
    drop_last: bool = False,
    stateful: bool = False,
    ema: float | None = None,
    patience: int | None = None,
    monitor: str = "val_loss",
    maximize: bool = False,
    callback: Callable[[Run], Any] | None = None,
    checkpoint_dir: str | os.PathLike[str] | None = None,
    checkpoint_every: int | None = None,
    progress: bool = True,
) -> Run:
    """Trains `model` on every device of every process. The model and the loss see real rows only.

    Args:
        data: `(x, y)`, `x` alone, or a dict of "x" and any of "y", "lengths", "cont", "static" and "weight". Or a list
            or dataset of such examples, a source whose `source[indices]` is such a batch, or an iterable of batches or
            a function that returns one. Sequences may differ in length. `validation` takes the same forms.
        loss: `f(outputs, y)`, giving a value for each example or step, or one for the batch. So does each of `metrics`.
        batch_size: over all devices and processes. A last, short batch counts too, unless `drop_last`.
        seed: decides the first weights, the order of the data and the dropout masks.
        host_metrics: each is called once an epoch, on the whole validation set's outputs and targets as NumPy arrays.
            One of `metrics` that cannot be traced is treated likewise.
        params: weights to start from, with their `state` and perhaps their `opt_state`. They are not modified.
        transform: `f(key, x) -> x` or `f(key, x, y) -> (x, y)`, run on the devices for each training batch.
        compute_dtype: the dtype of activations. Parameters and losses stay float32.
        shuffle: by default true, unless `stateful` or the data comes in batches.
        stateful: row i of each batch continues row i of the batch before, and each epoch starts afresh.
        ema: the decay of a moving average of the parameters, which is then validated and returned.
        patience: stop after this many epochs without a better `monitor`, and keep `run.best`.
        monitor: the figure in the history by which an epoch is the best: the lowest, or with `maximize` the highest.
        callback: gets the `Run` after each epoch, and may return True to end it for good.
        checkpoint_dir: save after each epoch, on SIGTERM or Ctrl-C, and every `checkpoint_every` steps. The same
            call on the same folder resumes, bit for bit.

    >>> import fnet
    >>> x = np.linspace(-1, 1, 64)[:, None]
    >>> options = {"loss": fnet.losses.squared_error, "optimizer": optax.sgd(0.5), "progress": False}
    >>> round(fit(fnet.Dense(1), (x, 3 * x), epochs=20, **options).params["w"].item(), 3)
    3.0
    """
    epochs = _inputs.whole("fit", "epochs", epochs, least=0)
    if (
        checkpoint_every is not None
        and _inputs.whole("fit", "checkpoint_every", checkpoint_every)
        and checkpoint_dir is None
    ):
        raise ValueError("fit: checkpoint_every needs checkpoint_dir=")
    data, patience = reading.opened(data), None if patience is None else _inputs.whole("fit", "patience", patience)
    shuffle = isinstance(data, Indexed) and not stateful if shuffle is None else bool(shuffle)
    plan = Plan(
        objective=Objective.of(model, loss, metrics, compute_dtype, host_metrics),
        optimizer=optimizer,
        data=data,
        validation=None if validation is None else reading.opened(validation),
        batching=Batching(
            size=_inputs.whole("fit", "batch_size", batch_size),
            shuffle=shuffle,
            drop_last=bool(drop_last),
            stateful=bool(stateful),
            closes_gaps=shuffle,
            seed=_inputs.whole("fit", "seed", seed, least=0),
        ),
        params=params,
        state=state,
        opt_state=opt_state,
        transform=transform,
        ema=ema,
        monitor=Monitor(monitor, bool(maximize), patience) if patience or maximize or monitor != "val_loss" else None,
    )
    plan.check_lasts(epochs)
    with workers.together(), contextlib.ExitStack() as stack:
        checkpoints = None if checkpoint_dir is None else stack.enter_context(Checkpointer(checkpoint_dir))
        trainer = Trainer(plan, checkpoints)
        record = trainer.record
        if len(record.history) + bool(record.batches) > epochs:
            raise ValueError(f"fit: epochs is {epochs}, but the run in {checkpoint_dir} has gone further than that")
        signals = stack.enter_context(Interrupts(enabled=checkpoints is not None))
        bar = stack.enter_context(Progress(progress, record, epochs, plan.batches_per_epoch))
        trainer.on_step = bar.step

        def stop_if_signalled() -> None:
            if trainer.agreed_signal:
                workers.wait_for_leader()  # a worker that left now could end it in the middle of the save
                signals.stop(trainer.agreed_signal)

        def ask_callback() -> None:
            if trainer.awaits_verdict:
                with trainer.asking():
                    verdict = callback and callback(trainer.run())
                    if any(workers.gathered(isinstance(verdict, bool | np.bool_) and bool(verdict))):
                        record.is_stopped = True
                        trainer.save()

        ask_callback()  # a kill may have come before its answer
        while not trainer.is_finished(epochs):
            for batch in trainer.rest_of_epoch():
                trainer.step(batch, signals.received)
                is_due = trainer.agreed_signal or (checkpoint_every and record.step % checkpoint_every == 0)
                if (
                    is_due and record.batches != plan.batches_per_epoch
                ):  # an epoch's last step is saved with its figures
                    trainer.save()
                    stop_if_signalled()
            bar.show(trainer.finish_epoch())
            trainer.save()
            stop_if_signalled()
            ask_callback()
        run = trainer.run()
        if number := max(workers.gathered(signals.received)):  # it came after the last step
            signals.stop(number)
    return run
