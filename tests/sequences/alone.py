"""The reference for every test here: each row on its own, unpadded, with nothing followed."""

import jax
import jax.numpy as jnp
import numpy as np

import fnet
from fnet.testing import assert_close

from ..support import KEY, normal


def module_of(forward):
    return type("Custom", (fnet.Module,), {"forward": lambda self, scope, x: forward(scope, x)})()


def weights_for(model, x, **sides):
    """Without compiling `init`."""
    params, state = jax.eval_shape(lambda: model.init(KEY, x, **sides))
    leaves, structure = jax.tree.flatten(params)
    params = structure.unflatten([jnp.asarray(normal(*p.shape, seed=n, scale=0.5)) for n, p in enumerate(leaves)])
    return params, jax.tree.map(lambda s: jnp.ones(s.shape, s.dtype), state)


def with_nan_padding(x, lengths):
    real = np.arange(x.shape[1]) < np.asarray(lengths)[:, None]
    return np.where(real.reshape(real.shape + (1,) * (x.ndim - 2)), x, np.nan if x.dtype.kind == "f" else -7)


def _real_rows(y, rows):
    if isinstance(y, fnet.Padded):
        return [y.values[row : row + 1, : int(y.lengths[row])] for row in rows]
    return [y[row : row + 1] for row in rows]


def _loss(parts):
    return sum(jnp.sum(jnp.sin(part + 1)) for part in parts if jnp.issubdtype(part.dtype, jnp.floating)) + 0.0


def assert_rows_are_as_alone(model, x, lengths, rows=None, tolerance=1e-4):
    """In the output, and in the gradients of the parameters and the input. Gives the padded batch's output."""
    params, state = weights_for(model, x)
    rows = [row for row, length in enumerate(lengths) if length] if rows is None else rows
    inputs = params, jnp.asarray(with_nan_padding(x, lengths))

    def together(params, x):
        y = model.apply(params, state, fnet.Padded(x, lengths), train=False)[0]
        return _loss(parts := _real_rows(y, rows)), (parts, y)

    def apart(params, x):
        parts = [model.apply(params, state, x[row : row + 1, : lengths[row]], train=False)[0] for row in rows]
        return _loss(parts), parts

    got, (parts, y) = jax.grad(together, (0, 1), has_aux=True, allow_int=True)(*inputs)
    expected, alone = jax.grad(apart, (0, 1), has_aux=True, allow_int=True)(*inputs)
    assert_close(parts, alone, tolerance=tolerance, name="output")
    got, expected = (
        np.concatenate([[1], *(np.ravel(g) for g in jax.tree.leaves(side) if g.dtype != jax.dtypes.float0)])
        for side in (got, expected)
    )
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * np.abs(expected).max(), equal_nan=False)
    return y
