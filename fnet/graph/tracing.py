"""A JAX trace in which arrays carry tags, and a `Tagger` decides what each operation does.

Values stay whatever they were, concrete or traced, so this works with or without `jit`.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import jax
import numpy as np
from jax.extend import core
from jax.extend.linear_util import StoreException

from .programs import opened


@dataclass(frozen=True)
class Operation:
    """A primitive with its operands. `run` applies it to bare values in their place, and gives a list."""

    name: str
    params: Mapping[str, Any]
    operands: Sequence[Any]
    run: Callable[..., list[Any]]

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [np.shape(operand) for operand in self.operands]


class Tagger(Protocol):
    def apply(self, operation: Operation) -> list[Any]:
        """The operation's results. The enclosing trace is current meanwhile."""

    def index(self, x: "Tagged", index: Any) -> Any:
        """`x[index]`, or NotImplemented to leave it to JAX, which would turn `-1` into a fixed position."""

    def concrete(self, x: "Tagged") -> Any:
        """What Python code sees when it reads the values of `x`."""


class Tagged(jax.core.Tracer):
    """An array with a `tag`."""

    __slots__ = ("tag", "value")
    _trace: "TaggingTrace"

    def __init__(self, trace: "TaggingTrace", value: Any, tag: Any) -> None:
        super().__init__(trace, jax.typeof(value))
        self.value, self.tag = value, tag

    def __getitem__(self, index: Any) -> Any:
        with core.take_current_trace() as current:
            pass
        if isinstance(current, TaggingTrace) and current.tagger is self._trace.tagger:
            result = current.tagger.index(self, index)
            if result is not NotImplemented:
                return result
        return self.plain_index(index)

    def plain_index(self, index: Any) -> Any:
        return super().__getitem__(index)  # type: ignore[misc]

    def to_concrete_value(self) -> Any:
        value = self._trace.tagger.concrete(self)
        return value.to_concrete_value() if isinstance(value, jax.core.Tracer) else value

    def __array__(self, *args: Any, **options: Any) -> Any:
        if self._trace.is_open:  # what came back from NumPy would have lost its tag
            return super().__array__(*args, **options)
        return np.asarray(self._trace.tagger.concrete(self), *args, **options)

    def _short_repr(self) -> str:
        return repr(self.value)

    __repr__ = _short_repr


class TaggingTrace(jax.core.Trace):
    """Stands between the code that runs inside `opened()` and the trace that was current when it was made."""

    __slots__ = ("is_open", "parent", "tagger")

    def __init__(self, tagger: Tagger) -> None:
        super().__init__()
        with core.take_current_trace() as parent:
            self.parent, self.tagger, self.is_open = parent, tagger, False
        self.requires_low = parent.requires_low

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        self.is_open = True
        try:
            with core.set_current_trace(self):
                yield
        finally:
            self.is_open = False

    def resumed(self) -> Any:
        return core.set_current_trace(self)

    def paused(self) -> Any:
        """A context in which bare values are computed on at full speed."""
        return core.set_current_trace(self.parent)

    @property
    def is_current(self) -> bool:
        with core.take_current_trace() as current:
            return current is self

    def process_primitive(self, primitive: Any, operands: Sequence[Any], params: Mapping[str, Any], /) -> Any:
        def run(*values: Any) -> list[Any]:
            results = primitive.bind(*values, **primitive.get_bind_params(params))
            return list(results) if primitive.multiple_results else [results]

        with self.paused():
            results = self.tagger.apply(Operation(primitive.name, params, operands, run))
        return results if primitive.multiple_results else results[0]

    def stage_value(self, value: Any) -> Any:
        with self.paused():
            return self.tagger.apply(Operation("stage", {}, [value], lambda bare: [self.parent.stage_value(bare)]))[0]

    def process_custom_jvp_call(self, *args: Any, **params: Any) -> Any:
        return self._as_equation("process_custom_jvp_call", args, params)

    def process_custom_vjp_call(self, *args: Any, **params: Any) -> Any:
        return self._as_equation("process_custom_vjp_call", args, params)

    def process_shard_map(self, *args: Any, **params: Any) -> Any:
        return self._as_equation("process_shard_map", args, params)

    def _as_equation(self, method: str, args: tuple[Any, ...], params: dict[str, Any]) -> Any:
        """These primitives hold Python functions. Tracing those to jaxprs lets the tagger read them."""
        *head, operands = args
        staged: Any = None

        def stage(*tracers: Any) -> list[Any]:
            nonlocal staged
            with core.take_current_trace() as staging:
                staged = getattr(staging, method)(*head, tracers, **params)
            return list(staged)

        with self.paused():
            program, values = _traced(stage, operands)

        def read(variable: Any) -> Any:
            return variable.val if isinstance(variable, core.Literal) else values[variable]

        for equation in program.eqns:
            results = self.process_primitive(equation.primitive, list(map(read, equation.invars)), equation.params)
            values.update(zip(equation.outvars, results if equation.primitive.multiple_results else [results]))
        if method != "process_shard_map" and any(map(_is_filled, head[2].stores)):
            # The derivative has been traced too, and JAX reads the result's structure from exactly one of the two.
            for store in filter(None, head[1].stores):
                store.reset()
        results = list(map(read, program.outvars))
        return results if isinstance(staged, list | tuple) else staged.update(results)


def _is_filled(store: Any) -> bool:
    try:
        _ = store and store.val
    except StoreException:
        return False
    return bool(store)


def _traced(f: Callable[..., Any], operands: Sequence[Any]) -> tuple[Any, dict[Any, Any]]:
    """The jaxpr of `f`, and the value of each of its inputs and constants."""
    closed = jax.make_jaxpr(f)(*operands)
    program = opened(closed)
    return program, dict(zip([*program.constvars, *program.invars], [*closed.consts, *operands], strict=True))
