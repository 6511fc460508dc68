"""Bounding the memory that compiled programs take, since each shape of batch has its own."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from ..data.batches import Loaded

KEPT_IN_A_CALL = 64
KEPT_BETWEEN_CALLS = 8
SHAPES_BEFORE_CLEARING = 32

_shapes: set[Hashable] = set()


class Programs:
    """Those of one call of `fit`, `evaluate` or `predict`. `make(rows, shape)` gives a jitted function."""

    def __init__(self, make: Callable[[int, Hashable], Callable[..., Any]]) -> None:
        self._make = functools.lru_cache(KEPT_IN_A_CALL)(make)
        # JAX also keeps what it traced for each shape, a few MB, and can only forget everything at once.
        if len(_shapes) >= SHAPES_BEFORE_CLEARING:
            _shapes.clear()
            jax.clear_caches()

    def __getitem__(self, loaded: Loaded) -> Callable[..., Any]:
        shape = tuple(leaf.shape[1:] for leaf in jax.tree.leaves(loaded.share))
        _shapes.add((loaded.rows, shape))
        return self._make(loaded.rows, shape)
