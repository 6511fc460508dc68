"""PyTorch's layers, with images in channels-last memory."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import fnet

from .jax_model import children_of

ACTIVATIONS = {fnet.layers.relu: nn.ReLU, fnet.layers.relu6: nn.ReLU6, fnet.layers.tanh: nn.Tanh}


class Call(nn.Module):
    """`f(x, *parts)`."""

    def __init__(self, f: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.f, self.parts = f, nn.ModuleList(parts)

    def forward(self, x: Any) -> Any:
        return self.f(x, *self.parts)


def tensor(array: Any) -> torch.Tensor:
    if array.dtype.name == "bfloat16":
        return torch.tensor(np.array(array, np.float32)).bfloat16()
    return torch.tensor(np.array(array)).long() if array.dtype.kind == "i" else torch.tensor(np.array(array))


def layout(model: Any, x: torch.Tensor, back: bool = False) -> torch.Tensor:
    """An input with PyTorch's axes, or an output back with ours. No memory moves."""
    if x.ndim < 3 or not any(name in repr(model) for name in ("Conv", "Pool", "Resize", "BatchNorm", "GroupNorm")):
        return x
    return x.movedim(1, -1) if back else x.movedim(-1, 1)


def build(layer: Any, params: Any, rank: int, sides: dict[str, torch.Tensor]) -> nn.Module:
    """For inputs with `rank` spatial axes."""
    if layer in ACTIVATIONS:
        return ACTIVATIONS[layer]()
    if (children := children_of(layer)) is None:
        return _leaf(layer, params, rank, sides)
    parts = [build(child, params.get(name, {}), rank, sides) for name, child in children.items()]
    if isinstance(layer, fnet.Residual):
        return Call(lambda x, body, shortcut: body(x) + shortcut(x), *parts)
    if isinstance(layer, fnet.Parallel):
        return Call(lambda x, *branches: torch.cat([branch(x) for branch in branches], 1), *parts)
    return nn.Sequential(*parts)


def _loaded(module: nn.Module, **arrays: Any) -> nn.Module:
    for name, array in arrays.items():
        if array is not None:
            value = tensor(array)
            layouts = {4: torch.channels_last, 5: torch.channels_last_3d}
            setattr(
                module,
                name,
                nn.Parameter(value.contiguous(memory_format=layouts.get(value.ndim, torch.contiguous_format))),
            )
    return module


def _leaf(layer: Any, params: Any, rank: int, sides: dict[str, torch.Tensor]) -> nn.Module:
    match layer:
        case fnet.Dense():
            return _loaded(nn.Linear(*params["w"].shape), weight=params["w"].T, bias=params["b"])
        case fnet.Embed():
            return _loaded(nn.Embedding(*params["table"].shape), weight=params["table"])
        case fnet.Conv() | fnet.ConvTranspose():
            weight, total = np.moveaxis(params["w"], (-1, -2), (0, 1)), layer.dilation * (layer.kernel - 1)  # type: ignore[operator]
            channels = weight.shape[1] * layer.groups if isinstance(layer, fnet.Conv) else len(weight)
            padding = {"same": total // 2, "causal": 0}.get(layer.padding, layer.padding)  # type: ignore[arg-type]
            options = {"dilation": layer.dilation, "groups": layer.groups, "bias": layer.bias}
            conv = getattr(nn, f"{type(layer).__name__}{rank}d")(
                channels, layer.features, layer.kernel, layer.stride, padding, **options
            )
            conv = _loaded(conv, weight=weight, bias=params.get("b"))
            return nn.Sequential(nn.ZeroPad1d((total, 0)), conv) if layer.padding == "causal" else conv
        case fnet.MaxPool() | fnet.AvgPool():
            return getattr(nn, f"{type(layer).__name__}{rank}d")(layer.window, layer.stride, layer.padding)
        case fnet.Resize():
            mode = {
                "nearest": "nearest-exact",
                "linear": ["linear", "bilinear", "trilinear"][rank - 1],
                "cubic": "bicubic",
            }[layer.method]
            return Call(lambda x: functional.interpolate(x, layer.size, layer.factor, mode, antialias=layer.antialias))
        case fnet.GlobalAvgPool():
            return Call(lambda x: x.mean(list(range(2, x.ndim))))
        case fnet.Flatten():
            return Call(lambda x: x.movedim(1, -1).flatten(1))
        case fnet.LayerNorm():
            return nn.LayerNorm(len(params["bias"]))
        case fnet.GroupNorm():
            return nn.GroupNorm(layer.groups, len(params["bias"]))
        case fnet.BatchNorm():
            return getattr(nn, f"BatchNorm{rank}d")(len(params["bias"]))
    return _recurrent(layer, params, sides)


def _recurrent(layer: Any, params: Any, sides: dict[str, torch.Tensor]) -> nn.Module:
    features, name = len(params["l0"]["wx"]), type(layer).__name__
    if "cont" in sides:  # nn.LSTM has no resets
        module, suffixes = getattr(nn, f"{name}Cell")(features, layer.hidden), {"l0": ""}
    else:
        module = getattr(nn, name)(
            features, layer.hidden, layer.layers, batch_first=True, bidirectional=layer.bidirectional
        )
        suffixes = {part: f"_{part}" for part in params}
    for part, suffix in suffixes.items():
        own = params[part]
        arrays = {
            "weight_ih": own["wx"].T,
            "weight_hh": own["wh"].T,
            "bias_ih": own["b"],
            "bias_hh": own.get("bh", 0 * own["b"]),
        }
        _loaded(module, **{key + suffix: array for key, array in arrays.items()})
        getattr(module, f"bias_hh{suffix}").requires_grad_("bh" in own)
    if "cont" not in sides:
        module.flatten_parameters()  # or cuDNN would copy them on every call

    def run(x: torch.Tensor, module: nn.Module) -> torch.Tensor:
        if "cont" in sides:
            h = c = x.new_zeros(len(x), layer.hidden)
            outputs = []
            for step, keep in zip(x.unbind(1), sides["cont"][..., None].unbind(1)):
                h, c = module(step, (h * keep, c * keep))
                outputs.append(h)
            return torch.stack(outputs, 1)
        if "lengths" not in sides:
            return module(x)[0]
        packed = nn.utils.rnn.pack_padded_sequence(x, sides["lengths"], batch_first=True, enforce_sorted=False)
        return nn.utils.rnn.pad_packed_sequence(module(packed)[0], batch_first=True, total_length=x.shape[1])[0]

    return Call(run, module)
