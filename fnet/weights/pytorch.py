"""Loading PyTorch's weights: right, or refused."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from ..core import module, trees
from ..core.module import Module
from ..core.scope import Layer, Scope
from ..core.trees import Tree
from ..modules.attention import MultiHeadAttention, PositionEmbed, Projection
from ..modules.basic import Dense, Embed, PReLU
from ..modules.convolution import Conv, ConvTranspose
from ..modules.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from ..modules.recurrent import GRU, LSTM, RNN
from ..sequences.inputs import values_of
from . import file, flattening
from .native import expected

NORMS = {"scale": "weight", "bias": "bias", "mean": "running_mean", "var": "running_var"}
NAMES: dict[Any, dict[str, str]] = {
    (Dense, Projection, Conv, ConvTranspose): {"w": "weight", "b": "bias"},
    (BatchNorm, GroupNorm, LayerNorm, RMSNorm): NORMS,
    (Embed, PositionEmbed): {"table": "weight"},
    PReLU: {"slope": "weight"},
}
RECURRENT_NAMES = {"wx": "weight_ih", "wh": "weight_hh", "b": "bias_ih", "bh": "bias_hh"}


class Source(NamedTuple):
    """One of our arrays is the sum of PyTorch's entries `names`, with their axes in this `order`."""

    names: tuple[str, ...]
    order: tuple[int, ...]


def load_torch(
    source: Mapping[str, Any] | str | os.PathLike[str],
    model: Module,
    x: Any,
    *,
    skip: str | Sequence[str] = (),
    rename: Mapping[str, str] | Callable[[str], str] | None = None,
    key: jax.Array | None = None,
    **sides: Any,
) -> tuple[Tree, Tree]:
    """The `(params, state)` of `model` on inputs like `x`, from a state dict or a safetensors file.

    Children must have PyTorch's names. Missing, unused and misshapen entries are all listed in one error.

    Args:
        skip: dotted prefixes to leave out on both sides, such as `"fc"` for a new head.
        rename: PyTorch's dotted prefixes and ours, or a function from its names to ours. Applied before `skip`.
        key: initialises what is skipped.
    """
    entries = _renamed(_read(source), rename)
    skipped = [tuple(prefix.split(".")) for prefix in ([skip] if isinstance(skip, str) else skip)]
    # Lengths change neither a weight's shape nor its layout.
    x, sides = values_of((x, {name: value for name, value in sides.items() if name not in ("lengths", "cont")}))
    needed, owners = expected(model, x, sides), _owners(model, x, sides)

    def is_skipped(*names: str) -> bool:
        return any(trees.is_under(tuple(name.split(".")), skipped) for name in names)

    sources = {path: _source(path[1:], array.ndim, owners) for path, array in needed.items()}
    wanted = {path: found for path, found in sources.items() if not is_skipped(trees.dotted(path[1:]), *found.names)}
    faults = list(_faults(wanted, needed, entries))
    used = {name for found in sources.values() for name in found.names}
    faults += [
        f"unused: {name} {array.shape}"
        for name, array in entries.items()
        if name not in used and not is_skipped(name) and not name.endswith("num_batches_tracked")
    ]
    if faults:
        raise ValueError("\n  ".join(["load_torch: the weights do not fit the model; see skip= and rename=", *faults]))

    loaded = {
        path: np.sum([entries[name] for name in names], 0, needed[path].dtype).transpose(order)
        for path, (names, order) in wanted.items()
    }
    for path, order in flattening.row_orders(model, x, sides, [path[1:] for path in wanted]).items():
        for kind in ("params", "state"):
            if len(loaded.get((kind, *path), ())) == len(order):
                loaded[kind, *path] = loaded[kind, *path][order]
    if len(loaded) < len(needed):
        params, state = model.init(jax.random.key(0) if key is None else key, x, **sides)
        loaded = trees.flatten({"params": params, "state": state}) | loaded
    result = trees.nest({path: jnp.asarray(array) for path, array in loaded.items()})
    return result.get("params", {}), result.get("state", {})


