"""The matrix product: one register tile, and the packing that feeds it.

The right side is read as panels, `b[panel, k, column]`, each as wide as a tile. An element's terms are always added
in the same order, so its bits do not depend on how rows and columns are shared out.

Where the CPU multiplies bfloat16, it takes two terms at once. Panels then hold `PAIRS`, and the left side is either
that or bfloat16 with a zero after each row of odd length.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from .arrays import Array, Lanes, either, first_lanes, local_matrix, vectors
from .builder import current
from .cpu import Cpu
from .language import (
    Index,
    Value,
    Variable,
    call,
    cases,
    ceil_div,
    emit,
    full,
    lanes,
    loop,
    maximum,
    minimum,
    multiply_add,
    shuffle,
    splat,
    subroutine,
    where,
    while_,
)
from .launch import Machine
from .threads import sharers, tasks

PAIRS = np.dtype(np.uint32)
TILE_ROWS = 6
DEPTH_BLOCK = 512  # this much of a panel is used for all rows while it is in the cache
ROW_BLOCK = 32 * TILE_ROWS  # and this many rows of the left side for all panels


def panel_vectors(cpu: Cpu) -> int:
    """A tile's sums take three quarters of the registers."""
    return cpu.registers * 3 // 4 // TILE_ROWS


def panel_width() -> int:
    return panel_vectors(current().cpu) * lanes()


def factor_dtype(machine: Machine, stored: np.dtype) -> np.dtype:
    """The dtype for the left side of a product of arrays that are `stored` so."""
    return stored if stored == jnp.bfloat16 and machine.cpu.multiplies_bfloat16 else machine.real


def packed(machine: Machine, factor: np.dtype, copies: int, depth: int, columns: int) -> jax.ShapeDtypeStruct:
    """Room for the panels of that many matrices."""
    width, depth = panel_vectors(machine.cpu) * machine.lanes, ceil_div(depth, machine.lanes) * machine.lanes
    depth, dtype = (depth // 2, PAIRS) if factor == jnp.bfloat16 else (depth, factor)
    return jax.ShapeDtypeStruct((copies, ceil_div(columns, width), depth, width), dtype)


def as_panels(b: Array) -> Array:
    """A matrix, read where it lies. Its rows must be padded to whole vectors."""
    return replace(b, strides=(panel_width(), *b.strides))


def _add_product(left: Value, right: Value, total: Value) -> Value:
    if left.type == total.type:
        return multiply_add(left, right, total)
    halves = (emit("<32 x bfloat>", f"bitcast {pairs} to <32 x bfloat>") for pairs in (left, right))
    return call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, *halves)


