"""Checking that a layer gives one answer under every transformation, dtype and device."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from ..core.module import Module
from ._problem import Problem, quickly_compiled, random_like, random_weights, run_once
from ._sequences import check_chunks, check_padding
from .closeness import TOLERANCES, assert_close, compare
from .gradients import check_gradients, compare_gradients

FLOAT_DTYPES = ("float32", "bfloat16", "float16")
SLACK = 10  # a layer rounds many times, `assert_close` allows for about one
SAMPLED = 256


def check_layer(
    layer: Callable[..., Any] | Module,
    *args: Any,
    dtypes: Sequence[DTypeLike] = FLOAT_DTYPES,
    stream: bool = True,
    **options: Any,
) -> None:
    """Checks a function of `args`, or a module on its one input. `options` go to the function, or to `apply`.

    In float64: the gradient, `jit` against no `jit`, `vmap`, forward against reverse mode (unless a `custom_vjp`
    rules that out), second derivatives, and Fortran against C order. Then each of `dtypes` against float64, and
    each device against the first CPU. A module is checked in the training phase unless `train=False`.

    A module whose input is `Padded`, or that is given `lengths`, is first checked in the test phase against each row
    alone: in its outputs and gradients, with NaN in the padding. If it takes a sequence or keeps a carry, its
    chunks are checked against the whole, unless it refuses to stream or `stream` is false.
    """
    if isinstance(layer, Module):
        sides = {name: value for name, value in options.items() if name not in ("train", "key")}
        with _checking("a padded batch against its rows alone"):
            check_padding(layer, *args, sides)  # type: ignore[call-arg]
        if stream:
            with _checking("chunks against the whole (stream=False leaves this out)"):
                check_chunks(layer, *args, sides)  # type: ignore[call-arg]
    f, args = _as_function(layer, args, options)
    problem = Problem(f, args)
    with _checking("the gradient"):
        check_gradients(f, *args, exhaustive=SAMPLED)
    with jax.enable_x64(True):
        inputs = [np.asarray(a, np.float64) for a in problem.inputs]
        with _checking("jit"):
            compiled = quickly_compiled(problem.pull_back)
            outputs, gradients = jax.device_get(compiled(inputs))
            _assert_same(problem, problem.pull_back(list(map(jnp.asarray, inputs))), (outputs, gradients))
        with _checking("vmap"):
            others = [a[::-1] if a.ndim > 1 else a for a in inputs]
            both = run_once(jax.vmap(problem.pull_back), [np.stack(pair) for pair in zip(inputs, others)])
            _assert_same(problem, jax.tree.map(lambda a: a[0], both), (outputs, gradients))
            _assert_same(problem, jax.tree.map(lambda a: a[1], both), compiled(others))
        with _checking("forward mode"):
            _check_forward_mode(problem, inputs, gradients)
        with _checking("the second derivative"):
            _check_second_order(problem, inputs)
        with _checking("Fortran order"):
            assert_close(problem([a.copy("F") for a in inputs]), problem([a.copy("C") for a in inputs]))
    for dtype in (jnp.dtype(entry) for entry in dtypes):
        with _checking(dtype.name):
            _check_dtype(problem, dtype, compiled)
    _check_devices(problem)


def _as_function(
    layer: Any, args: tuple[Any, ...], options: dict[str, Any]
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    if not isinstance(layer, Module):
        return lambda *args: layer(*args, **options), args
    (x,), options = args, {"train": True, "key": jax.random.key(1), **options}
    sides = {name: value for name, value in options.items() if name != "key"}
    params, state = random_weights(layer, options["key"], x, sides)
    return lambda x, params: layer.apply(params, state, x, **options)[0], (x, params)


@contextlib.contextmanager
def _checking(what: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise AssertionError(f"check_layer failed at {what}: {error}") from error


def _assert_same(problem: Problem, actual: Any, expected: Any) -> None:
    tolerance = SLACK * max(TOLERANCES[a.dtype.name] for a in (*actual[0], *actual[1]))
    assert_close(list(actual[0]), list(expected[0]), tolerance=tolerance, name="output")
    compare_gradients("the gradient", problem.names, actual[1], expected[1], tolerance)


def _check_forward_mode(problem: Problem, inputs: list[np.ndarray], gradients: list[np.ndarray]) -> None:
    """`weights · (J · direction)` must equal `(weights · J) · direction`."""
    direction = random_like(inputs, 1)
    try:
        tangents = run_once(lambda inputs, direction: jax.jvp(problem, (inputs,), (direction,))[1], inputs, direction)
    except TypeError as error:
        if "custom_vjp" in str(error):
            return
        raise
    forward = np.concatenate([(w * t).ravel() for w, t in zip(random_like(tangents, 0), tangents)])
    reverse = np.concatenate([(g * d).ravel() for g, d in zip(gradients, direction)])
    tolerance = max(TOLERANCES[tangent.dtype.name] for tangent in tangents) * SLACK
    if not abs(forward.sum() - reverse.sum()) <= tolerance * (np.abs(forward).sum() + np.abs(reverse).sum()):
        raise AssertionError(f"along one direction, jvp gives {forward.sum():.10g} but vjp {reverse.sum():.10g}")


def _check_second_order(problem: Problem, inputs: list[np.ndarray]) -> None:
    def curved(inputs: list[Any]) -> Any:
        """Not linear in the outputs, so that even a linear layer's backward pass depends on the inputs."""
        outputs = problem(inputs)
        # The rounding of a narrower output, such as a running mean, would hide its share from the differences.
        return sum(jnp.sin(y).sum() for y in [y for y in outputs if y.dtype == jnp.float64] or outputs)

    check_gradients(jax.grad(curved), inputs, exhaustive=SAMPLED)


def _check_dtype(problem: Problem, dtype: np.dtype, in_float64: Callable[..., Any]) -> None:
    inputs = [a.astype(dtype) for a in problem.inputs]
    with jax.enable_x64(True):
        wanted, expected = jax.device_get(in_float64([a.astype(np.float64) for a in inputs]))
    with jax.enable_x64(dtype == np.float64), jax.default_matmul_precision("highest"):
        outputs, actual = run_once(problem.pull_back, inputs)
    if dtype.itemsize > 2:
        _assert_same(problem, (outputs, actual), (wanted, expected))
        return
    tolerance = 4 * TOLERANCES[dtype.name]
    for index, (output, want) in enumerate(zip(outputs, wanted)):
        compare(f"output {index}", output, want, tolerance)
    # Rounding moves values across kinks, so gradients are compared as a whole.
    got, want = (np.concatenate([np.ravel(g).astype(np.float64) for g in side]) for side in (actual, expected))
    if not (error := np.linalg.norm(got - want)) <= np.sqrt(tolerance) * np.linalg.norm(want):
        raise AssertionError(f"the gradient, of norm {np.linalg.norm(want):.4g}, is off by {error:.4g}")


def _check_devices(problem: Problem) -> None:
    first, *others = dict.fromkeys([jax.local_devices(backend="cpu")[0], *jax.local_devices()])

    def on(device: jax.Device) -> Any:
        with jax.default_device(device), jax.default_matmul_precision("highest"):
            return run_once(problem.pull_back, jax.device_put([a.astype(np.float32) for a in problem.inputs], device))

    expected = on(first) if others else None
    for device in others:
        with _checking(f"device {device}"):
            _assert_same(problem, on(device), expected)
