"""The two promises about sequences: a padded row gives what it gives alone, and chunks give what the whole gives."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..core import module
from ..core.module import Module
from ..layers import _inputs
from ..sequences.inputs import Stepped, from_padded, has_padded, values_of, with_steps
from ..sequences.padded import Padded
from ._problem import Problem, random_weights
from .closeness import assert_close, compare
from .gradients import compare_gradients

TOLERANCE = 1e-9
"""In float64, for sums that are made in another order."""
KEY = 1


def check_padding(model: Module, x: Any, sides: Mapping[str, Any]) -> None:
    """Does nothing if no input has lengths."""
    if sides.get("lengths") is None and not has_padded((x, sides)):
        return
    params, state = random_weights(model, jax.random.key(KEY), x, sides)
    with jax.enable_x64(True):
        x, sides, params = _in_float64((module.as_inputs(x), module.as_inputs(dict(sides)), params))
        given = with_steps(x, False, sides.pop("lengths", None), sides.get("cont")), from_padded(sides, "check_layer")
        leaves, structure = jax.tree.flatten(given)
        first = next(leaf for leaf in leaves if isinstance(leaf, Stepped))
        batch, lengths = len(first.values), [_lengths(leaf) for leaf in leaves]

        def apply(params: Any, arrays: list[Any]) -> list[Any]:
            x, sides = jax.tree.unflatten(structure, arrays)
            return jax.tree.leaves(module.run(model, params, state, x, sides, train=False, key=None)[0])

        def padded(params: Any, arrays: list[Any]) -> list[Any]:
            return apply(params, [a if n is None else Padded(a, n) for a, n in zip(arrays, lengths)])

        def alone(params: Any, arrays: list[Any], row: int) -> list[Any]:
            own = [_row(a, row, batch, None if n is None else int(n[row])) for a, n in zip(arrays, lengths)]
            x, sides = jax.tree.unflatten(structure, own)
            if "cont" in sides:
                sides["cont"] = sides["cont"][:, : int(_lengths(first)[row])]
            return values_of(apply(params, jax.tree.leaves((x, sides))))

        arrays = [_with_nan_padding(leaf) for leaf in leaves]
        outputs, rows = padded(params, arrays), _runnable(lambda row: alone(params, arrays, row), lengths, batch)
        for row, expected in rows.items():
            for index, (got, wanted) in enumerate(zip(outputs, expected, strict=True)):
                compare(f"row {row} of output {index}", _real_part(got, row, wanted), np.asarray(wanted), TOLERANCE)

        def together(params: Any, arrays: list[Any]) -> list[Any]:
            outputs = padded(params, arrays)
            return [_real_part(got, row, wanted) for row in rows for got, wanted in zip(outputs, rows[row])]

        def apart(params: Any, arrays: list[Any]) -> list[Any]:
            return [y for row in rows for y in alone(params, arrays, row)]

        problems = [Problem(f, (params, arrays)) for f in (together, apart)]
        got, wanted = (jax.device_get(p.pull_back(list(map(jnp.asarray, p.inputs)))[1]) for p in problems)
        compare_gradients("the gradient", problems[0].names, got, wanted, TOLERANCE)


def _in_float64(tree: Any) -> Any:
    return jax.tree.map(lambda a: a.astype(np.float64) if _inputs.is_float(a) else a, tree)


def _lengths(leaf: Any) -> Any:
    has_lengths = isinstance(leaf, Stepped) and leaf.steps and leaf.steps.lengths is not None
    return np.asarray(leaf.steps.lengths) if has_lengths else None


def _with_nan_padding(leaf: Any) -> Any:
    if not isinstance(leaf, Stepped) or leaf.steps is None:
        return values_of(leaf)
    return leaf.steps.clear(leaf.values, np.nan if _inputs.is_float(leaf.values) else 1)


def _row(array: Any, row: int, batch: int, length: int | None) -> Any:
    if length is not None:
        return array[row : row + 1, :length]
    return array[row : row + 1] if array.shape[:1] == (batch,) else array


def _runnable(alone: Any, lengths: list[Any], batch: int) -> dict[int, list[Any]]:
    """The outputs of each row that the model accepts alone. One may be empty, or shorter than a window."""
    rows, error = {}, None
    for row in (row for row in range(batch) if all(n is None or n[row] for n in lengths)):
        try:
            rows[row] = alone(row)
        except (ValueError, TypeError) as raised:
            error = raised
    if not rows:
        raise AssertionError(f"no row runs alone, so there is nothing to compare with: {error}")
    return rows


def _real_part(output: Any, row: int, alone: Any) -> Any:
    """A row of an output, cut to the shape that it has alone."""
    if (lengths := _lengths(output)) is not None and lengths[row] != alone.shape[1]:
        raise AssertionError(f"row {row} has {lengths[row]} steps in an output, but {alone.shape[1]} alone")
    values = values_of(output)[row : row + 1]
    return values[tuple(map(slice, alone.shape))] if isinstance(output, Stepped) else values


def check_chunks(model: Module, x: Any, sides: Mapping[str, Any]) -> None:
    """In the shortest chunks that the model accepts. Does nothing if there are none, or it takes no sequence."""
    x, sides = module.as_inputs(x), module.as_inputs(dict(sides))
    is_sequence = has_padded(x) or any(sides.get(name) is not None for name in ("lengths", "cont"))
    found = _chunks(model, x, sides)
    if found is None or not (is_sequence or jax.tree.leaves(found[1])):
        return
    chunks, carry = found
    params, state = random_weights(model, jax.random.key(KEY), x, sides)
    with jax.enable_x64(True):
        params, chunks, carry, x, sides = _in_float64((params, chunks, carry, x, sides))
        whole = jax.tree.leaves(module.run(model, params, state, x, sides, train=False, key=None)[0])
        pieces = []
        for chunk in chunks:
            y, done = module.run(model, params, state, *chunk, train=False, key=None, carry=carry)
            pieces.append(jax.tree.leaves(y))
            carry = module.next_carry(done)
        for index, (expected, *parts) in enumerate(zip(whole, *pieces, strict=True)):
            if isinstance(parts[0], Stepped) and parts[0].streamed:
                got = jnp.concatenate(values_of(parts), 1)
                assert_close(got, values_of(expected), tolerance=TOLERANCE, name=f"output {index}")
            elif not has_padded(x) and sides.get("lengths") is None:  # it sums up the chunks so far
                assert_close(*values_of((parts[-1], expected)), tolerance=TOLERANCE, name=f"output {index}")


def _chunks(model: Module, x: Any, sides: dict[str, Any]) -> tuple[list[tuple[Any, dict[str, Any]]], Any] | None:
    """Each chunk's input and side inputs, and the first carry."""
    try:
        given = with_steps(x, True, sides.get("lengths"), sides.get("cont"))
    except ValueError:
        return None
    widths = {leaf.values.shape[1] for leaf in jax.tree.leaves(given) if isinstance(leaf, Stepped)}
    width = widths.pop()
    for size in (size for size in range(1, width) if width % size == 0 and not widths):
        chunks = [_chunk(given, sides, start, size) for start in range(0, width, size)]
        try:
            return chunks, model.zero_carry(chunks[0][0], **chunks[0][1])
        except (ValueError, TypeError):
            continue
    return None


def _chunk(given: Any, sides: dict[str, Any], start: int, size: int) -> tuple[Any, dict[str, Any]]:
    def cut(leaf: Any) -> Any:
        if not isinstance(leaf, Stepped):
            return leaf
        values, lengths = leaf.values[:, start : start + size], _lengths(leaf)
        return values if lengths is None else Padded(values, np.clip(lengths.astype(int) - start, 0, size))

    cont = None if sides.get("cont") is None else sides["cont"][:, start : start + size]
    return jax.tree.map(cut, given), {**sides, "lengths": None, "cont": cont}
