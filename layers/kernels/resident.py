"""A Mosaic GPU kernel for Hopper that runs a whole recurrence in one launch, with its matrices in shared memory.

A block owns `ROWS` rows of the batch, and each of its warpgroups owns `UNITS` hidden units. Values are held
transposed, as (UNITS, ROWS) tiles: the tensor cores need 64 rows on the left of a product, which the weights have
and a small batch has not. The kernel knows nothing of cells; `fused.py` gives it the step.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from .._cells import Blocks

ROWS, UNITS = 16, 64
SHARED_BYTES = 220 * 1024  # of a block's 227 KiB; the rest is for barriers and alignment

Step = Callable[[Callable[[Blocks], Blocks], Blocks, Any, Any, Any], tuple[Blocks, Any]]
"""`(multiply, state, constants, inputs, masks) -> state, outputs`, on tiles."""


def fits(hidden: int, gates: int, dtype: Any) -> bool:
    """Whether a block holds the matrix, and two copies of the widest operand."""
    hidden = pl.cdiv(hidden, UNITS) * UNITS
    return gates * hidden * (hidden + 2 * ROWS) * jnp.dtype(dtype).itemsize <= SHARED_BYTES


def _pieces(x: Array, dtype: Any, rounded: Callable[[Array], Array] = lambda x: x) -> list[Array]:
    """`x` as a sum of 16-bit floats. Two of them give a float32 16 bits, where TF32 would keep 11."""
    if dtype != jnp.float32:
        return [x.astype(dtype)]
    high = rounded(x.astype(jnp.bfloat16))
    return [high, (x - high.astype(dtype)).astype(jnp.bfloat16)]


def _shared(shape: tuple[int, ...], dtype: Any) -> Any:
    """Both sides of a product need the same swizzle, which the narrower side's `ROWS` decide."""
    return plgpu.SMEM(shape, dtype, transforms=(plgpu.TilingTransform((8, ROWS)), plgpu.SwizzleTransform(2 * ROWS)))


def sweep(
    step: Step, matrices: Array, state: Blocks, constants: Any, inputs: Any, masks: Any, outputs: Any, reverse: bool
) -> tuple[Blocks, Any]:
    """Runs `step` over time. `multiply(blocks)` gives each of `matrices` times the blocks, stacked along its columns.

    Args:
        matrices: (products, H, K). H and K are multiples of `UNITS`.
        state: float32 arrays of (blocks, H, ROWS).
        constants: a pytree of float32 (H, ROWS).
        inputs: a pytree of float32 (T, blocks, H, ROWS).
        masks: a pytree of int32 (T, blocks, ROWS). The step gets them as boolean tiles.
        outputs: the shapes of what the step gives, like `inputs`.
    """
    (products, hidden, depth), dtype = matrices.shape, matrices.dtype
    (length, blocks, *_), groups = jax.tree.leaves(inputs)[0].shape, hidden // UNITS
    # Without the barrier, XLA may skip the rounding, and the second piece would be zero.
    pieces = jnp.stack(_pieces(matrices, dtype, lax.optimization_barrier))
    count = len(pieces)
    by_group = pieces.reshape(count * products, groups, UNITS, depth).swapaxes(0, 1).reshape(groups, -1, depth)
    operands, operand_tree = jax.tree.flatten((by_group, state, constants, inputs, masks))
    results, result_tree = jax.tree.flatten((state, outputs))

    def body(*refs: Any) -> None:
        *refs, weights, exchange, loaded, exchanged = refs  # type: ignore[assignment]
        source, first, constants, inputs, masks = jax.tree.unflatten(operand_tree, refs[: len(operands)])
        last, outputs = jax.tree.unflatten(result_tree, refs[len(operands) :])
        block, group = lax.axis_index("block"), lax.axis_index("group")
        units = pl.ds(group * UNITS, UNITS)

        def load(tree: Any, *index: Any, layout: Any = plgpu.Layout.WGMMA) -> Any:
            # Under shard_map, JAX 0.11 gives a loaded value another type than a computed one; hence the product.
            return jax.tree.map(lambda ref: 1 * plgpu.load(ref.at[index], layout=layout, optimized=False), tree)  # type: ignore[call-arg]

        def store(tree: Any, values: Any, *index: Any) -> None:
            for ref, value in zip(jax.tree.leaves(tree), jax.tree.leaves(values), strict=True):
                ref[index] = value

        def time(index: Any) -> Any:
            return length - 1 - index if reverse else index

        def fetch(index: Any) -> Any:
            t = time(jnp.minimum(index, length - 1))
            return load(inputs, t, block, units), load(masks, t, block, layout=plgpu.Layout.WGMMA.reduce(0))

        def multiply(slot: Any, values: Blocks) -> Blocks:
            # Steps alternate between two slots, so one barrier a step keeps writers and readers apart.
            for index, value in enumerate(values):
                for piece, part in enumerate(_pieces(value, dtype)):
                    exchange[slot, piece, pl.ds(index * hidden + group * UNITS, UNITS)] = part
            plgpu.commit_smem()
            plgpu.barrier_arrive(exchanged)
            plgpu.barrier_wait(exchanged)

            def accumulate(*sums: Any) -> Blocks:
                for product, total in enumerate(sums):
                    for left in range(count):
                        rows = weights.at[group, pl.ds((left * products + product) * UNITS, UNITS)]
                        for right in range(count - left):  # the product of two second pieces is negligible
                            plgpu.wgmma(total, rows, exchange.at[slot, right])
                return tuple(total[...] for total in sums)

            return pl.run_scoped(accumulate, *[plgpu.ACC((UNITS, ROWS), jnp.float32)] * products)

        def advance(index: Any, carried: Any) -> Any:
            state, (values, flags) = carried
            ahead = fetch(index + 1)  # asked for now, so that it arrives during this step
            flags = jax.tree.map(lambda flag: lax.broadcast_in_dim(flag, (UNITS, ROWS), (1,)) != 0, flags)
            state, written = step(lambda values: multiply(lax.rem(index, 2), values), state, fixed, values, flags)
            store(outputs, written, time(index), block, units)
            return state, ahead

        plgpu.copy_gmem_to_smem(source.at[group], weights.at[group], loaded.at[group])
        fixed, start = load(constants, units), (load(first, block, units), fetch(0))
        plgpu.barrier_wait(loaded.at[group])
        store(last, lax.fori_loop(0, length, advance, start)[0], block, units)

    kernel = plgpu.kernel(
        body,
        out_type=[jax.ShapeDtypeStruct(result.shape, jnp.float32) for result in results],
        scratch_types=[
            _shared(by_group.shape, pieces.dtype),
            _shared((2, count, depth, ROWS), pieces.dtype),
            plgpu.Barrier(num_barriers=groups),
            plgpu.Barrier(num_arrivals=groups),
        ],
        grid=(blocks,),
        grid_names=("block",),
        num_threads=groups,
        thread_name="group",
    )
    return jax.tree.unflatten(result_tree, kernel(*operands))
