"""The matrix product: one register tile, and the packing that feeds it.

The right side is read as panels, `b[panel, k, column]`, each as wide as a tile. An element's terms are always added
in the same order, so its bits do not depend on how rows and columns are shared out.
"""

from dataclasses import replace

import numpy as np

from .arrays import Array, Lanes, either, first_lanes, local_matrix, vectors
from .builder import current
from .cpu import Cpu
from .language import Index, Value, Variable, cases, ceil_div, full, lanes, loop, maximum, minimum, multiply_add
from .language import shuffle, splat, subroutine, when, where, while_
from .threads import tasks

TILE_ROWS = 6
DEPTH_BLOCK = 256  # this much of a panel is used for all rows while it is in the cache
ROW_BLOCK = 32 * TILE_ROWS  # and this many rows of the left side for all panels


def panel_vectors(cpu: Cpu) -> int:
    """A tile's sums take three quarters of the registers."""
    return cpu.registers * 3 // 4 // TILE_ROWS


def panel_width() -> int:
    return panel_vectors(current().cpu) * lanes()


def packed_shape(cpu: Cpu, real: np.dtype, depth: int, columns: int) -> tuple[int, int, int]:
    count = cpu.vector_bytes // real.itemsize
    width = panel_vectors(cpu) * count
    return ceil_div(columns, width), ceil_div(depth, count) * count, width


def as_panels(b: Array) -> Array:
    """A matrix, read where it lies. Its rows must be padded to whole vectors."""
    return replace(b, strides=(panel_width(), *b.strides))


def _tile(c: Array, a: Array, b: Array, height: int, width: int, depth: Value, adds: Value) -> None:
    sums = [[Variable(full(0)) for _ in range(width)] for _ in range(height)]
    for k in loop(depth):
        right = [b[k, Lanes(vector * lanes())] for vector in range(width)]
        for row, line in enumerate(sums):
            left = splat(a[row, k])
            for total, factor in zip(line, right):
                total.value = multiply_add(left, factor, total.value)
    for row, line in enumerate(sums):
        target = c[row]
        for vector, total in enumerate(line):
            part = Lanes(vector * lanes())
            target[part] = total.value + where(adds, target[part], 0)


@subroutine
def multiply(c: Array, a: Array, b: Array, rows: Value, depth: Value, columns: Value, adds: Value) -> None:
    """`c = a · b`, or with `adds`, `c += a · b`."""
    most = panel_vectors(current().cpu)
    edge = local_matrix(TILE_ROWS, most)
    for panel in loop(ceil_div(columns, panel_width())):
        count = minimum(columns - panel * panel_width(), panel_width())
        is_ragged = count % lanes() != 0
        for k in loop(0, maximum(depth, 1), DEPTH_BLOCK):
            row, goes_on, terms = Variable(0), adds | (k > 0), minimum(depth - k, DEPTH_BLOCK)
            with while_(lambda: row.value < rows):  # noqa: B023
                left = rows - row.value
                height = where(left > TILE_ROWS, minimum((left + 1) // 2, TILE_ROWS), left)  # 8 rows are 4 and 4
                corner = c.shifted(row.value, panel * panel_width())
                operands = either(is_ragged, edge, corner), a.shifted(row.value, k), b[panel].shifted(k)
                for shape in cases((height - 1) * most + ceil_div(count, lanes()) - 1, range(TILE_ROWS * most)):
                    _tile(*operands, shape // most + 1, shape % most + 1, terms, goes_on & ~is_ragged)
                for line in loop(where(is_ragged, height, 0)):
                    for part in vectors(0, count):
                        corner[line, part] = edge[line, part] + where(goes_on, corner[line, part], 0)
                row.value += height


def multiply_together(c: Array, a: Array, b: Array, rows: Value, depth: Value, columns: Value, adds: Index) -> None:
    """`multiply`, as tasks."""
    panels = ceil_div(columns, panel_width())
    for task in tasks(ceil_div(rows, ROW_BLOCK) * panels):
        row, panel = task // panels * ROW_BLOCK, task % panels
        column = panel * panel_width()
        height, width = minimum(rows - row, ROW_BLOCK), minimum(columns - column, panel_width())
        multiply(c.shifted(row, column), a.shifted(row), b.shifted(panel), height, depth, width, adds)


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
            for offset, vector in enumerate(_transposed(square)):
                panel[k + offset, Lanes(column)] = vector
