"""Sharing a kernel's loops among threads.

Every thread runs the whole kernel, and `tasks` gives each iteration of a loop to one of them. So outside of tasks, a
kernel writes nothing, and reads nothing but its inputs. Threads wait for tasks and never for one another: one that
starts late, or not at all, holds nobody up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from .builder import current
from .language import Index, Value, Variable, as_value, call, constant, emit, subroutine, when, where, while_

SPACING = 128  # of counters, since some CPUs fetch cache lines in pairs
SPINS = 200  # then a waiting thread offers its core to others, in case the one that it waits for has none


class Counter(NamedTuple):
    """An index that threads share."""

    address: Value

    def read(self) -> Value:
        return emit("i64", f"load atomic i64, {self.address} acquire, align 8")

    def add(self, amount: Index) -> Value:
        """Gives what it held before."""
        return emit("i64", f"atomicrmw add {self.address}, {as_value(amount)} acq_rel")

    def replace(self, old: Value, new: Value) -> Value:
        """Gives whether it still held `old`."""
        pair = emit("{i64, i1}", f"cmpxchg {self.address}, {old}, {new} monotonic monotonic")
        return emit("i1", f"extractvalue {pair}, 1")

    def following(self, count: Index) -> "Counter":
        return Counter(emit("ptr", f"getelementptr i8, {self.address}, {as_value(count) * SPACING}"))


@subroutine
def wait_until(counter: Counter, count: Value) -> None:
    spins = Variable(0)
    with while_(lambda: counter.read() < count):
        if current().cpu.is_x86:
            call("llvm.x86.sse2.pause", "void")
        else:
            call("llvm.aarch64.isb", "void", constant(15, "i32"))
        spins.value += 1
        with when(spins.value > SPINS):
            call("sched_yield", "i32")


class Team(NamedTuple):
    """`done` counts finished tasks. One more counter for each member follows it. All start at 0."""

    done: Counter
    size: Value
    member: Value


@subroutine
def _claim(team: Team, earlier: Value, count: Value, emptied: Counter, backwards: Value) -> Value:
    """A task of this loop that nobody has taken, or -1. All loops before it had `earlier` tasks between them.

    Each member has a share, the same in every loop so that its data stays in that core's cache. When its own is
    empty, it takes from the others'.
    """
    task = Variable(-1)
    with while_(lambda: (task.value < 0) & (emptied.read() < team.size)):
        owner = (team.member + emptied.read()) % team.size
        start, stop = (owner * count // team.size), (owner + 1) * count // team.size
        cursor = team.done.following(1 + owner)
        seen = cursor.read()
        position = where(seen < earlier + start, start, seen - earlier)
        with when(position >= stop):
            emit("void", f"store {emptied.read() + 1}, {emptied.address}")
        with when(position < stop), when(cursor.replace(seen, earlier + position + 1)):
            task.value = where(backwards, start + stop - 1 - position, position)
    return task.value


class _Thread(NamedTuple):
    team: Team
    earlier: Variable
    is_alone: Variable


_thread: ContextVar[_Thread] = ContextVar("thread")


@contextmanager
def as_member(team: Team) -> Iterator[None]:
    token = _thread.set(_Thread(team, Variable(0), Variable(team.size == 1)))
    try:
        yield
    finally:
        _thread.reset(token)


def workspace() -> Value:
    """Which copy of a scratch array to use: inside a task the thread's own, and otherwise the first, for all."""
    return where(_thread.get().is_alone.value, _thread.get().team.member, 0)


def sharers() -> Value:
    """How many threads would share a loop here."""
    return where(_thread.get().is_alone.value, 1, _thread.get().team.size)


def tasks(count: Index, split: Value | bool = True, backwards: Value | bool = False) -> Iterator[Value]:
    """A loop whose iterations are independent. All have finished when it ends. Inside a task, it is a plain loop.

    Args:
        split: if false, all threads go through every iteration together, and share the loops inside it.
        backwards: the order within a thread. Turning it at each sweep finds the end of the last one in the cache.
    """
    (team, earlier, is_alone), count, backwards = _thread.get(), as_value(count), as_value(backwards)
    was_alone, taken, emptied, task = is_alone.value, Variable(0), Variable(0), Variable(0)
    is_shared = ~was_alone & as_value(split)
    is_alone.value = was_alone | is_shared

    def has_next() -> Value:
        task.value = where(taken.value < count, where(backwards, count - 1 - taken.value, taken.value), -1)
        with when(is_shared):
            task.value = _claim(team, earlier.value, count, Counter(emptied.address), backwards)
        return task.value >= 0

    with while_(has_next):
        yield task.value
        taken.value += 1
    with when(is_shared):
        with when(taken.value > 0):
            team.done.add(taken.value)
        earlier.value += count
        wait_until(team.done, earlier.value)
    is_alone.value = was_alone
