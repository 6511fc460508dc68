"""Modules made of other layers."""

import operator
from collections.abc import Callable
from dataclasses import KW_ONLY
from functools import partial, wraps
from typing import Any

import jax

from ..core import identity
from ..core.module import Module
from ..core.scope import Layer, Scope, check_layer
from ..layers import relu
from .basic import Dense
from .convolution import Conv

Children = tuple[tuple[str, Layer], ...]

_relu_keeping_output = wraps(relu)(partial(relu, keep_output=True))


def _children(owner: str, unnamed: tuple[Layer, ...], named: dict[str, Layer]) -> Children:
    children = (*((str(index), layer) for index, layer in enumerate(unnamed)), *named.items())
    for name, layer in children:
        check_layer(f"{owner}: child {name!r}", layer)
    if len(dict(children)) < len(children):
        raise ValueError(f"{owner}: a keyword of {list(named)} repeats the name of a positional child")
    return children


class Sequential(Module):
    """Runs layers in order. Positional ones are named "0", "1", ..., and the others by their keyword."""

    children: Children

    def __init__(self, /, *layers: Layer, **named: Layer) -> None:
        object.__setattr__(self, "children", _children("Sequential", layers, named))

    def forward(self, scope: Scope, x: Any) -> Any:
        is_linear = [False, *(isinstance(layer, Conv | Dense) for _, layer in self.children), False]
        for (name, layer), before, after in zip(self.children, is_linear, is_linear[2:]):
            x = scope(name, _relu_keeping_output if layer is relu and before and after else layer, x)
        return x

    def __repr__(self) -> str:
        parts = (("" if name.isdigit() else f"{name}=") + identity.describe(layer) for name, layer in self.children)
        return f"Sequential({', '.join(parts)})"


class Parallel(Module):
    """Runs each branch on the same input. Gives the tuple of their outputs, or `merge` of that tuple.

    For example, `merge=sum`, or `merge=functools.partial(jnp.concatenate, axis=-1)`.
    """

    children: Children
    merge: Callable[[tuple[Any, ...]], Any] | None = None

    def __init__(self, /, *branches: Layer, merge: Callable[..., Any] | None = None, **named: Layer) -> None:
        object.__setattr__(self, "children", _children("Parallel", branches, named))
        object.__setattr__(self, "merge", merge)

    def forward(self, scope: Scope, x: Any) -> Any:
        outputs = tuple(scope(name, layer, x) for name, layer in self.children)
        return outputs if self.merge is None else self.merge(outputs)


class Residual(Module):
    """`body(x) + shortcut(x)`, or `body(x) + x`. The children are named "body" and "shortcut".

    Keywords of the call, such as attention's `context`, go to the body.
    """

    body: Layer
    shortcut: Layer = None

    def forward(self, scope: Scope, x: Any, **keywords: Any) -> Any:
        y = scope("body", self.body, x, **keywords)
        skipped = x if self.shortcut is None else scope("shortcut", self.shortcut, x)
        got, needed = (jax.tree.map(jax.numpy.shape, value) for value in (y, skipped))
        if got != needed:
            raise ValueError(f"Residual: the body gives shape {got}, but the shortcut gives {needed}")
        return jax.tree.map(operator.add, y, skipped)


class Remat(Module):
    """`module`, under the same names, but computed again in the backward pass instead of stored.

    `policy` is that of `jax.checkpoint`.
    """

    module: Layer
    _: KW_ONLY
    policy: Callable[..., bool] | None = None

    def forward(self, scope: Scope, x: Any, **keywords: Any) -> Any:
        return scope.inline(self.module, x, partial(jax.checkpoint, policy=self.policy), **keywords)


class Frozen(Module):
    """What `freeze` returns."""

    module: Layer
    names: tuple[str, ...]

    def forward(self, scope: Scope, x: Any, **keywords: Any) -> Any:
        scope.freeze(*self.names)
        y = scope.inline(self.module, x, **keywords)
        if unknown := [name for name in self.names if not scope.has(name)]:
            raise ValueError(f"freeze: the model has no part named {' or '.join(map(repr, unknown))}")
        return y


def freeze(model: Module, *names: str) -> Module:
    """The same model, in which the named parts stay in test mode and are never updated.

    A name is a dotted path such as `"layer1.0.bn1"`. With no names, the whole model is frozen.
    """
    return Frozen(model, names)
