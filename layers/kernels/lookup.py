"""Reading rows of a table. The tuned gradient makes its table of zeros only once the backward pass reaches it."""

import jax
from jax import Array

from .kernel import Kernel
from .scheduling import when_needed


def _rows(_: None, ids: Array, table: Array) -> Array:
    spec = jax.typeof(ids).sharding.spec
    like_ids = jax.typeof(ids).sharding.update(spec=jax.P(*spec, None)) if any(spec) else None
    return table.at[ids].get(mode="clip", wrap_negative_indices=False, out_sharding=like_ids)


def _gradient(ids: Array, table: Array, d_rows: Array) -> Array:
    return jax.vjp(lambda table: _rows(None, ids, table), table)[1](d_rows)[0]


lookup = Kernel(
    _rows,
    lambda _, ids, table: (_rows(None, ids, table), None),
    lambda _, ids, table, residuals, d_rows: (ids, when_needed(_gradient, ids, table, d_rows)),
    rowwise=False,
)