def _tile(c: Array, a: Array, b: Array, height: int, width: int, depth: Value, adds: Value) -> None:
    sums = [[Variable(full(0)) for _ in range(width)] for _ in range(height)]
    most = panel_vectors(current().cpu)
    panels = [b[panel].pinned() for panel in range(ceil_div(width, most))]
    rows = [a[row] if isinstance(a.strides[0], int) else a[row].pinned() for row in range(height)]
    for k in loop(depth):
        right = [panels[vector // most][k, Lanes(vector % most * lanes())] for vector in range(width)]
        for row, line in zip(rows, sums):
            left = splat(row[k])
            for total, factor in zip(line, right):
                total.value = _add_product(left, factor, total.value)
    for row, line in enumerate(sums):
        target = c[row]
        for vector, total in enumerate(line):
            part = Lanes(vector * lanes())
            target[part] = total.value + where(adds, target[part], 0)


def multiply(
    c: Array, a: Array, b: Array, rows: Index, depth: Value, columns: tuple[Index, Index], adds: Index
) -> None:
    """`c = a · b`, or with `adds`, `c += a · b`, in a range of columns that starts at a whole vector."""
    if a.dtype != b.dtype:
        a = Array(a.address, (a.strides[0] // 2, 1), PAIRS)
    _multiply(c, a, b, rows, ceil_div(depth, 2) if b.dtype == PAIRS else depth, *columns, adds)


@subroutine
def _multiply(c: Array, a: Array, b: Array, rows: Value, depth: Value, start: Value, stop: Value, adds: Value) -> None:
    width, position = panel_width(), Variable(start)
    with while_(lambda: position.value < stop):
        column = position.value
        together = where(rows == 1, 4, 2) * width  # one or two rows need several panels to have enough sums in flight
        is_wide = (rows <= 2) & (column % width == 0) & (stop - column >= together)
        count = where(is_wide, together, minimum(stop - column, width - column % width))
        for k in loop(0, maximum(depth, 1), DEPTH_BLOCK):
            operands = c.shifted(0, column), a.shifted(0, k), b.shifted(column // width, k, column % width)
            terms, goes_on = minimum(depth - k, DEPTH_BLOCK), adds | (k > 0)
            for few in cases(where(is_wide, rows, 0), range(1, 3)):
                _tile(*operands, few, 4 // few * width // lanes(), terms, goes_on)
            _tiles(*operands, where(is_wide, 0, rows), count, terms, goes_on)
        position.value += count


def _tiles(c: Array, a: Array, b: Array, rows: Value, columns: Value, depth: Value, adds: Value) -> None:
    """All rows of one panel. If its last vector is ragged, each tile goes by way of the stack."""
    most = panel_vectors(current().cpu)
    edge, is_ragged, row = local_matrix(TILE_ROWS, most), columns % lanes() != 0, Variable(0)
    with while_(lambda: row.value < rows):
        left, corner = rows - row.value, c.shifted(row.value)
        height = where(left > TILE_ROWS, minimum((left + 1) // 2, TILE_ROWS), left)  # 8 rows are 4 and 4
        operands = either(is_ragged, edge, corner), a.shifted(row.value), b
        for shape in cases((height - 1) * most + ceil_div(columns, lanes()) - 1, range(TILE_ROWS * most)):
            _tile(*operands, shape // most + 1, shape % most + 1, depth, adds & ~is_ragged)
        for line in loop(where(is_ragged, height, 0)):
            for part in vectors(0, columns):
                corner[line, part] = edge[line, part] + where(adds, corner[line, part], 0)
        row.value += height


def multiply_together(c: Array, a: Array, b: Array, rows: Value, depth: Value, columns: Value, adds: Index) -> None:
    """`multiply`, as enough tasks for the threads to end together."""
    panels, tiles = ceil_div(columns, panel_width()), ceil_div(rows, TILE_ROWS)
    blocks = maximum(ceil_div(rows, ROW_BLOCK), minimum(ceil_div(8 * (sharers() - 1), panels), tiles))
    for task in tasks(blocks * panels):
        top, bottom = (minimum(k * tiles // blocks * TILE_ROWS, rows) for k in (task // panels, task // panels + 1))
        start = task % panels * panel_width()
        multiply(
            c.shifted(top),
            a.shifted(top),
            b,
            bottom - top,
            depth,
            (start, minimum(start + panel_width(), columns)),
            adds,
        )


def _put(panel: Array, k: Value, column: Index, terms: list[Value]) -> None:
    """The vectors of consecutive rows from `k`: an even number of them, from an even row, if the panel has pairs."""
    if panel.dtype == PAIRS:
        bits = [term.cast("bitcast", "i32") for term in terms]
        k, terms = k // 2, [first >> 16 | second for first, second in zip(bits[::2], bits[1::2])]
    for offset, term in enumerate(terms):
        panel[k + offset, Lanes(column)] = term


def pack_vector(panels: Array, column: Index, start: Index, stop: Value, source: Array, part: Lanes) -> None:
    """Fills those rows of the vector at `column` with that `part` of the rows of `source`. `start` is even."""
    panel, is_paired = panels[column // panel_width()], panels.dtype == PAIRS
    for k in loop(start, stop, 1 + is_paired):
        second = [where(k + 1 < stop, source[minimum(k + 1, stop - 1), part], 0)] if is_paired else []
        _put(panel, k, column % panel_width(), [source[k, part], *second])


def _transposed(square: list[Value]) -> list[Value]:
    """Each round interleaves the first half of the rows with the second."""
    half = lanes() // 2
    picks = [[start + lane // 2 + lane % 2 * lanes() for lane in range(lanes())] for start in (0, half)]
    for _ in range(half.bit_length()):
        square = [shuffle(a, b, pick) for a, b in zip(square[:half], square[half:]) for pick in picks]
    return square


@subroutine
def pack_transposed(panel: Array, source: Array, depth: Value, columns: Value) -> None:
    """One panel of `source.T`, which has `columns` left. Its last vector is filled up with the last column."""
    for column in loop(0, minimum(columns, panel_width()), lanes()):
        for k in loop(0, depth, lanes()):
            part = first_lanes(k, depth - k)
            square = [source[minimum(column + lane, columns - 1), part] for lane in range(lanes())]
            _put(panel, k, column, _transposed(square))
