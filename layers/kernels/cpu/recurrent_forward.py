"""The forward pass of any elementwise cell."""

import math
from typing import Any, NamedTuple

from ..._cells import Options
from ..cells import Cell
from ..native.arrays import Array, Lanes, copy, first_lanes, vectors
from ..native.builder import current
from ..native.elementary import OPERATIONS
from ..native.language import Value, ceil_div, lanes, loop, minimum, multiply_add, splat, where
from ..native.launch import Machine, Plan
from ..native.product import factor_dtype, multiply, multiply_together, pack_vector, packed, panel_vectors
from ..native.threads import tasks
from .schedule import Group, Place, Sizes, alone_if_narrow, each_part, of, schedule

# Packing the weights does not pay for one step of this many rows, nor for this many steps in all:
UNPACKED_ROWS, UNPACKED_STEPS = 16, 4
PACKED_ROWS = 8  # of the weights, in one task


class Workspace(NamedTuple):
    """Products hold a vector of each gate in turn, so that a range of units is a range of columns.

    `h` is the left side of a step's product. It has two sides, since a step writes it while others still read it.
    """

    x: Any
    from_x: Any
    from_h: Any
    h: Any
    state: Any


def plan(options: Options, machine: Machine, inputs: Any, outputs: Any) -> Plan:
    (steps, weights, _), cell = inputs, options.cell
    times = schedule(options, machine, steps, outputs[0].shape[0])
    sizes, scratch = times.sizes, times.scratch
    columns = cell.gates * ceil_div(sizes.hidden, machine.lanes) * machine.lanes
    is_packed = sizes.batch * sizes.length > (UNPACKED_ROWS if sizes.length == 1 else UNPACKED_STEPS)
    factor = factor_dtype(machine, steps.x.dtype) if is_packed else machine.real
    space = Workspace(
        x=scratch(times.slots, sizes.features, dtype=factor),
        from_x=scratch(times.slots, columns),
        from_h=scratch(times.rows, columns),
        h=scratch(2, times.rows, sizes.hidden, dtype=factor),
        state=scratch(cell.states, times.rows, sizes.hidden),
    )
    panels = [packed(machine, factor, w.shape[0], w.shape[1], columns) for w in weights[:2]] if is_packed else None
    return Plan(cell, times.threads, (sizes, [w.shape[0] for w in weights[:2]]), (space, panels))


def body(cell: Cell, numbers: Any, inputs: Any, outputs: Any, scratch: Any) -> None:
    (sizes, matrix_copies), (spaces, panels) = numbers, scratch
    for target, source, depth, count in zip(panels or (), inputs[1], (sizes.features, sizes.hidden), matrix_copies):
        _pack(cell, target, source, count, depth, sizes.hidden)
    for index, part, space in each_part(sizes):
        (steps, weights, ranking), results, matrices = of((inputs, outputs, panels), index)
        for group in loop(part, sizes.groups, sizes.parts):
            sweep = _Sweep(
                cell, sizes, Group(sizes, steps, ranking, group), steps, weights, matrices, of(spaces, space)
            )
            sweep.run(*results)


