"""Scaled dot-product attention, and rotary positions."""

import functools
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from . import _inputs, regularization
from .kernels.attention import Operands, attend


def attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    *,
    causal: bool = False,
    lengths: ArrayLike | None = None,
    key_lengths: ArrayLike | None = None,
    cont: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    dropout: float = 0.0,
    dropout_key: Array | None = None,
    engine: str = "auto",
) -> Array:
    """`softmax(query · key / sqrt(D) + bias) · value`, over the keys that each query may see (Vaswani et al., 2017).

    What a query may not see reaches neither its output nor any gradient through it, even a NaN or an infinity. A
    query that sees one gives NaN, and one that sees nothing gives zeros.

    Args:
        query: (N, T, heads, D).
        key: (N, S, heads, D).
        value: (N, S, heads, E).
        causal: query t sees no key after t.
        lengths: (N,). Later queries give zeros. Later keys are hidden too, unless `key_lengths` is given.
        key_lengths: (N,), for keys that come from another sequence.
        cont: (N, T), for self-attention. No query sees across a step where it is 0.
        mask: true where a query may see a key. (T, S), or four axes that broadcast to (N, heads, T, S).
        bias: broadcasts to (N, heads, T, S). Minus infinity hides a key.
        dropout: the share of attention weights that `dropout_key` drops.

    Returns:
        (N, T, heads, E).

    >>> x = jnp.arange(3.0).reshape(1, 3, 1, 1)
    >>> attention(0 * x, x, x, causal=True).ravel().tolist()
    [0.0, 0.5, 1.0]
    """
    name = "attention"
    engine = _inputs.engine(name, engine)
    query = _inputs.shaped(name, "query", _inputs.floating(name, query, "query"), ("N", "T", "heads", "D"))
    batch, steps, heads, features = query.shape
    key = _inputs.shaped(name, "key", key, (batch, "S", heads, features))
    value = _inputs.shaped(name, "value", value, (*key.shape[:3], "E"))
    if key.shape[1] != steps and (cont is not None or (lengths is not None and key_lengths is None)):
        raise ValueError(
            f"{name}: lengths and cont describe queries and keys alike, but there are {steps} and {key.shape[1]}; "
            "give key_lengths, or a mask in place of cont"
        )
    lengths = None if lengths is None else _inputs.lengths(name, lengths, batch, steps)
    key_lengths = lengths if key_lengths is None else _inputs.lengths(name, key_lengths, batch, key.shape[1])
    cont, scores = _inputs.optional(name, "cont", cont, (batch, steps)), (batch, heads, steps, key.shape[1])
    mask = None if mask is None else checked_mask(name, mask, scores)
    if bias is not None:
        _inputs.check_broadcasts(name, "bias", (bias := _inputs.floating(name, bias, "bias")).shape, scores)
    _inputs.within(name, "dropout", dropout, 0, 1)
    if dropout_key is None and (isinstance(dropout, jax.core.Tracer) or dropout):
        raise ValueError(f"{name}: dropout needs a dropout_key, such as jax.random.key(0)")
    hidden = lengths, key_lengths, cont, mask
    return _attention(query, key, value, hidden, bias, dropout, dropout_key, bool(causal), engine)


def checked_mask(layer: str, mask: Any, scores: tuple[int, ...]) -> Array:
    """As booleans of rank 4."""
    mask = _inputs.array(mask)
    if _inputs.is_float(mask):
        raise ValueError(f"{layer}: mask is {mask.dtype}, but needs booleans; terms to add to the scores go in bias")
    if mask.ndim == 3 and len(mask) != 1:
        raise ValueError(
            f"{layer}: mask has shape {mask.shape}, whose first axis could be rows or heads; write mask[:, None] for "
            "rows, or mask[None] for heads"
        )
    _inputs.check_broadcasts(layer, "mask", mask.shape, scores)
    return _inputs.leading(mask.astype(bool), 4)


@partial(jax.jit, static_argnums=(7, 8))
def _attention(
    query: Array,
    key: Array,
    value: Array,
    hidden: tuple[Array | None, ...],
    bias: Array | None,
    rate: Any,
    dropout_key: Array | None,
    causal: bool,
    engine: str,
) -> Array:
    (batch, steps, heads, _), keys = query.shape, key.shape[1]
    (lengths, key_lengths, cont, mask), wide = hidden, _inputs.wide(query.dtype)
    visible, spoil = [jnp.ones((1, 1, 1, 1), bool) if mask is None else mask], jnp.ones((1,), wide)
    if causal:
        visible.append(jnp.tri(steps, keys, dtype=bool)[None, None])
    if cont is not None:
        sequence = jnp.cumsum(cont == 0, 1, jnp.int32)
        visible.append(sequence[:, None, :, None] == sequence[:, None, None, :])
    for counts, size, axes in ((lengths, steps, (1, 3)), (key_lengths, keys, (1, 2))):
        if counts is not None:
            visible.append(jnp.expand_dims(_inputs.real_steps(counts, size), axes))
            spoil *= _inputs.nan_outside(counts, size + 1, wide)
    if bias is not None:
        bias = _inputs.leading(bias.astype(wide), 4)
        visible.append(bias != -np.inf)
    kept = None
    if dropout_key is not None:
        kept = regularization.dropout(jnp.ones((batch, heads, steps, keys), wide), rate, dropout_key)
    q, k, v = (part.astype(wide).swapaxes(1, 2) for part in (query, key, value))
    y = attend(engine, None, Operands(q, k, v, functools.reduce(jnp.logical_and, visible), bias, kept))
    return (y.swapaxes(1, 2) * _inputs.trailing(spoil, 4)).astype(query.dtype)


def rotary(x: ArrayLike, positions: ArrayLike | None = None, *, base: float = 10_000.0) -> Array:
    """Rotary position embedding (Su et al., 2021), after which `query · key` depends on their distance alone.

    Features i and i + D/2 turn together, by the angle `position · base^(-2i / D)`, as in LLaMA and GPT-NeoX.

    Args:
        x: queries or keys (N, T, heads, D), with an even D.
        positions: (N, T). By default 0 to T - 1.

    >>> rotary(jnp.array([1.0, 0.0]).reshape(1, 1, 1, 2), [[np.pi / 2]]).round(3).ravel().tolist()
    [-0.0, 1.0]
    """
    x = _inputs.shaped("rotary", "x", _inputs.floating("rotary", x), ("N", "T", "heads", "D"))
    if x.shape[-1] % 2:
        raise ValueError(f"rotary: each head has {x.shape[-1]} features, but needs an even number")
    return _rotary(x, _inputs.optional("rotary", "positions", positions, x.shape[:2]), float(base))


@partial(jax.jit, static_argnums=2)
def _rotary(x: Array, positions: Array | None, base: float) -> Array:
    values, half = _inputs.widen(x), x.shape[-1] // 2
    positions = jnp.arange(x.shape[1])[None] if positions is None else positions
    frequencies = _inputs.leading(jnp.asarray(base ** (-np.arange(half) / half), values.dtype), 4)
    angles = _inputs.trailing(positions.astype(values.dtype), 4) * frequencies
    first, second, cos, sin = values[..., :half], values[..., half:], jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1).astype(x.dtype)
