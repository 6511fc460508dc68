"""A function of any arguments, seen as a map from floating arrays to floating arrays."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend import core

from ..core.module import Module
from ..core.trees import Tree, is_number_list
from ..graph.programs import opened
from ..layers.kernels.linear_map import pick, substitute

CONCRETE_ONLY = (
    jax.errors.ConcretizationTypeError,
    jax.errors.TracerArrayConversionError,
    jax.errors.NonConcreteBooleanIndexError,
)
"""What a function raises under `jit` if it looks at its arguments' values."""


def is_floating(leaf: Any) -> bool:
    return isinstance(leaf, float) or (
        hasattr(leaf, "dtype") and hasattr(leaf, "shape") and jnp.issubdtype(leaf.dtype, jnp.floating)
    )


class Problem:
    """`inputs` are the floating leaves of the arguments, on the host. Every other leaf is held fixed."""

    def __init__(self, f: Callable[..., Any], args: Sequence[Any]) -> None:
        def is_float_list(value: Any) -> bool:
            return is_number_list(value) and any(map(is_floating, jax.tree.leaves(value)))

        found, self._structure = jax.tree.flatten_with_path(tuple(args), is_leaf=is_float_list)
        self._f, self._leaves = f, [np.asarray(leaf) if is_float_list(leaf) else leaf for _, leaf in found]
        self._chosen = [is_floating(leaf) for leaf in self._leaves]
        self.inputs = [np.asarray(leaf) for leaf in pick(self._leaves, self._chosen)]
        self.names = pick([f"args{jax.tree_util.keystr(path)}" for path, _ in found], self._chosen)

    def everything(self, inputs: Sequence[Any]) -> Any:
        """The function's whole result."""
        return self._f(*jax.tree.unflatten(self._structure, substitute(self._leaves, self._chosen, inputs)))

    def __call__(self, inputs: Sequence[Any]) -> list[Array]:
        """The floating leaves of the result. A complex one gives two."""
        leaves = [jnp.asarray(leaf) for leaf in jax.tree.leaves(self.everything(inputs)) if not isinstance(leaf, str)]
        parts = [part for leaf in leaves for part in ((leaf.real, leaf.imag) if jnp.iscomplexobj(leaf) else (leaf,))]
        return [part for part in parts if is_floating(part)]

    def rounding_inside(self, inputs: Sequence[Any]) -> float:
        """The epsilon of the narrowest float to which the function itself casts float64 arrays, or 0."""

        def search(jaxpr: Any) -> float:
            found = [search(part) for equation in jaxpr.eqns for part in core.jaxprs_in_params(equation.params)]
            for cast in (equation for equation in jaxpr.eqns if equation.primitive.name == "convert_element_type"):
                before, after = cast.invars[0].aval, cast.outvars[0].aval
                if before.dtype == np.float64 and not before.weak_type and is_floating(after):
                    found.append(float(jnp.finfo(after.dtype).eps))
            return max(found, default=0.0)

        try:
            return search(opened(jax.make_jaxpr(self)(inputs)))
        except CONCRETE_ONLY:
            return 0.0

    def pull_back(self, inputs: Sequence[Any], seed: int = 0) -> tuple[list[Array], list[Array]]:
        """The outputs, and the gradient of their sum under the weights of `random_like(outputs, seed)`."""
        outputs, pull = jax.vjp(self, list(inputs))
        return outputs, pull([jnp.asarray(weights) for weights in random_like(outputs, seed)])[0]


def random_like(arrays: Sequence[Any], seed: int) -> list[np.ndarray]:
    """Random signs and sizes, none near zero, so that no element's fault is hidden. Exact in every float dtype."""
    random = np.random.default_rng(seed)
    draws = [random.choice([-1, 1], a.shape) * random.integers(64, 192, a.shape) / 128 for a in arrays]
    return [np.asarray(draw, a.dtype) for draw, a in zip(draws, arrays)]


def random_weights(model: Module, key: Array, x: Any, sides: Mapping[str, Any]) -> tuple[Tree, Tree]:
    """Parameters moved off their starting values, at which a wrong use of a one or a zero would not show, and state."""
    params, state = model.init(key, x, **sides)
    leaves, structure = jax.tree.flatten(params)
    return jax.tree.unflatten(structure, [p + noise / 16 for p, noise in zip(leaves, random_like(leaves, 2))]), state


def quickly_compiled(f: Callable[..., Any]) -> Callable[..., Any]:
    """`jit`, for a program that runs too briefly to repay the compiler's optimisations."""
    return jax.jit(f, compiler_options={"xla_backend_optimization_level": 1})


def run_once(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)` on the host; compiled, unless it needs concrete values."""
    try:
        return jax.device_get(quickly_compiled(f)(*args))
    except CONCRETE_ONLY:
        return jax.device_get(f(*jax.tree.map(jnp.asarray, args)))
