"""A JAX primitive for a linear map whose transpose is written by hand.

`jax.custom_vjp` would forbid forward mode. With a tangent that goes through this primitive, `jvp` runs the
map, `grad` runs the transpose, and every other transformation is applied to those two functions.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import Array
from jax.extend import core
from jax.interpreters import ad, batching, mlir

Arrays = Sequence[Array]


@dataclass(frozen=True, eq=False, repr=False)
class LinearMap:
    """Both functions take the known arrays first and close over no array."""

    apply: Callable[[Arrays, Arrays], Arrays]
    transpose: Callable[[Arrays, Arrays], Arrays]
    output_types: Sequence[Any]
    known_count: int

    def __call__(self, known: Arrays, tangents: Arrays) -> list[Array]:
        return _primitive.bind(*known, *tangents, linear=self)

    def split(self, operands: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        return list(operands[: self.known_count]), list(operands[self.known_count :])


def substitute(values: Sequence[Any], chosen: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    """`values`, with the chosen ones replaced in order."""
    remaining = iter(replacements)
    return [next(remaining) if choose else value for value, choose in zip(values, chosen)]


def pick(values: Sequence[Any], chosen: Sequence[bool]) -> list[Any]:
    return [value for value, choose in zip(values, chosen) if choose]


def _apply(*operands: Array, linear: LinearMap) -> list[Array]:
    return list(linear.apply(*linear.split(operands)))


def _transpose(cotangents: Sequence[Any], *operands: Any, linear: LinearMap) -> list[Array | None]:
    known, tangents = linear.split(operands)
    results = linear.transpose(known, [ad.instantiate_zeros(cotangent) for cotangent in cotangents])
    return [None] * len(known) + [r if ad.is_undefined_primal(t) else None for t, r in zip(tangents, results)]


def _jvp(operands: Arrays, tangents: Sequence[Any], *, linear: LinearMap) -> tuple[Any, Any]:
    moving = [not isinstance(tangent, ad.Zero) for tangent in tangents]

    def of_moving(values: Arrays) -> list[Array]:
        return _apply(*substitute(operands, moving, values), linear=linear)

    return jax.jvp(of_moving, (pick(operands, moving),), (pick(tangents, moving),))


def _batch(axis: Any, operands: Arrays, dims: Sequence[int | None], *, linear: LinearMap) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return linear(*linear.split(operands)), [None] * len(linear.output_types)
    known_dims, tangent_dims = linear.split(dims)

    def mapped(f: Callable[..., Any], in_axes: Any, out_axes: Any) -> Callable[..., Any]:
        return jax.vmap(f, in_axes, out_axes, axis_size=axis.size, spmd_axis_name=axis.spmd_name)

    def transpose(known: Arrays, cotangents: Arrays) -> Arrays:
        out_axes = [dim or 0 for dim in tangent_dims]
        results = mapped(linear.transpose, (known_dims, 0), out_axes)(list(known), cotangents)
        return [result.sum(0) if dim is None else result for result, dim in zip(results, tangent_dims)]

    types = [core.unmapped_aval(axis.size, 0, t, axis.explicit_mesh_axis) for t in linear.output_types]
    batched = LinearMap(mapped(linear.apply, (known_dims, tangent_dims), 0), transpose, types, len(known_dims))
    return batched(*linear.split(operands)), [0] * len(types)


_primitive = core.Primitive("fnet_linear_map")
_primitive.multiple_results = True
_primitive.def_impl(_apply)
_primitive.def_abstract_eval(lambda *_, linear: list(linear.output_types))
mlir.register_lowering(_primitive, mlir.lower_fun(_apply, multiple_results=True))
ad.primitive_jvps[_primitive] = _jvp
ad.primitive_transposes[_primitive] = _transpose
batching.fancy_primitive_batchers[_primitive] = _batch
