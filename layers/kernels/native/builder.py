"""Writing one function as LLVM's text, which changes less between versions than llvmlite's own builder does."""

import hashlib
import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from .cpu import Cpu


@dataclass(frozen=True)
class Function:
    """`name` follows from the text and the CPU, so a program from JAX's persistent cache finds the code it means."""

    name: str
    cpu: Cpu
    result: str
    text: str = field(compare=False, repr=False)
    callees: tuple["Function", ...] = field(compare=False, repr=False)


class Builder:
    """The function that is being written. It computes in the dtype `real`."""

    def __init__(self, cpu: Cpu, real: np.dtype) -> None:
        self.cpu, self.real, self.lanes = cpu, real, cpu.vector_bytes // real.itemsize
        self.lines: list[str] = []
        self.stack: list[str] = []
        self.declarations: dict[str, None] = {}
        self.callees: dict[Function, None] = {}
        self._numbers = itertools.count()

    def fresh_name(self) -> str:
        return f"%v{next(self._numbers)}"


_current: ContextVar[Builder] = ContextVar("builder")
current = _current.get


def define(cpu: Cpu, real: np.dtype, types: Sequence[str], body: Callable[[list[str]], Any]) -> Function:
    """`body` gets the parameters' names, and gives the value to return, if any."""
    builder = Builder(cpu, real)
    names = [builder.fresh_name() for _ in types]
    token = _current.set(builder)
    try:
        result = body(names)
    finally:
        _current.reset(token)
    parameters = ", ".join(map(" ".join, zip(types, names)))
    lines = [f"({parameters}) nounwind {{", *builder.stack, *builder.lines, f"ret {result or 'void'}", "}"]
    text, kind = "\n".join([*lines, *builder.declarations]), result.type if result else "void"
    name = "fnet_" + hashlib.sha256(f"{cpu}{text}".encode()).hexdigest()[:24]
    return Function(name, cpu, kind, f"define {kind} @{name}{text}", tuple(builder.callees))