def _read(source: Any) -> dict[str, np.ndarray]:
    if isinstance(source, str | os.PathLike):
        return file.decode_tensors(Path(source).read_bytes(), source)[0]
    if not isinstance(source, Mapping):
        raise ValueError(f"load_torch: got a {type(source).__name__}, but needs a state_dict() or a safetensors path")

    def as_array(name: str, value: Any) -> np.ndarray:
        if hasattr(value, "detach"):  # NumPy has no bfloat16
            value = (value.double() if value.is_floating_point() else value).detach().cpu()
        if isinstance(value, Mapping):
            raise ValueError(f"load_torch: {name!r} is a dict, not a tensor; pass the state dict that is inside")
        return np.asarray(value)

    return {name: as_array(name, value) for name, value in source.items()}


def _renamed(entries: dict[str, np.ndarray], rename: Any) -> dict[str, np.ndarray]:
    for wrapper in ("module.", "_orig_mod.", "module."):  # DataParallel and torch.compile, in either order
        if entries and all(name.startswith(wrapper) for name in entries):
            entries = {name.removeprefix(wrapper): array for name, array in entries.items()}

    def by_prefix(name: str) -> str:
        for old in sorted(rename or (), key=len, reverse=True):
            if f"{name}.".startswith(prefix := old.rstrip(".") + "."):
                return f"{rename[old].rstrip('.')}.{name[len(prefix) :]}".strip(".")
        return name

    renamed: dict[str, np.ndarray] = {}
    for name, array in entries.items():
        if (new := rename(name) if callable(rename) else by_prefix(name)) in renamed:
            raise ValueError(f"load_torch: rename gives two entries the name {new!r}")
        renamed[new] = array
    return renamed


def _owners(model: Module, x: Any, sides: Mapping[str, Any]) -> dict[trees.Path, Layer]:
    """The layer at each path."""
    owners = {}

    def observe(scope: Scope, layer: Layer, x: Any, **keywords: Any) -> Any:
        owners[scope.path] = flattening.unwrapped(layer)
        return scope.inline(layer, x, **keywords)

    jax.eval_shape(
        lambda: module.run(
            model, {}, {}, x, sides, train=False, key=jax.random.key(0), initializing=True, observer=observe
        )[0]
    )
    return owners


def _source(path: trees.Path, rank: int, owners: Mapping[trees.Path, Layer]) -> Source:
    *parents, name = path
    owner, grandparent = owners[tuple(parents)], owners[tuple(parents[:-1])] if parents else None
    # A matrix is (out, in), and a kernel (out, in, *size); a transposed convolution swaps the two on both sides.
    transposed = (*range(2, rank), 1, 0) if rank > 1 else tuple(range(rank))
    if isinstance(grandparent, LSTM | GRU | RNN) and name in RECURRENT_NAMES:
        parts = ["b", "bh"] if name == "b" and not isinstance(grandparent, GRU) else [name]
        return Source(
            tuple(trees.dotted((*parents[:-1], f"{RECURRENT_NAMES[p]}_{parents[-1]}")) for p in parts), transposed
        )
    for kinds, names in NAMES.items():
        if isinstance(owner, kinds):
            joiner = "_" if isinstance(grandparent, MultiHeadAttention) and parents[-1] != "out_proj" else "."
            full = joiner.join(filter(None, (".".join(parents), names[name])))
            return Source((full,), transposed if name == "w" else tuple(range(rank)))
    return Source((trees.dotted(path),), tuple(range(rank)))  # a user's own array, as it is


def _faults(
    wanted: Mapping[trees.Path, Source], needed: Mapping[trees.Path, Any], entries: Mapping[str, Any]
) -> Iterator[str]:
    for path, (names, order) in wanted.items():
        shape = tuple(needed[path].shape[axis] for axis in np.argsort(order))
        for name in names:
            if name not in entries:
                yield f"missing: {name} {shape}"
            elif entries[name].shape != shape:
                yield f"misshapen: {name} has shape {entries[name].shape}, but the model needs {shape}"
