"""The walk over a model that Flax and Equinox share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import fnet

ACTIVATIONS = {fnet.layers.relu: jax.nn.relu, fnet.layers.relu6: jax.nn.relu6, fnet.layers.tanh: jnp.tanh}


class Built(NamedTuple):
    """`apply(weights, state, x, train, sides) -> y, state`."""

    weights: Any
    state: Any
    apply: Callable[..., Any]


def stateless(weights: Any, f: Callable[..., Any]) -> Built:
    return Built(weights, None, lambda weights, state, x, train, sides: (f(weights, x), None))


def join_channels(parts: Any) -> Any:
    """The merge of a U-Net. Each peer swaps in its own channel axis."""
    return jnp.concatenate(parts, -1)


def children_of(layer: Any) -> dict[str, Any] | None:
    if isinstance(layer, fnet.Residual):
        return {"body": layer.body, "shortcut": layer.shortcut or fnet.Sequential()}
    return dict(layer.children) if isinstance(layer, fnet.Sequential | fnet.Parallel) else None


def build(layer: Any, params: Any, leaf: Callable[[Any, Any], Built], channel_axis: int) -> Built:
    if layer in ACTIVATIONS:
        return stateless(None, lambda _, x: ACTIVATIONS[layer](x))
    if (children := children_of(layer)) is None:
        return leaf(layer, params)
    parts = [build(child, params.get(name, {}), leaf, channel_axis) for name, child in children.items()]

    def apply(weights: Any, states: Any, x: Any, train: bool, sides: Any) -> Any:
        outputs, new_states = [], []
        for part, own_weights, state in zip(parts, weights, states):
            y, state = part.apply(own_weights, state, x, train, sides)
            x = y if isinstance(layer, fnet.Sequential) else x
            outputs.append(y)
            new_states.append(state)
        if isinstance(layer, fnet.Parallel):
            return jnp.concatenate(outputs, channel_axis), new_states
        return sum(outputs) if isinstance(layer, fnet.Residual) else x, new_states

    return Built([part.weights for part in parts], [part.state for part in parts], apply)


def conv_padding(layer: Any, kernel: tuple[int, ...]) -> list[tuple[int, int]]:
    totals = [layer.dilation * (size - 1) for size in kernel]
    if isinstance(layer.padding, int):
        return [(layer.padding, layer.padding)] * len(kernel)
    return [(total, 0) if layer.padding == "causal" else (total // 2, total - total // 2) for total in totals]


def stacked(layer: Any, params: Any, direction: Callable[..., Any]) -> Built:
    """A recurrent module, from `direction(layer, params, reverse) -> weights, f(weights, x, sides)`."""
    parts = {name: direction(layer, own, name.endswith("reverse")) for name, own in params.items()}

    def apply(weights: Any, state: None, x: Any, train: bool, sides: Any) -> Any:
        for depth in range(layer.layers):
            x = jnp.concatenate(
                [f(weights[n], x, sides) for n, (_, f) in parts.items() if n.startswith(f"l{depth}")], -1
            )
        return x, None

    return Built({name: weights for name, (weights, _) in parts.items()}, None, apply)
