"""Equinox's layers: channels first, one example at a time under `vmap`."""

from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

import fnet

from . import jax_model
from .jax_model import Built, stateless


def build(model: Any, params: Any) -> Built:
    return jax_model.build(model, params, _leaf, 1)


def layout(model: Any, x: Any, back: bool = False) -> Any:
    """An input in Equinox's layout, or an output back in ours."""
    if "Conv" not in repr(model) or x.ndim < 3:
        return x
    return jnp.moveaxis(x, 1, -1) if back else jnp.moveaxis(x, -1, 1)


def _make(kind: Any, *args: Any, arrays: dict[str, Any], **options: Any) -> Any:
    module = eqx.filter_eval_shape(kind, *args, key=jax.random.key(0), **options)
    return eqx.tree_at(lambda m: [getattr(m, name) for name in arrays], module, list(arrays.values()))


def _per_example(module: Any, x: Any, rank: int | None = None) -> Any:
    """Maps over the batch, or over all axes but the last `rank`."""
    for _ in range(1 if rank is None else x.ndim - rank):
        module = jax.vmap(module)
    return module(x)


def _leaf(layer: Any, params: Any) -> Built:
    match layer:
        case fnet.Dense():
            linear = _make(eqx.nn.Linear, *params["w"].shape, arrays={"weight": params["w"].T, "bias": params["b"]})
            return stateless(linear, partial(_per_example, rank=1))
        case fnet.Embed():
            return stateless(eqx.nn.Embedding(weight=params["table"]), partial(_per_example, rank=0))
        case fnet.Conv():
            *kernel, channels, features = params["w"].shape
            arrays = {"weight": jnp.moveaxis(params["w"], (-1, -2), (0, 1))}
            arrays |= {"bias": params["b"].reshape(-1, *[1] * len(kernel))} if layer.bias else {}
            geometry = (
                kernel,
                layer.stride,
                jax_model.conv_padding(layer, tuple(kernel)),
                layer.dilation,
                layer.groups,
            )
            conv = _make(
                eqx.nn.Conv, len(kernel), channels * layer.groups, features, *geometry, layer.bias, arrays=arrays
            )
            return stateless(conv, _per_example)
        case fnet.MaxPool():
            pool = eqx.nn.MaxPool2d(layer.window, layer.stride or layer.window, layer.padding)  # type: ignore[arg-type]
            return stateless(None, lambda _, x: _per_example(pool, x))
        case fnet.Resize():
            return stateless(
                None,
                lambda _, x: jax.image.resize(
                    x, (*x.shape[:2], *(n * layer.factor for n in x.shape[2:])), layer.method
                ),
            )
        case fnet.GlobalAvgPool():
            return stateless(None, lambda _, x: x.mean(range(2, x.ndim)))
        case fnet.Flatten():
            return stateless(None, lambda _, x: jnp.moveaxis(x, 1, -1).reshape(len(x), -1))
        case fnet.BatchNorm():
            norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(len(params["bias"]), "rows", mode="batch")
            weights, rest = eqx.partition(norm, eqx.is_inexact_array)

            def normalise(weights: Any, state: Any, x: Any, train: bool, _: Any) -> Any:
                f = partial(eqx.combine(weights, rest), inference=not train)
                return jax.vmap(f, (0, None), (0, None), axis_name="rows")(x, state)

            start = jnp.zeros_like(params["bias"]), jnp.ones_like(params["bias"])
            return Built(weights, state.set(norm.batch_state_index, start), normalise)
    return jax_model.stacked(layer, params, _direction)


def _direction(layer: Any, params: Any, reverse: bool) -> Any:
    is_lstm, hidden = isinstance(layer, fnet.LSTM), layer.hidden
    arrays = {"weight_ih": params["wx"].T, "weight_hh": params["wh"].T, "bias": params["b"]}
    if not is_lstm:
        arrays |= {
            "bias": params["b"].at[: 2 * hidden].add(params["bh"][: 2 * hidden]),
            "bias_n": params["bh"][2 * hidden :],
        }
    cell = _make(eqx.nn.LSTMCell if is_lstm else eqx.nn.GRUCell, len(params["wx"]), hidden, arrays=arrays)

    def run(cell: Any, x: Any, sides: Any) -> Any:
        def step(carry: Any, inputs: Any) -> Any:
            x, keep = inputs
            carry = cell(x, carry if keep is None else jax.tree.map(partial(jnp.multiply, keep), carry))
            return carry, carry[0] if is_lstm else carry

        zeros, keep = jnp.zeros(hidden, x.dtype), sides.get("cont")
        if reverse and "lengths" in sides:  # starts afresh at each row's last real step
            keep = jnp.arange(x.shape[1]) < sides["lengths"][:, None] - 1
        start = (zeros, zeros) if is_lstm else zeros
        return jax.vmap(lambda *row: jax.lax.scan(step, start, row, reverse=reverse)[1])(x, keep)

    return cell, run
