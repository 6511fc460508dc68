"""A recurrent cell and its gradient as elementwise programs, derived from the cell's function."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from .elementwise import Graph, Node, Program, Unsupported

Operations = Mapping[str, Callable[..., Any]]
Values = Sequence[Any]


class Cell(NamedTuple):
    """One step, cut at the values that a backward pass keeps. Its methods run on any engine's `operations`."""

    gates: int
    states: int
    forward: Program
    backward: Program

    @property
    def kept(self) -> int:
        return len(self.forward.outputs) - self.states

    @property
    def adds_products(self) -> bool:
        """Whether `from_x` and `from_h` have the same gradients, as when the cell uses only their sums."""
        return self.backward.outputs[: self.gates] == self.backward.outputs[self.gates : 2 * self.gates]

    def advance(self, operations: Operations, from_x: Values, from_h: Values, state: Values) -> tuple[Values, Values]:
        """The next state, and what is kept."""
        outputs = self.forward(operations, [*from_x, *from_h, *state])
        return outputs[: self.states], outputs[self.states :]

    def retreat(self, operations: Operations, kept: Values, state: Values, d_next: Values) -> tuple[Values, ...]:
        """The gradients of `from_x`, of `from_h`, and of the state apart from its way through `from_h`."""
        outputs = self.backward(operations, [*kept, *state, *d_next])
        return outputs[: self.gates], outputs[self.gates : 2 * self.gates], outputs[2 * self.gates :]


def derive(
    function: Callable[..., Any], gates: int, states: int, shape: tuple[int, ...], dtype: np.dtype
) -> Cell | None:
    """None unless `function(from_x, from_h, state)` is elementwise, closes over no array, and uses known operations."""

    def with_gradient(arguments: Any, d_next: Any) -> Any:
        following, pull_back = jax.vjp(function, *arguments)
        return following, pull_back(d_next)

    block, graph = jax.ShapeDtypeStruct(shape, dtype), Graph(dtype)
    arguments = (block,) * gates, (block,) * gates, (block,) * states
    inputs, d_next = (tuple(graph.input() for _ in range(count)) for count in (2 * gates + states, states))
    try:
        graph.read(jax.make_jaxpr(function)(*arguments), inputs)  # first, since not everything has a gradient
        outputs = tuple(graph.read(jax.make_jaxpr(with_gradient)(arguments, arguments[2]), inputs + d_next))
    except Unsupported:
        return None
    nodes, state, following, gradients = graph.nodes, inputs[2 * gates :], outputs[:states], outputs[states:]
    kept = _worth_keeping(nodes, state, d_next, gradients)
    return Cell(
        gates, states, Program(nodes, inputs, following + kept), Program(nodes, kept + state + d_next, gradients)
    )


def _worth_keeping(nodes: Sequence[Node], state: Values, d_next: Values, gradients: Values) -> tuple[int, ...]:
    """The forward values that the gradient reads, less those that follow from the state and the ones before them.

    For an LSTM these are its four gates.
    """
    backward = set(d_next)
    for index, node in enumerate(nodes):
        if backward.intersection(node.operands):
            backward.add(index)
    read = set(gradients)
    for index in reversed(range(len(nodes))):
        if index in read and (index in backward or nodes[index].is_flag):  # a flag cannot be stored
            read.update(nodes[index].operands)
    kept, at_hand = [], set(state)
    for index, node in enumerate(nodes):
        if node.operation != "input" and at_hand.issuperset(node.operands):
            at_hand.add(index)
        elif index in read and index not in at_hand and index not in backward and not node.is_flag:
            at_hand.add(index)
            kept.append(index)
    return tuple(kept)
