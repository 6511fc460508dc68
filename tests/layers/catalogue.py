"""One example of every public layer. Each takes a batch of 4 rows first."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import fnet
from fnet import layers

from ..support import KEY, normal, recurrent_weights

IMAGE, SEQUENCE, ROWS = normal(4, 5, 6, 4), normal(4, 5, 4), normal(4, 6)
C, STATS = (normal(4, seed=1), normal(4, seed=2)), {"mean": np.linspace(-1, 1, 4), "var": np.linspace(1, 2, 4)}
IDS = np.array([[0, 2], [2, 2], [1, 4], [3, 0]])


def with_gradients(f):
    """`(x, *weights) -> outputs, gradients`, for a scalar that is not linear in the outputs."""

    def loss(x, *weights):
        y = f(x, *weights)
        return sum(jnp.sin(leaf).sum() for leaf in jax.tree.leaves(y)), y

    def both(*args):
        floats = [
            index for index, arg in enumerate(args) if jnp.issubdtype(jax.tree.leaves(arg)[0].dtype, jnp.floating)
        ]
        return jax.grad(loss, floats, has_aux=True)(*args)[::-1]

    return both


def _recurrent(cell):
    def f(x, weights):
        # Made from x, so that they follow it when the batch is split.
        lengths, cont = 3 + 2 * (x[:, 0, 0] > 0), x[..., 1] > -0.5
        return getattr(layers, cell)(x, weights, lengths=lengths, cont=cont, reverse=cell == "gru")

    return f, SEQUENCE, recurrent_weights(cell, 4, 3)


def _leaky_cell(from_x, from_h, state):
    memory = 0.5 * state[1] + from_x[0] * jax.nn.sigmoid(from_h[1])
    return jnp.tanh(memory + from_h[0] * from_x[2]), memory


FUNCTIONS = {
    **{name: (getattr(layers, name), ROWS * 3) for name in "relu relu6 elu gelu silu sigmoid tanh softplus".split()},  # noqa: SIM905
    "prelu": (layers.prelu, IMAGE, C[0]),
    "softmax": (lambda x: layers.softmax(x, mask=x > -1), ROWS),
    "dense": (layers.dense, SEQUENCE, normal(4, 3), normal(3)),
    "dense/wide": (layers.dense, SEQUENCE, normal(4, 16), normal(16)),
    "gemm": (partial(layers.gemm, alpha=0.5, beta=2.0, transpose_b=True), SEQUENCE, normal(3, 4), normal(5, 1)),
    "embed": (layers.embed, IDS, normal(5, 3)),
    "scale": (partial(layers.scale, axis=1), IMAGE, normal(5, 6), normal(5, 6, seed=1)),
    "broadcast": (partial(layers.broadcast, lambda a, b: a * b, axes=(3, 1)), IMAGE, normal(4, 5)),
    "dropout": (partial(layers.dropout, rate=0.4, key=KEY), ROWS),
    "conv": (partial(layers.conv, stride=2), IMAGE, normal(3, 3, 4, 2), normal(2)),
    "conv/winograd": (layers.conv, IMAGE, normal(3, 3, 4, 2)),
    "conv/depthwise": (partial(layers.conv, groups=4), SEQUENCE, normal(3, 1, 4)),
    "conv/grouped": (partial(layers.conv, groups=2), SEQUENCE, normal(2, 2, 6)),
    "conv_transpose": (partial(layers.conv_transpose, stride=2), SEQUENCE, normal(3, 2, 4), normal(2)),
    "max_pool": (partial(layers.max_pool, window=(3, 2), stride=2, padding=(1, 0)), IMAGE),
    "avg_pool": (partial(layers.avg_pool, window=2, ceil_mode=True), IMAGE),
    "adaptive_avg_pool": (partial(layers.adaptive_avg_pool, size=(2, 4)), IMAGE),
    "resize": (partial(layers.resize, size=(8, 4)), IMAGE),
    "batch_norm": (lambda x, *c: layers.batch_norm(x, *c, STATS, train=True, mask=x[..., 0] > -1), IMAGE, *C),
    "layer_norm": (layers.layer_norm, SEQUENCE, *C),
    "rms_norm": (layers.rms_norm, SEQUENCE, C[0]),
    "group_norm": (partial(layers.group_norm, groups=2), IMAGE, *C),
    "local_response_norm": (partial(layers.local_response_norm, size=3, alpha=0.5), IMAGE),
    "lstm": _recurrent("lstm"),
    "gru": _recurrent("gru"),
    "rnn": _recurrent("rnn"),
    "recur": (lambda x, w: layers.recur(_leaky_cell, x, w, (x[:, 0, :3], x[:, 1, 1:])), *_recurrent("gru")[1:]),
    "lstm_unit": (lambda x: layers.lstm_unit(x, x[..., :1], x[..., 0] > 0), SEQUENCE),
    "attention": (lambda x: layers.attention(x, 2 - x, x * x, causal=True, cont=x[..., 0, 0] > -1), IMAGE / 2),
    "rotary": (layers.rotary, IMAGE),
}

MIXES_ROWS = {"batch_norm", "dropout"}

MODULES = [
    (fnet.Dense(3), SEQUENCE),
    (fnet.Embed(5, 3), IDS),
    (fnet.Scale(), IMAGE),
    (fnet.PReLU(per_channel=True), IMAGE),
    (fnet.Dropout(0.3), ROWS),
    (fnet.Flatten(), IMAGE),
    (fnet.Conv(2, 3), IMAGE),
    (fnet.ConvTranspose(2, 2, stride=2), SEQUENCE),
    (fnet.MaxPool(2), IMAGE),
    (fnet.AvgPool(2), IMAGE),
    (fnet.GlobalAvgPool(), IMAGE),
    (fnet.Resize(factor=2), SEQUENCE),
    (fnet.BatchNorm(), IMAGE),
    (fnet.LayerNorm(), SEQUENCE),
    (fnet.RMSNorm(), SEQUENCE),
    (fnet.GroupNorm(2), IMAGE),
    (fnet.LSTM(2, last=True), SEQUENCE),
    (fnet.GRU(2, bidirectional=True), SEQUENCE),
    (fnet.RNN(2, layers=2, dropout=0.2), SEQUENCE),
    (fnet.Recurrent(_leaky_cell, 2), SEQUENCE),
    (fnet.MultiHeadAttention(2), SEQUENCE),
    (fnet.PositionEmbed(6), SEQUENCE),
    (fnet.Sequential(fnet.Dense(3), layers.tanh), ROWS),
    (fnet.Residual(fnet.Dense(6)), ROWS),
    (fnet.Parallel(fnet.Dense(2), fnet.Dense(2), merge=sum), ROWS),
    (fnet.Remat(fnet.Sequential(fnet.BatchNorm(), fnet.Dropout(0.2))), ROWS),
]
