"""Multi-head attention and learned positions."""

import functools
from dataclasses import KW_ONLY
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Initializer, Scope
from ..core.sealing import over_steps
from ..layers import _inputs
from ..layers.attending import checked_mask
from ..layers.kernels.attention import nan_where, split_finite
from ..sequences.steps import Steps, bounds
from ._defaults import uniform

NAME = "MultiHeadAttention"


class MultiHeadAttention(Module):
    """`layers.attention` between learned projections, from `x` (N, T, D) to (N, T, D), as in PyTorch.

    Attributes:
        heads: divides D.
        causal: no step sees a later one.
        dropout: the rate for the attention weights, in the training phase.
        rotary: turn queries and keys by their positions, with `layers.rotary`.
        max_steps: lets causal self-attention stream, with room in the carry for sequences of this many steps.

    A call takes these keywords:
        context: (N, S, C), with its own lengths. Keys and values come from it, and by default from `x`.
        mask: true where a step may see a key. (T, S), or four axes that broadcast to (N, heads, T, S).
        bias: is added to the scores, and broadcasts to (N, heads, T, S).

    The parameters are `in_proj` and `out_proj`, each with `w` and `b`. If C is not D, then `q_proj`, `k_proj` and
    `v_proj` take over the three parts of `in_proj.w`.

    >>> import fnet
    >>> model, x, memory = MultiHeadAttention(2), jnp.ones((2, 3, 8)), fnet.Padded(jnp.ones((2, 5, 8)), [5, 2])
    >>> params, state = model.init(jax.random.key(0), x, context=memory)
    >>> model.apply(params, state, x, context=memory)[0].shape
    (2, 3, 8)
    """

    heads: int
    causal: bool = False
    dropout: float = 0.0
    rotary: bool = False
    max_steps: int | None = None
    _: KW_ONLY
    bias: bool = True
    w_init: Initializer | None = None
    b_init: Initializer = jax.nn.initializers.zeros
    engine: str = "auto"

    @over_steps
    def forward(self, scope: Scope, x: Array, *, context: Any = None, mask: Any = None, bias: Any = None) -> Array:
        batch, length, features = (x := _inputs.shaped(NAME, "x", _inputs.floating(NAME, x), ("N", "T", "D"))).shape
        if features % _inputs.whole(NAME, "heads", self.heads):
            raise ValueError(f"{NAME}: {self.heads} heads do not divide the {features} features")
        _inputs.within(NAME, "dropout", self.dropout, 0, 1)
        is_cross = context is not None and context is not x
        source = _inputs.shaped(NAME, "context", context, (batch, "S", "C")) if is_cross else x
        key_steps, steps = scope.steps(source) or Steps(), scope.steps(x)
        is_cached = self._checked_streaming(scope, x, source, mask is not None or bias is not None)
        query, key, value = self._project(scope, x, source)
        needs_positions = self.rotary or is_cached or (self.causal and is_cross)
        at: Any = scope.positions(x) if needs_positions else None
        key_at = scope.positions(source) if needs_positions and is_cross else at
        if self.rotary:
            query, key = layers.rotary(query, at), layers.rotary(key, key_at)
        lengths, cont = steps or Steps()
        options: dict[str, Any] = {"lengths": lengths, "cont": cont, "causal": self.causal, "mask": mask}
        if is_cached:
            key, value, visible = self._with_cache(scope, key, value, at, Steps(lengths, cont))
            options = {"mask": visible}
        elif is_cross:
            key_lengths = jnp.full(batch, source.shape[1]) if key_steps.lengths is None else key_steps.lengths
            mask = None if mask is None else checked_mask(NAME, mask, (batch, self.heads, length, source.shape[1]))
            mask = self._visible_context(mask, cont, key_steps.cont, at, key_at)
            options = {"lengths": lengths, "key_lengths": key_lengths, "mask": mask}
        if self.dropout and scope.train:
            options |= {"dropout": self.dropout, "dropout_key": scope.key()}
        y = layers.attention(query, key, value, **options, bias=bias, engine=self.engine).reshape(x.shape)
        if is_cached:
            y = nan_where((at >= self.max_steps)[..., None], y)
        out = Projection((features, features), self.w_init or uniform(features), features * self.bias, self.b_init)
        return scope.pass_on(_dense(y, *scope("out_proj", out, None), self.engine), steps)

    def _checked_streaming(self, scope: Scope, x: Array, source: Array, is_masked: bool) -> bool:
        """Whether keys and values are cached."""
        if not scope.is_chunk(source):
            return False
        reasons = {
            "its context arrives in chunks; give it whole, as a keyword of stream": source is not x,
            "it attends to later steps; it can with causal=True and max_steps": not self.causal,
            "it has no cache for earlier steps; set max_steps": self.max_steps is None,
            "a mask or a bias covers the chunk alone": is_masked,
        }
        for reason in filter(reasons.get, reasons):
            raise ValueError(f"{NAME}: it cannot stream, because {reason}")
        return True

    def _project(self, scope: Scope, x: Array, source: Array) -> list[Array]:
        """Queries, keys and values, each (N, steps, heads, D / heads)."""
        size, init = x.shape[-1], self.w_init or jax.nn.initializers.glorot_uniform()
        joint = (size, 3 * size) if source.shape[-1] == size else None
        w, b = scope("in_proj", Projection(joint, init, 3 * size * self.bias, self.b_init), None)
        if source is x:
            parts = jnp.split(_dense(x, w, b, self.engine), 3, -1)
        else:
            inputs = {"q_proj": x, "k_proj": source.astype(x.dtype), "v_proj": source.astype(x.dtype)}
            apart = (scope(name, Projection((a.shape[-1], size), init), None)[0] for name, a in inputs.items())
            weights, biases = apart if w is None else jnp.split(w, 3, 1), [None] * 3 if b is None else jnp.split(b, 3)
            parts = [_dense(*terms, self.engine) for terms in zip(inputs.values(), weights, biases)]
        return [part.reshape(*part.shape[:2], self.heads, size // self.heads) for part in parts]

    def _visible_context(self, mask: Array | None, cont: Any, key_cont: Any, at: Any, key_at: Any) -> Array | None:
        visible = [] if mask is None else [mask]
        if self.causal:
            visible.append(at[:, None, :, None] >= key_at[:, None, None, :])
        if key_cont is not None:
            if cont is None:
                raise ValueError(f"{NAME}: its context has cont, so x needs it too, to pair their sequences in order")
            ours, theirs = (jnp.cumsum(~part, 1) - ~part[:, :1] for part in (cont, key_cont))
            visible.append(ours[:, None, :, None] == theirs[:, None, None, :])
        return functools.reduce(jnp.logical_and, visible) if visible else None

    def _with_cache(self, scope: Scope, key: Array, value: Array, at: Array, steps: Steps) -> list[Array]:
        """The keys and the values to attend to, and which of them each step sees."""
        room = _inputs.whole(NAME, "max_steps", self.max_steps)
        _inputs.indices(NAME, "position", at, room, f"max_steps is {room}")
        shape = len(key), self.heads, room, key.shape[-1]
        caches = {name: scope.carry(name, shape, key.dtype) for name in ("keys", "values")}
        results, written = _cached(list(caches.values()), [key, value], at, steps)
        for name, cache in zip(caches, written):
            scope.set_carry(name, cache)
        return results


@jax.jit
def _cached(caches: list[Array], chunk: list[Array], at: Array, steps: Steps) -> tuple[list[Array], list[Array]]:
    """What `_with_cache` gives, and the new caches.

    A cache holds the sequence in progress, each step at its position. It is (N, heads, room, D), as products read it.
    """
    (batch, length), room = at.shape, caches[0].shape[2]
    start, end = (bound[..., None] for bound in bounds(steps, batch, length, first=-room))
    index, slot = jnp.arange(length)[None, :, None], jnp.arange(room)[None, None]
    slots = jnp.where((index >= start[:, -1:]) & (index < end[:, -1:]), at[..., None], room)[..., 0]
    write = jax.vmap(lambda cache, slots, new: cache.at[:, slots].set(new.swapaxes(0, 1), mode="drop"))
    written = [write(cache, slots, new) for cache, new in zip(caches, chunk)]
    if steps.cont is None or length == 1:  # the chunk has one sequence, so the caches hold all that it sees
        seen, visible = [cache.swapaxes(1, 2) for cache in written], slot <= at[..., None]
    else:
        seen = [jnp.concatenate([cache.swapaxes(1, 2), new], 1) for cache, new in zip(caches, chunk)]
        earlier, own = (start < 0) & (slot < at[:, :1, None]), (index.mT >= start) & (index.mT <= index)
        visible = jnp.concatenate([earlier, own], -1)
    return [*seen, (visible & (index < end))[:, None]], written


class Projection(Module):
    """Declares `w` of `shape` and `b` of `biases` values, and gives the pair. Either may be left out, and is None."""

    shape: tuple[int, int] | None
    w_init: Initializer
    biases: int = 0
    b_init: Initializer = jax.nn.initializers.zeros

    def forward(self, scope: Scope, x: None) -> tuple[Array | None, Array | None]:
        w = scope.param("w", self.shape, self.w_init) if self.shape else None
        return w, scope.param("b", (self.biases,), self.b_init) if self.biases else None


@functools.partial(jax.jit, static_argnums=3)
def _dense(x: Array, w: Array, b: Array | None, engine: str) -> Array:
    """A step that is not finite stays so, but adds no NaN to the weights' gradient unless its own gradient is NaN."""
    finite, is_broken = split_finite(x)
    return nan_where(is_broken, layers.dense(finite, w, b, engine=engine))


class PositionEmbed(Module):
    """Adds a learned vector for each step's position: `x[n, t] + table[position]`, for `x` (N, T, D).

    Positions count on across the chunks of a stream, and from 0 where `cont` is 0. One beyond `max_steps` raises, or
    gives NaN under `jit`. Parameter: `table` (max_steps, D).

    >>> model, x = PositionEmbed(16), jnp.zeros((2, 3, 4))
    >>> params, state = model.init(jax.random.key(0), x)
    >>> bool((model.apply(params, state, x)[0][1] == params["table"][:3]).all())
    True
    """

    max_steps: int
    _: KW_ONLY
    table_init: Initializer = jax.nn.initializers.normal(0.02)

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        name = "PositionEmbed"
        x = _inputs.shaped(name, "x", _inputs.floating(name, x), ("N", "T", "D"))
        room = _inputs.whole(name, "max_steps", self.max_steps)
        table, steps, meaning = (
            scope.param("table", (room, x.shape[-1]), self.table_init),
            scope.steps(x),
            f"max_steps is {room}",
        )
        if steps is None:  # every row has the same positions, which are known
            _inputs.indices(
                name, "position", [x.shape[1] - 1] if isinstance(x.shape[1], int) and x.shape[1] else [], room, meaning
            )
            return x + layers.embed(jnp.arange(x.shape[1])[None], table).astype(x.dtype)
        positions = _inputs.indices(name, "position", scope.positions(x), room, meaning)
        return scope.pass_on(x + layers.embed(positions, table).astype(x.dtype), steps)
