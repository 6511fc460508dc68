"""A pytest plugin. Opt in with `pytest -p fnet.testing.plugin`, or with `pytest_plugins` in conftest.py."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import pytest

from ..inspection.hardware import devices
from .closeness import TOLERANCES


def pytest_report_header() -> list[str]:
    return str(devices()).splitlines()


@pytest.fixture(params=["cpu", "gpu"])
def device(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Runs a test with the CPU, then a GPU, as the default device."""
    try:
        chosen = jax.local_devices(backend=request.param)[0]
    except RuntimeError:
        pytest.skip(f"JAX sees no {request.param.upper()}")
    with jax.default_device(chosen):
        yield chosen


@pytest.fixture(params=list(TOLERANCES))
def dtype(request: pytest.FixtureRequest) -> Iterator[Any]:
    """Runs a test with each floating dtype; with float64 in x64 mode."""
    with jax.enable_x64(request.param == "float64"):
        yield jnp.dtype(request.param)
