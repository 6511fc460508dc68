"""Neural network layers as pure functions from arrays to arrays: batch first, channels last."""

from .activations import elu, gelu, prelu, relu, relu6, sigmoid, silu, softmax, softplus, tanh
from .attending import attention, rotary
from .broadcasting import broadcast, scale
from .convolution import conv, conv_transpose
from .linear import dense, embed, gemm
from .normalization import batch_norm, group_norm, layer_norm, local_response_norm, rms_norm
from .pooling import adaptive_avg_pool, avg_pool, max_pool
from .recurrent import gru, lstm, lstm_unit, recur, rnn
from .regularization import dropout
from .resizing import resize

__all__ = [
    "adaptive_avg_pool",
    "attention",
    "avg_pool",
    "batch_norm",
    "broadcast",
    "conv",
    "conv_transpose",
    "dense",
    "dropout",
    "elu",
    "embed",
    "gelu",
    "gemm",
    "group_norm",
    "gru",
    "layer_norm",
    "local_response_norm",
    "lstm",
    "lstm_unit",
    "max_pool",
    "prelu",
    "recur",
    "relu",
    "relu6",
    "resize",
    "rms_norm",
    "rnn",
    "rotary",
    "scale",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
]
