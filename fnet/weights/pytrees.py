"""Any pytree as named arrays and a JSON outline, without pickle."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_SCALARS = (bool, int, float, str, type(None))
_CONTAINERS = {"list": list, "tuple": tuple}


def encode(tree: Any) -> tuple[dict[str, np.ndarray], Any]:
    arrays: dict[str, np.ndarray] = {}

    def outline(node: Any, path: tuple[Any, ...]) -> Any:
        if type(node) in _SCALARS:
            return {"value": node}
        if isinstance(node, jax.Array | np.ndarray | np.generic):
            name = jax.tree_util.keystr(path) or "value"
            if isinstance(node, jax.Array) and jnp.issubdtype(node.dtype, jax.dtypes.prng_key):
                arrays[name] = np.asarray(jax.random.key_data(node))
                return {"array": name, "kind": "key", "impl": str(jax.random.key_impl(node))}
            arrays[name] = np.asarray(node)
            kind = "jax" if isinstance(node, jax.Array) else "numpy" if isinstance(node, np.ndarray) else "scalar"
            return {"array": name, "kind": kind}
        children, _ = jax.tree.flatten_with_path(node, is_leaf=lambda child: child is not node)
        if jax.tree_util.all_leaves([node]):
            raise ValueError(f"cannot store the {type(node).__name__} at {jax.tree_util.keystr(path) or 'the root'}")
        result = {"node": type(node).__name__, "children": [outline(child, path + key) for key, child in children]}
        result["keys"] = [outline(key[0].key if isinstance(node, dict) else str(key[0]), ()) for key, _ in children]
        return result

    return arrays, outline(tree, ())


def decode(arrays: Mapping[str, np.ndarray], outline: Any, like: Any = None, path: str = "the tree") -> Any:
    """The tree. `like` gives the nodes other than dicts, lists and tuples, and the shapes that are expected."""
    if "value" in outline:
        if not isinstance(like, _SCALARS) and np.shape(like) != ():
            raise ValueError(f"{path} is {outline['value']!r} in the file, but needs shape {np.shape(like)}")
        return outline["value"]
    if "array" in outline:
        leaf = _leaf(arrays[outline["array"]], outline, path)
        if like is not None and leaf.shape != getattr(like, "shape", () if isinstance(like, _SCALARS) else None):
            raise ValueError(f"{path} has shape {leaf.shape} in the file, but needs {jax.tree.map(jnp.shape, like)}")
        return leaf
    kind, keys = outline["node"], [decode(arrays, key) for key in outline["keys"]]
    if like is None:
        if kind != "dict" and kind not in _CONTAINERS:
            raise ValueError(f"{path} is a {kind}, which only an example can rebuild; pass like=")
        children = [decode(arrays, child, None, f"{path}.{key}") for key, child in zip(keys, outline["children"])]
        return dict(zip(keys, children)) if kind == "dict" else _CONTAINERS[kind](children)
    examples, structure = jax.tree.flatten_with_path(like, is_leaf=lambda child: child is not like)
    needed = [key[0].key if isinstance(like, dict) else str(key[0]) for key, _ in examples if key]
    if keys != needed or jax.tree_util.all_leaves([like]):
        raise ValueError(f"{path} is a {kind} of {keys} in the file, but needs a {type(like).__name__} of {needed}")
    children = [
        decode(arrays, child, example, f"{path}.{key}")
        for key, child, (_, example) in zip(keys, outline["children"], examples)
    ]
    return jax.tree.unflatten(structure, children)


def parts(arrays: Mapping[str, np.ndarray], outline: Any, names: tuple[str, ...]) -> dict[str, Any]:
    """Only the named entries of a stored dict."""
    entries = zip(outline.get("keys", ()), outline.get("children", ()))
    return {key["value"]: decode(arrays, child) for key, child in entries if key.get("value") in names}


def _leaf(array: np.ndarray, outline: Any, path: str) -> Any:
    if outline["kind"] == "key":
        return jax.random.wrap_key_data(jnp.asarray(array), impl=outline["impl"])
    if outline["kind"] != "jax":
        return array[()] if outline["kind"] == "scalar" else array
    if jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise ValueError(f"{path} is {array.dtype} in the file; enable jax_enable_x64 to read it whole")
    return jnp.asarray(array)
