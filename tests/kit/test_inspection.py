import importlib.machinery
import sys
import types

import pytest

import fnet
from fnet import cli

from ..support import normal

MODEL = fnet.Sequential(
    fnet.Conv(8, 3, stride=2),
    fnet.layers.relu,
    fnet.Remat(fnet.Sequential(fnet.Conv(8, 3, groups=8), fnet.BatchNorm())),
    **{"<i>": fnet.LSTM(4, last=True)},
)
X = normal(2, 10, 3)


def test_summary_counts_what_the_formulas_say():
    table = fnet.summary(MODEL, X, lengths=[10, 4])
    rows = {row["layer"]: (row["output"], row["parameters"], row["FLOPs"]) for row in table.rows}
    assert rows["0"] == ("(2, 5, 8)", 3 * 3 * 8 + 8, 2 * (2 * 5 * 8) * 3 * 3)
    assert rows["2.0"] == ("(2, 5, 8)", 3 * 8 + 8, 2 * (2 * 5 * 8) * 3)
    assert rows["<i>"] == ("(2, 4)", (8 + 4 + 1) * 16, 2 * 2 * 5 * (8 + 4) * 16)
    assert rows["(model)"] == ("(2, 4)", 80 + 32 + 16 + 208, 1440 + 480 + 3840)
    assert list(rows) == ["(model)", "0", "1", "2", "2.0", "2.1", "<i>"]
    assert "5,760" in str(table)
    assert "&lt;i&gt;" in table._repr_html_()
    assert "<i>" not in table._repr_html_()


def test_profile_times_each_layer():
    rows = fnet.profile(MODEL, X, seconds=0, lengths=[10, 4]).rows
    assert [row["kind"] for row in rows] == ["Sequential", "Conv", "relu", "Conv", "BatchNorm", "LSTM"]
    assert all(row["forward ms"] > 0 and row["backward ms"] > 0 for row in rows)


@pytest.mark.parametrize(
    ("name", "side", "parameters", "multiply_adds"),
    [
        ("lenet", 32, 61_706, None),
        ("resnet18", 224, 11_689_512, 1.81e9),
        ("resnet50", 224, 25_557_032, 4.09e9),
        ("mobilenet_v2", 224, 3_504_872, 0.30e9),
    ],
)
def test_models_have_their_published_sizes(name, side, parameters, multiply_adds):
    total = fnet.summary(getattr(fnet.models, name)(), normal(1, side, side, 1 if name == "lenet" else 3)).rows[0]
    assert total["parameters"] == parameters
    assert multiply_adds is None or total["FLOPs"] / 2 == pytest.approx(multiply_adds, rel=0.01)


def test_devices_describes_a_gpu_that_jax_cannot_use(monkeypatch, capsys):
    class NVMLError(Exception):
        pass

    def refuse(*_):
        raise NVMLError

    nvml = types.SimpleNamespace(
        __spec__=importlib.machinery.ModuleSpec("pynvml", None),
        NVMLError=NVMLError,
        NVML_CLOCK_SM=1,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: "Mock 100",
        nvmlDeviceGetCudaComputeCapability=lambda _: (9, 0),
        nvmlDeviceGetMemoryInfo=lambda _: types.SimpleNamespace(total=2**36),
        nvmlDeviceGetNumGpuCores=refuse,
        nvmlDeviceGetMaxClockInfo=lambda *_: 1980,
        nvmlSystemGetDriverVersion=lambda: "1.2",
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    assert cli.main(["devices"]) == 0
    output = capsys.readouterr().out
    assert "GPU 0: Mock 100, compute capability 9.0, 64.0 GiB, 1980 MHz, driver 1.2" in output
    assert ("JAX cannot use it" in output) == all(row["platform"] != "gpu" for row in fnet.devices().rows)
