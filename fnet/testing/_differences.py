"""Numerical derivatives in float64, each with an estimate of its own error."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._problem import CONCRETE_ONLY, Problem, quickly_compiled, random_like

SCREENING_STEP = 1e-7
STEPS = np.array([1e-3, 1e-4, 1e-6])
BATCH_ELEMENTS = 2**21


class Estimate(NamedTuple):
    """For each element. `finest` is the estimate from the smallest step alone."""

    value: np.ndarray
    error: np.ndarray
    finest: np.ndarray
    is_kink: np.ndarray


class Differences:
    """Slopes of `weights · outputs` as a function of all inputs, laid end to end. Needs x64 mode."""

    def __init__(self, problem: Problem, inputs: list[np.ndarray], seed: int) -> None:
        self._point = np.concatenate([a.ravel() for a in inputs])
        # Steps shrink with an input that is small, and with an element that is; they stay representable.
        sizes = np.nan_to_num(np.abs(self._point), posinf=0)
        pieces = np.split(sizes, np.cumsum([a.size for a in inputs])[:-1])
        scales = np.concatenate([np.full(len(piece), min(piece.max(initial=0), 1) or 1) for piece in pieces])
        self.direction = np.maximum(scales, sizes * 1e-4) * random_like([self._point], seed + 1)[0]

        def outputs_at(point: Any, direction: Any, move: Any) -> Any:
            start, stop, step = move
            index = jnp.arange(len(point))
            moved = jnp.split(
                jnp.where((index >= start) & (index < stop), point + step * direction, point),
                np.cumsum([a.size for a in inputs])[:-1],
            )
            outputs = problem([piece.reshape(a.shape) for piece, a in zip(moved, inputs)])
            return jnp.concatenate([output.ravel().astype(jnp.float64) for output in outputs])

        self._outputs_at, self._seed = outputs_at, seed
        self._many: Callable[..., Any] = quickly_compiled(
            lambda point, direction, moves: jax.lax.map(lambda move: outputs_at(point, direction, move), moves)
        )
        self._batch = int(np.clip(BATCH_ELEMENTS // (16 * len(self._point)), 1, 64))

    def warm_up(self) -> None:
        """Compiles, and evaluates the unmoved point by the same program as the moved ones."""
        try:
            self._base = self._evaluate(np.zeros(1, int), np.zeros(1, int), np.zeros(1))[0]
        except CONCRETE_ONLY:
            self._many = lambda point, direction, moves: [self._outputs_at(point, direction, m) for m in zip(*moves)]
            self._batch = 1
            self.warm_up()

    def weigh_by(self, outputs: list[np.ndarray]) -> None:
        self._weights = np.concatenate([w.ravel().astype(np.float64) for w in random_like(outputs, self._seed)])
        rounding = np.concatenate([np.full(a.size, float(jnp.finfo(a.dtype).eps)) for a in outputs])
        self._rounding = 2 * rounding * np.abs(self._weights * np.where(np.isfinite(self._base), self._base, 0))

    def _evaluate(self, *moves: np.ndarray) -> np.ndarray:
        count = len(moves[0])
        padded = [np.resize(part, -(-count // self._batch) * self._batch).reshape(-1, self._batch) for part in moves]
        point, direction = jnp.asarray(self._point), jnp.asarray(self.direction)
        results = [self._many(point, direction, batch) for batch in zip(*padded)]
        return np.concatenate([np.asarray(result) for result in results])[:count]

    def _slopes(self, start: np.ndarray, stop: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """(ranges, steps, outputs). Subtracting before weighing keeps unaffected outputs out of the noise."""
        moved = self._evaluate(start.repeat(len(steps)), stop.repeat(len(steps)), np.tile(steps, len(start)))
        with np.errstate(invalid="ignore"):
            change = np.where(moved == self._base, 0, moved - self._base)
        return change.reshape(len(start), len(steps), -1) / steps[:, None]

    def _in_pieces(self, indices: np.ndarray, evaluations: int) -> list[np.ndarray]:
        size = max(1, BATCH_ELEMENTS // (len(self._base) * evaluations))
        return np.split(indices, range(size, len(indices), size))

    def rough(self, indices: np.ndarray) -> np.ndarray:
        """One-sided slopes along single elements, at one evaluation each."""
        step = np.array([SCREENING_STEP])
        slopes = [self._slopes(piece, piece + 1, step)[:, 0] @ self._weights for piece in self._in_pieces(indices, 1)]
        return np.concatenate(slopes) / self.direction[indices]

    def along(self, start: int, stop: int) -> float:
        """The slope along `direction[start:stop]`."""
        steps = np.array([1, -1]) * STEPS[-1]
        return float(self._slopes(np.array([start]), np.array([stop]), steps)[0].mean(0) @ self._weights)

    def careful(self, indices: np.ndarray) -> Estimate:
        pieces = [self._careful(piece) for piece in self._in_pieces(indices, 4 * len(STEPS))]
        return Estimate(*map(np.concatenate, zip(*pieces)))

    def _careful(self, indices: np.ndarray) -> Estimate:
        slopes = self._slopes(indices, indices + 1, np.outer(STEPS, [1, 0.5, -1, -0.5]).ravel())
        far_right, right, far_left, left = np.moveaxis(slopes.reshape(len(indices), len(STEPS), 4, -1), 2, 0)
        central, coarse = (right + left) / 2 @ self._weights, (far_right + far_left) / 2 @ self._weights
        # Each side's slope, extrapolated to a step of zero. They differ at a kink or a tie.
        gap = np.abs((2 * right - far_right) - (2 * left - far_left)) @ np.abs(self._weights)
        noise = ((right != 0) @ self._rounding + self._rounding.max()) / STEPS
        error = np.nan_to_num(gap + np.abs(central - coarse) + noise, nan=np.inf)
        # Trust a step only as far as its neighbour agrees: rounding can make one step look exact.
        pairs = np.nan_to_num(np.maximum(error[:, :-1], error[:, 1:]) + np.abs(np.diff(central)), nan=np.inf)
        best, rows = pairs.argmin(1), np.arange(len(indices))
        is_kink = (gap > 100 * noise).all(1) & (gap.max(1) < 2 * gap.min(1))
        unit = self.direction[indices]
        return Estimate(
            central[rows, best + 1] / unit, pairs[rows, best] / np.abs(unit), central[:, -1] / unit, is_kink
        )
