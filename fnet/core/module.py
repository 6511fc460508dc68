"""`Module`: a frozen description of a layer, and the pure functions that run it."""

import contextlib
import dataclasses
import functools
from collections.abc import Hashable, Mapping
from typing import Any, dataclass_transform

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from ..layers import _inputs
from ..sequences import inputs
from ..sequences.follower import Follower
from ..sequences.following import Following
from ..sequences.queries import ADVICE
from . import identity, trees
from .scope import Pass, Scope, StepsDeclared, unknown_keywords
from .trees import Path, Tree

SIDES = ("lengths", "cont", "static")
"""The side inputs, which reach every module."""


@dataclass_transform(frozen_default=True, eq_default=False)
class Module:
    """A layer or a model. It holds no arrays: parameters and state are nested dicts that its methods take.

    A subclass declares its options as annotated fields, as a dataclass does, and defines `forward`:

    >>> import fnet
    >>> class Gated(fnet.Module):
    ...     features: int
    ...
    ...     def forward(self, scope, x):
    ...         gate = scope("gate", fnet.Dense(self.features), x)
    ...         return scope.param("gain", (self.features,), jax.nn.initializers.ones) * jax.nn.sigmoid(gate)
    >>> params, state = Gated(4).init(jax.random.key(0), jnp.ones((2, 3)))
    >>> jax.tree.map(jnp.shape, params)
    {'gain': (4,), 'gate': {'b': (4,), 'w': (3, 4)}}
    """

    def __init_subclass__(cls) -> None:
        dataclasses.dataclass(frozen=True, eq=False, repr=False, init="__init__" not in vars(cls))(cls)
        jax.tree_util.register_static(cls)  # so that a model can be an argument of a jitted function
        construct = cls.__init__

        @functools.wraps(construct)
        def construct_immutable(self: Any, *args: Any, **kwargs: Any) -> None:
            construct(self, *args, **kwargs)
            for name, value in vars(self).items():
                object.__setattr__(self, name, identity.immutable(cls.__name__, name, value))

        cls.__init__ = construct_immutable  # type: ignore[method-assign]

    def forward(self, scope: Scope, x: Any) -> Any:
        """The layer itself. `x` and the result may be pytrees, and a subclass may add keywords."""
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(self, scope, x)")

    def init(self, key: Array, x: Any, *, train: bool = False, **sides: Any) -> tuple[Tree, Tree]:
        """New `(params, state)` for inputs like `x`. Nothing is computed from `x` that a parameter does not need."""
        if not isinstance(key, jax.Array | np.ndarray):
            raise ValueError(f"init: key is {key!r}, but needs a random key such as jax.random.key(0)")
        x, sides = as_inputs(x), _as_sides(self, sides)
        _with_steps(x, sides, False)  # checks the lengths while they are concrete
        return _init(self, key, x, sides, _inputs.flag("init", "train", train))

    def apply(
        self, params: Tree, state: Tree, x: Any, *, train: bool | None = None, key: Array | None = None, **sides: Any
    ) -> tuple[Any, Tree]:
        """The output and the new state. If an input is `Padded`, so are the outputs that are sequences.

        `sides` may be `lengths`, `cont`, `static`, and arrays for the keywords of this module's `forward`.
        """
        y, done = run(self, params, state, x, sides, train=train, key=key)
        return as_outputs(y, done), trees.nest(done.state)

    def stream(
        self,
        params: Tree,
        state: Tree,
        carry: Tree,
        x: Any,
        *,
        train: bool | None = None,
        key: Array | None = None,
        **sides: Any,
    ) -> tuple[Any, Tree, Tree]:
        """`apply` for the next chunk `x` (N, T, ...) of a sequence. Returns the output, the state and the carry.

        An array for a keyword of `forward`, such as attention's `context`, is given whole with every chunk.
        """
        y, done = run(self, params, state, x, sides, train=train, key=key, carry=_checked_tree("carry", carry))
        return as_outputs(y, done), trees.nest(done.state), next_carry(done)

    def zero_carry(self, x: Any, **sides: Any) -> Tree:
        """The carry with which `stream` starts, for chunks like `x`."""

        def carry(x: Any, sides: dict[str, Any]) -> Tree:
            done = run(self, {}, {}, x, sides, train=False, key=jax.random.key(0), carry={}, initializing=True)[1]
            return next_carry(done)

        return jax.tree.map(jnp.zeros_like, jax.eval_shape(carry, as_inputs(x), _as_sides(self, sides)))

    def _key(self) -> Hashable:
        return identity.key(vars(self))

    def __eq__(self, other: object) -> bool:
        return self is other or (
            isinstance(other, Module) and type(other) is type(self) and self._key() == other._key()
        )

    def __hash__(self) -> int:
        return hash((type(self), self._key()))

    def __repr__(self) -> str:
        return identity.describe(self)


