"""A kernel as a JAX function. Lowering chooses between it and its portable twin, so one trace serves every platform."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend import core
from jax.interpreters import batching, mlir, partial_eval
from jax.sharding import NamedSharding, PartitionSpec

from ..._inputs import wide
from . import availability, cpu, ffi, launch
from .launch import Machine, Plan


@dataclass(frozen=True)
class Routine:
    """It cannot be differentiated, so it belongs in a `Kernel` that is `opaque`.

    `plan` and `body` see every array with one more axis in front, for the copies that `vmap` makes.

    Attributes:
        portable: `(options, *inputs) -> outputs`, a tuple. It runs wherever the kernel cannot.
        plan: `(options, machine, inputs, outputs) -> Plan`, from shapes and dtypes.
        body: `(plan.variant, sizes, inputs, outputs, scratch)` writes the kernel, in the engine's language.
        optional: which of the outputs are None, for `plan` and `body`, if nothing uses them.
    """

    portable: Callable[..., tuple[Any, ...]]
    plan: Callable[..., Plan]
    body: Callable[..., None]
    optional: tuple[int, ...] = ()

    def __call__(self, options: Any, inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> Any:
        """`outputs` holds their shapes and dtypes. The first input's dtype, widened, is the one computed in."""
        operands, input_tree = jax.tree.flatten(inputs)
        shapes, output_tree = jax.tree.flatten(outputs)
        meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(operand).sharding.mesh for operand in operands)
        replicated = NamedSharding(max(meshes, key=lambda mesh: not mesh.empty), PartitionSpec())
        like = partial(jax.typeof(operands[0]).update, sharding=replicated, weak_type=False)
        types = tuple(like(shape=output.shape, dtype=output.dtype) for output in shapes)
        precision = jax.config.jax_default_matmul_precision  # type: ignore[attr-defined]
        call = _Call(self, options, input_tree, output_tree, types, (False,) * len(operands), precision)
        return jax.tree.unflatten(output_tree, _primitive.bind(*operands, call=call))


@dataclass(frozen=True, repr=False)
class _Call:
    """If any operand is `mapped`, those and all outputs have an axis of copies."""

    routine: Routine
    options: Any
    input_tree: Any
    output_tree: Any
    types: tuple[Any, ...]
    mapped: tuple[bool, ...]
    precision: Any


def _portable(*operands: Array, call: _Call) -> list[Array]:
    def run(*operands: Array) -> list[Array]:
        with jax.default_matmul_precision(call.precision):
            outputs = call.routine.portable(call.options, *call.input_tree.unflatten(operands))
        return jax.tree.leaves([part for part, kept in zip(outputs, call.output_tree.children()) if kept.num_leaves])

    return (jax.vmap(run, [0 if mapped else None for mapped in call.mapped]) if any(call.mapped) else run)(*operands)


_lower_portable = mlir.lower_fun(_portable, multiple_results=True)


def _devices_at_work(axes: Any) -> int | None:
    """None if XLA is to partition the call, which it would do by giving every device all of it."""
    if not hasattr(axes, "manual_axes"):
        return 1 if getattr(axes, "num_devices", 1) == 1 else None
    is_manual = all(name in axes.manual_axes or size == 1 for name, size in axes.mesh.shape.items())
    return min(axes.mesh.size, jax.local_device_count(backend="cpu")) if is_manual else None


def _lower_for_cpu(ctx: Any, *operands: Any, call: _Call) -> Any:
    devices = _devices_at_work(ctx.module_context.axis_context)
    if ctx.module_context.lowering_parameters.for_export or not devices or not (chosen := availability.usable_cpu()):
        return _lower_portable(ctx, *operands, call=call)

    def with_copies(tree: Any, types: Sequence[Any], mapped: Sequence[bool]) -> Any:
        return tree.unflatten(jax.ShapeDtypeStruct((1,) * (not m) + t.shape, t.dtype) for t, m in zip(types, mapped))

    inputs = with_copies(call.input_tree, ctx.avals_in, call.mapped)
    outputs = with_copies(call.output_tree, call.types, [any(call.mapped)] * len(call.types))
    machine = Machine(chosen, wide(ctx.avals_in[0].dtype), max(cpu.usable_cores() // devices, 1))
    plan = call.routine.plan(call.options, machine, inputs, outputs)
    return ffi.custom_call(launch.prepare(call.routine.body, machine, plan, inputs, outputs), ctx, *operands)


def _batch(axis: Any, operands: Sequence[Array], dims: Sequence[int | None], *, call: _Call) -> tuple[Any, Any]:
    if all(dim is None for dim in dims):
        return _primitive.bind(*operands, call=call), [None] * len(call.types)
    operands = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in zip(operands, dims)]
    outer = tuple(dim is not None for dim in dims)
    if not axis.size or axis.explicit_mesh_axis:
        portable = jax.vmap(partial(_portable, call=call), [0 if mapped else None for mapped in outer])
        return portable(*operands), [0] * len(call.types)
    if not any(call.mapped):
        types = tuple(core.unmapped_aval(axis.size, 0, t, None) for t in call.types)
        return _primitive.bind(*operands, call=replace(call, types=types, mapped=outer)), [0] * len(types)
    copies = axis.size, call.types[0].shape[0]

    def merged(x: Array, is_outer: bool, is_inner: bool) -> Array:
        if not (is_outer or is_inner):
            return x
        x = jnp.expand_dims(x, [axis for axis, is_mapped in enumerate((is_outer, is_inner)) if not is_mapped])
        return jnp.broadcast_to(x, (*copies, *x.shape[2:])).reshape(-1, *x.shape[2:])

    types = tuple(t.update(shape=(axis.size * t.shape[0], *t.shape[1:])) for t in call.types)
    both = replace(call, types=types, mapped=tuple(map(max, outer, call.mapped)))
    outputs = _primitive.bind(*map(merged, operands, outer, call.mapped), call=both)
    return [y.reshape(*copies, *y.shape[1:]) for y in outputs], [0] * len(types)


def _drop_unused(used: list[bool], *others: Any) -> tuple[list[bool], Any]:
    equation = others[-1]  # later versions of JAX pass more before it
    if not any(used):
        return [False] * len(equation.invars), None
    call = equation.params["call"]
    positions = tuple(
        part if index not in call.routine.optional or any(used[i] for i in jax.tree.leaves(part)) else None
        for index, part in enumerate(call.output_tree.unflatten(range(len(used))))
    )
    kept, tree = jax.tree.flatten(positions)
    call = replace(call, output_tree=tree, types=tuple(call.types[i] for i in kept))
    outputs = [equation.outvars[i] for i in kept]
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params={"call": call})


@partial(jax.jit, static_argnames="call")
def _compiled(*operands: Array, call: _Call) -> Any:
    return _primitive.bind(*operands, call=call)


def _run(*operands: Array, call: _Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(*operands, call=call)


_primitive = core.Primitive("fnet_native")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(lambda *_, call: list(call.types))
mlir.register_lowering(_primitive, _lower_portable)
mlir.register_lowering(_primitive, _lower_for_cpu, platform="cpu")
batching.fancy_primitive_batchers[_primitive] = _batch
partial_eval.dce_rules[_primitive] = _drop_unused
