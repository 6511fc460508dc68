"""Saving and loading a model's weights."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax

from ..core import trees
from ..core.module import Module
from ..core.trees import Tree
from ..layers import _inputs
from . import file, pytrees


def save(path: str | os.PathLike[str], params: Tree, state: Tree | None = None) -> None:
    """Writes a safetensors file, with entries such as `params.0.w`. A crash leaves any earlier file whole."""
    named = trees.flatten({"params": params, "state": state or {}})
    if bad := [path for path in named if not all(isinstance(name, str) and "." not in name for name in path)]:
        raise ValueError(f"save: {bad[0]} is not a path of names without dots; use Checkpointer for other trees")
    file.write(Path(path), {trees.dotted(path): array for path, array in named.items()}, {"kind": "weights"}, 1)


def load(path: str | os.PathLike[str], model: Module, x: Any, **sides: Any) -> tuple[Tree, Tree]:
    """The `(params, state)` in a file of `save`, or in a checkpoint of `fit`, checked against `model` on `x`."""
    arrays, description = file.decode(Path(path).read_bytes(), path)
    if description["kind"] == "weights":
        found = {tuple(name.split(".")): array for name, array in arrays.items()}
    else:
        parts = pytrees.parts(arrays, description["outline"], ("params", "state"))
        found = trees.flatten(parts)
    check_matches(f"{path}", found, expected(model, x, sides))
    loaded = trees.nest({path: _inputs.array(array) for path, array in found.items()})
    return loaded.get("params", {}), loaded.get("state", {})


def expected(model: Module, x: Any, sides: Mapping[str, Any]) -> dict[trees.Path, Any]:
    """The shape and dtype of each of a model's arrays, under "params" and "state"."""
    params, state = jax.eval_shape(lambda: model.init(jax.random.key(0), x, **sides))
    return trees.flatten({"params": params, "state": state})


def check_matches(what: str, found: Mapping[trees.Path, Any], needed: Mapping[trees.Path, Any]) -> None:
    """Raises one error that lists every missing, unused and misshapen entry."""
    faults = [f"missing: {trees.dotted(path)} {needed[path].shape}" for path in needed if path not in found]
    faults += [f"unused: {trees.dotted(path)} {found[path].shape}" for path in found if path not in needed]
    faults += [
        f"misshapen: {trees.dotted(path)} has shape {found[path].shape}, but the model needs {needed[path].shape}"
        for path in needed
        if path in found and found[path].shape != needed[path].shape
    ]
    if faults:
        raise ValueError("\n  ".join([f"{what} does not fit the model:", *faults]))
