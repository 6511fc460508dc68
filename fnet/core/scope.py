"""What a module's `forward` can reach: parameters, state, keys, side inputs, carries and children."""

import contextlib
import functools
import hashlib
import inspect
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from ..layers import _inputs
from ..sequences import calls, queries
from ..sequences.follower import Follower
from ..sequences.steps import Steps, positions
from ..sequences.tags import STREAMING, Tag
from .trees import Path, Tree, dotted, is_under, nest

Initializer = Callable[[Array, tuple[int, ...], Any], Array]
Layer = Any
"""A module, or a function of one input."""


class StepsDeclared(BaseException):
    """A module has made steps of its own in a pass that was following none, so the pass must start again."""


@dataclass
class Pass:
    """One run through a model, shared by all of its scopes. Trees are flat, by path."""

    params: dict[Path, Any]
    state: dict[Path, Any]
    train: bool | None
    key: Array | None
    static: Array | None = None
    follower: Follower | None = None
    """Follows the time axis, if any input has steps."""
    gives_padded: bool = False
    unused: set[str] = field(default_factory=set)
    """The side inputs that nothing has read."""
    initializing: bool = False
    carry: dict[Path, Any] | None = None
    observer: Callable[..., Any] | None = None
    """Stands in for `scope.inline(layer, x, **keywords)` at the model and at each child, for tools that look inside."""
    new_carry: dict[Path, Any] = field(default_factory=dict)
    frozen: set[Path] = field(default_factory=set)
    visits: Counter[Path] = field(default_factory=Counter)
    draws: Counter[Path] = field(default_factory=Counter)
    trace: Any = field(default_factory=get_opaque_trace_state)


