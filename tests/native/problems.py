"""Seeded recurrent problems, and their comparison with the NumPy reference and the plain engine."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from fnet import layers
from fnet.testing import assert_close

from .. import reference
from ..layers.catalogue import with_gradients
from ..support import normal, recurrent_weights

TOLERANCES = {"float64": 1e-11, "float32": 1e-4, "float16": 1e-2, "bfloat16": 8e-2}


class Problem(NamedTuple):
    cell: str
    shape: tuple[int, int, int, int]
    dtype: str = "float32"
    has_sides: bool = False

    def __str__(self):
        return f"{self.cell}-{'x'.join(map(str, self.shape))}-{self.dtype}{'-sides' * self.has_sides}"

    def arguments(self):
        """The differentiated ones, and the others."""
        (batch, steps, features, hidden), real = self.shape, np.float64 if self.dtype == "float64" else np.float32
        x, weights = normal(batch, steps, features), recurrent_weights(self.cell, features, hidden, 2 * self.has_sides)
        weights["wh"] *= 2 / hidden**0.5
        weights["wx"] *= 2 / features**0.5
        h, c = (normal(batch, hidden, seed=seed, dtype=real) for seed in (1, 2))
        sides, static = {}, []
        if self.has_sides:
            lengths = (np.arange(batch) * 7 + steps) % (steps + 1)
            sides = {"lengths": lengths, "cont": normal(batch, steps) > -1, "reverse": bool(hidden % 2)}
            x[np.arange(steps) >= lengths[:, None]] = np.nan
            static = [normal(batch, 2)]
        x, weights, static = jax.tree.map(lambda a: a.astype(jnp.dtype(self.dtype)), (x, weights, static))
        return (x, weights, (h, c) if self.cell == "lstm" else h, *static), sides

    def results(self, engine="auto"):
        """Outputs and gradients, from a program that is lowered anew."""
        arguments, sides = self.arguments()

        def f(x, weights, carry, static=None):
            return getattr(layers, self.cell)(x, weights, carry, static=static, engine=engine, **sides)

        jax.config.update("jax_enable_x64", self.dtype == "float64")  # for the threads of callbacks too
        try:
            return jax.device_get(jax.jit(with_gradients(f))(*arguments))
        finally:
            jax.config.update("jax_enable_x64", False)

    def check(self, results):
        close = partial(assert_close, tolerance=TOLERANCES[self.dtype])
        arguments, sides = self.arguments()
        x, weights, carry, *static = jax.tree.map(lambda a: a.astype(np.float64), arguments)
        close(results[0][0], reference.recurrent(self.cell, x, weights, carry, static=[*static, None][0], **sides)[0])
        close(results, self.results("plain"))


def random_problem(seed):
    """Sizes around the widths of vectors, tiles, chunks and groups. The dtype and the cell take turns."""
    random = np.random.default_rng(seed)
    batch, steps = [(1, 1), (2, 2), (1, 150), (9, 33), (110, 7), (13, 1), (26, 12), (300, 2)][seed % 8]
    features, hidden = (int(np.exp(random.uniform(0, np.log(most)))) for most in (140, 100))
    if seed % 5 == 0:
        hidden, steps = int(random.integers(200, 540)), min(steps, 9)
    dtype = ["float32", "bfloat16", "float32", "float64", "float32", "float16", "bfloat16"][seed % 7]
    return Problem(["lstm", "gru", "rnn"][seed % 3], (batch, steps, features, hidden), dtype, random.random() < 0.5)
