"""Choosing the engine for a block of code."""

from contextlib import AbstractContextManager

import jax

NAMES = ("auto", "plain")

chosen = jax.make_user_context("auto")  # a part of the key of every `jit`


def engine(name: str) -> AbstractContextManager[None]:
    """With `"plain"`, every layer that this thread calls inside runs its short definition, under `jit` too.

    >>> import fnet
    >>> with fnet.engine("plain"):
    ...     fnet.layers.dense([[1.0, 2.0]], [[3.0], [4.0]]).tolist()
    [[11.0]]
    """
    if name not in NAMES:
        raise ValueError(f"engine: name is {name!r}, but needs one of {', '.join(map(repr, NAMES))}")
    return chosen(name)
