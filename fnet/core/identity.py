"""When two modules are the same program, and how a module is written down."""

import dataclasses
import functools
import types
from collections.abc import Hashable, Mapping
from typing import Any

import jax
import numpy as np


def immutable(owner: str, name: str, value: Any) -> Any:
    """A field's value with lists turned into tuples. Arrays are refused."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, jax.Array | np.ndarray):
        raise ValueError(f"{owner}: {name} is an array, but a module holds none; declare it with scope.param")
    if type(value) in (list, tuple):
        return tuple(immutable(owner, name, entry) for entry in value)
    return value


def key(value: Any) -> Hashable:
    """A stand-in for equality and hashing, and so for `jit`'s cache.

    It tells 2 from 2.0, and finds two separately built `jax.nn.initializers.normal(0.1)` equal.
    """
    if isinstance(value, tuple | list):
        return type(value), tuple(map(key, value))
    if isinstance(value, Mapping):
        return type(value), tuple(map(key, value.items()))
    if isinstance(value, functools.partial):
        return key((value.func, value.args, value.keywords))
    if isinstance(value, types.FunctionType) and value.__module__.endswith("nn.initializers"):
        return value.__code__, key((value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]))
    if isinstance(value, Hashable) and not isinstance(value, jax.Array):
        return type(value), value
    return id(value)


def describe(value: Any) -> str:
    """Like `repr`, but the same in every process: without addresses, and without fields left at their default."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        changed = [
            field for field in dataclasses.fields(value) if key(getattr(value, field.name)) != key(field.default)
        ]
        return f"{type(value).__name__}({', '.join(f'{f.name}={describe(getattr(value, f.name))}' for f in changed)})"
    if isinstance(value, tuple | list):
        return f"({', '.join(map(describe, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{name!r}: {describe(entry)}" for name, entry in value.items()) + "}"
    if isinstance(value, functools.partial):
        return f"partial{describe((value.func, *value.args, value.keywords))}"
    if callable(value) or " at 0x" in repr(value):
        return getattr(value, "__name__", type(value).__name__)
    return repr(value)
