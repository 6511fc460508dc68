"""How the rows, steps and units of a recurrence are divided, for the caches and among threads.

Rows go through time in groups, and time is cut into chunks. A chunk's real steps are gathered into slots, so that the
input's product and the weights' gradients are large products with no padding in them.

A small layer gives each thread its own groups, so that threads never meet. A large one has all threads share the units
of each step, so that each reads only its part of the weights.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._cells import Options, Steps
from ..native.arrays import pitch
from ..native.language import Value, Variable, ceil_div, lanes, loop, maximum, minimum, when, where
from ..native.launch import Machine
from ..native.product import TILE_ROWS
from ..native.threads import tasks, workspace

CACHED_BYTES = 2**19  # weights that stay in a core's own cache, beside a chunk's slots
GROUP_ROWS = 8  # enough to keep a tile busy
MOST_PARTS = 64
# In multiply-adds of whole vectors, which take about a cycle each:
THREAD_WORK = 30_000  # repays waking a thread
STEP_WORK = 2_000  # repays the threads' meeting after a step


class Ranking(NamedTuple):
    """The rows by falling length, so that those still running at any step come first."""

    rows: Any
    lengths: Any


class Sizes(NamedTuple):
    """All are run-time values. Those down to `chunk_steps` follow from shapes alone, as they order the sums.

    Attributes:
        parts: sets of groups. Each sums its own gradients of the weights.
        splits_parts: whether each part is a task. Otherwise threads share the loops within it.
        step_threads: how many share the units of a step.
    """

    batch: Any
    length: Any
    features: Any
    hidden: Any
    reverse: Any
    copies: Any
    groups: Any
    parts: Any
    chunk_steps: Any
    splits_parts: Any
    step_threads: Any


class Schedule(NamedTuple):
    sizes: Sizes
    threads: int
    machine: Machine

    @property
    def rows(self) -> int:
        return ceil_div(self.sizes.batch, self.sizes.groups)

    @property
    def slots(self) -> int:
        return self.rows * self.sizes.chunk_steps

    @property
    def workspaces(self) -> int:
        return self.threads if self.sizes.splits_parts else 1

    def scratch(self, *shape: int, dtype: np.dtype | None = None) -> jax.ShapeDtypeStruct:
        """An array for each workspace, with padded rows."""
        dtype = self.machine.real if dtype is None else dtype
        return jax.ShapeDtypeStruct((self.workspaces, *shape[:-1], pitch(shape[-1], dtype)), dtype)


def schedule(options: Options, machine: Machine, steps: Steps, copies: int) -> Schedule:
    (batch, length, features), hidden = steps.x.shape[1:], steps.state[0].shape[-1]
    width = options.cell.gates * hidden
    weight_bytes = (features + hidden) * width * machine.real.itemsize
    if is_small := weight_bytes <= CACHED_BYTES:
        # A power of two divides among most numbers of cores. Each part's sums take the memory of some 4 · H steps.
        wanted = max(min(batch // GROUP_ROWS, batch * length // (8 * (features + hidden)), MOST_PARTS), min(batch, 2))
        parts = 2 ** int(math.log2(wanted))
    else:
        parts = 1
    most_rows, most_slots = (8 * TILE_ROWS, 128) if is_small else (256, 256)
    groups = parts * ceil_div(batch, parts * most_rows)
    rows = ceil_div(batch, groups)
    chunk_steps = ceil_div(length, ceil_div(length, max(most_slots // rows, 1)))

    # One row takes as long as two, since it waits for the weights.
    work = copies * max(batch, 2) * length * (features + hidden) * width // machine.lanes
    threads = max(min(machine.cores, work // THREAD_WORK), 1)
    step_threads = max(min(threads, max(rows, 2) * hidden * width // machine.lanes // STEP_WORK), 1)
    whole_tasks = copies * parts
    splits_parts = whole_tasks > 1 and whole_tasks >= step_threads and (is_small or whole_tasks % threads == 0)
    if splits_parts:
        threads, step_threads = min(threads, whole_tasks), 1
    elif is_small and step_threads == 1:
        threads = 1  # the others would wait through most of it
    shapes = batch, length, features, hidden, options.reverse, copies
    return Schedule(Sizes(*shapes, groups, parts, chunk_steps, splits_parts, step_threads), threads, machine)


def of(tree: Any, index: Value) -> Any:
    """That entry of every array's first axis."""
    return jax.tree.map(lambda array: array[index], tree, is_leaf=lambda node: hasattr(node, "strides"))


