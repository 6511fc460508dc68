"""What makes a run the same run, so that a checkpoint is never resumed by another one."""

import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import identity
from ..data.batches import digest
from ..data.iterables import Batches
from ..version import __version__
from . import behaviour, migration, optimizing
from .behaviour import Behaviour
from .plan import Plan


class Signature:
    """Of a plan with its first arrays. What `stored` gives is in checkpoints, so a change to it needs a migration.

    Attributes:
        is_repeatable: whether a restart gets the same batches.
    """

    def __init__(self, plan: Plan, arrays: dict[str, Any]) -> None:
        self._plan, self._arrays = plan, arrays
        data, self.is_repeatable = plan.data.describe()
        self._settings, self._names = _settings(plan, arrays, data), _names(plan)
        shapes = [[plan.rows, *leaf.shape[1:]] for leaf in jax.tree.leaves(plan.data.example)]
        self._behaviour = Behaviour(plan, arrays, shapes)

    def stored(self) -> dict[str, Any]:
        return {
            "settings": self._settings,
            "names": self._names,
            "shapes": self._behaviour.shapes,
            "libraries": behaviour.libraries(),
            "fingerprints": self._behaviour.fingerprints,
            "results": self._behaviour.results,
            "machine": _machine(),
        }

    def check(self, saved: dict[str, Any], directory: object) -> None:
        """Raises if a checkpoint's signature is another run's, naming what differs."""
        if migration.is_version_1(saved):
            old, new = migration.comparable(saved, self._plan, self._settings)
            changed = behaviour.differing(saved, self._behaviour.results_of_optimizer)
        else:
            old, new = saved["settings"], self._settings
            changed = self._changed_functions(saved, {name for name in new if old[name] != new[name]})
        faults = [f"{name}: {_difference(str(old[name]), str(new[name]))}" for name in new if old[name] != new[name]]
        faults += [self._fault(name, saved) for name in sorted(changed)]
        if faults:
            raise ValueError("\n  ".join([f"{directory} belongs to another run; use a new folder. Changed:", *faults]))
        if saved["machine"] != _machine():
            message = f"the run began on {saved['machine']} and goes on with {_machine()}, so its bits may differ"
            warnings.warn(message, stacklevel=2)

    def _changed_functions(self, saved: dict[str, Any], settings: set[str]) -> set[str]:
        if settings & {"data", "model's arrays", "batch_size", "compute_dtype"}:  # then they cannot be compared
            changed = {name for name, old in saved["names"].items() if old != self._names.get(name, old)}
            if "model's arrays" in settings:
                return changed
            return changed | behaviour.differing(saved["results"], self._behaviour.results_of_optimizer)
        self._behaviour = Behaviour(self._plan, self._arrays, saved["shapes"])  # shuffled batches differ in width
        if saved["libraries"] != behaviour.libraries():
            return behaviour.differing(saved["results"], self._behaviour.results)
        self._behaviour.results = saved["results"]
        old, new = saved["fingerprints"], self._behaviour.fingerprints
        return {name for name in old.keys() & new.keys() if old[name] != new[name]}

    def _fault(self, name: str, saved: dict[str, Any]) -> str:
        if name == "optimizer":
            return "optimizer: it makes other updates (a different optimiser, rate or schedule)"
        if saved["names"][name] == self._names[name]:
            return f"{name}: it computes something else, through an edit or a constant that it reads"
        return f"{name}: {_difference(saved['names'][name], self._names[name])}"


def _settings(plan: Plan, arrays: dict[str, Any], data: str) -> dict[str, Any]:
    batching, dtype = plan.batching, plan.objective.compute_dtype
    weights = optimizing.differentiated(arrays["params"]), arrays["state"]
    return {
        "model's arrays": str(jax.tree.map(jnp.shape, weights)),
        "seed": batching.seed,
        "batch_size": None if isinstance(plan.data, Batches) else batching.size,
        "data": data,
        "validation": plan.validation and plan.validation.describe()[0],
        "starting params": None if plan.params is None else f"{digest((plan.params, plan.state)):08x}",
        "starting opt_state": None if plan.opt_state is None else f"{digest(jax.tree.map(_bits, plan.opt_state)):08x}",
        "metrics": [name for name, _ in plan.objective.metrics],
        "compute_dtype": None if dtype is None else jnp.dtype(dtype).name,
        "shuffle": batching.shuffle,
        "drop_last": batching.drop_last,
        "stateful": batching.stateful,
        "ema": None if plan.ema is None else float(plan.ema),
        "early stopping (patience and monitor)": plan.monitor and plan.monitor.name,
        "maximize": bool(plan.monitor and plan.monitor.maximize),
    }


def _bits(leaf: Any) -> np.ndarray:
    is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
    return np.asarray(jax.random.key_data(leaf) if is_key else leaf)


def _names(plan: Plan) -> dict[str, str]:
    """They explain a difference, and never make one."""
    functions = {"transform": plan.transform} | {behaviour.title(name): f for name, f in plan.objective.metrics}
    return {"model": repr(plan.objective.model)} | {name: identity.describe(f) for name, f in functions.items()}


def _machine() -> str:
    """What changes the bits, though not the meaning, of a run."""
    devices = f"{jax.device_count()} {jax.devices()[0].device_kind} device(s) in {jax.process_count()} worker(s)"
    return f"{devices} with JAX {jax.__version__} and fnet {__version__}"


def _difference(old: str, new: str, context: int = 60) -> str:
    start = max(next((i for i, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new))) - context, 0)
    return " is now ".join(text[start : start + 2 * context] for text in (old, new))
