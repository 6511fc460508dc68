"""Where an axis of an operand ends up in an operation's results.

An axis passes through an operation that treats each position along it on its own and in the same way. Anything that
is not listed here is taken to mix positions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from . import programs

Shape = tuple[int, ...]
Params = Mapping[str, Any]


class Place(NamedTuple):
    """Where an original axis of `size` lies after reshapes: its index is `index along axis // stride % size`."""

    axis: int
    stride: int
    size: int

    def is_whole(self, shape: Shape) -> bool:
        return self.size == shape[self.axis]

    def is_outermost(self, shape: Shape) -> bool:
        return self.stride * self.size == shape[self.axis]


Places = frozenset[Place]

ELEMENTWISE = frozenset(
    """abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh atanpi bessel_i0e bessel_i1e
    bitcast_convert_type cbrt ceil clamp clz complex conj convert_element_type copy cos cosh cospi digamma div eq eq_to
    erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma igammac imag integer_pow is_finite le le_to
    lgamma log log1p log2 log2p1 logistic lt lt_to max min mul mulhi name ne neg nextafter not one_minus_square or
    polygamma polynomial population_count pow pvary real reduce_precision regularized_incomplete_beta rem reshard round
    rsqrt select_n sharding_constraint shift_left shift_right_arithmetic shift_right_logical sign sin sinh sinpi sqrt
    square stage stop_gradient sub tan tanh tanpi xla_metadata_value xor zeta""".split()  # noqa: SIM905
)
REDUCTIONS = ("reduce_sum", "reduce_prod", "reduce_max", "reduce_min", "reduce_and", "reduce_or", "argmax", "argmin")
CUMULATIVE = ("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp")
WINDOWS = ("reduce_window_sum", "reduce_window_max", "reduce_window_min", "reduce_window")


def destinations(name: str, params: Params, shapes: Sequence[Shape], operand: int, place: Place) -> list[Places] | None:
    """The places that `place` of an operand has in each result, or None if its positions mix.

    A single entry stands for every result. A place of size 1 may vanish, by being squeezed or broadcast.
    """
    if 0 in shapes[operand] or name.startswith("debug_"):
        return [frozenset()]
    if (program := programs.body(name, params, shapes)) is not None:
        return _through(program, ((operand, place),))
    if name == "cond":
        return _union([_through(branch, ((operand - 1, place),)) for branch in params["branches"]])
    if name == "scan":
        return _through_scan(params, operand, place)
    if name in ("optimization_barrier", "device_put"):
        return [frozenset([place] * (index == operand)) for index in range(len(shapes))]
    if name == "reshape" and params["dimensions"] is None:
        places = _reshaped(place, shapes[0], params["new_sizes"])
        return None if places is None else [places]
    if place.size == 1 and _is_dropped(name, params, shapes, operand, place.axis):
        return [frozenset()]
    rule = _RULES.get(name, _same if name in ELEMENTWISE else None)
    axis = rule and rule(params, shapes, operand, place.axis)
    return None if axis is None else [frozenset([place._replace(axis=axis)])]


@programs.cached
def _through(program: Any, inputs: tuple[tuple[int, Place], ...]) -> list[Places] | None:
    program = programs.opened(program)
    found: dict[Any, Places] = {}

    def places(variable: Any) -> Places:
        return frozenset() if isinstance(variable, core.Literal) else found.get(variable, frozenset())

    for index, place in inputs:
        found[program.invars[index]] = places(program.invars[index]) | {place}
    for equation in program.eqns:
        shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
        for operand, variable in enumerate(equation.invars):
            for place in places(variable):
                results = destinations(equation.primitive.name, equation.params, shapes, operand, place)
                if results is None:
                    return None
                for index, result in enumerate(equation.outvars):
                    found[result] = places(result) | results[index % len(results)]
    return [places(variable) for variable in program.outvars]


def _union(alternatives: list[Any]) -> list[Places] | None:
    return None if None in alternatives else [frozenset().union(*places) for places in zip(*alternatives)]


def _through_scan(params: Params, operand: int, place: Place) -> list[Places] | None:
    constants, carries = programs.scan_counts(params)
    if operand >= constants + carries:
        if place.axis == 0:
            return None
        place = place._replace(axis=place.axis - 1)
    inputs = {(operand, place)}
    while (results := _through(params["jaxpr"], tuple(inputs))) is not None:
        carried = {(constants + index, place) for index in range(carries) for place in results[index]}
        if carried <= inputs:
            stacked = [frozenset(p._replace(axis=p.axis + 1) for p in places) for places in results[carries:]]
            return results[:carries] + stacked
        inputs |= carried
    return None


def strides(shape: Shape) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def _reshaped(place: Place, before: Shape, after: Shape) -> Places | None:
    stride = place.stride * strides(before)[place.axis]
    if place.size == 1:  # neighbouring axes of size 1 differ only in their order
        old, new = (
            [axis for axis, (size, step) in enumerate(zip(shape, strides(shape))) if size == 1 and step == stride]
            for shape in (before, after)
        )
        return frozenset(Place(new_axis, 1, 1) for old_axis, new_axis in zip(old, new) if old_axis == place.axis)
    for axis, (size, step) in enumerate(zip(after, strides(after))):
        if stride % step == 0 and (size * step) % (stride * place.size) == 0:
            return frozenset([Place(axis, stride // step, place.size)])
    return None


def _is_dropped(name: str, params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> bool:
    """Whether an axis of size 1 is squeezed out, or stretched."""
    if name == "squeeze":
        return axis in params["dimensions"]
    if name == "gather":
        return _gather(params, shapes, operand, axis) is None
    if name == "broadcast_in_dim":
        return params["shape"][params["broadcast_dimensions"][axis]] != 1
    return name in ELEMENTWISE and any(shape and shape[axis] != 1 for shape in shapes)


# Each rule takes `(params, shapes, operand, axis)`, and gives the result's axis or None.

Rule = Callable[[Params, Sequence[Shape], int, int], int | None]


def _same(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int:
    return axis


def _axes(params: Params, key: str) -> Sequence[int]:
    return params[key] if isinstance(params[key], Sequence) else (params[key],)


def _along(key: str) -> Rule:
    return lambda params, shapes, operand, axis: None if axis in _axes(params, key) else axis


def without(axis: int, removed: Sequence[int]) -> int | None:
    return None if axis in removed else axis - sum(other < axis for other in removed)


def _removing(key: str) -> Rule:
    return lambda params, shapes, operand, axis: without(axis, _axes(params, key))


def _slice(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    step = params["strides"][axis] if params["strides"] else 1
    bounds = params["start_indices"][axis], params["limit_indices"][axis], step
    return axis if bounds == (0, shapes[0][axis], 1) else None


def _dot_general(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    contracted, batch = params["dimension_numbers"]
    if axis in batch[operand]:
        return list(batch[operand]).index(axis)
    free = without(axis, (*contracted[operand], *batch[operand]))
    first = len(shapes[0]) - len(contracted[0]) if operand else len(batch[0])
    return None if free is None else first + free


def _convolution(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    inputs, kernel, outputs = params["dimension_numbers"]
    role = inputs.index(axis)
    if operand or role == 1 or params["batch_group_count"] != 1:
        return None
    if role > 1:
        steps = shapes[1][kernel[role]], params["window_strides"][role - 2], params["lhs_dilation"][role - 2]
        if steps != (1, 1, 1) or any(params["padding"][role - 2]):
            return None
    return outputs[role]


def _window(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    steps = [params[key][axis] for key in ("window_dimensions", "window_strides", "base_dilation")]
    return axis if steps == [1, 1, 1] and not any(params["padding"][axis]) else None


def _gather(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    numbers, index_rank = params["dimension_numbers"], len(shapes[1]) - 1
    if operand == 0 and axis in numbers.operand_batching_dims:
        operand, axis = 1, numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
    if operand == 1:
        others = [out for out in range(index_rank + len(numbers.offset_dims)) if out not in numbers.offset_dims]
        return others[axis] if axis < index_rank else None
    kept = without(axis, (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims))
    return None if kept is None or params["slice_sizes"][axis] != shapes[0][axis] else numbers.offset_dims[kept]


def _scatter(params: Params, shapes: Sequence[Shape], operand: int, axis: int) -> int | None:
    numbers = params["dimension_numbers"]
    indexed = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = zip((out for out in range(len(shapes[0])) if out not in indexed), numbers.update_window_dims)
    for out, update in windows:
        if (operand, axis) in ((0, out), (2, update)) and shapes[0][out] == shapes[2][update]:
            return out
    return None


_RULES: dict[str, Rule] = {
    **dict.fromkeys(REDUCTIONS, _removing("axes")),
    **dict.fromkeys((*CUMULATIVE, "split", "top_k"), _along("axis")),
    **dict.fromkeys(WINDOWS, _window),
    **dict.fromkeys(("scatter", "scatter-add", "scatter-sub", "scatter-mul", "scatter-min", "scatter-max"), _scatter),
    "broadcast_in_dim": lambda params, shapes, operand, axis: params["broadcast_dimensions"][axis],
    "concatenate": _along("dimension"),
    "conv_general_dilated": _convolution,
    "dot_general": _dot_general,
    "dynamic_slice": lambda params, shapes, _, axis: axis if params["slice_sizes"][axis] == shapes[0][axis] else None,
    "dynamic_update_slice": lambda params, shapes, _, axis: axis if shapes[0][axis] == shapes[1][axis] else None,
    "fft": lambda params, shapes, _, axis: axis if axis < len(shapes[0]) - len(params["fft_lengths"]) else None,
    "gather": _gather,
    "pad": lambda params, shapes, operand, axis: None if any(params["padding_config"][axis]) else axis,
    "rev": _along("dimensions"),
    "slice": _slice,
    "sort": _along("dimension"),
    "squeeze": _removing("dimensions"),
    "stack": lambda params, shapes, operand, axis: axis + (axis >= params["axis"]),
    "tile": lambda params, shapes, operand, axis: axis if params["reps"][axis] == 1 else None,
    "transpose": lambda params, shapes, operand, axis: list(params["permutation"]).index(axis),
    "unstack": _removing("axis"),
}
