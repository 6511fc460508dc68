"""Scaled dot-product attention."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from . import _inputs


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    cont: ArrayLike | None = None,
) -> Array:
    """`softmax(query · key / sqrt(D)) · value` within a sequence (Vaswani et al., 2017).

    All three are (N, T, heads, D). With `causal`, no step sees a later one. No step sees the padding that
    `lengths` marks, whose outputs are zero, or across a boundary that `cont` marks.
    """
    query = _inputs.shaped("attention", "query", _inputs.floating("attention", query), ("N", "T", "heads", "D"))
    key, value = (_inputs.shaped("attention", *named, query.shape) for named in (("key", key), ("value", value)))
    if lengths is not None:
        lengths = _inputs.lengths("attention", lengths, *query.shape[:2])
    cont = _inputs.optional("attention", "cont", cont, query.shape[:2])
    return _attention(query, key, value, lengths, cont, bool(causal))


@partial(jax.jit, static_argnums=5)
def _attention(
    query: Array, key: Array, value: Array, lengths: Array | None, cont: Array | None, causal: bool
) -> Array:
    given = query.dtype
    dtype = jnp.float32 if given == jnp.float16 else given  # JAX's function has no float16 product on a CPU
    operands, steps = [part.astype(dtype) for part in (query, key, value)], query.shape[1]
    sequence = None if cont is None else jnp.cumsum(cont == 0, 1, jnp.int32)
    if lengths is not None:
        real = _inputs.real_steps(lengths, steps)
        sequence = jnp.where(real, 0 if sequence is None else sequence, -1)  # the padding sees only itself
        spoil = _inputs.trailing(_inputs.nan_outside(lengths, steps + 1, dtype), 4)
        operands = [jnp.where(real[..., None, None], part, 0) * spoil for part in operands]
    mask = None if sequence is None else sequence[:, None, :, None] == sequence[:, None, None, :]
    query, key, value = operands
    if dtype != jnp.float64:
        return jax.nn.dot_product_attention(query, key, value, mask=mask, is_causal=causal).astype(given)
    # JAX's function would take this softmax in float32.
    visible = jnp.tri(steps, k=0 if causal else steps, dtype=bool)[None, None] & (True if mask is None else mask)
    scores = jnp.einsum("nthd,nshd->nhts", query, key) / query.shape[-1] ** 0.5
    return jnp.einsum("nhts,nshd->nthd", jax.nn.softmax(jnp.where(visible, scores, -jnp.inf)), value)