class Scope:
    """A module's view of a pass, at its `path` in the model."""

    def __init__(self, current: Pass, path: Path = ()) -> None:
        self._pass, self.path = current, path
        self._visit, self._position_count = current.visits[path], 0
        current.visits[path] += 1

    # Children

    def __call__(self, name: str, layer: Layer, x: Any, **keywords: Any) -> Any:
        """Runs a child on `x`; `keywords` go to its `forward`. Calling a name again shares its parameters and state."""
        child, follower = Scope(self._pass, self._path_of(name)), self._following()
        run = functools.partial(self._pass.observer or Scope.inline, child, layer)
        try:
            if follower is None:
                return run(x, **keywords)
            return calls.in_frame(
                follower, (child.path, child._visit), f"layer {dotted(child.path)!r}", run, x, keywords
            )
        except ValueError as error:
            if not hasattr(error, "layer_path") and len(error.args) == 1:
                error.layer_path = child.path  # type: ignore[attr-defined]
                error.args = (f"in layer {dotted(child.path)!r}: {error.args[0]}",)
            raise

    def inline(self, layer: Layer, x: Any, transform: Callable[..., Any] | None = None, **keywords: Any) -> Any:
        """Runs a layer in this very scope, so that wrapping it changes no name.

        `transform`, such as `jax.checkpoint`, is applied to a pure function of `x` that runs the layer.
        """
        check_layer("the layer", layer)
        current = self._pass
        if hasattr(layer, "forward") and (unknown := unknown_keywords(layer, keywords)):
            raise ValueError(f"{type(layer).__name__}: got the keywords {unknown}, which its forward does not take")
        if transform is None or current.initializing:
            return layer.forward(self, x, **keywords) if hasattr(layer, "forward") else layer(x, **keywords)
        self._check_trace("a transformed child")
        outer, follower = current.trace, self._following()

        def pure(on_input: Callable[[Callable[[Any], Any]], Any]) -> Any:
            current.trace = get_opaque_trace_state()
            return on_input(lambda x: self.inline(layer, x, **keywords)), (current.state, current.new_carry)

        if follower is None:
            y, (current.state, current.new_carry) = transform(lambda x: pure(lambda run: run(x)))(x)
        else:
            y, (current.state, current.new_carry) = calls.transformed(follower, transform, pure, x)
        current.trace = outer
        return y

    def freeze(self, *names: str) -> None:
        """Puts the children with these dotted names, or else this module, in test mode and out of training."""
        self._pass.frozen.update([(*self.path, *name.split(".")) for name in names] or [self.path])

    def has(self, name: str) -> bool:
        """Whether a child or parameter of this dotted name has been used so far."""
        path = (*self.path, *name.split("."))
        return path in self._pass.visits or path in self._pass.params

    # Parameters and state

    def param(self, name: str, shape: Sequence[int], init: Initializer) -> Array:
        """A float32 parameter, made by `init(key, shape, dtype)`."""
        path, shape, current = self._path_of(name), tuple(shape), self._pass
        if current.initializing and path not in current.params:
            self._check_trace(f"the first use of parameter {name!r}")
            current.params[path] = self._bare(jnp.asarray(init(self._derive(path), shape, jnp.float32)))
        value = self._get("params", current.params, path, shape)
        return jax.lax.stop_gradient(value) if is_under(path, current.frozen) else value

    def params_of(self, name: str) -> Tree:
        """The parameters of a child that has already been called, as for tied embeddings."""
        prefix = (*self.path, *name.split("."))
        found = {path[len(prefix) :]: value for path, value in self._pass.params.items() if is_under(path, [prefix])}
        if not found:
            raise ValueError(f"no child {name!r} has parameters; call it before params_of")
        return nest(jax.lax.stop_gradient(found) if is_under(prefix, self._pass.frozen) else found)

    def state(self, name: str, shape: Sequence[int], fill: float = 0.0, dtype: DTypeLike = jnp.float32) -> Array:
        """An array that is saved with the model but not trained, such as a running mean. It starts as `fill`."""
        path, current = self._path_of(name), self._pass
        if current.initializing and path not in current.state:
            self._check_trace(f"the first use of state {name!r}")
            with self._unfollowed():
                current.state[path] = jnp.full(shape, fill, dtype)
        return self._get("state", current.state, path, tuple(shape))

    def set_state(self, name: str, value: Array) -> None:
        """Replaces a state array. This has no effect during `init`, or in a frozen module."""
        path, current = self._path_of(name), self._pass
        self._check_trace("set_state")
        old = self._get("state", current.state, path, jnp.shape(value))
        if not current.initializing and not is_under(path, current.frozen):
            current.state[path] = self._bare(jnp.asarray(value, old.dtype))

    # Phase and randomness

    @property
    def initializing(self) -> bool:
        """Whether this pass only declares arrays, as in `init`."""
        return self._pass.initializing

    @property
    def train(self) -> bool:
        """Whether this is the training phase."""
        if is_under(self.path, self._pass.frozen):
            return False
        if self._pass.train is None:
            raise ValueError("it behaves differently in training, so pass train=True or train=False")
        return self._pass.train

    def key(self) -> Array:
        """A new random key, which depends on the pass's key, this path, and how many it has drawn."""
        self._check_trace("drawing a random key")
        if self._pass.key is None:
            raise ValueError("it draws random numbers, so pass key=, such as jax.random.key(0)")
        self._pass.draws[self.path] += 1
        with self._unfollowed():
            return self._derive((*self.path, f".{self._pass.draws[self.path]}"))

    # Side inputs

    def steps(self, x: Array) -> Steps | None:
        """The `lengths` and `cont` of `x` (N, T, ...), for a module that works along time by hand.

        What the module computes from them is left as it is written, padding and all. None if there is nothing to
        honour: no lengths, `cont` or stream, or `x` does not come from a sequence.
        """
        return queries.ask(self._pass.follower, x) if self._pass.follower else None

    def pass_on(self, y: Any, steps: Steps | None = None) -> Any:
        """Declares that `y` (N, T, ...) has these `steps`, or with None that it is no sequence. Returns `y`."""
        if y is None or (steps is None and self._following() is None and not self._is_sealed()):
            return y
        self._check_trace("pass_on")
        if self._pass.follower is not None:
            queries.declare(self._pass.follower, y, steps)
        elif any(part is not None for part in steps or ()):
            raise StepsDeclared
        return y

    def mask(self, x: Array) -> Array | None:
        """Which positions of `x` count in a batch's statistics: shaped like `x` without its last axis, or None."""
        return queries.mask(self._pass.follower, x) if self._pass.follower else None

    def positions(self, x: Array) -> Array:
        """Each step's index in its own sequence, (N, T): on from the last chunk, and from 0 where `cont` is 0.

        It is 0 in the padding.
        """
        follower, (batch, length) = self._pass.follower, x.shape[:2]
        axis = queries.time_axis(follower, x) if follower else None
        if follower is None or axis is None or length == 0:
            return jnp.broadcast_to(jnp.arange(length, dtype=jnp.int32), (batch, length))
        follower.has_used_steps = True
        self._position_count += 1
        name, steps = f"position{self._position_count}", queries.steps_of(follower, axis, batch)
        with follower.trace.paused():
            earlier = self._carry(name, (batch,), jnp.int32) if axis.timeline.streamed else jnp.zeros(batch, jnp.int32)
            found, count = positions(steps, earlier, length)
            found = steps.clear(found)
        if axis.timeline.streamed:
            self._set_carry(name, count)
        return found if self._is_sealed() else follower.tagged(found, Tag((axis,), zeroed=True))

    @property
    def static(self) -> Array | None:
        """The `static` side input, (N, S), or None."""
        self._pass.unused.discard("static")
        return _inputs.optional("the model", "static", self._pass.static, ("N", "S"))

    # Streaming

    @property
    def streaming(self) -> bool:
        """Whether the model runs on one chunk of a longer sequence. A module that reads this looks after the rest."""
        if self._pass.follower is not None:
            self._pass.follower.frame.duties.add(STREAMING)
        return self._pass.carry is not None

    def is_chunk(self, x: Array) -> bool:
        """Whether the steps of `x` (N, T, ...) go on from the last chunk's. Those of a forecast or a context do not."""
        axis = queries.time_axis(self._pass.follower, x) if self.streaming and self._pass.follower else None
        return axis is not None and axis.timeline.streamed

    def carry(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """A batch-first array that `set_carry` left at the end of the last chunk; zeros at a sequence's start."""
        return self._carry(name, shape, dtype) if self.streaming else jnp.zeros(shape, dtype)

    def set_carry(self, name: str, value: Array) -> None:
        """Leaves a value for the next chunk."""
        self._check_trace("set_carry")
        if self.streaming:
            self._set_carry(name, value)

    def _carry(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        path, carry = self._carry_path(name), self._pass.carry
        assert carry is not None
        with self._unfollowed():
            if self._pass.initializing:
                carry[path] = jnp.zeros(shape, dtype)
            return self._get("carry", carry, path, tuple(shape)).astype(dtype)

    def _set_carry(self, name: str, value: Array) -> None:
        path, current = self._carry_path(name), self._pass
        self._check_trace("set_carry")
        dtype = self._get("carry", current.carry or {}, path, value.shape).dtype
        current.new_carry[path] = self._bare(value.astype(dtype))

    def _carry_path(self, name: str) -> Path:
        # Calls that share weights still see different sequences.
        return self._path_of(f"{name}#{self._visit}" if self._visit else name)

    def _path_of(self, name: str) -> Path:
        if not isinstance(name, str) or not name or "." in name:
            raise ValueError(f"the name {name!r} needs to be a non-empty string without dots")
        return (*self.path, name)

    def _derive(self, path: Path) -> Array:
        assert self._pass.key is not None
        digest = hashlib.sha256(dotted(path).encode()).digest()  # Python's own hash differs between processes
        return jax.random.fold_in(self._pass.key, np.frombuffer(digest, "<u4")[0])

    def _get(self, kind: str, values: dict[Path, Any], path: Path, shape: tuple[int, ...]) -> Array:
        if path not in values:
            raise ValueError(f"{kind} has no entry {dotted(path)!r}; is it from another model?")
        if not isinstance(value := values[path], jax.Array):
            with self._unfollowed():
                value = _inputs.array(value)
        if value.shape != shape:
            raise ValueError(f"{kind} entry {dotted(path)!r} has shape {value.shape}, but this input needs {shape}")
        return value

    def _following(self) -> Follower | None:
        """The follower, if it sees the operations that run now."""
        follower = self._pass.follower
        return follower if follower and follower.trace.is_current else None

    def _is_sealed(self) -> bool:
        follower = self._pass.follower
        return follower is not None and follower.frame.is_sealed and get_opaque_trace_state() == self._pass.trace

    def _unfollowed(self) -> Any:
        return follower.trace.paused() if (follower := self._following()) else contextlib.nullcontext()

    def _bare(self, value: Any) -> Any:
        """A value that outlives the pass."""
        if (follower := self._pass.follower) is None or not follower.owns(value):
            return value
        if doubts := [doubt for doubt in value.tag.doubts if not doubt.has_lapsed]:
            raise queries.refusal(doubts[0])
        return follower.cleared(value)

    def _check_trace(self, action: str) -> None:
        if get_opaque_trace_state() != self._pass.trace and self._following() is None:
            raise ValueError(
                f"{action} cannot happen inside scan, cond, vmap, jit or checkpoint within forward: the result would "
                "be lost or repeated. Do it before or after, and pass values in and out; for keys, split one "
                "scope.key() into one a step. To checkpoint a module, use fnet.Remat"
            )


def unknown_keywords(module: Any, names: Iterable[str]) -> list[str]:
    """Those that the module's `forward` does not take."""
    return [name for name in names if not _takes(type(module).forward, name)]


@functools.cache
def _takes(forward: Callable[..., Any], name: str) -> bool:
    parameters = list(inspect.signature(forward).parameters.values())[3:]
    return any(parameter.name == name or parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def check_layer(what: str, layer: Layer) -> None:
    if isinstance(layer, type):
        raise ValueError(f"{what} is the class {layer.__name__}, but needs an instance: write {layer.__name__}(...)")
    if not (hasattr(layer, "forward") or callable(layer)):
        raise ValueError(f"{what} is {layer!r}, but needs to be a module or a function of one input")
    if (library := _library_of(type(layer))) is not None:  # type: ignore[arg-type]
        raise ValueError(
            f"{what} is a {type(layer).__name__} of {library}, whose weights fnet would never train; use a "
            "fnet.Module, or to keep it fixed, call it from a function"
        )


@functools.lru_cache(maxsize=256)
def _library_of(kind: type) -> str | None:
    """The other library whose modules are of this class, if there is one."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__ if base.__name__ in ("Module", "Layer")}
    return min(packages & {"equinox", "flax", "haiku", "keras", "torch"}, default=None)
