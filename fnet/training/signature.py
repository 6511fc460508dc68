"""What makes a run the same run, so that a checkpoint is never resumed by another one."""

import warnings
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core import identity
from ..layers import _inputs
from ..version import __version__
from .data import Dataset
from .plan import Plan

Signature = dict[str, Any]

SAMPLED_ROWS = 16
CHUNK_BYTES = 2**24


def of_run(plan: Plan, params: Any, state: Any) -> Signature:
    """Its keys and values are stored in checkpoints, so a change to them needs a migration."""
    objective = plan.objective
    return {
        "model": f"{objective.model!r} with shapes {jax.tree.map(jnp.shape, (params, state))}",
        "seed": plan.seed,
        "batch_size": plan.batch_size,
        "data": of_data(plan.dataset),
        "optimizer": of_optimizer(plan.optimizer, params),
        "starting params": None if plan.params is None else of_arrays((plan.params, plan.state)),
        "metrics": [name for name, _ in objective.metrics],
        "loss": identity.describe(dict(objective.metrics)["loss"]),
        "transform": identity.describe(plan.transform),
        "compute_dtype": None if objective.compute_dtype is None else jnp.dtype(objective.compute_dtype).name,
        "shuffle": plan.shuffle,
        "stateful": plan.stateful,
        "early stopping (patience and validation)": plan.patience and plan.validation and of_data(plan.validation),
        "machine": of_machine(),
    }


def of_data(dataset: Dataset) -> str:
    """A digest of all of some arrays, or of a few rows of a source, which could be far too large to read."""
    if dataset.arrays is not None:
        return f"{dataset.size} rows with digest {of_arrays(dataset.arrays)}"
    sample = np.unique(np.linspace(0, dataset.size - 1, SAMPLED_ROWS).astype(int))
    digest = of_arrays(dataset.read(sample))
    is_random = digest != of_arrays(dataset.read(sample))
    return f"a source of {dataset.size} rows" + ("" if is_random else f" with digest {digest}")


def of_arrays(tree: Any) -> str:
    digest = 0
    for path, leaf in jax.tree.leaves_with_path(tree):
        array = np.atleast_1d(leaf)
        dtype = _inputs.narrowed(array[:0]).dtype
        digest = zlib.crc32(f"{jax.tree_util.keystr(path)} {array.shape} {dtype.name}".encode(), digest)
        rows = max(1, CHUNK_BYTES // max(array[:1].nbytes, 1))
        for start in range(0, len(array), rows):
            digest = zlib.crc32(array[start : start + rows].astype(dtype).tobytes(), digest)
    return f"{digest:08x}"


def of_optimizer(optimizer: optax.GradientTransformation, params: Any) -> list[float]:
    """The sizes of the updates that it makes to a miniature of `params`. An optimiser is closures, with no name.

    The gradients vary over nine decades, to show clipping and epsilon, and step counts jump, to show schedules.
    """
    # Large enough along each axis for any rule that goes by a leaf's rank.
    small = jax.tree.map(lambda leaf: jnp.full(tuple(min(size, 2) for size in leaf.shape), 0.5, jnp.float32), params)

    def probe(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
        gradient, jump = inputs
        updates, state = optimizer.update(jax.tree.map(lambda leaf: leaf * gradient, small), state, small)
        state = jax.tree.map_with_path(
            lambda path, leaf: leaf + jump.astype(leaf.dtype) if str(path[-1]) == ".count" else leaf, state
        )
        return state, optax.tree.norm(updates)

    gradients = jnp.asarray([1e-6, -1e-3, 1.0, -1e3] * 8, jnp.float32)
    jumps = jnp.asarray([0] * 16 + [2**power for power in range(3, 19)], jnp.int32)
    return np.asarray(jax.jit(lambda: jax.lax.scan(probe, optimizer.init(small), (gradients, jumps))[1])()).tolist()


def of_machine() -> str:
    """What changes the bits, though not the meaning, of a run."""
    devices = f"{jax.device_count()} {jax.devices()[0].device_kind} device(s) in {jax.process_count()} worker(s)"
    return f"{devices} with JAX {jax.__version__} and fnet {__version__}"


def check(saved: Signature, now: Signature, directory: object) -> None:
    """Raises if the two describe different runs, naming what differs."""
    faults = []
    for name in now.keys() & saved.keys() - {"machine"}:
        if name == "optimizer":
            if not np.allclose(saved[name], now[name], rtol=1e-4, atol=0, equal_nan=True):
                faults.append("optimizer: it makes other updates (a different optimiser, rate or schedule)")
        elif saved[name] != now[name]:
            faults.append(f"{name}: {_difference(str(saved[name]), str(now[name]))}")
    if faults:
        raise ValueError(
            "\n  ".join([f"{directory} belongs to another run; use a new folder. Changed:", *sorted(faults)])
        )
    if saved["machine"] != now["machine"]:
        message = f"the run began on {saved['machine']} and goes on with {now['machine']}, so its bits may differ"
        warnings.warn(message, stacklevel=2)


def _difference(old: str, new: str, context: int = 60) -> str:
    start = max(next((i for i, (a, b) in enumerate(zip(old, new)) if a != b), min(len(old), len(new))) - context, 0)
    return " is now ".join(text[start : start + 2 * context] for text in (old, new))
