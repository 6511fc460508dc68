"""The LSTM and the GRU, forward plus backward. With `--forward`: inference, and a streamed step."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import jax

import fnet

from . import harness, single
from .harness import Case, Program

# (N, T, D, H)
SHAPES = [
    (1, 200, 32, 64),
    (1, 100, 256, 512),
    (4, 1000, 16, 32),
    (8, 64, 512, 1024),
    (16, 500, 16, 32),
    (16, 200, 64, 128),
    (20, 35, 650, 650),
    (32, 100, 128, 256),
    (64, 50, 32, 64),
    (64, 32, 256, 512),
    (128, 16, 128, 128),
    (256, 64, 32, 128),
]
FRESH_SHAPES = [
    (2, 333, 7, 50),
    (6, 97, 100, 300),
    (24, 151, 40, 96),
    (50, 23, 200, 200),
    (12, 41, 300, 800),
    (190, 37, 12, 72),
]
STREAMED_SHAPES = [(1, 1, 32, 32), (1, 1, 256, 256), (1, 1, 1024, 1024), (16, 1, 128, 128)]
FRESH_STREAMED_SHAPES = [(1, 1, 40, 100), (2, 1, 80, 600), (7, 1, 300, 300)]


def programs(model: fnet.Module, shape: tuple[int, ...], options: Namespace) -> Iterator[Program]:
    yield from single.programs(model, shape, ("flax", "equinox"), not options.forward, options.dtype)
    if options.forward and options.dtype == "float32":
        from .peers import with_onnxruntime

        x = harness.normal(*shape)
        yield with_onnxruntime.recurrent(type(model).__name__, model.init(jax.random.key(0), x)[0]["l0"], x)


def streamed(model: fnet.Module, shape: tuple[int, ...]) -> Iterator[Program]:
    from .peers import with_onnxruntime

    x = harness.normal(*shape)
    params, _ = model.init(jax.random.key(0), x)
    call = partial(jax.jit(model.stream), params, {}, model.zero_carry(x), x)
    yield Program("fnet", call, [call()[0]])
    yield with_onnxruntime.recurrent(type(model).__name__, params["l0"], x, streams=True)


def cases(options: Namespace) -> Iterator[Case]:
    for kind, gates in ((fnet.LSTM, 4), (fnet.GRU, 3)):
        for batch, steps, features, hidden in FRESH_SHAPES if options.fresh else SHAPES:
            yield Case(
                f"{kind.__name__} {batch}x{steps}x{features} to {hidden}",
                partial(programs, kind(hidden), (batch, steps, features), options),
                1e-3 if options.dtype == "float32" else 3e-2,
                (2 if options.forward else 6) * batch * steps * (features + hidden) * gates * hidden,
                options.dtype,
            )
    for kind in (fnet.LSTM, fnet.GRU) if options.forward else ():
        for batch, _, features, hidden in FRESH_STREAMED_SHAPES if options.fresh else STREAMED_SHAPES:
            name = f"{kind.__name__}, a streamed step of {batch}x{features} to {hidden}"
            yield Case(name, partial(streamed, kind(hidden), (batch, 1, features)))
