import jax
import pytest

from fnet.training import evaluation


@pytest.fixture(params=[1, 2], ids=["one device", "two devices"])
def device_count(request, monkeypatch):
    """Shows `fit` only this many CPU devices."""
    visible = jax.devices("cpu")[: request.param]
    monkeypatch.setattr(jax, "devices", lambda *_: visible)
    evaluation._compiled.cache_clear()
    yield request.param
    evaluation._compiled.cache_clear()
