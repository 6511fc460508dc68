"""What a module's `forward` can reach: parameters, state, keys, side inputs, carries and children."""

import hashlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import get_opaque_trace_state
from jax.typing import DTypeLike

from ..layers import _inputs
from .sides import Sides, Steps
from .trees import Path, Tree, dotted, is_under, nest

Initializer = Callable[[Array, tuple[int, ...], Any], Array]
Layer = Any
"""A module, or a function of one input."""


@dataclass
class Pass:
    """One run through a model, shared by all of its scopes. Trees are flat, by path."""

    params: dict[Path, Any]
    state: dict[Path, Any]
    sides: Sides
    train: bool | None
    key: Array | None
    initializing: bool = False
    carry: dict[Path, Any] | None = None
    rows: Array | None = None
    """(N,), false for the rows with which `fit` fills up a short batch."""
    observer: Callable[["Scope", Layer, Any], Any] | None = None
    """Stands in for `scope.inline(layer, x)` at the model and at each child, for tools that look inside."""
    new_carry: dict[Path, Any] = field(default_factory=dict)
    frozen: set[Path] = field(default_factory=set)
    visits: Counter[Path] = field(default_factory=Counter)
    draws: Counter[Path] = field(default_factory=Counter)
    trace: Any = field(default_factory=get_opaque_trace_state)


class Scope:
    """A module's view of a pass, at its `path` in the model."""

    def __init__(self, current: Pass, path: Path = ()) -> None:
        self._pass, self.path = current, path
        self._visit = current.visits[path]
        current.visits[path] += 1

    # Children

    def __call__(self, name: str, layer: Layer, x: Any) -> Any:
        """Runs a child on `x`. Calling the same name again shares its parameters and state."""
        child = Scope(self._pass, self._path_of(name))
        try:
            return (self._pass.observer or Scope.inline)(child, layer, x)
        except ValueError as error:
            if not hasattr(error, "layer_path") and len(error.args) == 1:
                error.layer_path = child.path  # type: ignore[attr-defined]
                error.args = (f"in layer {dotted(child.path)!r}: {error.args[0]}",)
            raise

    def inline(self, layer: Layer, x: Any, transform: Callable[..., Any] | None = None) -> Any:
        """Runs a layer in this very scope, so that wrapping it changes no name.

        `transform`, such as `jax.checkpoint`, is applied to a pure function of `x` that runs the layer.
        """
        check_layer("the layer", layer)
        current = self._pass
        if transform is None or current.initializing:
            return layer.forward(self, x) if hasattr(layer, "forward") else layer(x)
        self._check_trace("a transformed child")
        outer = current.trace

        def pure(x: Any) -> Any:
            current.trace = get_opaque_trace_state()
            return self.inline(layer, x), (current.state, current.new_carry, current.sides.by_length)

        y, (current.state, current.new_carry, current.sides.by_length) = transform(pure)(x)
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
            current.params[path] = jnp.asarray(init(self._derive(path), shape, jnp.float32))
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
            current.state[path] = jnp.full(shape, fill, dtype)
        return self._get("state", current.state, path, tuple(shape))

    def set_state(self, name: str, value: Array) -> None:
        """Replaces a state array. This has no effect during `init`, or in a frozen module."""
        path, current = self._path_of(name), self._pass
        self._check_trace("set_state")
        old = self._get("state", current.state, path, jnp.shape(value))
        if not current.initializing and not is_under(path, current.frozen):
            current.state[path] = jnp.asarray(value, old.dtype)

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
        return self._derive((*self.path, f".{self._pass.draws[self.path]}"))

    # Side inputs

    def steps(self, x: Array) -> Steps | None:
        """The `lengths` and `cont` of `x` (N, T, ...), which the caller promises to honour.

        None if there is nothing to honour: no such side input and no streaming, or `x` is not a sequence.
        """
        steps = self._pass.sides.of(x)
        if steps is not None:
            self._pass.sides.unused -= {"lengths", "cont"}
        return steps

    def pass_on(self, y: Array | None, steps: Steps | None = None) -> None:
        """Gives later layers the `steps` of an output `y` whose time axis has changed; None if it has none left."""
        self._check_trace("pass_on")
        if y is None:
            self._pass.sides.ended = True
        elif steps is not None:
            self._pass.sides.by_length[y.shape[1]] = steps

    def mask(self, x: Array) -> Array | None:
        """Which positions of `x` count in a batch's statistics: shaped like `x` without its last axis, or None."""
        steps, rows, masks = self.steps(x), self._pass.rows, []
        if steps is not None and steps.lengths is not None:
            masks.append(_inputs.real_steps(steps.lengths, x.shape[1]))
        if rows is not None and x.ndim > 1 and len(x) % len(rows) == 0:
            masks.append(jnp.repeat(rows, len(x) // len(rows)))
        masks = [jnp.broadcast_to(_inputs.trailing(mask, x.ndim - 1), x.shape[:-1]) for mask in masks]
        return masks[0] & masks[-1] if masks else None

    @property
    def static(self) -> Array | None:
        """The `static` side input, (N, S), or None."""
        self._pass.sides.unused.discard("static")
        static = self._pass.sides.static
        return None if static is None else _inputs.shaped("the model", "static", static, ("N", "S"))

    # Streaming

    @property
    def streaming(self) -> bool:
        """Whether `x` is one chunk of a longer sequence."""
        return self._pass.carry is not None

    def carry(self, name: str, shape: Sequence[int], dtype: DTypeLike) -> Array:
        """A batch-first array that `set_carry` left at the end of the last chunk; zeros at a sequence's start."""
        path, current = self._carry_path(name), self._pass
        if current.carry is None:
            return jnp.zeros(shape, dtype)
        if current.initializing:
            current.carry[path] = jnp.zeros(shape, dtype)
        return self._get("carry", current.carry, path, tuple(shape)).astype(dtype)

    def set_carry(self, name: str, value: Array) -> None:
        """Leaves a value for the next chunk."""
        path, current = self._carry_path(name), self._pass
        self._check_trace("set_carry")
        if current.carry is not None:
            current.new_carry[path] = value.astype(self._get("carry", current.carry, path, value.shape).dtype)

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
        value = _inputs.array(values[path])
        if value.shape != shape:
            raise ValueError(f"{kind} entry {dotted(path)!r} has shape {value.shape}, but this input needs {shape}")
        return value

    def _check_trace(self, action: str) -> None:
        if get_opaque_trace_state() != self._pass.trace:
            raise ValueError(
                f"{action} cannot happen inside scan, cond, vmap, jit or checkpoint within forward: the result would "
                "be lost or repeated. Do it before or after, and pass values in and out; for keys, split one "
                "scope.key() into one a step. To checkpoint a module, use fnet.Remat"
            )


def check_layer(what: str, layer: Layer) -> None:
    if isinstance(layer, type):
        raise ValueError(f"{what} is the class {layer.__name__}, but needs an instance: write {layer.__name__}(...)")
    if not (hasattr(layer, "forward") or callable(layer)):
        raise ValueError(f"{what} is {layer!r}, but needs to be a module or a function of one input")
