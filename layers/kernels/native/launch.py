"""One run of a kernel: its code, and the sizes and memory that go with it."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import numpy as np

from .arrays import Array
from .builder import Function, define
from .cpu import Cpu
from .language import Value, emit
from .threads import Counter, Team, as_member

ENTRY_TYPES = ("ptr", "ptr", "ptr", "i64", "i64")
"""Every kernel takes its arrays' addresses, its sizes, and the three fields of a `Team`."""


class Machine(NamedTuple):
    """What a kernel is planned for. It computes in the dtype `real`."""

    cpu: Cpu
    real: np.dtype
    cores: int

    @property
    def lanes(self) -> int:
        return self.cpu.vector_bytes // self.real.itemsize


class Plan(NamedTuple):
    """`sizes` is a pytree of ints, and `scratch` one of shapes and dtypes. Only their structure shapes the code."""

    variant: Hashable
    threads: int
    sizes: Any
    scratch: Any


class Launch(NamedTuple):
    """`function` takes the addresses of the inputs, the outputs, and then `scratch`, aligned to cache lines."""

    function: Function
    threads: int
    sizes: list[int]
    scratch: list[jax.ShapeDtypeStruct]


def prepare(body: Callable[..., None], machine: Machine, plan: Plan, inputs: Any, outputs: Any) -> Launch:
    """`body(variant, sizes, inputs, outputs, scratch)` writes the kernel. An axis of size 1 is broadcast."""
    (sizes, arrays), structure = zip(*map(jax.tree.flatten, (plan.sizes, (inputs, outputs, plan.scratch))))
    kinds = tuple((len(array.shape), np.dtype(array.dtype)) for array in arrays)
    strides = [
        math.prod(array.shape[axis + 1 :]) * (size > 1)
        for array in arrays
        for axis, size in enumerate(array.shape[:-1])
    ]
    function = _entry(body, plan.variant, machine.cpu, machine.real, structure, kinds)
    return Launch(function, plan.threads, [*map(int, sizes), *strides], jax.tree.leaves(plan.scratch))


def _element(table: Value, index: Any, type: str) -> Value:
    """Of a table of 8-byte entries."""
    return emit(type, f"load {type}, {emit('ptr', f'getelementptr i64, {table}, i64 {index}')}")


@functools.cache
def _entry(body: Callable[..., None], variant: Any, cpu: Cpu, real: np.dtype, structure: Any, kinds: Any) -> Function:
    def write(names: list[str]) -> None:
        addresses, numbers, done, size, member = map(Value, ENTRY_TYPES, names)
        count = structure[0].num_leaves + sum(rank - 1 for rank, _ in kinds)
        values = (_element(numbers, index, "i64") for index in range(count))
        sizes = structure[0].unflatten([next(values) for _ in range(structure[0].num_leaves)])
        arrays = [
            Array(_element(addresses, index, "ptr"), (*(next(values) for _ in range(rank - 1)), 1), dtype)
            for index, (rank, dtype) in enumerate(kinds)
        ]
        with as_member(Team(Counter(done), size, member)):
            body(variant, sizes, *structure[1].unflatten(arrays))

    return define(cpu, real, ENTRY_TYPES, write)
