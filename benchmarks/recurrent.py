"""The LSTM and the GRU, forward plus backward."""

from argparse import Namespace
from collections.abc import Iterator
from functools import partial

import fnet

from . import single
from .harness import Case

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


def cases(options: Namespace) -> Iterator[Case]:
    for kind, gates in ((fnet.LSTM, 4), (fnet.GRU, 3)):
        for batch, steps, features, hidden in FRESH_SHAPES if options.fresh else SHAPES:
            flops = (2 if options.forward else 6) * batch * steps * (features + hidden) * gates * hidden
            yield Case(
                f"{kind.__name__} {batch}x{steps}x{features} to {hidden}",
                partial(
                    single.programs,
                    kind(hidden),
                    (batch, steps, features),
                    ("flax", "equinox"),
                    not options.forward,
                    options.dtype,
                ),
                1e-3 if options.dtype == "float32" else 3e-2,
                flops,
                options.dtype,
            )
