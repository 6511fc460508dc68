"""Telling which numbers come from a padded width, such as a size that was read from `x.shape[1]`.

Python's numbers carry no tags, and 24 may be a horizon as well as the width. So where it matters, the function is
traced once more at another width, and the two runs are compared site by site.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .tags import Timeline

Log = dict[Hashable, Any]

UNKNOWN: Any = object()
"""For a function that runs at no other width."""


class Multiple(NamedTuple):
    """The number `factor * width + offset`, of a timeline."""

    timeline: Timeline
    factor: int
    offset: int


class Widths:
    """Answers from the run at another width, which is made when first needed.

    Args:
        rerun: gives that run's log, or None. Without it, this is that run, and only records.
        memory: gives the answers that earlier calls of the same function got, with the values that they were for.
    """

    def __init__(self, rerun: Callable[[], Log | None] | None = None, memory: Callable[[], Log] = dict) -> None:
        self._rerun, self._memory = rerun, memory
        self.is_recording = rerun is None
        self.log: Log | None = {} if self.is_recording else UNKNOWN

    def other(self, site: Hashable, value: Any) -> Any:
        """What stands at this site in the other run; None if it has no such site."""
        if self._rerun is None:
            self.log[site] = value  # type: ignore[index]
            return value
        memory = self._memory()
        if site not in memory or not _same(memory[site][0], value):
            if self.log is UNKNOWN:
                self.log = self._rerun()
            memory[site] = value, UNKNOWN if self.log is None else self.log.get(site)
        return memory[site][1]

    def is_constant(self, site: Hashable, values: Sequence[Any]) -> bool:
        """Whether these numbers and NumPy arrays are the same at any width. An array may grow with it."""
        other = self.other(site, tuple(values))
        return other is UNKNOWN or (other is not None and len(other) == len(values) and all(map(_agree, values, other)))

    def explain(self, site: Hashable, size: int, timelines: Sequence[Timeline]) -> Any:
        """`size` itself if it is constant, a `Multiple` of the first timeline that fits, `UNKNOWN`, or else None."""
        other = self.other(site, size)
        if other is UNKNOWN or other is None or other == size:
            return other
        widths = [(timeline, self.other(timeline.site, timeline.width)) for timeline in timelines]
        fits = [
            Multiple(timeline, factor, size - factor * timeline.width)
            for timeline, other_width in widths
            if other_width is not None and timeline.width != 0
            for factor in (1, size // timeline.width)
            if other - factor * other_width == size - factor * timeline.width
        ]
        fits = [fit for fit in fits if size >= 0 and (fit.factor == 1 or fit.offset == 0)]
        fits = [fit for fit in fits if fit[1:] == (1, 0)] or fits
        # Inputs that had to be widened alike cannot be told apart.
        return fits[0] if fits and all(fit.timeline.inputs & fits[0].timeline.inputs for fit in fits) else None


def _same(a: Any, b: Any) -> bool:
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(_same, a, b))
    return np.shape(a) == np.shape(b) and _agree(a, b)


def _agree(a: Any, b: Any) -> bool:
    if np.ndim(a) != np.ndim(b):
        return False
    if np.ndim(a):
        common = tuple(slice(min(sizes)) for sizes in zip(a.shape, b.shape))
        a, b = a[common], b[common]
    return bool(np.all((a == b) | ((a != a) & (b != b))))
