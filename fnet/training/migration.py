"""Resuming a checkpoint of format version 1, which knows functions by their names."""

from typing import Any

import numpy as np

from ..core import identity
from ..data import Data
from ..data.batches import digest
from ..data.indexed import Arrays, Indexed
from .plan import Plan

SAMPLED_ROWS = 16
EARLY_STOPPING = "early stopping (patience and validation)"


def is_version_1(signature: dict[str, Any]) -> bool:
    return "settings" not in signature


def comparable(saved: dict[str, Any], plan: Plan, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint's signature with the options that it could not have had, and the plan's in the same terms."""
    added = {"starting opt_state": None, "drop_last": False, "ema": None, "maximize": False, "monitor": "val_loss"}
    now = settings | {
        "model": "{!r} with shapes {}".format(plan.objective.model, settings["model's arrays"]),
        "data": _described(plan.data),
        "loss": identity.describe(dict(plan.objective.metrics)["loss"]),
        "transform": identity.describe(plan.transform),
        "monitor": plan.monitor.name if plan.monitor else "val_loss",
        EARLY_STOPPING: plan.monitor and plan.validation and _described(plan.validation),
    }
    old = saved | added
    return old, {name: value for name, value in now.items() if name in old}


def _described(data: Data) -> str:
    if isinstance(data, Arrays) or not isinstance(data, Indexed):
        return data.describe()[0]
    sample = np.unique(np.linspace(0, data.size - 1, SAMPLED_ROWS).astype(int))
    first, second = (digest(data.read(sample)) for _ in range(2))
    return f"a source of {data.size} rows" + f" with digest {first:08x}" * (first == second)


def record(old: dict[str, Any], plan: Plan) -> dict[str, Any]:
    """The fields of a `Record`."""
    assert isinstance(plan.data, Indexed)
    names = [name for name, _ in plan.objective.metrics]
    steps_per_epoch = -(-plan.data.size // plan.rows)
    return old | {"batches": old["step"] % steps_per_epoch, "sums": dict(zip(names, old["sums"] or ()))}
