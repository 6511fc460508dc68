"""Spreading batches over all devices, and copying everything else to each."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..data.batches import Batch, Loaded, take
from ..layers import _inputs
from ..layers.kernels.sharding import BATCH_AXIS

COMPILER_OPTIONS: dict[str, dict[str, Any]] = {
    "cpu": {"xla_cpu_prefer_vector_width": 512},
    # A resumed run compiles again, and must get the same sums: no atomics, and no choice of algorithm by timing.
    "gpu": {"xla_gpu_deterministic_ops": True, "xla_gpu_autotune_level": 0},
}


class Placement:
    """Data parallelism over every device of every process."""

    def __init__(self) -> None:
        self.devices = sorted(jax.devices(), key=lambda device: (device.process_index, device.id))
        self.mesh = Mesh(np.array(self.devices), (BATCH_AXIS,), axis_types=(AxisType.Auto,))
        self.by_rows = NamedSharding(self.mesh, PartitionSpec(BATCH_AXIS))
        self.copied = NamedSharding(self.mesh, PartitionSpec())
        self._own = [n for n, device in enumerate(self.devices) if device.process_index == jax.process_index()]

    def jit(self, f: Callable[..., Any], rows: int, **options: Any) -> Callable[..., Any]:
        """Compiles `f(batch, *more)` for what `spread` makes of `rows` rows. Its layers know how they are split."""

        def under_mesh(batch: Batch, *more: Any) -> Any:
            several = len(self.devices) > 1
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if several else contextlib.nullcontext():
                if rows % len(self.devices):
                    batch = jax.lax.with_sharding_constraint(take(batch, slice(rows)), self.by_rows)
                return f(batch, *more)

        return jax.jit(under_mesh, compiler_options=COMPILER_OPTIONS.get(self.devices[0].platform), **options)

    def for_rows(self, rows: int) -> NamedSharding:
        """How arrays of so many rows are kept between steps."""
        return self.copied if rows % len(self.devices) else self.by_rows

    def share(self, rows: int) -> slice:
        """The rows of a batch that belong to this process."""
        each = -(-rows // len(self.devices))
        return slice(self._own[0] * each, (self._own[-1] + 1) * each)

    def spread(self, loaded: Loaded) -> Batch:
        """The batch on the devices.

        Only a program can hold rows that do not divide evenly, so they travel with zeros, which `jit` cuts off.
        """
        if len(self.devices) == 1:
            return loaded.share
        own = self.share(loaded.rows)

        def filled(leaf: np.ndarray) -> np.ndarray:
            missing = own.stop - own.start - len(leaf)
            return np.concatenate([leaf, np.zeros((missing, *leaf.shape[1:]), leaf.dtype)]) if missing else leaf

        return jax.make_array_from_process_local_data(self.by_rows, jax.tree.map(filled, loaded.share))

    def put(self, tree: Any, sharding: Any) -> Any:
        """A fresh copy on the devices of a tree that every process holds whole, so that it is safe to donate."""

        def place(leaf: Any) -> jax.Array:
            if isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(place(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            whole = _inputs.narrowed(np.asarray(leaf))
            return jax.make_array_from_callback(whole.shape, sharding, lambda index: whole[index].copy())

        return jax.tree.map(place, tree)

    def fetch(self, tree: Any) -> Any:
        """A tree of arrays that span the devices, whole on this process's host."""
        if jax.process_count() > 1:
            tree = jax.device_put(tree, self.copied)

        def fetch_leaf(leaf: jax.Array) -> Any:
            if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                return jax.random.wrap_key_data(fetch_leaf(jax.random.key_data(leaf)), impl=jax.random.key_impl(leaf))
            return np.array(leaf)

        return jax.tree.map(fetch_leaf, tree)