def _pack(cell: Cell, panels: Array, matrices: Array, count: Value, depth: Value, hidden: Value) -> None:
    blocks = ceil_div(depth, PACKED_ROWS)
    for task in tasks(count * blocks):
        target, source, start = panels[task // blocks], matrices[task // blocks], task % blocks * PACKED_ROWS
        for gate in loop(cell.gates):
            for unit in loop(0, hidden, lanes()):
                part, column = first_lanes(gate * hidden + unit, hidden - unit), unit * cell.gates + gate * lanes()
                pack_vector(target, column, start, minimum(start + PACKED_ROWS, depth), source, part)


class _Sweep(NamedTuple):
    """One group, through all its steps."""

    cell: Cell
    sizes: Sizes
    group: Group
    steps: Any
    weights: Any
    packed: Any
    space: Workspace

    def run(self, y: Array, last: Any, history: Any) -> None:
        sizes, group, space = self.sizes, self.group, self.space
        for r in tasks(group.size):
            self._begin(r, y, history)
        for chunk in loop(ceil_div(group.longest, sizes.chunk_steps)):
            start, stop = group.chunk(chunk)
            for slot, _, (_, n, t) in group.each_slot(start, stop):
                copy(space.x[slot], self.steps.x[n, t], sizes.features, pads=True)
            if self.packed:
                columns = self.cell.gates * ceil_div(sizes.hidden, lanes()) * lanes()
                slots = group.slots(start, stop)
                multiply_together(space.from_x, space.x, self.packed[0], slots, sizes.features, columns, False)
            for _ in alone_if_narrow(sizes):
                for step in loop(start, stop):
                    self._step(step, group.slots(start, step), y, history)
        for r in tasks(group.size):
            for index, part in enumerate(last):
                copy(part[group.row(r)], space.state[index, r], sizes.hidden)

    def _begin(self, r: Value, y: Array, history: Any) -> None:
        """Loads the row's first state, and clears its padding."""
        n, goes_on = self.group.row(r), self.group.goes_on(r, 0)
        for units in vectors(0, self.sizes.hidden):
            self._set_state(r, 0, units, [where(goes_on, part[n, units], 0) for part in self.steps.state])
        if self.steps.real is not None:
            for t in loop(self.group.length(r), self.sizes.length):
                for row in y[n, t], *(array[t, n] for part in history or () for array in part):
                    copy(row, None, self.sizes.hidden)

    def _set_state(self, r: Value, side: Any, units: Lanes, state: list[Value]) -> None:
        for index, part in enumerate(state):
            self.space.state[index, r, units.whole] = part
        h = state[0] if units.mask is None else where(units.mask, state[0], 0)
        self.space.h[side, r, units.whole] = self.steps.x.rounded(h)

    def _step(self, step: Value, slot: Value, y: Array, history: Any) -> None:
        gates, space, most = self.cell.gates, self.space, panel_vectors(current().cpu)
        # Unpacked weights stream best in long runs, so each thread then gets one block.
        blocks = self.group.each_block(
            step, self.group.running(step), most // math.gcd(gates, most), 8 if self.packed else 1
        )
        for top, bottom, first, last in blocks:
            h, from_h = space.h[step % 2].shifted(top), space.from_h.shifted(top)
            if self.packed:
                columns = first * gates, ceil_div(last, lanes()) * lanes() * gates
                multiply(from_h, h, self.packed[1], bottom - top, self.sizes.hidden, columns, False)
            else:
                x, from_x = space.x.shifted(slot + top), space.from_x.shifted(slot + top)
                self._multiply_unpacked(from_x, x, self.weights.wx, bottom - top, self.sizes.features, first, last)
                self._multiply_unpacked(from_h, h, self.weights.wh, bottom - top, self.sizes.hidden, first, last)
            for r in loop(top, bottom):
                place, goes_on = self.group.place(r, step), self.group.goes_on(r, step + 1)
                for units in vectors(first, last):
                    state = self._advance(place, slot + r, units, y, history)
                    self._set_state(r, (step + 1) % 2, units, [where(goes_on, part, 0) for part in state])

    def _advance(self, place: Place, slot: Value, units: Lanes, y: Array, history: Any) -> Any:
        (r, n, t), cell, space, from_x, from_h = place, self.cell, self.space, [], []
        for gate in range(cell.gates):
            column, natural = Lanes(units.start * cell.gates + gate * lanes()), units.shifted(gate * self.sizes.hidden)
            from_x.append(space.from_x[slot, column] + self.weights.b[natural])
            from_h.append(space.from_h[r, column])
            if self.steps.from_static is not None:
                from_x[-1] += self.steps.from_static[n, natural]
            if self.weights.bh is not None:
                from_h[-1] += self.weights.bh[natural]
        state = [space.state[index, r, units.whole] for index in range(cell.states)]
        following, kept = cell.advance(OPERATIONS, from_x, from_h, state)
        y[n, t, units] = following[0]
        if history is not None:
            for array, value in zip((*history.kept, *history.rest), (*kept, *state[1:])):
                array[t, n, units] = value
        return following

    def _multiply_unpacked(
        self, c: Array, a: Array, w: Array, rows: Value, depth: Value, first: Value, last: Value
    ) -> None:
        """Reads `w` once, in the order in which it lies."""
        gates, most = self.cell.gates, current().cpu.registers // 2
        whole = depth - depth % most
        for unroll, start, stop in (most, 0, whole), (1, whole, depth):
            for k in loop(start, stop, unroll):
                for gate in loop(gates):
                    source = w.shifted(k, gate * self.sizes.hidden)
                    for units in vectors(first, last):
                        column = Lanes(units.start * gates + gate * lanes())
                        factors = [source[offset, units] for offset in range(unroll)]
                        for r in loop(rows):
                            total = where(k > 0, c[r, column], 0)
                            for offset, factor in enumerate(factors):
                                total = multiply_add(splat(a[r, k + offset]), factor, total)
                            c[r, column] = total
