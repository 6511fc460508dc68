"""The values and control flow of kernels. Running a kernel's Python writes its code, as tracing does in JAX.

A Python `if` or `for` is decided while the code is written; `when` and `loop` are decided when it runs.
"""

import functools
import struct
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import jax
import numpy as np

from .builder import Function, current, define


class Value:
    """An index (64 bits, signed), a flag, an address, a float, or a vector of one of those."""

    def __init__(self, type: str, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def element(self) -> str:
        return self.type.strip("<>").split()[-1]

    def of(self, element: str) -> str:
        """This type, with another element."""
        return f"<{current().lanes} x {element}>" if self.type.startswith("<") else element

    def like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else constant(other, self.type)

    def cast(self, instruction: str, element: str) -> "Value":
        return emit(self.of(element), f"{instruction} {self} to {self.of(element)}")

    def _apply(self, other: Any, on_integers: str, on_floats: str = "", element: str = "") -> "Value":
        instruction = on_integers if self.element.startswith("i") else on_floats
        return emit(self.of(element or self.element), f"{instruction} {self}, {self.like(other).name}")

    def __add__(self, other: Any) -> "Value":
        return self._apply(other, "add", "fadd")

    def __sub__(self, other: Any) -> "Value":
        return self._apply(other, "sub", "fsub")

    def __mul__(self, other: Any) -> "Value":
        return self._apply(other, "mul", "fmul")

    def __truediv__(self, other: Any) -> "Value":
        return self._apply(other, "", "fdiv")

    def __floordiv__(self, other: Any) -> "Value":
        """Neither side may be negative, here or in `%`."""
        return self._apply(other, "udiv")

    def __mod__(self, other: Any) -> "Value":
        return self._apply(other, "urem")

    def __and__(self, other: Any) -> "Value":
        return self._apply(other, "and")

    def __or__(self, other: Any) -> "Value":
        return self._apply(other, "or")

    def __lshift__(self, other: Any) -> "Value":
        return self._apply(other, "shl")

    def __rshift__(self, other: Any) -> "Value":
        return self._apply(other, "lshr")

    def __lt__(self, other: Any) -> "Value":
        return self._apply(other, "icmp slt", "fcmp olt", "i1")

    def __le__(self, other: Any) -> "Value":
        return self._apply(other, "icmp sle", "fcmp ole", "i1")

    def __gt__(self, other: Any) -> "Value":
        return self.like(other) < self

    def __ge__(self, other: Any) -> "Value":
        return self.like(other) <= self

    def __eq__(self, other: Any) -> "Value":  # type: ignore[override]
        return self._apply(other, "icmp eq", "fcmp oeq", "i1")

    def __ne__(self, other: Any) -> "Value":  # type: ignore[override]
        return ~(self == other)

    def __invert__(self) -> "Value":
        return self._apply(-1, "xor")

    def __neg__(self) -> "Value":
        return self.like(-0.0) - self

    def __rsub__(self, other: Any) -> "Value":
        return self.like(other) - self

    def __rtruediv__(self, other: Any) -> "Value":
        return self.like(other) / self

    __radd__, __rmul__ = __add__, __mul__


Index = Value | int


def emit(type: str, instruction: str) -> Value:
    name = current().fresh_name()
    current().lines.append(instruction if type == "void" else f"{name} = {instruction}")
    return Value(type, name)


def constant(number: Any, type: str) -> Value:
    value = Value(type, "")
    if value.element == "ptr":
        text = "null"
    elif value.element.startswith("i"):
        text = str(int(number))
    else:  # LLVM spells every float as a double
        text = "0x" + struct.pack(">d", np.float32(number) if value.element == "float" else number).hex()
    if type != value.element:
        text = f"<{', '.join([f'{value.element} {text}'] * current().lanes)}>"
    return Value(type, text)


def as_value(x: Index) -> Value:
    """A Python bool is a flag, and an int is an index."""
    return x if isinstance(x, Value) else constant(x, "i1" if isinstance(x, bool) else "i64")


def lanes() -> int:
    return current().lanes


def full(number: float) -> Value:
    """A vector of the dtype that the kernel computes in."""
    return constant(number, f"<{lanes()} x {'double' if current().real == np.float64 else 'float'}>")


def splat(scalar: Value) -> Value:
    type = f"<{lanes()} x {scalar.type}>"
    first = emit(type, f"insertelement {type} poison, {scalar}, i32 0")
    return shuffle(first, first, [0] * lanes())


def shuffle(a: Value, b: Value, picks: Iterable[int]) -> Value:
    """The lanes of `a` and then `b` that `picks` number."""
    return emit(a.type, f"shufflevector {a}, {b}, <{lanes()} x i32> <{', '.join(f'i32 {pick}' for pick in picks)}>")


def where(flag: Value, yes: Any, no: Any) -> Value:
    model = no if isinstance(no, Value) else as_value(yes)
    return emit(model.type, f"select {flag}, {model.like(yes)}, {model.like(no)}")


def minimum(a: Value, b: Any) -> Value:
    """`a`, if either is NaN. So too in `maximum`."""
    return where(a > b, b, a)


def maximum(a: Value, b: Any) -> Value:
    return where(a < b, b, a)


def ceil_div(a: Any, b: Any) -> Any:
    return (a + b - 1) // b


def address_of(function: Function) -> Value:
    current().callees[function] = None
    current().declarations[f"declare {function.result} @{function.name}()"] = None
    return Value("ptr", f"@{function.name}")


def call(callee: str | Value, result: str, *arguments: Index) -> Value:
    """Calls a function by its name or its address."""
    values = [as_value(argument) for argument in arguments]
    if isinstance(callee, str):
        current().declarations[f"declare {result} @{callee}({', '.join(value.type for value in values)})"] = None
        callee = Value("ptr", f"@{callee}")
    return emit(result, f"call {result} {callee.name}({', '.join(map(str, values))})")


def intrinsic(name: str, *vectors: Value) -> Value:
    return call(f"llvm.{name}.v{lanes()}f{8 * current().real.itemsize}", vectors[0].type, *vectors)


def multiply_add(a: Value, b: Any, c: Any) -> Value:
    """`a * b + c`, rounded once."""
    return intrinsic("fma", a, a.like(b), a.like(c))


def on_stack(type: str) -> Value:
    """An address, for something small: threads on macOS have 512 KB of stack."""
    name = current().fresh_name()
    current().stack.append(f"{name} = alloca {type}")
    return Value("ptr", name)


class Variable:
    """A value that loops and branches can change."""

    def __init__(self, first: Index) -> None:
        self._type = as_value(first).type
        self.address = on_stack(self._type)
        self.value = first

    @property
    def value(self) -> Any:
        return emit(self._type, f"load {self._type}, {self.address}")

    @value.setter
    def value(self, new: Index) -> None:
        emit("void", f"store {as_value(new)}, {self.address}")


def _go_to(label: str, then: str) -> None:
    """Ends a block with a jump to `label`, and starts the block `then`."""
    current().lines += [f"br label {label}", f"{then[1:]}:"]


def _branch(flag: Value, otherwise: str) -> None:
    inside = current().fresh_name()
    current().lines += [f"br {flag}, label {inside}, label {otherwise}", f"{inside[1:]}:"]


@contextmanager
def when(flag: Value) -> Iterator[None]:
    after = current().fresh_name()
    _branch(flag, after)
    yield
    _go_to(after, after)


@contextmanager
def while_(condition: Callable[[], Value]) -> Iterator[None]:
    test, after = current().fresh_name(), current().fresh_name()
    _go_to(test, test)
    _branch(condition(), after)
    yield
    _go_to(test, after)


def loop(*bounds: Index) -> Iterator[Value]:
    """`range`, with a positive step. The body of the `for` is written once, so it must not `break` or `continue`."""
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    counter = Variable(start)
    with while_(lambda: counter.value < stop):
        yield counter.value
        counter.value += step


def cases(index: Value, choices: range) -> Iterator[int]:
    """Writes the body of the `for` once for each choice. The one that equals `index` runs."""
    after, labels = current().fresh_name(), {choice: current().fresh_name() for choice in choices}
    table = " ".join(f"i64 {choice}, label {label}" for choice, label in labels.items())
    emit("void", f"switch {index}, label {after} [{table}]")
    for choice, label in labels.items():
        current().lines.append(f"{label[1:]}:")
        yield choice
        emit("void", f"br label {after}")
    current().lines.append(f"{after[1:]}:")


def subroutine(body: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles `body` once for all kernels, which call it. It takes pytrees of values."""

    @functools.cache
    def defined(cpu: Any, real: np.dtype, structure: Any, types: tuple[str, ...]) -> Function:
        return define(cpu, real, types, lambda names: body(*structure.unflatten(map(Value, types, names))))

    @functools.wraps(body)
    def caller(*arguments: Any) -> Value:
        leaves, structure = jax.tree.flatten(arguments)
        values = [as_value(leaf) for leaf in leaves]
        function = defined(current().cpu, current().real, structure, tuple(value.type for value in values))
        return call(address_of(function), function.result, *values)

    return caller
