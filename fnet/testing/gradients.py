"""Checking a gradient against numerical differences, or against a plain definition."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ._differences import Differences
from ._problem import Problem, run_once
from .closeness import compare, tolerance_of

NUMERICAL_TOLERANCE = 1e-5
SAMPLES = 128
CONFIRMED = 8  # of each input's elements that pass the screening, this many are examined with care too


class Floors(NamedTuple):
    """For gradients near zero: the error that rounding explains, and the noise with which an estimate still counts."""

    rounding: float
    noise: float


def check_gradients(
    f: Callable[..., Any],
    *args: Any,
    against: Callable[..., Any] | None = None,
    tolerance: float | None = None,
    exhaustive: int = 10_000,
    seed: int = 0,
) -> None:
    """Checks the reverse-mode gradient of `f(*args)` with respect to every floating array in `args`.

    Arguments and results may be pytrees, and anything but floats is passed through untouched.

    Args:
        against: a plain definition of `f`. Its values and gradients must match, in the arguments' own dtypes.
            Without it, gradients are compared with numerical differences in float64. Elements at a kink or a tie
            are passed over, and the check fails if that leaves none.
        tolerance: relative to the gradient's own size. By default 1e-5 for numerical differences, and with
            `against`, ten times that of `assert_close` (four times for 16-bit floats).
        exhaustive: arrays of up to this many elements have every one tried. Larger ones get a sample, and a
            search along a random direction for the element that disagrees most.
        seed: for the weights on the outputs, the direction and the sample.
    """
    problem = Problem(f, args)
    if not any(a.size for a in problem.inputs):
        raise AssertionError("nothing to check: no argument holds floating values")
    if against is not None:
        _check_against(problem, Problem(against, args), tolerance, seed)
        return
    with jax.enable_x64(True):
        _check_numerically(problem, tolerance or NUMERICAL_TOLERANCE, exhaustive, seed)


def compare_gradients(what: str, names: list[str], actual: Any, expected: Any, tolerance: float) -> None:
    largest = max(float(np.nan_to_num(np.abs(np.asarray(e, np.float64)), posinf=0).max(initial=0)) for e in expected)
    for name, a, e in zip(names, actual, expected):
        if not _are_rounding(a, e, largest * 4 * float(jnp.finfo(a.dtype).eps)):
            compare(f"{what} for {name}", np.asarray(a), np.asarray(e), tolerance)


def _are_rounding(actual: Any, expected: Any, floor: float) -> bool:
    """Whether both are the unrelated rounding errors of a zero gradient, such as a bias's before a batch norm."""
    a, e = (np.asarray(gradient, np.float64).ravel() for gradient in (actual, expected))
    is_scaled_copy = len(e) > 1 and e.all() and np.allclose(a / e, a[0] / e[0], rtol=1e-3, atol=0)
    return bool((np.abs([a, e]) <= floor).all()) and not is_scaled_copy


def _check_against(problem: Problem, plain: Problem, tolerance: float | None, seed: int) -> None:
    (outputs, actual), (wanted, expected) = (
        run_once(lambda inputs, p=p: p.pull_back(inputs, seed), p.inputs) for p in (problem, plain)
    )
    if not outputs or len(outputs) != len(wanted):
        raise AssertionError(f"f gives {len(outputs)} floating arrays, and `against` gives {len(wanted)}")
    base = tolerance_of(*outputs, *actual)
    tolerance = tolerance or base * (4 if base > 1e-4 else 10)
    for index, (output, want) in enumerate(zip(outputs, wanted)):
        compare(f"output {index}", output, want, tolerance)
    compare_gradients("the gradient", problem.names, actual, expected, tolerance)


