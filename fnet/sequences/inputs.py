"""Which of a model's inputs are sequences, and with what steps."""

from dataclasses import dataclass
from typing import Any

import jax

from ..layers import _inputs
from .padded import Padded, checked, is_padded
from .steps import Steps


@dataclass(frozen=True, eq=False)
class Stepped:
    """An array (N, T, ...) with its steps, on its way into or out of a function that is followed. A pytree's leaf.

    Attributes:
        streamed: it is one chunk of a longer sequence.
        is_shared: its steps were given for several inputs at once.
        problem: why a loss cannot leave out its padding. Without `steps`, it is not laid out as a sequence at all.
    """

    values: Any
    steps: Steps | None
    streamed: bool = False
    is_shared: bool = False
    problem: str | None = None


def has_padded(tree: Any) -> bool:
    return any(map(is_padded, jax.tree.leaves(tree, is_leaf=is_padded)))


def from_padded(tree: Any, owner: str, streamed: bool = False) -> Any:
    """The tree with each `Padded` checked, as a `Stepped`."""

    def convert(leaf: Any) -> Any:
        if not is_padded(leaf):
            return leaf
        padded = checked(leaf, owner)
        return Stepped(padded.values, Steps(padded.lengths), streamed)

    return jax.tree.map(convert, tree, is_leaf=is_padded)


def to_padded(tree: Any) -> Any:
    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Stepped) and leaf.steps and leaf.steps.lengths is not None:
            return Padded(leaf.values, leaf.steps.lengths)
        return values_of(leaf)

    return jax.tree.map(convert, tree)


def values_of(tree: Any) -> Any:
    """Without any steps."""
    return jax.tree.map(lambda x: x.values if isinstance(x, Stepped | Padded) else x, tree, is_leaf=is_padded)


def with_steps(x: Any, streaming: bool, lengths: Any = None, cont: Any = None) -> Any:
    """A model's input, with each of its sequences as a `Stepped`."""
    if lengths is not None and has_padded(x):
        raise ValueError("the model: got both lengths= and a Padded; make each input that has lengths a Padded")
    leaves, structure = jax.tree.flatten(from_padded(x, "the model", streaming))
    if lengths is None and cont is None and not streaming:
        return jax.tree.unflatten(structure, leaves)
    ranks = [_rank(leaf) for leaf in leaves]
    if min(ranks, default=NOT_A_SEQUENCE) == NOT_A_SEQUENCE:
        raise ValueError("the model: lengths, cont and stream need an input of shape (N, T, ...)")
    shapes = {i: values_of(leaves[i]).shape[:2] for i, rank in enumerate(ranks) if rank == min(ranks)}
    if cont is None:
        shapes = {i: shape for i, shape in shapes.items() if not isinstance(leaves[i], Stepped)}
    elif (given := _inputs.array(cont).shape) in shapes.values():
        shapes = {i: shape for i, shape in shapes.items() if shape == given}
    if len(set(shapes.values())) > 1:
        raise ValueError(
            f"the model: its inputs start with shapes {sorted(set(shapes.values()))}, so which has the time axis is "
            "unclear; make each sequence a fnet.Padded"
        )
    for shape in set(shapes.values()):
        lengths = None if lengths is None else _inputs.lengths("the model", lengths, *shape)
        cont = None if cont is None else _inputs.shaped("the model", "cont", cont, shape) != 0
    steps = Steps(lengths, cont)
    for i in shapes:
        own = leaves[i].steps._replace(cont=cont) if isinstance(leaves[i], Stepped) else steps
        leaves[i] = Stepped(values_of(leaves[i]), own, streaming, is_shared=lengths is not None or cont is not None)
    return jax.tree.unflatten(structure, leaves)


NOT_A_SEQUENCE = 3


def _rank(leaf: Any) -> int:
    """The inputs that rank lowest are the sequences: (N, T, D) and ids, then frames, then (N, T) of floats."""
    if isinstance(leaf, Stepped):
        return 0
    if getattr(leaf, "ndim", 0) < 2:
        return NOT_A_SEQUENCE
    if leaf.ndim == 3 or (leaf.ndim == 2 and not _inputs.is_float(leaf)):
        return 0
    return 1 if leaf.ndim > 3 else 2
