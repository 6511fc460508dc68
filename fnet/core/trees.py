"""Nested dicts of arrays, addressed by path."""

from collections.abc import Mapping
from typing import Any

import numpy as np

Path = tuple[str, ...]
Tree = dict[str, Any]


def dotted(path: Path) -> str:
    return ".".join(path)


def flatten(tree: Mapping[str, Any], prefix: Path = ()) -> dict[Path, Any]:
    flat = {}
    for name, value in tree.items():
        flat.update(flatten(value, (*prefix, name)) if isinstance(value, Mapping) else {(*prefix, name): value})
    return flat


def nest(flat: Mapping[Path, Any]) -> Tree:
    tree: Tree = {}
    for (*parents, name), value in flat.items():
        branch = tree
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[name] = value
    return tree


def is_under(path: Path, prefixes: Any) -> bool:
    return any(path[: len(prefix)] == prefix for prefix in prefixes)


def is_number_list(value: Any) -> bool:
    """Whether `value` is an array written as nested lists, not a list of separate inputs."""
    return isinstance(value, list) and all(isinstance(v, int | float | np.generic) or is_number_list(v) for v in value)
