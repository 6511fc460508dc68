"""Digests of what a function computes, read from its jaxpr.

Names, the order of independent operations, dead code, and wrappers such as `jit` and `checkpoint` make no difference.
Another version of JAX may well give another digest.
"""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from . import programs

CUT = "fnet_cut_"
UNREAD = ("name", "debug_info", "sharding", "out_sharding", "unroll")
"""Parameters that do not change a result."""


def fingerprints(f: Callable[..., dict[str, Any]], *args: Any) -> dict[str, str]:
    """For each entry of the dict that `f(*args)` gives, a digest of how it is computed."""
    program, shapes = jax.make_jaxpr(f, return_shape=True)(*args)
    outputs = _of_outputs(program, [f"input {index}" for index in range(len(jax.tree.leaves(args)))])
    return {name: _hash(tree)[:16] for name, tree in jax.tree.unflatten(jax.tree.structure(shapes), outputs).items()}


def cut(tree: Any, name: str = "") -> Any:
    """The same arrays, whose digests from here on no longer say how they were made."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(
        structure, [checkpoint_name(leaf, f"{CUT}{name}{index}") for index, leaf in enumerate(leaves)]
    )


def _hash(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


def _of_value(value: Any) -> str:
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return _hash(array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest())


def _of_outputs(program: Any, inputs: Sequence[str]) -> list[str]:
    constants, program = getattr(program, "consts", ()), programs.opened(program)
    known = dict(zip([*program.constvars, *program.invars], [*map(_of_value, constants), *inputs], strict=True))

    def read(variable: Any) -> str:
        return _of_value(variable.val) if isinstance(variable, core.Literal) else known[variable]

    for equation in program.eqns:
        known.update(zip(equation.outvars, _of_equation(equation, list(map(read, equation.invars)))))
    return list(map(read, program.outvars))


def _of_equation(equation: Any, inputs: list[str]) -> list[str]:
    name, params = equation.primitive.name, equation.params
    if name == "name":
        return [params["name"]] if params["name"].startswith(CUT) else inputs
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if (program := programs.body(name, params, shapes)) is not None:
        outputs = _of_outputs(program, inputs)
        if programs.definition(name, params, shapes) is None and programs.has_users_derivative(name, params):
            return [_hash(output, _of_derivative(equation)) for output in outputs]
        return outputs
    if name in ("add", "mul", "max", "min"):
        inputs = sorted(inputs)
    options = [(key, _of_parameter(params[key])) for key in sorted(params) if key not in UNREAD]
    whole = _hash(name, options, inputs)
    return [_hash(whole, index) for index in range(len(equation.outvars))]


def _of_parameter(value: Any) -> Any:
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _of_outputs(value, [f"operand {index}" for index in range(len(programs.opened(value).invars))])
    if isinstance(value, tuple | list):
        return list(map(_of_parameter, value))
    if isinstance(value, np.ndarray):
        return _of_value(value)
    return type(value).__name__ if callable(value) or " at 0x" in repr(value) else repr(value)


def _of_derivative(equation: Any) -> Any:
    """A rule that the user wrote is part of what training computes."""
    if equation.primitive.name not in ("custom_jvp_call", "custom_vjp_call"):
        return None
    types = [jax.ShapeDtypeStruct(variable.aval.shape, variable.aval.dtype) for variable in equation.invars]
    first = equation.params["num_consts"]

    def pull_back(*operands: Any) -> Any:
        def call(*moving: Any) -> Any:
            params = equation.primitive.get_bind_params(equation.params)
            results = equation.primitive.bind(*operands[:first], *moving, **params)
            return [result for result in results if jnp.issubdtype(result.dtype, jnp.inexact)]

        results, pull = jax.vjp(call, *operands[first:])
        return [gradient for gradient in pull(results) if gradient.dtype != jax.dtypes.float0]

    # Its own equations are only named, since a rule may call the function that it belongs to.
    program = jax.make_jaxpr(pull_back)(*types)
    return programs.float_literals(program), [equation.primitive.name for equation in programs.equations(program)]
