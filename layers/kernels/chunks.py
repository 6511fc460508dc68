"""Working through a long axis in pieces, so that temporaries stay small.

XLA takes a program's temporaries from the allocator on every call. Large ones arrive as fresh pages, which cost
as much as the arithmetic on them.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
from jax import Array, lax

from .sharding import zeros

State = TypeVar("State")


def over_chunks(
    body: Callable[[Any, int, State], State], state: State, total: int, target: int, reverse: bool = False
) -> State:
    """Folds `body(start, size, state)` over pieces of `range(total)` of about `target` elements."""
    target = max(1, min(target, total))
    # A size that divides the total saves compiling the body again for a remainder.
    divisors = [size for size in range((target + 1) // 2, target * 3 // 2 + 1) if total % size == 0]
    size = min(divisors, key=lambda size: abs(size - target), default=target)
    count, rest = divmod(total, size)

    def piece(index: Any, state: State) -> State:
        return body(total - (index + 1) * size if reverse else index * size, size, state)

    state = piece(0, state) if count == 1 else lax.fori_loop(0, count, piece, state)
    return body(0 if reverse else total - rest, rest, state) if rest else state


def read(x: Array, start: Any, size: int, axis: int = 0) -> Array:
    return lax.dynamic_slice_in_dim(x, start, size, axis, allow_negative_indices=False)


def write(x: Array, piece: Array, start: Any, axis: int = 0) -> Array:
    """Keep `x` in float32 or wider: to update a narrower float, XLA converts the whole array there and back."""
    return lax.dynamic_update_slice_in_dim(x, piece, start, axis, allow_negative_indices=False)


def by_images(f: Callable[[Array], Array], x: Array, target: int) -> Array:
    """`f(x)`, for about `target` rows of the batch at a time."""
    if len(x) <= target:
        return f(x)
    y = jax.eval_shape(f, x)
    blank = zeros(y.shape, y.dtype, x)
    return over_chunks(lambda start, size, y: write(y, f(read(x, start, size)), start), blank, len(x), target)
