"""One module in every library, with the gradients of its input and its weights."""

import importlib
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import jax

import fnet

from . import harness
from .harness import Program


def programs(
    model: fnet.Module, shape: Sequence[int], peers: Sequence[str], backward: bool, dtype: str = "float32"
) -> Iterator[Program]:
    x, rowwise = harness.normal(*shape, dtype=dtype), "BatchNorm" not in repr(model)
    params, state = model.init(jax.random.key(0), x)
    params = jax.tree.map(lambda p: p.astype(dtype), params)
    yield from harness.layer_programs("fnet", lambda p, x: model.apply(p, state, x, train=True)[0], params, x, backward)
    for library in peers:
        built = importlib.import_module(f".peers.with_{library}", __package__).build(model, params)

        def f(weights: Any, x: jax.Array, built: Any = built) -> jax.Array:
            return built.apply(weights, built.state, x, True, {})[0]

        yield from harness.layer_programs(library, f, built.weights, x, backward, rowwise)
    if harness.HAS_TORCH:
        from .peers import with_torch

        module = with_torch.build(model, params, len(shape) - 2, {})
        weights = [p for p in module.parameters() if p.requires_grad]
        own_x, ours = with_torch.layout(model, with_torch.tensor(x)), partial(with_torch.layout, model, back=True)
        yield harness.torch_layer_program(module, weights, own_x, backward, ours)
