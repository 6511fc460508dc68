"""The `fnet` command."""

import argparse
import importlib.util
from collections.abc import Sequence

from . import __version__, demo, devices


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="fnet", description="Fast, checked neural network layers for JAX.")
    parser.add_argument("--version", action="version", version=f"fnet {__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="train a character LSTM and a digit CNN; needs no download")
    commands.add_parser("devices", help="list the devices that JAX sees")
    if parser.parse_args(arguments).command == "devices":
        print(devices())
        return 0
    if importlib.util.find_spec("sklearn") is None:
        parser.exit(1, "fnet demo reads its digits from scikit-learn: pip install scikit-learn, or fnet's demo extra\n")
    demo.main()
    return 0
