"""The backward pass of any elementwise cell."""

from dataclasses import replace
from typing import Any, NamedTuple

import jax

from ..._cells import Options
from ..cells import Cell
from ..native.arrays import Array, Lanes, copy, either, local_matrix, vectors
from ..native.builder import current
from ..native.elementary import OPERATIONS
from ..native.language import Value, Variable, as_value, ceil_div, full, lanes, loop, maximum, minimum, when, where
from ..native.launch import Machine, Plan
from ..native.product import (
    PAIRS,
    as_panels,
    factor_dtype,
    multiply,
    multiply_together,
    pack_transposed,
    pack_vector,
    packed,
    panel_vectors,
    panel_width,
)
from ..native.threads import tasks
from ..scan import Gradients
from .schedule import Group, Place, Sizes, alone_if_narrow, each_part, of, schedule

SUMMED_ROWS = 16  # of a weight's gradient, in one task
PAIRED_SLOTS = 8


class Workspace(NamedTuple):
    """The first five have a row for each slot.

    `pairs` has room for the first four again, with their slots in pairs, where products need that.
    """

    x: Any
    h: Any
    d_from_x: Any
    d_from_h: Any
    dx: Any
    d_state: Any
    pairs: Any


def plan(options: Options, machine: Machine, inputs: Any, outputs: Any) -> Plan:
    (steps, weights, *_), cell, wanted = inputs, options.cell, Gradients(*outputs)
    times = schedule(options, machine, steps, wanted.state[0].shape[0])
    sizes, scratch, width = times.sizes, times.scratch, weights.b.shape[-1]
    factor = factor_dtype(machine, steps.x.dtype)
    widths = sizes.features, sizes.hidden, width, None if cell.adds_products else width
    x, h, d_from_x, d_from_h = (size and scratch(times.slots, size, dtype=factor) for size in widths)
    dx, d_state = wanted.x and scratch(times.slots, sizes.features), scratch(cell.states, times.rows, sizes.hidden)
    pairs = [size and scratch(ceil_div(times.slots, 2), size, dtype=PAIRS) for size in widths]
    space = Workspace(x, h, d_from_x, d_from_h, dx, d_state, None if factor == machine.real else pairs)

    def for_other_parts(total: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((sizes.copies, sizes.parts - 1, *total.shape[1:]), total.dtype)

    wx, wh = (packed(machine, factor, w.shape[0], width, w.shape[1]) for w in weights[:2])
    matrices = wanted.x and wx, wh
    numbers = sizes, [w.shape[0] for w in weights[:2]]
    return Plan(cell, times.threads, numbers, (space, matrices, jax.tree.map(for_other_parts, wanted.weights)))


def body(cell: Cell, numbers: Any, inputs: Any, outputs: Any, scratch: Any) -> None:
    (sizes, matrix_copies), (spaces, transposed, other_sums), wanted = numbers, scratch, Gradients(*outputs)
    width = cell.gates * sizes.hidden
    for target, source, columns, count in zip(transposed, inputs[1], (sizes.features, sizes.hidden), matrix_copies):
        if target is not None:
            panels = ceil_div(columns, panel_width())
            for task in tasks(count * panels):
                index, first = task // panels, task % panels * panel_width()
                pack_transposed(target[index, task % panels], source[index].shifted(first), width, columns - first)
    for index, part, space in each_part(sizes):
        (steps, _, ranking, *saved), results, matrices = of((inputs, wanted, transposed), index)
        sums = either(part == 0, results.weights, of(of(other_sums, index), part - 1))
        has_sums = Variable(False)
        for group in loop(part, sizes.groups, sizes.parts):
            sweep = _Sweep(cell, sizes, Group(sizes, steps, ranking, group), steps, matrices, of(spaces, space), *saved)
            sweep.run(results._replace(weights=sums), has_sums)
    if wanted.weights is not None:
        with when(sizes.parts > 1):
            _add_parts(sizes, width, wanted.weights, other_sums)


def _as_matrix(row: Array, rank: int) -> Array:
    """With an axis of size 1 before the last, if it has fewer than `rank`."""
    return row if len(row.strides) == rank else Array(row.address, (*row.strides[:-1], 0, 1), row.dtype)


def _add_parts(sizes: Sizes, width: Value, totals: Any, others: Any) -> None:
    for total, other, rows in zip(totals, others, (sizes.features, sizes.hidden, 1, 1)):
        if total is not None:
            blocks = ceil_div(rows, SUMMED_ROWS)
            for task in tasks(sizes.copies * blocks):
                first, target = task % blocks * SUMMED_ROWS, _as_matrix(total, 3)[task // blocks]
                for part in loop(sizes.parts - 1):
                    source = _as_matrix(other, 4)[task // blocks, part]
                    for row in loop(first, minimum(first + SUMMED_ROWS, rows)):
                        for columns in vectors(0, width):
                            target[row, columns] += source[row, columns]


class _Sweep(NamedTuple):
    """One group, back through all its steps."""

    cell: Cell
    sizes: Sizes
    group: Group
    steps: Any
    packed: Any
    space: Workspace
    y: Array
    history: Any
    dy: Array
    d_last: Any

    @property
    def _d_from_h(self) -> Array:
        return self.space.d_from_h or self.space.d_from_x

    def run(self, results: Any, has_sums: Variable) -> None:
        sizes, group, space = self.sizes, self.group, self.space
        for r in tasks(group.size):
            self._begin(r, results)
        chunks = maximum(ceil_div(group.longest, sizes.chunk_steps), 1)  # an empty one still clears the sums
        for back in loop(chunks):
            start, stop = group.chunk(chunks - 1 - back)
            for slot, step, place in group.each_slot(start, stop):
                self._gather(slot, step, place, results.weights is not None)
            for _ in alone_if_narrow(sizes):
                for offset in loop(stop - start + 1):
                    self._step(start, stop, stop - offset, results.from_static)
            slots, width = group.slots(start, stop), self.cell.gates * sizes.hidden
            if results.weights is not None:
                self._add_to_weights(results.weights, slots, width, has_sums.value)
                has_sums.value = True
            if results.x is not None:
                multiply_together(space.dx, space.d_from_x, self.packed[0], slots, width, sizes.features, False)
                for slot, _, (_, n, t) in group.each_slot(start, stop):
                    copy(results.x[n, t], space.dx[slot], sizes.features)
        for r in tasks(group.size):
            for index, part in enumerate(results.state):
                copy(part[group.row(r)], space.d_state[index, r], sizes.hidden, group.goes_on(r, 0))

    def _begin(self, r: Value, results: Any) -> None:
        sizes, n = self.sizes, self.group.row(r)
        for index, part in enumerate(self.d_last):
            copy(self.space.d_state[index, r], part[n], sizes.hidden)
        if results.from_static is not None:
            copy(results.from_static[n], None, self.cell.gates * sizes.hidden)
        if results.x is not None and self.steps.real is not None:
            for t in loop(self.group.length(r), sizes.length):
                copy(results.x[n, t], None, sizes.features)

    def _gather(self, slot: Value, step: Value, place: Place, needs_x: bool) -> None:
        """The step's input, and the h that entered it, which is read back from the output."""
        (r, n, t), hidden, h = place, self.sizes.hidden, self.space.h[slot]
        if needs_x:
            copy(self.space.x[slot], self.steps.x[n, t], self.sizes.features)
        if self.space.pairs is not None:  # a row of odd length needs a zero after it
            for row in filter(None, (self.space.d_from_x, self.space.d_from_h)):
                row[slot, Lanes((self.cell.gates * hidden - 1) // lanes() * lanes())] = full(0)
        goes_on = self.group.goes_on(r, step)
        with when(step == 0):
            copy(h, self.steps.state[0][n], hidden, goes_on)
        with when(step > 0):
            copy(h, self.y[n, self.group.place(r, step - 1).t], hidden, goes_on)

    def _step(self, start: Value, stop: Value, after: Value, d_static: Array | None) -> None:
        """Takes the gradient of the step `after` through wh, then through the cell of the step before it.

        That order needs only one meeting of the threads a step. Each half is skipped at one end of the chunk.
        """
        group, step, width = self.group, after - 1, self.cell.gates * self.sizes.hidden
        finished = where(after < stop, group.running(after), 0)
        rows = where(after > start, group.running(step), 0)
        slot, later_slot = group.slots(start, step), group.slots(start, after)
        for top, bottom, first, last in group.each_block(after, maximum(rows, finished), panel_vectors(current().cpu)):
            dh, d_from_h = self.space.d_state[0].shifted(top), self._d_from_h.shifted(later_slot + top)
            multiply(dh, d_from_h, self.packed[1], minimum(bottom, finished) - top, width, (first, last), True)
            for r in loop(top, minimum(bottom, rows)):
                place, goes_on = group.place(r, step), group.goes_on(r, after)
                for units in vectors(first, last):
                    self._retreat(place, slot + r, units, goes_on, d_static)

    def _retreat(self, place: Place, slot: Value, units: Lanes, goes_on: Value, d_static: Array | None) -> None:
        (r, n, t), space, whole = place, self.space, units.whole
        kept, rest = ([array[t, n, units] for array in part] for part in self.history)
        d_next = [where(goes_on, space.d_state[index, r, whole], 0) for index in range(self.cell.states)]
        d_next[0] += self.dy[n, t, units]
        d_from_x, d_from_h, d_state = self.cell.retreat(OPERATIONS, kept, [space.h[slot, whole], *rest], d_next)
        for index, part in enumerate(d_state):
            space.d_state[index, r, whole] = part
        for gate in range(self.cell.gates):
            columns = units.shifted(gate * self.sizes.hidden)
            space.d_from_x[slot, columns] = d_from_x[gate]
            if space.d_from_h is not None:
                space.d_from_h[slot, columns] = d_from_h[gate]
            if d_static is not None:
                d_static[n, columns] += d_from_x[gate]

    def _add_to_weights(self, sums: Any, slots: Value, width: Value, adds: Value) -> None:
        space, sizes, one = self.space, self.sizes, local_matrix(1, 1)
        x, h, d_from_x, d_from_h = space.pairs or space[:4]
        for target, source, columns in zip(space.pairs or (), space, (sizes.features, sizes.hidden, width, width)):
            for task in tasks(ceil_div(slots, PAIRED_SLOTS)) if target else ():
                start, stop = task * PAIRED_SLOTS, minimum((task + 1) * PAIRED_SLOTS, slots)
                for part in vectors(0, columns):
                    pack_vector(as_panels(target), part.start, start, stop, source, part)
        ones = Array(one.address, (1, 0), x.dtype)
        replace(one, strides=(1,), dtype=space.x.dtype)[Lanes(0)] = full(1)
        lefts = (x.T, sizes.features), (h.T, sizes.hidden), (ones, as_value(1)), (ones, as_value(1))
        for total, (left, rows), right in zip(sums, lefts, (d_from_x, d_from_h or d_from_x) * 2):
            if total is not None:
                multiply_together(_as_matrix(total, 2), left, as_panels(right), rows, slots, width, adds)
