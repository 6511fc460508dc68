"""Which parameters read flattened images. PyTorch flattens channels first, so their rows need reordering.

The shapes are the same either way, so only the data's path through the model can tell. We trace the model and
give each array a layout: `IMAGE`, `UNKNOWN`, `UNFLATTENED`, None for the same as PyTorch's, or an array that
holds PyTorch's position for each of our features.
"""

import math
from collections.abc import Collection, Mapping
from typing import Any

import jax
import numpy as np
from jax.extend import core

from ..core import module, trees
from ..core.module import Module
from ..core.scope import Layer, Scope
from ..graph.programs import opened
from ..modules.attention import MultiHeadAttention
from ..modules.basic import Dense, PReLU, Scale
from ..modules.composition import Frozen, Remat
from ..modules.convolution import Conv, ConvTranspose
from ..modules.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from ..modules.pooling import AvgPool, MaxPool
from ..modules.recurrent import GRU, LSTM, RNN, Recurrent
from ..modules.resizing import Resize
from ..sequences.inputs import values_of

IMAGE, UNKNOWN, UNFLATTENED = "channels first in PyTorch", "unknown", "features reshaped into an image"

CHANNELS_FIRST = (Conv, ConvTranspose, MaxPool, AvgPool, Resize, BatchNorm, GroupNorm)
PER_FEATURE = (BatchNorm, LayerNorm, RMSNorm, PReLU, Scale)
RECURRENT = (LSTM, GRU, RNN, Recurrent)
KNOWN = (*CHANNELS_FIRST, *PER_FEATURE, *RECURRENT, Dense, MultiHeadAttention)

READ_X, READ_CONTEXT = [("w",), ("l0", "wx"), ("l0_reverse", "wx"), ("q_proj", "w")], [("k_proj", "w"), ("v_proj", "w")]
READ_BOTH = ("in_proj", "w")
READ_ROWS = (*READ_X, *READ_CONTEXT, READ_BOTH)

INSIDE, MARK = "fnet_inside_layer", "fnet_layer_"
ADVICE = "in forward, transpose between our layout and PyTorch's, so that the reshape itself is the same as there"


def unwrapped(layer: Layer) -> Layer:
    return unwrapped(layer.module) if isinstance(layer, Remat | Frozen) else layer


def row_orders(
    model: Module, x: Any, sides: Mapping[str, Any], paths: Collection[trees.Path]
) -> dict[trees.Path, np.ndarray]:
    """For each array among `paths` that needs it, which of PyTorch's rows belongs in each of ours."""
    layers: list[tuple[trees.Path, Layer]] = []
    inside = False

    def observe(scope: Scope, layer: Layer, x: Any, **keywords: Any) -> Any:
        nonlocal inside
        layer = unwrapped(layer)
        if inside or not isinstance(layer, KNOWN):
            return scope.inline(layer, x, **keywords)
        inside = True
        with jax.named_scope(INSIDE):
            y = scope.inline(layer, x, **keywords)
        inside = False
        layers.append((scope.path, layer))

        def mark(x: Any, context: Any, y: Any) -> Any:
            return jax.tree.map(lambda leaf: leaf + 0, y)

        mark.__name__ = f"{MARK}{len(layers) - 1}"
        return jax.jit(mark)(x, x if keywords.get("context") is None else keywords["context"], y)

    def run(x: Any) -> Any:
        options: Any = {"train": False, "key": jax.random.key(0), "initializing": True, "observer": observe}
        return values_of(module.run(model, {}, {}, x, sides, **options)[0])

    jaxpr = opened(jax.make_jaxpr(run)(module.as_inputs(x)))
    read: dict[trees.Path, Any] = {}
    _follow(jaxpr, [IMAGE if variable.aval.ndim > 3 else None for variable in jaxpr.invars], layers, read)  # type: ignore[attr-defined]
    orders = {}
    for (prefix, layer), path in ((entry, path) for entry in layers for path in paths):
        name = path[len(prefix) :]
        layout, reads_rows = _read_by(name, *read[prefix]), name in READ_ROWS
        if not trees.is_under(path, [prefix]) or layout is None or not (reads_rows or isinstance(layer, PER_FEATURE)):
            continue
        if isinstance(layout, np.ndarray) and not isinstance(layer, Conv | ConvTranspose):
            orders[path] = layout
        elif layout is UNKNOWN or (layout is UNFLATTENED and isinstance(layer, CHANNELS_FIRST)):
            raise ValueError(
                f"load_torch: cannot tell the order in which {trees.dotted(prefix)!r} reads its input; {ADVICE}"
            )
    return orders


