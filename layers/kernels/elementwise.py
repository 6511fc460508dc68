"""Elementwise functions as straight-line programs without shapes, which any engine can run on its own values."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend import core

from .jaxprs import CALLS, opened

_LOGICAL: dict[str, Callable[..., Any]] = {"and": jnp.logical_and, "or": jnp.logical_or, "not": jnp.logical_not}
_COMPARISONS: dict[str, Callable[..., Any]] = {
    **{"lt": jnp.less, "le": jnp.less_equal, "gt": jnp.greater, "ge": jnp.greater_equal},
    **{"eq": jnp.equal, "ne": jnp.not_equal},
}
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    **{"add": jnp.add, "sub": jnp.subtract, "mul": jnp.multiply, "div": jnp.divide},
    **{"max": jnp.maximum, "min": jnp.minimum},
    **{name: getattr(lax, name) for name in ("neg", "abs", "sqrt", "floor", "exp", "expm1", "log", "log1p")},
    **{name: getattr(lax, name) for name in ("logistic", "tanh", "stop_gradient")},
}
JAX_OPERATIONS: dict[str, Callable[..., Any]] = {
    "constant": float,
    "select": jnp.where,
    **_LOGICAL,
    **_COMPARISONS,
    **_ARITHMETIC,
}
_COPIES = {"copy", "pvary", "reshape", "reshard"}
_FLAG = np.dtype(bool)
_INLINED = CALLS.keys() - {"custom_vmap_call"}  # a program would lose its rule


class Unsupported(Exception):
    """The function is not elementwise, or uses an operation that programs lack."""


class Node(NamedTuple):
    """`operands` number earlier nodes. A constant's `literal` is its hex form, under which NaN equals itself."""

    operation: str
    operands: tuple[int, ...] = ()
    literal: str = ""

    @property
    def is_flag(self) -> bool:
        return self.operation in _LOGICAL or self.operation in _COMPARISONS


class Program(NamedTuple):
    """Computes the nodes `outputs` from the nodes `inputs`, which may lie anywhere among `nodes`."""

    nodes: tuple[Node, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]

    def __call__(self, operations: Mapping[str, Callable[..., Any]], values: Sequence[Any]) -> list[Any]:
        known, needed = dict(zip(self.inputs, values, strict=True)), set(self.outputs)
        for index in reversed(range(len(self.nodes))):
            if index in needed and index not in known:
                needed.update(self.nodes[index].operands)
        for index in sorted(needed - known.keys()):
            operation, operands, literal = self.nodes[index]
            arguments = [float.fromhex(literal)] if literal else [known[operand] for operand in operands]
            known[index] = operations[operation](*arguments)
        return [known[index] for index in self.outputs]


class Graph:
    """Nodes in the order of their making, each once. Values are floats of one dtype, or flags."""

    def __init__(self, dtype: np.dtype) -> None:
        self._dtype, self._numbers = dtype, dict[Node, int]()

    @property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(self._numbers)

    def input(self) -> int:
        return self._number(Node("input", literal=str(len(self._numbers))))

    def read(self, program: Any, inputs: Sequence[int]) -> list[int]:
        """Adds a jaxpr's equations, and gives its outputs."""
        jaxpr = opened(program)
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= zip(jaxpr.constvars, map(self._constant, getattr(program, "consts", ())), strict=True)

        def node(variable: Any) -> int:
            return self._constant(variable.val) if isinstance(variable, core.Literal) else known[variable]

        for equation in jaxpr.eqns:
            operands = [node(variable) for variable in equation.invars]
            if equation.primitive.name in _INLINED:
                results = self.read(equation.params[CALLS[equation.primitive.name]], operands)
            else:
                results = [self._translated(equation, operands)]
            known |= zip(equation.outvars, results)
        return [node(variable) for variable in jaxpr.outvars]

    def _number(self, node: Node) -> int:
        return self._numbers.setdefault(node, len(self._numbers))

    def _add(self, operation: str, *operands: int | float) -> int:
        """An int is a node, and a float a constant."""
        return self._number(Node(operation, tuple(self._constant(x) if isinstance(x, float) else x for x in operands)))

    def _constant(self, value: Any) -> int:
        if np.ndim(value) or isinstance(value, jax.core.Tracer) or np.iscomplexobj(value):
            raise Unsupported
        if np.asarray(value).dtype == _FLAG:
            return self._add("lt", 0.0, float(value))
        return self._number(Node("constant", literal=float(value).hex()))

    def _translated(self, equation: Any, operands: list[int]) -> int:
        name, add = equation.primitive.name, self._add
        if len(equation.outvars) != 1 or not operands:
            raise Unsupported
        x, result, first = operands[0], equation.outvars[0].aval.dtype, self.nodes[operands[0]]
        dtypes = [variable.aval.dtype for variable in equation.invars]
        # Nothing that is admitted changes an array's shape, so only constants can be broadcast.
        shape = equation.invars[0].aval.shape
        is_copy = name in _COPIES and shape == equation.outvars[0].aval.shape and not equation.params.get("dimensions")
        if is_copy or (name == "broadcast_in_dim" and not shape):
            return x
        if name == "convert_element_type" and first.operation == "constant":
            return self._constant(np.array(float.fromhex(first.literal)).astype(result))
        if not {*dtypes, result} <= {self._dtype, _FLAG}:
            raise Unsupported
        if name == "convert_element_type":
            return x if dtypes[0] == result else add("ne", x, 0.0) if result == _FLAG else add("select", x, 1.0, 0.0)
        if name == "select_n" and result != _FLAG and len(operands) == 3:
            return add("select", x, operands[2], operands[1])
        if name in _LOGICAL:
            return add(name, *operands)
        if _FLAG in dtypes:
            raise Unsupported
        match name:
            case "add_any":
                return add("add", *operands)
            case "square" | "integer_pow":
                power = equation.params.get("y", 2)
                product = functools.reduce(functools.partial(add, "mul"), [x] * abs(power) or [self._constant(1)])
                return product if power >= 0 else add("div", 1.0, product)
            case "one_minus_square":
                return add("mul", add("add", 1.0, x), add("sub", 1.0, x))
            case "rsqrt":
                return add("div", 1.0, add("sqrt", x))
            case "clamp":
                return add("min", add("max", operands[1], x), operands[2])
            case "sign":
                return add("select", add("gt", x, 0.0), 1.0, add("select", add("lt", x, 0.0), -1.0, x))
            case "is_finite":
                return add("lt", add("abs", x), math.inf)
        if name not in _ARITHMETIC and name not in _COMPARISONS:
            raise Unsupported
        return add(name, *operands)
