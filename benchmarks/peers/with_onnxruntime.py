"""An LSTM or a GRU as ONNX's own node, with constant weights and time first, as ONNX Runtime likes them."""

from functools import partial
from typing import Any

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from ..harness import Program

GATE_ORDERS = {"LSTM": [0, 3, 1, 2], "GRU": [1, 0, 2]}


def recurrent(kind: str, weights: dict[str, Any], x: Any, streams: bool = False) -> Program:
    """With `streams`, the carry is an input and an output."""
    hidden, order = len(weights["wh"]), GATE_ORDERS[kind]

    def reordered(w: Any) -> np.ndarray:
        blocks = np.split(np.asarray(w).T, len(order))
        return np.concatenate([blocks[gate] for gate in order])[None]

    bias = np.concatenate([reordered(weights["b"]), reordered(weights.get("bh", 0 * weights["b"]))], 1)
    constants = {"w": reordered(weights["wx"]), "r": reordered(weights["wh"]), "b": bias}
    carry = ["h", "c"][: streams * (1 + (kind == "LSTM"))]
    feeds = {"x": np.asarray(x).swapaxes(0, 1).copy()} | dict.fromkeys(carry, np.zeros((1, len(x), hidden), np.float32))
    outputs = ["y", *(f"next_{name}" for name in carry)]
    options = {"linear_before_reset": 1} if kind == "GRU" else {}
    graph = helper.make_graph(
        [helper.make_node(kind, ["x", *constants, "", *carry], outputs, hidden_size=hidden, **options)],
        kind,
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, array.shape) for name, array in feeds.items()],
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    call = partial(onnxruntime.InferenceSession(model.SerializeToString()).run, None, feeds)
    return Program("onnxruntime", call, [call()[0][:, 0].swapaxes(0, 1)])
