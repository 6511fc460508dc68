"""Checks for any JAX function or fnet module. Each raises `AssertionError` and says where the fault is."""

from . import shapes
from .closeness import TOLERANCES, assert_close
from .gradients import check_gradients
from .layer_checks import check_layer

__all__ = ["TOLERANCES", "assert_close", "check_gradients", "check_layer", "shapes"]
