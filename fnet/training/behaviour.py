"""What the functions of a run compute, told in two ways.

A fingerprint, from a function's jaxpr, shows any change, but holds only for one version of the libraries. Its results
on fixed inputs hold for every version, but show only the changes that those inputs reach.
"""

import functools
import hashlib
import zlib
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from ..core import trees
from ..data.batches import Batch
from ..graph.fingerprints import cut, fingerprints
from ..layers import _inputs
from ..sequences.inputs import Stepped, values_of
from ..version import __version__
from . import optimizing
from .plan import Plan
from .step import transformed

Results = dict[str, list[float]]

TOLERANCE = 1e-3
"""For results, as a share of their norm. It allows for other rounding in a deep model."""


class Behaviour:
    """Of a plan with its first arrays, on a made-up batch whose leaves have these `shapes`. It holds no real data."""

    def __init__(self, plan: Plan, arrays: dict[str, Any], shapes: list[list[int]]) -> None:
        self._plan, self._arrays, self.shapes = plan, arrays, shapes
        self._params, self._state = optimizing.differentiated(arrays["params"]), arrays["state"]

    @functools.cached_property
    def fingerprints(self) -> dict[str, str]:
        optimizer = self._plan.optimizer

        def optimize(iterate: Any, opt_state: Any, loss: Any, gradients: Any) -> dict[str, Any]:
            after = optimizing.updates(optimizer, iterate, opt_state, loss, gradients, _bowl)
            return {"optimizer": (optimizer.init(iterate), after)}

        stages = functools.partial(self._stages, phases=(False, True))
        found = fingerprints(stages, self._params, self._state, self._batch, jax.random.key(0))
        return found | fingerprints(
            optimize, self._arrays["params"], self._arrays["opt_state"], np.float32(0), self._params
        )

    @functools.cached_property
    def results(self) -> Results:
        """In the test phase, on parameters that NumPy draws, so that no other library's generator matters."""

        def parameter(path: Any, leaf: Any) -> np.ndarray:
            values = _drawn(path, leaf.shape)
            if leaf.ndim < 2 or not leaf.size:
                return values.astype(leaf.dtype)
            return ((2 * values - 1) * (3 * leaf.shape[-1] / leaf.size) ** 0.5).astype(leaf.dtype)

        def run(params: Any, state: Any, batch: Batch) -> Any:
            stages = self._stages(params, state, batch, jax.random.key(0), phases=(False,))
            return {name: _summary(stage) for name, stage in stages.items()}

        with jax.default_matmul_precision("highest"):
            found = jax.jit(run)(jax.tree.map_with_path(parameter, self._params), self._state, self._batch)
        return {name: np.asarray(summary).tolist() for name, summary in found.items()} | self.results_of_optimizer

    @functools.cached_property
    def results_of_optimizer(self) -> Results:
        """The sizes of its updates to a miniature of the parameters, or to their own shapes if it insists on those.

        The gradients vary over nine decades, to show clipping and epsilon, and step counts jump, to show schedules.
        """
        optimizer, gradients = self._plan.optimizer, jnp.asarray([1e-6, -1e-3, 1.0, -1e3] * 8, jnp.float32)
        jumps = jnp.asarray([0] * 16 + [2**power for power in range(3, 19)], jnp.int32)

        def sizes(most: float) -> jax.Array:
            iterate = jax.tree.map(
                lambda p: jnp.full([min(n, most) for n in p.shape], 0.5, jnp.float32), self._arrays["params"]
            )

            def probe(state: Any, inputs: tuple[jax.Array, jax.Array]) -> tuple[Any, jax.Array]:
                slopes = jax.tree.map(lambda leaf: leaf * inputs[0], optimizing.differentiated(iterate))
                updates, state = optimizing.updates(optimizer, iterate, state, jnp.float32(1), slopes, _bowl)
                state = jax.tree.map_with_path(
                    lambda path, leaf: leaf + inputs[1].astype(leaf.dtype) if str(path[-1]) == ".count" else leaf, state
                )
                return state, optax.tree.norm(updates)

            return jax.lax.scan(probe, optimizer.init(iterate), (gradients, jumps))[1]

        try:
            found = jax.jit(lambda: sizes(2))()  # large enough along each axis for any rule that goes by a leaf's rank
        except (TypeError, ValueError):
            found = jax.jit(lambda: sizes(np.inf))()
        return {"optimizer": np.asarray(found).tolist()}

    @functools.cached_property
    def _batch(self) -> Batch:
        """Floats from 0 to 1, and integers of 1 and then 0 in turn, which serve as ids, labels and lengths alike."""
        found, structure = jax.tree.flatten_with_path(self._plan.data.example)
        leaves = [
            (_drawn(path, shape) if _inputs.is_float(leaf) else 1 - np.indices(shape).sum(0) % 2).astype(leaf.dtype)
            for (path, leaf), shape in zip(found, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(structure, leaves)

    def _stages(
        self, params: Any, state: Any, batch: Batch, key: jax.Array, phases: tuple[bool, ...]
    ) -> dict[str, Any]:
        """What the transform, the model and each metric give."""
        objective, (batch, key) = self._plan.objective, transformed(batch, self._plan.transform, key)
        stages: dict[str, Any] = {"transform": batch, "model": []}
        batch, key = cut((batch, jax.random.key_data(key)))
        for train in phases:
            outputs, done = objective.outputs(params, state, batch, train=train, key=jax.random.wrap_key_data(key))
            stages["model"] += [values_of(outputs), trees.nest(done.state)]
        found, structure = jax.tree.flatten(outputs)
        parts = cut(
            [(leaf.values, leaf.steps) if isinstance(leaf, Stepped) else (leaf, None) for leaf in found], "output"
        )
        found = [
            Stepped(part[0], part[1], problem=old.problem) if isinstance(old, Stepped) else part[0]
            for old, part in zip(found, parts)
        ]
        return stages | {
            title(name): total for name, total in objective.totals(jax.tree.unflatten(structure, found), batch).items()
        }


def title(metric: str) -> str:
    return metric if metric == "loss" else f"metric {metric!r}"


def differing(saved: Results, now: Results) -> set[str]:
    """The functions whose results differ, leaving out those that only inherit a difference."""

    def differs(name: str) -> bool:
        rtol, atol = (1e-4, 0) if name == "optimizer" else (0, TOLERANCE * saved[name][0])
        return not np.allclose(saved[name], now[name], rtol, atol, equal_nan=True)

    names = set(filter(differs, saved.keys() & now.keys()))
    first = [stage for stage in ("transform", "model") if stage in names][:1]
    return {*first, *names & {"optimizer"}} if first else names


def libraries() -> str:
    """What decides the jaxpr of a given function."""
    names = ("jax_enable_x64", "jax_default_matmul_precision", "jax_default_prng_impl", "jax_threefry_partitionable")
    versions = jax.__version__, optax.__version__, np.__version__, __version__, _own_source()
    return " ".join(map(str, (*versions, *(getattr(jax.config, name, None) for name in names))))


@functools.cache
def _own_source() -> str:
    """fnet may be installed from any commit."""
    folders = Path(__file__).parent.parent, Path(_inputs.__file__).parent
    sources = sorted({path.read_bytes() for folder in folders for path in folder.rglob("*.py")})
    return hashlib.sha256(b"".join(sources)).hexdigest()[:16]


def _drawn(path: Any, shape: Any) -> np.ndarray:
    """From the one generator whose values NumPy promises to keep."""
    return np.random.RandomState(zlib.crc32(jax.tree_util.keystr(path).encode())).random_sample(shape)


def _bowl(params: Any) -> jax.Array:
    """A loss for optimisers that call it."""
    return optax.tree.norm(params, squared=True)


def _summary(tree: Any) -> jax.Array:
    """The norm of some arrays, and their products with two fixed directions."""
    flat = jnp.concatenate([jnp.zeros(1), *(_inputs.widen(leaf).ravel() for leaf in jax.tree.leaves(tree))])
    directions = np.random.RandomState(0).uniform(-1, 1, (2, 4099)).astype(np.float32)
    flat = jnp.where(jnp.isfinite(flat), flat, 0)
    return jnp.stack([jnp.linalg.norm(flat), *(flat @ jnp.resize(direction, flat.shape) for direction in directions)])
