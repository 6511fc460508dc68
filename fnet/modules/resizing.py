"""The resize module, and resizing a time axis whose rows have different lengths."""

from dataclasses import KW_ONLY
from fractions import Fraction

import jax.numpy as jnp
import numpy as np
from jax import Array

from .. import layers
from ..core.module import Module
from ..core.scope import Scope
from ..core.sealing import over_steps
from ..layers import _inputs, _sampling, resizing
from ..layers._window import Sizes
from ..sequences.steps import Steps, bounds, resampled_cont, take_steps
from . import _time


class Resize(Module):
    """`layers.resize`, to a `size` or by a `factor`. `cont` can pass through a whole-number factor."""

    size: Sizes | None = None
    _: KW_ONLY
    factor: float | tuple[float, ...] | None = None
    method: str = "linear"
    sampling: str = "center"
    antialias: bool = False
    border: str = "replicate"
    fill: float = 0
    engine: str = "auto"

    @over_steps
    def forward(self, scope: Scope, x: Array) -> Array:
        mode = resizing.checked_mode(x, self.method, self.sampling, self.antialias, self.border)
        sizes, factors = resizing.checked_sizes(x, self.size, self.factor)
        options = {**mode._asdict(), "fill": self.fill, "engine": self.engine}
        steps = _time.refuse("Resize", scope, x, "it reads across the chunk's ends", cont=False)
        if steps.lengths is None and steps.cont is None:
            return layers.resize(x, self.size, factor=self.factor, **options)
        if steps.cont is not None and (factors[0] is None or factors[0].denominator != 1):
            raise ValueError("Resize: it cannot take cont, because only a whole-number factor keeps the boundaries")
        y, steps = self._resize_time(x, steps, mode, sizes[0], factors[0])
        if factors[0] is None:
            y = layers.resize(y, sizes, **options)
        else:
            y = layers.resize(y, factor=(1, *factors[1:]), **options)  # type: ignore[arg-type]
        return scope.pass_on(resizing.restore_dtype(y, x.dtype), steps)

    def _resize_time(
        self, x: Array, steps: Steps, mode: _sampling.Mode, size: int, factor: Fraction | None
    ) -> tuple[Array, Steps]:
        """Each sequence gets its own table, made on the device with the host's integer arithmetic."""
        batch, length = x.shape[:2]
        per_input = factor.numerator if factor and mode.sampling != "corners" and mode.method != "area" else size
        if 4 * (length + 1) * per_input >= np.iinfo(jnp.arange(0).dtype).max:
            raise ValueError(f"Resize: {length} to {size} steps with lengths or cont needs jax_enable_x64")

        def resized(n: Array) -> Array:
            return size * (n > 0) if factor is None else n * factor.numerator // factor.denominator

        output = np.arange(size)
        anchors = np.minimum(output // (factor.numerator if factor and steps.cont is not None else size), length - 1)
        start, end = (bound[:, anchors, None] for bound in bounds(steps, batch, length))
        n = jnp.maximum(end - start, 1)
        m = jnp.maximum(resized(n), 1)
        i = jnp.minimum(output[None, :, None] - (0 if steps.cont is None else resized(start)), m - 1)
        every_length = np.arange(1, length + 1)
        taps = _sampling.tap_count(np, mode, every_length, np.maximum(resized(every_length), 1), factor)  # type: ignore[arg-type]
        indices, weights = _sampling.table(jnp, mode, i, n, m, factor, taps)
        seen = take_steps(x, (start + indices).reshape(batch, size * taps)).reshape(batch, size, taps, *x.shape[2:])
        if mode.method == "nearest":
            y = seen[:, :, 0]
        else:
            y = (_inputs.widen(seen) * _inputs.trailing(weights, seen.ndim).astype(_inputs.wide(x.dtype))).sum(2)
            if mode.border == "constant":
                y = resizing.with_fill(y, _inputs.trailing(1 - weights.sum(-1), y.ndim), self.fill)
        lengths = None if steps.lengths is None else resized(steps.lengths)
        return y, Steps(lengths, resampled_cont(steps.cont, anchors))