def _read_by(name: trees.Path, x: Any, context: Any) -> Any:
    """The layout that a layer's array reads, given those of its input and its context."""
    if name == READ_BOTH and not _agree(x, context):
        return UNKNOWN if any(layout is UNKNOWN or _is_reordered(layout) for layout in (x, context)) else None
    return context if name in READ_CONTEXT else x


def _follow(jaxpr: Any, inputs: list[Any], layers: list[Any], read: dict[trees.Path, Any]) -> list[Any]:
    """The layouts of a program's outputs. Notes in `read` the layouts of each layer's input and context."""
    layouts = dict(zip(jaxpr.invars, inputs))

    def layout_of(variable: Any) -> Any:
        return None if isinstance(variable, core.Literal) else layouts.get(variable)

    for equation in jaxpr.eqns:
        if INSIDE in str(equation.source_info.name_stack):
            continue
        given, name = [layout_of(variable) for variable in equation.invars], str(equation.params.get("name"))
        if name.startswith(MARK):
            path, layer = layers[int(name.removeprefix(MARK))]
            read[path] = [now if _agree(old, now) else UNKNOWN for old, now in zip(read.get(path, given), given[:2])]
            results = [_after_layer(layer, given[0], out.aval.shape) for out in equation.outvars]
        elif equation.primitive.name == "jit":
            results = _follow(opened(equation.params["jaxpr"]), given, layers, read)
        else:
            shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
            results = [
                _after_operation(equation, given, shapes, getattr(out.aval, "shape", ())) for out in equation.outvars
            ]
        layouts.update(zip(equation.outvars, results))
    return [layout_of(variable) for variable in jaxpr.outvars]


def _agree(a: Any, b: Any) -> bool:
    return np.array_equal(a, b) if isinstance(a, np.ndarray) and isinstance(b, np.ndarray) else a is b


def _is_reordered(layout: Any) -> bool:
    return isinstance(layout, np.ndarray) and bool((layout != np.arange(len(layout))).any())


def _after_layer(layer: Layer, layout: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(layer, CHANNELS_FIRST) and len(shape) > 2:
        return IMAGE
    if isinstance(layer, PReLU | Scale) or (isinstance(layer, PER_FEATURE) and layout is not IMAGE):
        return layout
    if isinstance(layer, GroupNorm) and _is_reordered(layout):
        return UNKNOWN
    return IMAGE if len(shape) > 3 and layout is IMAGE else np.arange(shape[-1])


def _after_operation(equation: Any, layouts: list[Any], shapes: list[tuple[int, ...]], shape: tuple[int, ...]) -> Any:
    name, known = equation.primitive.name, [layout for layout in layouts if layout is not None]
    if not known or not shape:
        return None
    if name in ("dot_general", "conv_general_dilated") and any(_is_reordered(a) or a is UNKNOWN for a in known):
        raise ValueError(f"load_torch: a module multiplies flattened channels by weights of its own; {ADVICE}")
    if any(layout is UNKNOWN for layout in known):
        return UNKNOWN
    if name == "reshape":
        return _after_reshape(layouts[0], shapes[0], shape)
    if name in ("transpose", "dot_general") and not any(map(_is_reordered, known)):
        return None
    if tagged := [layout for layout in known if isinstance(layout, str)]:
        return tagged[0] if len(shape) > 2 else None
    if name == "concatenate" and equation.params["dimension"] == len(shape) - 1:
        starts = np.cumsum([0, *(part[-1] for part in shapes)])
        return np.concatenate(
            [start + (np.arange(part[-1]) if a is None else a) for a, part, start in zip(layouts, shapes, starts)]
        )
    if not any(map(_is_reordered, known)):
        return np.arange(shape[-1])
    known = [layout for layout in known if len(layout) > 1]
    keeps_features = name not in ("transpose", "rev") and len(known[0]) == shape[-1]
    return (
        known[0]
        if keeps_features and all(_agree(known[0], other) for other in known)
        else UNKNOWN
        if shape[-1] > 1
        else None
    )


def _after_reshape(layout: Any, before: tuple[int, ...], after: tuple[int, ...]) -> Any:
    if layout is IMAGE and after[-1] == math.prod(before[1:]):
        return np.arange(after[-1]).reshape(before[-1], -1).T.ravel()
    if after[-1] == before[-1]:
        return None if isinstance(layout, str) and len(after) < 3 else layout
    if layout is IMAGE or _is_reordered(layout):
        return None if before[-1] == 1 else UNKNOWN
    return UNFLATTENED if len(after) > max(len(before), 2) and after[-1] > 1 else None
