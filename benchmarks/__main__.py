import argparse
import platform
import re

import jax

import fnet

from . import cells, interfaces, layers, models, recurrent, report, sequences

SUITES = {suite.__name__.split(".")[-1]: suite for suite in (models, recurrent, cells, layers, sequences, interfaces)}

parser = argparse.ArgumentParser(
    prog="python -m benchmarks", description="Times fnet, Flax, Equinox, PyTorch and ONNX Runtime in turn."
)
parser.add_argument("suite", choices=SUITES, nargs="?", default="models")
parser.add_argument("--match", default="", help="only the cases whose name matches this regular expression")
parser.add_argument("--forward", action="store_true", help="time inference, not forward plus backward")
parser.add_argument("--tune-cpu", action="store_true", help="call fnet.tune_cpu() first; it holds for the peers too")
parser.add_argument("--fresh", action="store_true", help="use the shapes that were not tuned on")
parser.add_argument("--torch-compile", action="store_true", help="add torch.compile, at up to minutes a model")
parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"], help="for the recurrent suite")
parser.add_argument("--seconds", type=float, default=0.3, help="for each program")
options = parser.parse_args()
if options.tune_cpu:
    fnet.tune_cpu()
print(f"{vars(options)}\nJAX {jax.__version__}, Python {platform.python_version()}, {jax.devices()}")
report.print_table(
    (case for case in SUITES[options.suite].cases(options) if re.search(options.match, case.name)), options.seconds
)
