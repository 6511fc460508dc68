"""The devices that JAX sees, and the GPUs that it should."""

import importlib.util
from pathlib import Path
from typing import Any

import jax

from ..layers.kernels.native import availability
from .table import Table

DRIVER = Path("/proc/driver/nvidia/gpus")


def devices() -> Table:
    """A row for each device. The notes give the CPU's engine, and each NVIDIA GPU, even if JAX cannot use it."""
    seen = list(dict.fromkeys([*jax.devices(), *jax.local_devices(backend="cpu")]))
    rows = [{"device": str(d), "platform": d.platform, "kind": d.device_kind, "process": d.process_index} for d in seen]
    gpus = _nvidia_gpus()
    cpu, explanation = availability.verdict()
    engine = f"native ({explanation})" if cpu else f"portable, because {explanation}"
    notes = [f"JAX {jax.__version__}", f"CPU engine: {engine}", *gpus]
    if all(device.platform != "gpu" for device in seen) and (gpus or any(DRIVER.glob("*"))):
        notes.append(
            "This machine has an NVIDIA GPU, but JAX cannot use it. Install fnet's cuda extra, or jax[cuda13], and "
            "check that JAX_PLATFORMS and CUDA_VISIBLE_DEVICES do not hide it."
        )
    return Table(rows, notes)


def _nvidia_gpus() -> list[str]:
    if importlib.util.find_spec("pynvml") is None:
        return []
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # no driver
        return []
    try:
        return [f"GPU {index}: {_properties(pynvml, index)}" for index in range(pynvml.nvmlDeviceGetCount())]
    finally:
        pynvml.nvmlShutdown()


def _properties(nvml: Any, index: int) -> str:
    gpu = nvml.nvmlDeviceGetHandleByIndex(index)
    queries = [
        lambda: nvml.nvmlDeviceGetName(gpu),
        lambda: "compute capability {}.{}".format(*nvml.nvmlDeviceGetCudaComputeCapability(gpu)),
        lambda: f"{nvml.nvmlDeviceGetMemoryInfo(gpu).total / 2**30:.1f} GiB",
        lambda: f"{nvml.nvmlDeviceGetNumGpuCores(gpu)} cores",
        lambda: f"{nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_SM)} MHz",
        lambda: f"driver {nvml.nvmlSystemGetDriverVersion()}",
    ]
    answers = []
    for query in queries:
        try:
            answers.append(query())
        except nvml.NVMLError:  # a partitioned or virtual GPU refuses some
            continue
    return ", ".join(answers)
