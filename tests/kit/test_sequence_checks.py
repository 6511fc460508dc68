"""`check_layer` on modules that look after their own padding and chunks, well or badly."""

import jax.numpy as jnp
import pytest
from jax import lax

import fnet
from fnet.testing import check_layer

from ..sequences.alone import module_of
from ..support import normal

X, LENGTHS = normal(3, 4, 2), [4, 2, 0]


def passed_on(f):
    return module_of(lambda scope, x: scope.pass_on(f(x), scope.steps(x)))


def running_sum(keeps):
    def forward(scope, x):
        y = scope.carry("total", (len(x), 2), x.dtype)[:, None] + jnp.cumsum(x, 1)
        scope.set_carry("total", keeps(scope.carry("total", (len(x), 2), x.dtype), x))
        return y

    return module_of(forward)


def from_the_start(scope, x):
    return scope("conv", fnet.Conv(2, 1), x + jnp.sin(jnp.arange(x.shape[1], dtype=x.dtype))[None, :, None])


@pytest.mark.parametrize(
    ("model", "sides"),
    [
        (
            fnet.Sequential(fnet.Conv(2, 3, stride=2, padding="causal"), fnet.GRU(2)),
            {"lengths": LENGTHS, "cont": X[..., 0] > 0},
        ),
        (running_sum(lambda total, x: total + x.sum(1)), {}),
        (module_of(from_the_start), {"lengths": LENGTHS, "stream": False}),
    ],
)
def test_sound_modules_pass(model, sides):
    check_layer(model, X, dtypes=(), **sides)


@pytest.mark.parametrize(
    ("model", "sides", "message"),
    [
        (passed_on(lambda x: jnp.sort(abs(x), 1)), {"lengths": LENGTHS}, "rows alone: row 1 of output 0"),
        (passed_on(lambda x: x[:, ::2]), {"lengths": LENGTHS}, "row 1 has 2 steps in an output, but 1 alone"),
        (
            passed_on(lambda x: x + (x - lax.stop_gradient(x)) * x.shape[1]),
            {"lengths": LENGTHS},
            "rows alone: the gradient",
        ),
        (fnet.Sequential(lambda x: jnp.sort(x, 1)), {"lengths": LENGTHS}, "cannot follow"),
        (running_sum(lambda total, x: x.sum(1)), {}, "chunks against the whole"),
        (module_of(from_the_start), {"lengths": LENGTHS}, "chunks against the whole"),
    ],
)
def test_faults_are_found(model, sides, message):
    with pytest.raises(AssertionError, match=message):
        check_layer(model, X, **sides)
