"""Spreading batches over all devices, and copying everything else to each."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from ..layers import _inputs
from ..layers.kernels.sharding import BATCH_AXIS
from .data import Batch, Dataset

PREFETCHED = 2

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

    def jit(self, f: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        """Compiles `f` so that its layers know how the batch is split."""

        def under_mesh(*args: Any) -> Any:
            several = len(self.devices) > 1
            with jax.sharding.use_abstract_mesh(self.mesh.abstract_mesh) if several else contextlib.nullcontext():
                return f(*args)

        return jax.jit(under_mesh, compiler_options=COMPILER_OPTIONS.get(self.devices[0].platform), **options)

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

    def padded(self, rows: int) -> int:
        return -(-rows // len(self.devices)) * len(self.devices)

    def batches(
        self, dataset: Dataset, order: np.ndarray, size: int, start: int = 0
    ) -> Iterator[tuple[np.ndarray, Batch]]:
        """Each batch's indices and its arrays on the devices, from batch `start` on.

        All batches have one shape, so a step compiles once. Where that takes filling, rows are repeated, and
        every batch has a mask "rows" that is true for the real ones.
        """
        rows = self.padded(size)
        mine = np.flatnonzero(
            np.repeat([d.process_index == jax.process_index() for d in self.devices], rows // len(self.devices))
        )
        masked = rows != size or len(order) % size != 0

        def load(first: int) -> tuple[np.ndarray, Batch]:
            indices = order[first : first + size]
            real = mine < len(indices)
            own = indices[mine[real]] if real.any() else indices[:1]
            batch = dataset.read(own)
            if len(own) < len(mine):
                batch = jax.tree.map(lambda array: array[np.arange(len(mine)) % len(own)], batch)
            return indices, {**batch, "rows": real} if masked else batch

        firsts = range(start * size, len(order), size)
        for indices, batch in map(load, firsts) if dataset.is_in_memory else _prefetched(load, firsts):
            if len(self.devices) > 1:
                batch = jax.make_array_from_process_local_data(self.by_rows, batch)
            yield indices, batch


def _prefetched(load: Callable[[int], Any], items: range) -> Iterator[Any]:
    with ThreadPoolExecutor(1) as reader:
        pending = deque(reader.submit(load, item) for item in items[:PREFETCHED])
        for item in items[PREFETCHED:]:
            pending.append(reader.submit(load, item))
            yield pending.popleft().result()
        for future in pending:
            yield future.result()
