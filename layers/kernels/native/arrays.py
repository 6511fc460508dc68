"""Arrays in memory, as kernels see them. Narrow floats are widened when read, and rounded when written."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax
import numpy as np

from .builder import current
from .cpu import CACHE_LINE
from .language import (
    Index,
    Value,
    as_value,
    call,
    ceil_div,
    constant,
    emit,
    full,
    lanes,
    loop,
    on_stack,
    splat,
    when,
    where,
)

_ELEMENTS = {"float16": "half", "float32": "float", "float64": "double"}


class Lanes(NamedTuple):
    """A vector's worth of an array's last axis, from `start`. Lanes outside `mask` are not touched, and read 0."""

    start: Index
    mask: Value | None = None

    @property
    def whole(self) -> "Lanes":
        return Lanes(self.start)

    def shifted(self, offset: Index) -> "Lanes":
        return Lanes(self.start + offset, self.mask)


def first_lanes(start: Index, count: Value) -> Lanes:
    """`count` is clipped to what a vector has."""
    numbers = Value(f"<{lanes()} x i32>", f"<{', '.join(f'i32 {lane}' for lane in range(lanes()))}>")
    return Lanes(start, numbers < splat(count.cast("trunc", "i32")))


def vectors(start: Index, stop: Index) -> Iterator[Lanes]:
    """Covers a range of a last axis. The body of the `for` is written twice, because masks are slow on some CPUs."""
    rest = (as_value(stop) - start) % lanes()
    for position in loop(start, stop - rest, lanes()):
        yield Lanes(position)
    with when(rest > 0):
        yield first_lanes(stop - rest, rest)


def pitch(count: int, dtype: np.dtype) -> int:
    """The length for rows of `count` elements: an odd number of cache lines, so that they spread over the cache."""
    line = CACHE_LINE // dtype.itemsize
    return (ceil_div(count, line) | 1) * line


@dataclass(frozen=True, eq=False)
class Array:
    """`a[i]` drops an axis, as in NumPy. Indexing the last axis reads or writes: a scalar, or with `Lanes` a vector."""

    address: Value
    strides: tuple[Index, ...]
    dtype: np.dtype

    @property
    def T(self) -> "Array":
        """Only its scalars can be read."""
        return replace(self, strides=self.strides[::-1])

    def shifted(self, *offsets: Index) -> "Array":
        """`a[i:, j:]`"""
        offset = sum((index * stride for index, stride in zip(offsets, self.strides)), as_value(0))
        return replace(self, address=emit("ptr", f"getelementptr {self._element}, {self.address}, {offset}"))

    def pinned(self) -> "Array":
        """The same, but LLVM keeps its address in a register, instead of deriving it from others in each iteration."""
        place = on_stack("ptr")
        emit("void", f"store volatile {self.address}, {place}")
        return replace(self, address=emit("ptr", f"load volatile ptr, {place}"))

    def __getitem__(self, index: Any) -> Any:
        *outer, last = index if type(index) is tuple else (index,)
        if not isinstance(last, Lanes):
            part = replace(self.shifted(*outer, last), strides=self.strides[len(outer) + 1 :])
            return part if part.strides else self._widened(part._load(self._element))
        place, vector = self.shifted(*outer, last.start), f"<{lanes()} x {self._element}>"
        if last.mask is None:
            return self._widened(place._load(vector))
        return self._widened(place._masked("load", vector, [], [last.mask, constant(0, vector)]))

    def __setitem__(self, index: Any, value: Value) -> None:
        *outer, last = index if type(index) is tuple else (index,)
        place, stored = self.shifted(*outer, last.start), self._narrowed(value)
        if last.mask is None:
            emit("void", f"store {stored}, {place.address}, align {self.dtype.itemsize}")
        else:
            place._masked("store", "void", [stored], [last.mask])

    def rounded(self, value: Value) -> Value:
        """What would be read back, if `value` were written here."""
        return self._widened(self._narrowed(value))

    @property
    def _element(self) -> str:
        return _ELEMENTS.get(self.dtype.name, f"i{8 * self.dtype.itemsize}")

    def _load(self, type: str) -> Value:
        return emit(type, f"load {type}, {self.address}, align {self.dtype.itemsize}")

    def _masked(self, action: str, result: str, before: list[Value], after: list[Value]) -> Value:
        """In the form of LLVM 20, which later versions upgrade as they read it."""
        name = f"llvm.masked.{action}.v{lanes()}{'i' if self._element == 'i16' else 'f'}{8 * self.dtype.itemsize}.p0"
        return call(name, result, *before, self.address, constant(self.dtype.itemsize, "i32"), *after)

    def _widened(self, value: Value) -> Value:
        match self.dtype.name:
            case "bool":
                return value != 0
            case "int32":
                return value.cast("sext", "i64")
            case "float16":
                return value.cast("fpext", "float")
            case "bfloat16":
                return (value.cast("zext", "i32") << 16).cast("bitcast", "float")
        return value

    def _narrowed(self, value: Value) -> Value:
        if self.dtype.name == "bfloat16":
            bits = value.cast("bitcast", "i32")
            nearest_even = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
            return where(value == value, nearest_even, 0x7FC0).cast("trunc", "i16")
        return value.cast("fptrunc", "half") if self.dtype.name == "float16" else value


def _flatten(array: Array) -> tuple[Any, Any]:
    """A stride of 1 is a part of the type, so that a subroutine can count on it."""
    strides = [None if isinstance(stride, int) and stride == 1 else stride for stride in array.strides]
    return (array.address, strides), array.dtype


def _unflatten(dtype: np.dtype, parts: Any) -> Array:
    return Array(parts[0], tuple(1 if stride is None else stride for stride in parts[1]), dtype)


jax.tree_util.register_pytree_node(Array, _flatten, _unflatten)


def local_matrix(rows: int, vector_count: int) -> Array:
    address = on_stack(f"[{rows * vector_count} x {full(0).type}]")
    return Array(address, (vector_count * lanes(), 1), current().real)


def either(flag: Value, yes: Any, no: Any) -> Any:
    """`where`, for pytrees of arrays."""
    return jax.tree.map(lambda a, b: where(flag, a, b), yes, no)


def copy(target: Array, source: Array | None, count: Index, keeps: Value | None = None, pads: bool = False) -> None:
    """Copies a row. It writes zeros if there is no `source` or `keeps` is false, and with `pads` to a vector's end."""
    for part in vectors(0, count):
        value = full(0) if source is None else source[part]
        target[part.whole if pads else part] = value if keeps is None else where(keeps, value, 0)
