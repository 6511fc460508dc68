"""`profile`: forward and backward time by layer."""

import functools
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from ..core import module, trees
from ..core.module import Module
from ..core.scope import Layer, Pass
from ..layers import _inputs
from ..modules.composition import Remat, Sequential
from ..sequences.inputs import Stepped, values_of
from . import calls
from .table import Table


def profile(model: Module, x: Any, *, train: bool = True, seconds: float = 0.05, **sides: Any) -> Table:
    """Median milliseconds for the whole model, then for each layer compiled on its own, timed for `seconds` each.

    The backward pass gives the gradients of the parameters and the input. XLA fuses neighbouring layers, so the
    model is usually quicker than the sum of its layers.
    """
    params, state = model.init(jax.random.key(0), x, train=train, **sides)
    # Inside a Remat, a layer's input would not be concrete.
    recorded, done = calls.record(
        model, params, state, x, {"train": train, **sides}, lambda layer: calls.map_wrapped(layer, _stored)
    )
    rows = []
    for call in recorded:
        if not (call.path and calls.is_container(call.layer)):
            forward, backward = _time_call(call, done, seconds)
            name = trees.dotted(call.path) or "(model)"
            rows.append({"layer": name, "kind": call.kind, "forward ms": forward, "backward ms": backward})
    return Table(rows, [f"on {jax.devices()[0].device_kind}"])


def _stored(layer: Layer) -> Layer:
    return layer.module if isinstance(layer, Remat) else layer


def _time_call(call: calls.Call, done: Pass, seconds: float) -> tuple[float, float]:
    leaves, structure = jax.tree.flatten((call.x, call.keywords))
    layer = call.layer if isinstance(call.layer, Module) else Sequential(functools.partial(call.layer, **call.keywords))

    def run(params: Any, arrays: list[Any]) -> Any:
        given = (
            replace(leaf, values=array) if isinstance(leaf, Stepped) else array for leaf, array in zip(leaves, arrays)
        )
        x, keywords = jax.tree.unflatten(
            structure, [leaf if array is None else array for leaf, array in zip(leaves, given)]
        )
        weights = trees.nest({**done.params, **params}), trees.nest(done.state)
        sides = {"static": done.static, **(keywords if layer is call.layer else {})}
        y, _ = module.run(layer, *weights, x, sides, train=done.train, key=done.key, path=call.path, frozen=done.frozen)
        return [leaf for leaf in jax.tree.leaves(values_of(y)) if _inputs.is_float(leaf)]

    arrays = [leaf if isinstance(leaf, jax.Array) else None for leaf in values_of(leaves)]
    own = {path: value for path, value in done.params.items() if trees.is_under(path, [call.path])}
    y, pull_back = jax.jit(lambda params, x: jax.vjp(run, params, x))(own, arrays)
    backward = jax.jit(lambda pull_back, dy: pull_back(dy))
    return _median_ms(jax.jit(run), (own, arrays), seconds), _median_ms(
        backward, (pull_back, jax.tree.map(jnp.ones_like, y)), seconds
    )


def _median_ms(f: Callable[..., Any], args: tuple[Any, ...], seconds: float) -> float:
    jax.block_until_ready(f(*args))
    times: list[float] = []
    while len(times) < 3 or sum(times) < seconds:
        start = time.perf_counter()
        jax.block_until_ready(f(*args))
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)