def _check_numerically(problem: Problem, tolerance: float, exhaustive: int, seed: int) -> None:
    inputs = [np.asarray(a, np.float64) for a in problem.inputs]
    outputs, gradients = run_once(lambda inputs: problem.pull_back(inputs, seed), inputs)
    if not any(output.size for output in outputs):
        raise AssertionError("nothing to check: f gives no floating values")
    if any(np.isnan(output).any() for output in outputs):
        raise AssertionError("f gives NaN at these arguments, so it has no gradient to check")
    differences = Differences(problem, inputs, seed)
    differences.warm_up()
    differences.weigh_by(outputs)
    analytic = np.concatenate([gradient.ravel() for gradient in gradients])
    largest = np.abs(analytic[np.isfinite(analytic)]).max(initial=0)
    # A narrow float inside f swallows the change that a small step makes, and with it a part of the slope.
    floors = Floors(max(1e-13, 1e3 * problem.rounding_inside(inputs)) * largest, 1e-9 * largest)
    random, faults, checked = np.random.default_rng(seed), [], 0
    starts = np.cumsum([0, *(a.size for a in inputs)])
    for name, array, start, stop in zip(problem.names, inputs, starts, starts[1:]):
        if array.size == 0:
            continue
        if array.size <= exhaustive:
            tried = np.arange(start, stop)
        else:
            sample = start + random.choice(
                array.size, min(SAMPLES, array.size, max(exhaustive, CONFIRMED)), replace=False
            )
            broken = start + np.flatnonzero(~np.isfinite(analytic[start:stop]))[:SAMPLES]
            tried = np.unique([*sample, *broken, _most_suspect(differences, analytic, start, stop, tolerance)])
        off, numerical, sound = _judge(differences, analytic, tried, tolerance, floors, random)
        checked += sound
        if len(off):
            worst = np.argmax(np.nan_to_num(np.abs(analytic[off] - numerical), nan=np.inf))
            index = tuple(map(int, np.unravel_index(off[worst] - start, array.shape)))
            faults.append(
                f"{name}: {len(off)} of {len(tried)} elements tried are off. At index {index} the gradient is "
                f"{analytic[off[worst]]:.8g}, but numerical differences give {numerical[worst]:.8g}"
            )
    if faults:
        raise AssertionError("\n  ".join(["wrong gradient", *faults]))
    if not checked:
        raise AssertionError("nothing was checked: every element is at a kink or a tie, or f is too noisy there")


def _judge(
    differences: Differences, analytic: np.ndarray, tried: np.ndarray, tolerance: float, floors: Floors, random: Any
) -> tuple[np.ndarray, np.ndarray, int]:
    """The elements that are off, their numerical gradients, and how many are known to be right."""
    rough = differences.rough(tried)
    passes = np.abs(analytic[tried] - rough) <= tolerance * np.abs(rough)
    confirm = random.permutation(tried[passes])
    confirm = confirm[np.argsort(analytic[confirm] == 0, kind="stable")]  # a zero proves little
    examined = np.concatenate([tried[~passes], confirm[:CONFIRMED]])
    value, error, finest, is_kink = differences.careful(examined)
    a = analytic[examined]
    with np.errstate(invalid="ignore"):
        size = np.maximum(np.abs(a), np.abs(value))
        allowed = tolerance * size + floors.rounding
        agrees = (np.abs(a - value) <= allowed + 10 * error) | (np.abs(a - finest) <= allowed)
        is_sharp = ~is_kink & (error <= 0.02 * size + floors.noise + 1e-9 * (size == 0))
    off = np.isnan(a) | (~is_kink & np.isinf(a) & np.isfinite(error) & (error < np.abs(value))) | (is_sharp & ~agrees)
    return examined[off], value[off], int((is_sharp & agrees & (floors.rounding <= 0.02 * size + floors.noise)).sum())


def _most_suspect(differences: Differences, analytic: np.ndarray, start: int, stop: int, tolerance: float) -> int:
    """Halves a range again and again, keeping the part whose slope disagrees more with the gradient."""

    def miss(start: int, stop: int) -> float:
        return abs(differences.along(start, stop) - analytic[start:stop] @ differences.direction[start:stop])

    typical = np.abs(analytic[start:stop] * differences.direction[start:stop]).mean()
    if miss(start, stop) <= tolerance * typical:
        return start
    while stop - start > 1:
        middle = (start + stop) // 2
        start, stop = (start, middle) if miss(start, middle) >= miss(middle, stop) else (middle, stop)
    return start