def run(
    model: Module,
    params: Tree,
    state: Tree,
    x: Any,
    sides: Mapping[str, Any],
    *,
    train: bool | None,
    key: Array | None,
    carry: Tree | None = None,
    path: Path = (),
    **more: Any,
) -> tuple[Any, Pass]:
    """Runs a model, and returns its output, whose sequences are `Stepped`, and the finished pass.

    `path` is the model's own, if it is part of a larger one. `more` are fields of `Pass`.
    """
    if not isinstance(model, Module):
        raise ValueError(f"the model is {model!r}, but needs to be a fnet.Module; wrap a function in fnet.Sequential")
    x, sides = as_inputs(x), _as_sides(model, sides)
    train = None if train is None else _inputs.flag("the model", "train", train)
    gives_padded = inputs.has_padded((x, sides))
    arguments = _with_steps(x, sides, carry is not None) if gives_padded or sides or carry is not None else (x, {})

    def start(follower: Follower | None) -> tuple[Any, Pass]:
        current = Pass(
            params=trees.flatten(_checked_tree("params", params)),
            state=trees.flatten(_checked_tree("state", state)),
            train=train,
            key=key,
            static=sides.get("static"),
            follower=follower,
            gives_padded=gives_padded,
            unused=sides.keys() & set(SIDES),
            carry=None if carry is None else trees.flatten(carry),
            **more,
        )
        if follower and follower.widths.is_recording:  # tools see only the run that counts
            current.observer = None
        call = current.observer or Scope.inline
        return lambda x, keywords: call(Scope(current, path), model, x, **keywords), current

    if not any(isinstance(leaf, inputs.Stepped) for leaf in jax.tree.leaves(arguments)):
        with contextlib.suppress(StepsDeclared):
            forward, done = start(None)
            return forward(*arguments), done
    mode = train, more.get("initializing")
    y, done, follower = Following(start, arguments, "the model", ADVICE, is_model=True, owner=model, mode=mode).run()
    done.unused -= {"lengths", "cont"} if follower.has_used_steps else set()
    return y, done


def as_outputs(y: Any, done: Pass) -> Any:
    """What `run` gave, as users get it."""
    check_used(done)
    if done.follower is None:
        return y
    return inputs.to_padded(y) if done.gives_padded else inputs.values_of(y)


def _with_steps(x: Any, sides: Mapping[str, Any], streaming: bool) -> tuple[Any, dict[str, Any]]:
    """The model's input and keywords, with each sequence as a `Stepped`."""
    keywords = inputs.from_padded({name: sides[name] for name in sides.keys() - SIDES}, "the model")
    return inputs.with_steps(x, streaming, sides.get("lengths"), sides.get("cont")), keywords


def check_used(done: Pass) -> None:
    if done.unused:
        raise ValueError(f"the model: no layer used {' or '.join(sorted(done.unused))}")


def next_carry(done: Pass) -> Tree:
    return trees.nest({**(done.carry or {}), **done.new_carry})


@functools.partial(jax.jit, static_argnums=(0, 4))
def _init(model: Module, key: Array, x: Any, sides: dict[str, Any], train: bool) -> tuple[Tree, Tree]:
    _, done = run(model, {}, {}, x, sides, train=train, key=key, initializing=True)
    check_used(done)
    return trees.nest(done.params), trees.nest(done.state)


def _checked_tree(name: str, tree: Any) -> Any:
    if not isinstance(tree, Mapping):
        raise ValueError(f"the model: {name} is a {type(tree).__name__}, but needs to be a dict")
    return tree


def as_inputs(x: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | inputs.Stepped) or not (isinstance(leaf, list) or hasattr(leaf, "__array__")):
            return leaf
        return _inputs.array(leaf)

    return jax.tree.map(convert, x, is_leaf=trees.is_number_list)


def _as_sides(model: Module, sides: Mapping[str, Any]) -> dict[str, Any]:
    if unknown := unknown_keywords(model, sorted(sides.keys() - SIDES)):
        raise ValueError(f"the model: got {unknown}, but takes only {', '.join(SIDES)} and the keywords of its forward")
    given = {name: value for name, value in sides.items() if value is not None}
    return {name: _inputs.array(value) if name in SIDES else as_inputs(value) for name, value in given.items()}
