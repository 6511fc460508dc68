"""Recording each layer that a model calls."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from ..core import identity, module
from ..core.module import Module
from ..core.scope import Layer, Pass, Scope
from ..core.trees import Path, Tree
from ..sequences.following import exported


class Call(NamedTuple):
    """Sequences among the inputs are `Stepped`."""

    path: Path
    layer: Layer
    x: Any
    keywords: dict[str, Any]
    y: Any

    @property
    def kind(self) -> str:
        return type(self.layer).__name__ if isinstance(self.layer, Module) else identity.describe(self.layer)


def record(
    model: Module,
    params: Tree,
    state: Tree,
    x: Any,
    options: dict[str, Any],
    prepare: Callable[[Layer], Layer] = lambda layer: layer,
) -> tuple[list[Call], Pass]:
    """The calls in the order in which they start, the whole model's first. Call i runs under `marker(i)`.

    `prepare` gives the layer to run in each layer's place. The parts of built-in modules are left out.
    """
    calls: list[Any] = []
    depth_in_builtin = 0

    def observe(scope: Scope, layer: Layer, x: Any, **keywords: Any) -> Any:
        nonlocal depth_in_builtin
        if not scope.path:  # a pass may have to start again
            calls.clear()
            depth_in_builtin = 0
        if depth_in_builtin:
            return scope.inline(prepare(layer), x, **keywords)
        index, is_builtin = (len(calls), type(layer).__module__.startswith("fnet.modules") and not is_container(layer))
        calls.append(None)
        depth_in_builtin += is_builtin
        with jax.named_scope(marker(index)):
            y = scope.inline(prepare(layer), x, **keywords)
        depth_in_builtin -= is_builtin
        if follower := scope._pass.follower:
            x, keywords = jax.tree.map(lambda leaf: exported(follower, leaf), (x, keywords))
        calls[index] = Call(scope.path, layer, x, keywords, y)
        return y

    options = dict(options)
    train = options.pop("train")
    _, done = module.run(model, params, state, x, options, train=train, key=jax.random.key(0), observer=observe)
    return calls, done


def marker(index: int) -> str:
    return f"fnet_call_{index}_"


def is_container(layer: Layer) -> bool:
    return type(layer).__module__ == "fnet.modules.composition"


def map_wrapped(layer: Layer, f: Callable[[Layer], Layer]) -> Layer:
    """`f` of a layer, and of the one inside it if it is a `Remat` or frozen, since that one is not a child."""
    if is_container(layer) and hasattr(layer, "module"):
        layer = dataclasses.replace(layer, module=map_wrapped(layer.module, f))
    return f(layer)
