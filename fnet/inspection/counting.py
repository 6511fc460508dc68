"""`summary`: shapes, parameters and arithmetic by layer, without running anything."""

import math
from collections import Counter
from typing import Any

import jax
from jax.extend import core

from ..core import trees
from ..core.module import Module
from ..graph.programs import opened
from ..layers._engines import engine
from . import calls
from .table import Table


def summary(model: Module, x: Any, *, train: bool = False, **sides: Any) -> Table:
    """A row for each layer, whose figures include its children's. The first row is the whole model.

    FLOPs are those of the forward pass's matrix products and convolutions, two for each multiply-add.
    """
    params, state = jax.eval_shape(lambda: model.init(jax.random.key(0), x, train=train, **sides))
    recorded: list[calls.Call] = []

    def trace(params: Any, state: Any) -> None:
        with engine("plain"):  # tuned paths rearrange the arithmetic
            recorded.extend(calls.record(model, params, state, x, {"train": train, **sides})[0])

    flops = _flops(opened(jax.make_jaxpr(trace)(params, state)))
    rows = [
        {
            "layer": trees.dotted(call.path) or "(model)",
            "kind": call.kind,
            "output": " ".join(str(jax.numpy.shape(leaf)) for leaf in jax.tree.leaves(call.y)),
            "parameters": sum(p.size for path, p in trees.flatten(params).items() if trees.is_under(path, [call.path])),
            "FLOPs": sum(count for stack, count in flops.items() if calls.marker(index) in stack),
        }
        for index, call in enumerate(recorded)
    ]
    return Table(rows, [f"state: {sum(leaf.size for leaf in jax.tree.leaves(state)):,} values"])


def _flops(jaxpr: Any) -> Counter[str]:
    """By the stack of named scopes."""
    counts: Counter[str] = Counter()
    for equation in jaxpr.eqns:
        stack, name, options = str(equation.source_info.name_stack), equation.primitive.name, equation.params
        if name == "dot_general":
            inner = math.prod(equation.invars[0].aval.shape[axis] for axis in options["dimension_numbers"][0][0])
            counts[stack] += 2 * inner * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            inner = kernel.size // kernel.shape[options["dimension_numbers"].rhs_spec[0]]
            counts[stack] += 2 * inner * equation.outvars[0].aval.size // math.prod(options["lhs_dilation"])
        inside = [_flops(part) for part in core.jaxprs_in_params(options)]
        for inner_stack, count in max(inside, key=Counter.total, default=Counter()).items():  # a cond runs one branch
            counts[f"{stack}/{inner_stack}"] += count * (options["length"] if name == "scan" else 1)
    return counts
