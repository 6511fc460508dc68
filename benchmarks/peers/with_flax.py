"""Flax's layers, channels last."""

from functools import partial
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import fnet

from . import jax_model
from .jax_model import Built, stateless


def build(model: Any, params: Any) -> Built:
    return jax_model.build(model, params, _leaf, -1)


def layout(model: Any, x: Any, back: bool = False) -> Any:
    return x


def _of(module: nn.Module, params: Any) -> Built:
    names = {"w": "kernel", "b": "bias", "table": "embedding"}
    return stateless(
        {names.get(name, name): p for name, p in params.items()}, lambda p, x: module.apply({"params": p}, x)
    )


def _leaf(layer: Any, params: Any) -> Built:
    match layer:
        case fnet.Dense():
            return _of(nn.Dense(layer.features), params)
        case fnet.Embed():
            return _of(nn.Embed(layer.vocabulary, layer.features), params)
        case fnet.Conv():
            kernel = params["w"].shape[:-2]
            options: Any = {
                "kernel_dilation": layer.dilation,
                "feature_group_count": layer.groups,
                "use_bias": layer.bias,
            }
            return _of(
                nn.Conv(layer.features, kernel, layer.stride, jax_model.conv_padding(layer, kernel), **options), params
            )
        case fnet.ConvTranspose():
            kernel = params["w"].shape[:-2]
            padding = [(size - 1 - layer.padding,) * 2 for size in kernel]
            return _of(nn.ConvTranspose(layer.features, kernel, layer.stride, padding, transpose_kernel=True), params)  # type: ignore[arg-type]
        case fnet.MaxPool() | fnet.AvgPool():

            def pool(_: None, x: Any) -> Any:
                f, rank = nn.max_pool if isinstance(layer, fnet.MaxPool) else nn.avg_pool, x.ndim - 2
                return f(
                    x, (layer.window,) * rank, (layer.stride or layer.window,) * rank, [(layer.padding,) * 2] * rank
                )

            return stateless(None, pool)
        case fnet.Resize():

            def resize(_: None, x: Any) -> Any:
                sizes = [layer.size or size * layer.factor for size in x.shape[1:-1]]
                return jax.image.resize(x, (len(x), *sizes, x.shape[-1]), layer.method, layer.antialias)

            return stateless(None, resize)
        case fnet.GlobalAvgPool():
            return stateless(None, lambda _, x: x.mean(range(1, x.ndim - 1)))
        case fnet.Flatten():
            return stateless(None, lambda _, x: x.reshape(len(x), -1))
        case fnet.LayerNorm():
            return _of(nn.LayerNorm(1e-5), params)
        case fnet.GroupNorm():
            return _of(nn.GroupNorm(layer.groups, epsilon=1e-5), params)
        case fnet.BatchNorm():

            def normalise(params: Any, stats: Any, x: Any, train: bool, _: Any) -> Any:
                y, new = nn.BatchNorm(not train, momentum=0.9).apply(
                    {"params": params, **stats}, x, mutable="batch_stats"
                )
                return y, new

            return Built(
                params, {"batch_stats": {"mean": 0 * params["bias"], "var": jnp.ones_like(params["bias"])}}, normalise
            )
    return jax_model.stacked(layer, params, _direction)


def _direction(layer: Any, params: Any, reverse: bool) -> Any:
    is_lstm = isinstance(layer, fnet.LSTM)
    gates = "ifgo" if is_lstm else "rzn"
    split = {name: dict(zip(gates, jnp.split(p, len(gates), -1))) for name, p in params.items()}
    weights = {
        f"{side}{gate}": {"kernel": split[name][gate]} for side, name in (("i", "wx"), ("h", "wh")) for gate in gates
    }
    for gate in gates:
        if is_lstm:
            weights[f"h{gate}"]["bias"] = split["b"][gate]
        elif gate == "n":
            weights["in"]["bias"], weights["hn"]["bias"] = split["b"][gate], split["bh"][gate]
        else:
            weights[f"i{gate}"]["bias"] = split["b"][gate] + split["bh"][gate]

    def run(weights: Any, x: Any, sides: Any) -> Any:
        cell = (nn.OptimizedLSTMCell if is_lstm else nn.GRUCell)(
            layer.hidden,
            param_dtype=x.dtype,
            recurrent_kernel_init=nn.initializers.zeros,  # only its shape is used
        )
        if "cont" not in sides:
            rnn = nn.RNN(cell, reverse=reverse, keep_order=True)
            return rnn.apply({"params": {"cell": weights}}, x, seq_lengths=sides.get("lengths"))

        def step(carry: Any, inputs: Any) -> Any:  # nn.RNN has no resets
            return cell.apply(
                {"params": weights}, jax.tree.map(partial(jnp.multiply, inputs[1][:, None]), carry), inputs[0]
            )

        start = cell.initialize_carry(jax.random.key(0), x[:, 0].shape)
        return jax.lax.scan(step, start, (x.swapaxes(0, 1), sides["cont"].T))[1].swapaxes(0, 1)

    return weights, run
