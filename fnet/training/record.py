"""Where a run stands: everything, apart from the arrays on the devices, that a restart needs."""

from dataclasses import dataclass, field
from typing import Any

from ..core.trees import Tree


@dataclass(frozen=True, repr=False)
class Run:
    """The result of `fit`.

    Attributes:
        history: a dict for each epoch, with "epoch" (from 1), "loss", each metric, and their "val_" twins.
        best: with `patience`, the run as it was after the epoch with the lowest "val_loss".
    """

    params: Tree
    state: Tree
    history: list[dict[str, float]]
    opt_state: Any = None
    best: "Run | None" = None

    def __repr__(self) -> str:
        return f"Run({self.history[-1] if self.history else ''})"


@dataclass
class Record:
    """The steps that are done, the totals of the unfinished epoch, and the finished epochs."""

    step: int = 0
    sums: list[list[float]] | None = None
    history: list[dict[str, float]] = field(default_factory=list)

    @property
    def best_epoch(self) -> int:
        """Counted from 1. A NaN is never the best."""
        losses = [entry["val_loss"] for entry in self.history]
        return 1 + min(range(len(losses)), key=lambda index: (losses[index] != losses[index], losses[index]))

    def is_out_of(self, patience: int | None) -> bool:
        return patience is not None and bool(self.history) and len(self.history) - self.best_epoch >= patience
