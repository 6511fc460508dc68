"""The jaxprs inside operations such as `jit`, `scan` and fnet's own kernels."""

import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import wraps
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from ..layers.kernels.jaxprs import CALLS as CALLS
from ..layers.kernels.jaxprs import opened as opened
from ..layers.kernels.kernel import Definition

Result = TypeVar("Result")


def as_function(program: Any) -> Callable[..., list[Any]]:
    return core.jaxpr_as_fun(program if hasattr(program, "consts") else core.ClosedJaxpr(program, ()))


def cached(f: Callable[..., Result]) -> Callable[..., Result]:
    """Remembers `f(program, *args)` for as long as JAX keeps the program."""
    results: weakref.WeakKeyDictionary[Any, dict[Any, Result]] = weakref.WeakKeyDictionary()

    @wraps(f)
    def remembering(program: Any, *args: Any) -> Result:
        known = results.setdefault(program, {})
        if args not in known:
            known[args] = f(program, *args)
        return known[args]

    return remembering


def definition(name: str, params: Mapping[str, Any], shapes: Sequence[tuple[int, ...]]) -> Any:
    """If the operation is one of fnet's kernels, the jaxpr of its plain definition. Otherwise None."""
    if name == "custom_jvp_call" or (name == "jit" and params["name"] == "fnet_kernel"):
        for equation in next(core.jaxprs_in_params(params)).eqns[-1:]:
            found = equation.params.get("name")
            if isinstance(found, Definition) and found.shapes == list(shapes):  # under vmap they differ
                return found.program
    return None


def body(name: str, params: Mapping[str, Any], shapes: Sequence[tuple[int, ...]]) -> Any:
    """The jaxpr that specifies a call's results, or None for other operations."""
    return definition(name, params, shapes) or params.get(CALLS.get(name, ""))


def has_users_derivative(name: str, params: Mapping[str, Any]) -> bool:
    """Whether running the body in the call's place could change gradients. JAX's own rules are the true ones."""
    if not name.startswith("custom_"):
        return False
    source = opened(params[CALLS[name]]).debug_info.func_filename or ""
    return not source.startswith(os.path.dirname(jax.__file__) + os.sep)


def scan_counts(params: Mapping[str, Any]) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are its carry."""
    if "ft_in" in params:
        constants, carry, _ = params["ft_in"].unpack()
        return len(constants), len(carry)
    return params["num_consts"], params["num_carry"]


def equations(program: Any) -> Iterator[Any]:
    """At every depth, leaving out the insides of kernels."""
    for equation in opened(program).eqns:
        yield equation
        shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
        if definition(equation.primitive.name, equation.params, shapes) is None:
            for inner in core.jaxprs_in_params(equation.params):
                yield from equations(inner)


@cached
def primitive_names(program: Any) -> frozenset[str]:
    return frozenset(equation.primitive.name for equation in equations(program))


@cached
def float_literals(program: Any) -> tuple[float, ...]:
    """The finite floating scalars that are written into a jaxpr."""
    literals = (v.val for e in equations(program) for v in e.invars if isinstance(v, core.Literal))
    floats = (
        float(value)
        for value in literals
        if np.ndim(value) == 0 and jnp.issubdtype(np.asarray(value).dtype, jnp.floating)
    )
    return tuple(value for value in floats if np.isfinite(value))
