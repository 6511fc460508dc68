"""Fast, checked, pure-function neural network layers for JAX."""

import importlib
from typing import Any

from . import layers, losses, models
from .core.module import Module
from .core.scope import Scope
from .decoding import ctc_decode
from .inspection.counting import summary
from .inspection.hardware import devices
from .inspection.timing import profile
from .layers._engines import engine
from .modules.attention import MultiHeadAttention, PositionEmbed
from .modules.basic import Dense, Dropout, Embed, Flatten, PReLU, Scale
from .modules.composition import Parallel, Remat, Residual, Sequential, freeze
from .modules.convolution import Conv, ConvTranspose
from .modules.normalization import BatchNorm, GroupNorm, LayerNorm, RMSNorm
from .modules.pooling import AvgPool, GlobalAvgPool, MaxPool
from .modules.recurrent import GRU, LSTM, RNN, Recurrent
from .modules.resizing import Resize
from .process import init_workers, tune_cpu
from .sequences.padded import Padded, pad
from .sequences.steps import Steps
from .training.checkpointer import Checkpointer
from .training.evaluation import evaluate, predict
from .training.loop import fit
from .training.record import Run
from .training.step import train_step
from .version import __version__ as __version__
from .weights.native import load, save
from .weights.pytorch import load_torch

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "AvgPool",
    "BatchNorm",
    "Checkpointer",
    "Conv",
    "ConvTranspose",
    "Dense",
    "Dropout",
    "Embed",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "LayerNorm",
    "MaxPool",
    "Module",
    "MultiHeadAttention",
    "PReLU",
    "Padded",
    "Parallel",
    "PositionEmbed",
    "RMSNorm",
    "Recurrent",
    "Remat",
    "Residual",
    "Resize",
    "Run",
    "Scale",
    "Scope",
    "Sequential",
    "Steps",
    "ctc_decode",
    "devices",
    "engine",
    "evaluate",
    "fit",
    "freeze",
    "init_workers",
    "layers",
    "load",
    "load_torch",
    "losses",
    "models",
    "pad",
    "predict",
    "profile",
    "save",
    "summary",
    "train_step",
    "tune_cpu",
]


def __getattr__(name: str) -> Any:
    if name == "testing":  # loaded only for those who ask for it
        return importlib.import_module(".testing", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
