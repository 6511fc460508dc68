"""Decorators for a built-in module's `forward`, which then runs on bare arrays while a time axis is followed.

They only save the time that following each operation takes: a user's module does the same without them.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax

from ..sequences import calls
from .scope import Scope

Forward = TypeVar("Forward", bound=Callable[..., Any])

SIZES = ("size", "window", "kernel", "stride")
"""The options that say how many steps a layer takes or gives."""


def per_step(forward: Forward, *, uses_steps: bool = False) -> Forward:
    """For a module that acts on the last axis alone. With `uses_steps`, a model needs no other to accept `lengths`."""

    @functools.wraps(forward)
    def run(self: Any, scope: Scope, x: Any) -> Any:
        follower = scope._following()
        if follower is None or calls.acts_along_time(follower, x):
            return forward(self, scope, x)
        follower.has_used_steps |= uses_steps
        return calls.sealed(follower, functools.partial(forward, self, scope), x, {}, (), keeps_axes=True)

    return run  # type: ignore[return-value]


def over_steps(forward: Forward) -> Forward:
    """For a module that asks for the steps of its inputs, and passes on those of its outputs."""

    @functools.wraps(forward)
    def run(self: Any, scope: Scope, x: Any, **keywords: Any) -> Any:
        follower = scope._pass.follower
        if follower is None or follower.frame.is_sealed:
            return forward(self, scope, x, **keywords)
        sizes = jax.tree.leaves([getattr(self, name, None) for name in SIZES])
        return calls.sealed(follower, functools.partial(forward, self, scope), x, keywords, sizes, keeps_axes=False)

    return run  # type: ignore[return-value]
