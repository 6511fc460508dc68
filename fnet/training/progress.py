"""The progress bar, in a terminal or a notebook."""

from collections.abc import Mapping
from typing import Self

from . import workers
from .record import Record


class Progress:
    """One bar for the whole run, which shows the latest figures."""

    def __init__(self, enabled: bool, record: Record, epochs: int, steps_per_epoch: int | None) -> None:
        from tqdm.auto import tqdm  # looks for a notebook, which takes a while

        self._epochs, self._record = epochs, record
        self._figures: dict[str, float] = {}
        disable = not (enabled and workers.is_leader())
        self._bar = tqdm(
            total=steps_per_epoch and epochs * steps_per_epoch,
            initial=record.step,
            unit="step",
            disable=disable,
            mininterval=0.25,
        )

    def step(self, loss: float) -> None:
        self.show({"loss": loss})
        self._bar.update()

    def show(self, figures: Mapping[str, float]) -> None:
        if not self._bar.disable:
            self._figures.update(figures)
            self._bar.desc = f"epoch {len(self._record.history) + bool(self._record.batches)}/{self._epochs}"
            self._bar.postfix = ", ".join(f"{name}={value:.4g}" for name, value in self._figures.items())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._bar.close()
