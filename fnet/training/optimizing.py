"""What Optax's optimisers need beyond a gradient, and which of their iterates is the one to use."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import jax
import optax
from jax import Array

from ..core import trees
from ..core.trees import Path, Tree

Iterate = Any
"""The parameters that an optimiser moves: a tree of them, or for `optax.lookahead` a fast and a slow one."""


def first_iterate(optimizer: optax.GradientTransformation, params: Tree) -> Iterate:
    """Raises for an optimiser that a step of `fit` cannot serve."""
    if not (hasattr(optimizer, "init") and hasattr(optimizer, "update")):
        raise ValueError(f"optimizer is {optimizer!r}, but needs to be one of Optax's, such as optax.adam(1e-3)")
    synced = optax.LookaheadParams.init_synced(params)
    try:
        looks_ahead = bool(_states(jax.eval_shape(optimizer.init, synced), optax.LookaheadState))
    except Exception:  # it has a mask or labels shaped like the plain parameters
        looks_ahead = False
    return synced if looks_ahead else params


def differentiated(iterate: Iterate) -> Tree:
    return iterate.fast if isinstance(iterate, optax.LookaheadParams) else iterate


def evaluated(iterate: Iterate, opt_state: Any, frozen: Collection[Path]) -> Tree:
    """The parameters to validate and to use, as Optax documents them."""
    if isinstance(iterate, optax.LookaheadParams):
        return iterate.slow
    for state in _states(opt_state, optax.contrib.SAMState):
        iterate = iterate if state.cache is None else _unless_frozen(frozen, iterate, state.cache)
    for state in _states(opt_state, optax.contrib.ScheduleFreeState):

        def averaged(own: Any, z: Any, state: Any = state) -> Any:
            is_other = isinstance(z, optax.MaskedNode)  # another optimiser has this parameter
            return own if is_other else optax.contrib.schedule_free_eval_params(state._replace(z=z), own)

        iterate = _unless_frozen(frozen, iterate, jax.tree.map(averaged, iterate, state.z))
    return iterate


def applied(iterate: Iterate, changes: Iterate, frozen: Collection[Path]) -> Iterate:
    return _unless_frozen(frozen, iterate, optax.apply_updates(iterate, changes))


def updates(
    optimizer: optax.GradientTransformation,
    iterate: Iterate,
    opt_state: Any,
    loss: Array,
    gradients: Tree,
    loss_of: Callable[[Tree], Array],
) -> tuple[Iterate, Any]:
    """`optimizer.update`. One that takes more than gradients gets each extra argument that Optax has a name for."""
    if _states(opt_state, optax.contrib.DifferentiallyPrivateAggregateState):
        raise ValueError("optimizer: differential privacy needs each example's gradient, but a step has their mean")
    extras: dict[str, Any] = {"value": loss, "grad": gradients, "value_fn": loss_of}
    # A line search refuses names that it does not know, so these go only to those that need them.
    if _states(opt_state, optax.contrib.HutchinsonState):
        extras["obj_fn"] = loss_of
    if _states(opt_state, optax.contrib.SAMState):
        extras["grad_fn"] = lambda params, _: jax.grad(loss_of)(params)
    taken = inspect.signature(optimizer.update).parameters
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in taken.values()):
        extras = {name: extra for name, extra in extras.items() if name in taken}
    try:
        return optimizer.update(gradients, opt_state, iterate, **extras)
    except TypeError as error:
        raise ValueError(f"optimizer: its update cannot run on the gradients and {list(extras)}: {error}") from error


def _unless_frozen(frozen: Collection[Path], old: Iterate, new: Iterate) -> Iterate:
    """Weight decay would move a frozen parameter although its gradient is zero."""

    def choose(path: Any, old: Any, new: Any) -> Any:
        return old if trees.is_under(tuple(entry.key for entry in path if hasattr(entry, "key")), frozen) else new

    return jax.tree.map_with_path(choose, old, new)


def _states(opt_state: Any, kind: type) -> list[Any]:
    """The states of this kind, at any depth."""
    found = jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in found if isinstance(node, kind)]
