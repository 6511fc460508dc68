"""The side inputs of one pass: `lengths`, `cont` and `static`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from ..layers import _inputs

NAMES = ("lengths", "cont", "static")


class Steps(NamedTuple):
    """What is known about a sequence's time axis: its `lengths` (N,) and its boolean `cont` (N, T), or None."""

    lengths: Array | None = None
    cont: Array | None = None

    def clear(self, x: Array, fill: Any = 0) -> Array:
        """`x` (N, T, ...) with `fill` in the padding."""
        if self.lengths is None:
            return x
        real = _inputs.trailing(_inputs.real_steps(self.lengths, x.shape[1]), x.ndim)
        return jnp.where(real, x, jnp.asarray(fill, x.dtype))


class Sides:
    """Side inputs, filed under the length of the time axis that they describe.

    So a strided layer's shorter output finds its own lengths, while a branch that starts again from the longer
    input finds the original ones.
    """

    def __init__(self, x: Any, streaming: bool, lengths: Any = None, cont: Any = None, static: Any = None) -> None:
        self.unused = {name for name, value in zip(NAMES, (lengths, cont, static)) if value is not None}
        self.static = static
        self.by_length: dict[int, Steps] = {}
        self.ended = False
        self._given = Steps()
        if lengths is not None or cont is not None or streaming:
            self.batch, self.length = _batch_and_length(x, cont)
            if lengths is not None:
                lengths = _inputs.lengths("the model", lengths, self.batch, self.length)
            if cont is not None:
                cont = _inputs.shaped("the model", "cont", cont, (self.batch, self.length)) != 0
            self._given = self.by_length[self.length] = Steps(lengths, cont)

    def of(self, x: Array, least_rank: int = 3) -> Steps | None:
        """The steps of `x`, or None if it is not one of the sequences that the side inputs describe."""
        if not self.by_length or x.ndim < least_rank or x.shape[0] != self.batch:
            return None
        if x.shape[1] in self.by_length:
            return self.by_length[x.shape[1]]
        if x.ndim != 3 or self.length == 1:  # images, or steps that were folded into the batch
            return None
        if self._given.lengths is None and self._given.cont is None:
            return self._given
        raise ValueError(
            f"x has {x.shape[1]} steps, but lengths and cont are known only for {sorted(self.by_length)}; "
            "a module that changes the time axis must call scope.pass_on"
        )

    def clean(self, x: Any) -> Any:
        """The model's input with zeros in its padding, so that nothing there can reach an output or a gradient."""
        if self._given.lengths is None:
            return x
        main = _sequences(x)

        def is_sequence(leaf: Any) -> bool:
            fits = getattr(leaf, "shape", ())[:2] == (self.batch, self.length)
            return fits and (_kind(leaf) <= _kind(main[0]))

        return jax.tree.map(lambda leaf: self._given.clear(leaf) if is_sequence(leaf) else leaf, x)

    def spoil(self, y: Any) -> Any:
        """The model's output with NaN in the rows whose traced length is out of range."""
        if not isinstance(lengths := self._given.lengths, jax.core.Tracer):
            return y

        def spoiled(leaf: Any) -> Any:
            if getattr(leaf, "shape", ())[:1] != (self.batch,) or not _inputs.is_float(leaf):
                return leaf
            return leaf * _inputs.trailing(_inputs.nan_outside(lengths, self.length + 1, leaf.dtype), leaf.ndim)

        return jax.tree.map(spoiled, y)


def _kind(leaf: Any) -> int:
    """How sure it is that an input is a sequence; lower is surer."""
    if leaf.ndim == 3 or (leaf.ndim == 2 and not _inputs.is_float(leaf)):
        return 0
    return 1 if leaf.ndim > 3 else 2


def _sequences(x: Any) -> list[Any]:
    leaves = [leaf for leaf in jax.tree.leaves(x) if getattr(leaf, "ndim", 0) >= 2]
    if not leaves:
        raise ValueError("the model: lengths, cont and stream need an input of shape (N, T, ...)")
    surest = min(map(_kind, leaves))
    return [leaf for leaf in leaves if _kind(leaf) == surest]


def _batch_and_length(x: Any, cont: Any) -> tuple[int, int]:
    shapes = {leaf.shape[:2] for leaf in _sequences(x)}
    if cont is not None and (shape := _inputs.array(cont).shape) in shapes:
        return shape  # type: ignore[return-value]
    if len(shapes) > 1:
        raise ValueError(
            f"the model: its inputs start with shapes {sorted(shapes)}, so which has the time axis is unclear"
        )
    return shapes.pop()
