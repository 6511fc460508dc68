"""Telling XLA's CPU compiler what to store and when to run. On other platforms these change nothing."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata

LARGE = 2**17


def on_cpu(cpu: Callable[..., Any], elsewhere: Callable[..., Any], *args: Any) -> Any:
    """Chooses when the program is lowered, so one trace serves every platform."""
    return lax.platform_dependent(*args, cpu=cpu, default=elsewhere)


def barrier(tree: Any) -> Any:
    """Keeps XLA from rewriting across these arrays, or merging what is computed from them with its equals."""
    return on_cpu(lax.optimization_barrier, lambda tree: tree, tree)


def _not_inlined(results: Any) -> Any:
    """Marks the jitted call that gave these results."""
    return set_xla_metadata(results, inlineable="false")


def when_needed(f: Callable[..., Any], *args: Any, growth: int = 1) -> Any:
    """`f(*args)`, no part of which starts before all arguments are ready. For backward passes.

    XLA starts each operation as early as it can, so transposes and zeros would take up memory all through the
    forward pass. It would also copy a donated weight, in case the update came before the weight's last use.
    Small arrays are left alone, because parts of different layers can then run side by side. `growth` is how many
    times larger than its arguments the temporaries of `f` are.
    """
    if all(leaf.size * growth <= LARGE for leaf in jax.tree.leaves(args)):
        return f(*args)
    call = jax.jit(f)  # traced once for both platforms
    return on_cpu(lambda *args: _not_inlined(call(*args)), call, *args)


@jax.jit
def stored(x: Array) -> Array:
    """Makes XLA store `x`, instead of computing it again inside each loop that reads it. It is not copied.

    An optimisation barrier alone is gone by the time that loops are fused.
    """
    return on_cpu(lambda x: _not_inlined(jax.jit(lax.optimization_barrier)(x)), lambda x: x, x)


def recomputed(x: Array, after: Array) -> Array:
    """A copy of `x` that is made once `after` is ready. For backward passes, on a CPU.

    If `x` is a cheap function of one stored array, such as a norm and a ReLU, XLA makes the copy from that array
    and does not keep `x`. That halves the memory of a stack of normalised convolutions.
    """
    if x.size <= LARGE:
        return x
    one = jax.jit(lambda after: lax.optimization_barrier((lax.full((), 1, x.dtype), after))[0])
    return x * _not_inlined(one(after))


@jax.custom_batching.custom_vmap
def _for_all(condition: Array) -> Array:
    return condition


_for_all.def_vmap(lambda size, batched, condition: (_for_all(condition.all()), False))


def if_sound(condition: Array, shortcut: Callable[[], Any], safe: Callable[[], Any]) -> Any:
    """`shortcut()` if `condition` holds, or else `safe()`. Under `vmap` all rows go one way, so only one runs."""
    return lax.cond(_for_all(condition), shortcut, safe)
