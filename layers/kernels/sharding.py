"""Running tuned paths on arrays that are spread over devices."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

BATCH_AXIS = "batch"
"""Under an automatic mesh with an axis of this name, as in `fit`, each device runs a kernel on its own rows."""


def _varying(x: Array) -> frozenset[Any]:
    return jax.typeof(x).manual_axis_type.varying


def vary_alike(tree: Any) -> Any:
    """Under `shard_map`, marks each array as varying over every axis that any of them varies over."""
    axes = frozenset[Any]().union(*map(_varying, jax.tree.leaves(tree)))
    return jax.tree.map(lambda x: lax.pcast(x, tuple(axes - _varying(x)), to="varying") if axes else x, tree)


def zeros(shape: tuple[int, ...], dtype: DTypeLike, like: Array) -> Array:
    """Zeros that can start a loop's carry under `shard_map`, because they vary over the axes that `like` does."""
    return vary_alike((lax.full(shape, 0, dtype), like))[0]


def may_be_spread(*trees: Any) -> bool:
    meshes = [jax.typeof(leaf).sharding.mesh for leaf in jax.tree.leaves(trees)]
    return not all(mesh.empty for mesh in (jax.sharding.get_abstract_mesh(), *meshes))


def by_rows(tuned: Callable[..., Any], plain: Callable[..., Any], rows: Any, weights: Any) -> Any:
    """Runs `tuned` on each device's share of the rows, since XLA partitions its loops and reshapes badly.

    Explicit shardings of anything but the batch are left to `plain` and JAX's own rules.
    """
    specs = [jax.typeof(leaf).sharding.spec for leaf in jax.tree.leaves(rows)]
    others = [spec[1:] for spec in specs] + [jax.typeof(w).sharding.spec for w in jax.tree.leaves(weights)]
    if any(axis is not None for spec in others for axis in spec):
        return plain(rows, weights)
    first = jax.tree.leaves(rows)[0]
    if axes := specs[0][0]:
        mesh = jax.typeof(first).sharding.mesh
        rows = jax.sharding.reshard(rows, jax.NamedSharding(mesh, PartitionSpec(axes)))
    elif any(spec[0] for spec in specs):
        return plain(rows, weights)
    else:
        mesh, axes = jax.sharding.get_abstract_mesh(), BATCH_AXIS
        if axes not in mesh.auto_axes or mesh.shape[axes] == 1 or first.shape[0] < mesh.shape[axes]:
            return tuned(rows, weights)
        if missing := -first.shape[0] % mesh.shape[axes]:  # shares must be equal, and rows do not affect one another
            rows = jax.tree.map(
                lambda x: lax.pad(x, x.dtype.type(0), [(0, missing, 0)] + [(0, 0, 0)] * (x.ndim - 1)), rows
            )
            return jax.tree.map(lambda y: y[: first.shape[0]], by_rows(tuned, plain, rows, weights))
    return jax.shard_map(
        tuned,
        mesh=mesh,
        in_specs=(PartitionSpec(axes), PartitionSpec()),
        out_specs=PartitionSpec(axes),
        axis_names=set(axes) if isinstance(axes, tuple) else {axes},
    )(rows, weights)