class Place(NamedTuple):
    """A group's row `r` at one of its steps: row `n` of the batch, at time `t`."""

    r: Value
    n: Value
    t: Value


class Group:
    """Rows that go through time together. A row's steps count from 0 in either direction."""

    def __init__(self, sizes: Sizes, steps: Any, ranking: Ranking | None, index: Value) -> None:
        self._sizes, self._goes_on, self._ranking, self._index = sizes, steps.goes_on, ranking, index
        if ranking is None:
            self._first = index * sizes.batch // sizes.groups
            self.size = (index + 1) * sizes.batch // sizes.groups - self._first
        else:  # dealt out like cards, so that all groups have about as many steps
            self.size = ceil_div(sizes.batch - index, sizes.groups)
        self.longest = self.length(0)

    def row(self, r: Any) -> Value:
        return self._first + r if self._ranking is None else self._ranking.rows[self._rank(r)]

    def length(self, r: Any) -> Value:
        return self._sizes.length if self._ranking is None else self._ranking.lengths[self._rank(r)]

    def _rank(self, r: Any) -> Value:
        return self._index + r * self._sizes.groups

    def place(self, r: Value, step: Any) -> Place:
        return Place(r, self.row(r), where(self._sizes.reverse != 0, self.length(r) - 1 - step, step))

    def goes_on(self, r: Value, step: Any) -> Value:
        """Whether the state enters that step, or is the row's last."""
        flag = Variable(True)
        if self._goes_on is not None:
            with when(self.length(r) > step):
                _, n, t = self.place(r, step)
                flag.value = self._goes_on[n, t, 0]
        return flag.value

    def slots(self, start: Any, stop: Any) -> Value:
        """How many real steps its rows take in that range."""
        if self._ranking is None:
            return self.size * (minimum(self.longest, stop) - start)
        total = Variable(0)
        for r in loop(self.size):
            total.value += minimum(self.length(r), stop) - minimum(self.length(r), start)
        return total.value

    def running(self, step: Any) -> Value:
        return self.slots(step, step + 1)

    def chunk(self, index: Value) -> tuple[Value, Value]:
        start = index * self._sizes.chunk_steps
        return start, minimum(start + self._sizes.chunk_steps, self.longest)

    def each_slot(self, start: Value, stop: Value) -> Iterator[tuple[Value, Value, Place]]:
        """Tasks that give each slot of a chunk, with its step."""
        for offset in tasks(stop - start):
            step = start + offset
            first = self.slots(start, step)
            for r in loop(self.running(step)):
                yield first + r, step, self.place(r, step)

    def each_block(self, step: Value, rows: Value, panel: int, each: int = 8) -> Iterator[tuple[Value, ...]]:
        """Tasks that give the ranges of rows and of units of a step.

        Threads get equal shares of the units, each cut into up to `each` blocks at multiples of `panel` vectors. Rows
        are cut only if there are too few units for all threads, since each cut reads the weights again.
        """
        threads, count = self._sizes.step_threads, ceil_div(self._sizes.hidden, lanes())
        shares = minimum(threads, ceil_div(count, panel))
        cuts = where(threads > 1, minimum(ceil_div(count, panel * shares), each), 1)
        down = minimum(ceil_div(threads, shares), ceil_div(rows, TILE_ROWS))
        for task in tasks(shares * cuts * down, backwards=step % 2 == 1):
            i, j = task % down, task // down
            first, last = (
                lanes() * maximum(k // cuts * count // shares, k * count // (shares * cuts * panel) * panel)
                for k in (j, j + 1)
            )
            yield i * rows // down, (i + 1) * rows // down, first, minimum(last, self._sizes.hidden)


def each_part(sizes: Sizes) -> Iterator[tuple[Value, Value, Value]]:
    """Gives the copy, the part and its workspace."""
    for task in tasks(sizes.copies * sizes.parts, split=sizes.splits_parts != 0):
        yield task // sizes.parts, task % sizes.parts, workspace()


def alone_if_narrow(sizes: Sizes) -> Iterator[Value]:
    """One thread runs the body, unless its steps are worth sharing."""
    return tasks(1, split=sizes.step_threads == 1)
