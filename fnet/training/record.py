"""Where a run stands: everything, apart from the arrays on the devices, that a restart needs."""

import math
from dataclasses import dataclass, field
from typing import Any

import jax.numpy as jnp
import numpy as np

from ..core.trees import Tree

Sums = dict[str, list[float]]
"""For each metric, its weighted sum and the sum of the weights."""


def stacked(totals: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """One array (metrics, 2), which takes a single transfer to the host, under the metrics' names."""
    return {tuple(totals): jnp.stack(list(totals.values()))} if totals else {}


def added(sums: Sums, stacked_totals: dict[tuple[str, ...], Any]) -> Sums:
    pairs = (pair for names, rows in stacked_totals.items() for pair in zip(names, np.asarray(rows).tolist()))
    return {name: [a + b for a, b in zip(sums.get(name, (0, 0)), row)] for name, row in pairs}


def means_of(sums: Sums) -> dict[str, float]:
    if any(weight == 0 for _, weight in sums.values()):
        raise ValueError("nothing in the data counts: every weight or length is 0")
    return {name: total / weight for name, (total, weight) in sums.items()}


@dataclass(frozen=True, repr=False)
class Run:
    """The result of `fit`.

    Attributes:
        params: the parameters to use, which validation scored: with `ema`, the average.
        history: a dict for each epoch, with "epoch" (from 1), "loss", each metric, and their "val_" twins.
        best: with `patience`, `monitor` or `maximize`, the run as it was after its best epoch.
        training_params: the optimiser's own, which go with `opt_state`. They are `params`, unless there is an `ema`
            or the optimiser keeps two sets.
    """

    params: Tree
    state: Tree
    history: list[dict[str, float]]
    opt_state: Any = None
    best: "Run | None" = None
    training_params: Any = None

    def plot(self) -> Any:
        """A Matplotlib figure of the history: a panel for the loss and for each metric, training beside validation."""
        import matplotlib.pyplot as plt

        if not self.history:
            raise ValueError("plot: the run has finished no epoch")
        names = list(dict.fromkeys(key.removeprefix("val_") for key in self.history[0] if key != "epoch"))
        figure, axes = plt.subplots(1, len(names), figsize=(4 * len(names), 3), squeeze=False, layout="constrained")
        for axis, name in zip(axes[0], names):
            for key, label, color in ((name, "training", "C0"), (f"val_{name}", "validation", "C1")):
                if key in self.history[0]:
                    points = [(entry["epoch"], entry[key]) for entry in self.history]
                    axis.plot(*zip(*points), marker=".", label=label, color=color)
            axis.set_title(name, parse_math=False)
            axis.set_xlabel("epoch")
            axis.xaxis.get_major_locator().set_params(integer=True, min_n_ticks=1)
            axis.legend()
        if "inline" in plt.get_backend():  # a notebook would show it twice
            plt.close(figure)
        return figure

    def __repr__(self) -> str:
        return f"Run({self.history[-1] if self.history else ''})"


@dataclass(frozen=True)
class Monitor:
    """The figure by which an epoch is the best, and how many may follow without a better one."""

    name: str
    maximize: bool
    patience: int | None

    def best_epoch(self, history: list[dict[str, float]]) -> int:
        """Counted from 1. A NaN is never the best."""
        scores = [-entry[self.name] if self.maximize else entry[self.name] for entry in history]
        return 1 + min(range(len(scores)), key=lambda index: (math.isnan(scores[index]), scores[index]))

    def has_run_out(self, history: list[dict[str, float]]) -> bool:
        return bool(self.patience and history and len(history) - self.best_epoch(history) >= self.patience)


@dataclass
class Record:
    """
    Attributes:
        step: the steps that are done.
        batches: those of the unfinished epoch that are done, with `sums` as their totals.
        digest: of those batches, if they came from an iterable.
        is_stopped: a callback has ended the run.
    """

    step: int = 0
    batches: int = 0
    sums: Sums = field(default_factory=dict)
    history: list[dict[str, float]] = field(default_factory=list)
    digest: int = 0
    is_stopped: bool = False
