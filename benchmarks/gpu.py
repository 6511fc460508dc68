"""The GPU tests, then as much of the GPU benchmark as fits in the time. Run it from the repository's root."""

import argparse
import itertools
import os
import re
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import jax

import fnet
from fnet import Conv, ConvTranspose
from fnet.layers.kernels import cuda

from . import harness, models, report, single, zoo
from .harness import Case, Program

RECURRENT = [(16, 1000, 64), (256, 100, 128), (64, 300, 256), (16, 300, 512), (128, 100, 1024)]  # (N, T, H)
CLIFFS = [
    ("1-D transposed 16/8", ConvTranspose(128, 16, stride=8, padding=4), (16, 256, 256)),
    ("3-D transposed 4/2", ConvTranspose(32, 4, stride=2, padding=1), (4, 16, 16, 16, 64)),
    ("3x3 in 32 groups", Conv(256, 3, groups=32), (64, 28, 28, 256)),
]
MODELS = [
    zoo.Entry("ResNet-50", fnet.Sequential(*zoo.resnet50()), ((64, 224, 224, 3),)),
    zoo.Entry("MobileNetV2", fnet.Sequential(*zoo.mobilenet_v2()), ((64, 224, 224, 3),)),
]
TOLERANCE = 5e-2  # every library rounds float32 to TF32, each in its own order


def recurrent(model: fnet.Module, shape: tuple[int, ...], dtype: str) -> Iterator[Program]:
    yield from single.programs(model, shape, ["flax"], True, dtype)
    has_cudnn = isinstance(model, fnet.LSTM) and dtype == "float32"
    for engine in ["fused", *["cudnn"] * has_cudnn] * cuda.is_available():
        program = next(single.programs(replace(model, engine=engine), shape, [], True, dtype))
        yield replace(program, library=engine)


def whole(entry: zoo.Entry, shape: tuple[int, ...], stop: threading.Event) -> Iterator[Program]:
    """`fit` compiles for repeatable sums and a user's own `jit` does not, so they differ by what that costs."""
    batch, params, state = models.example(entry, shape)
    yield next(models.own_jit(entry, batch, params, state))
    yield models.through_fit(entry, batch, params, state, 10, stop)
    yield next(models.jax_peer("flax", entry, batch, params))
    if harness.HAS_TORCH:
        yield models.torch_step(entry, batch, params, False)


def cases(tiny: bool) -> Iterator[Case]:
    def sized(shape: tuple[int, ...]) -> tuple[int, ...]:
        return (2, *(min(size, 8) for size in shape[1:-1]), shape[-1]) if tiny else shape

    for dtype, (*rows, hidden), kind in itertools.product(
        ("bfloat16", "float32", "float16"), RECURRENT, (fnet.LSTM, fnet.GRU)
    ):
        shape = sized((*rows, hidden))
        yield Case(f"{kind.__name__} {dtype}, {shape}", partial(recurrent, kind(hidden), shape, dtype), TOLERANCE)
    for name, model, shape in CLIFFS:
        yield Case(f"{name}, {sized(shape)}", partial(single.programs, model, sized(shape), ["flax"], True), TOLERANCE)
    for entry in MODELS:
        shape, stop = (8, 64, 64, 3) if tiny else entry.shapes[0], threading.Event()
        yield Case(f"{entry.name}, {shape}", partial(whole, entry, shape, stop), TOLERANCE)
        stop.set()


def benchmark(match: str, tiny: bool) -> None:
    if harness.HAS_TORCH and cuda.is_available():
        import torch

        torch.set_default_device("cuda")
        torch.set_float32_matmul_precision("high")  # TF32, as in JAX
        torch.backends.cudnn.benchmark = True
    print(f"JAX {jax.__version__}, {jax.devices()[0].device_kind}")
    report.print_table((case for case in cases(tiny) if re.search(match, case.name)), 0.1)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--match", default="", help="only the cases whose name matches this regular expression")
    parser.add_argument("--only", choices=["tests", "benchmark"], help="one part, with no time limit")
    parser.add_argument("--minutes", type=float, default=9.5, help="for both parts")
    parser.add_argument("--tiny", action="store_true", help="small inputs, to try this command without a GPU")
    options = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # test processes and PyTorch share the GPU
    if options.only == "benchmark":
        return benchmark(options.match, options.tiny)
    if not options.tiny and not cuda.is_available():
        parser.error("JAX sees no NVIDIA GPU")
    tests = [sys.executable, "-m", "pytest", "-q", "-n", "auto", "--maxprocesses", "8", "tests/gpu"]
    if options.only == "tests":
        sys.exit(subprocess.call(tests))
    # Each part is a process, so that a kernel that hangs is stopped.
    end = time.monotonic() + 60 * options.minutes
    status = subprocess.call(tests, timeout=30 * options.minutes)
    command = [sys.executable, "-m", "benchmarks.gpu", *sys.argv[1:], "--only", "benchmark"]
    try:
        status |= subprocess.call(command, timeout=end - time.monotonic())
    except subprocess.TimeoutExpired:
        print("\nThe time is up. Run the other cases with --only benchmark --match.")
    sys.exit(status)


if __name__ == "__main__":
    main()
