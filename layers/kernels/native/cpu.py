"""The processors that kernels are written for."""

import functools
import math
import os
from pathlib import Path
from typing import NamedTuple

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
CACHE_LINE = 64


class Cpu(NamedTuple):
    """An instruction set. `model` is LLVM's name for it, so all processors that have it run the same code."""

    name: str
    model: str
    vector_bytes: int
    registers: int
    extras: str = ""

    @property
    def multiplies_bfloat16(self) -> bool:
        return "avx512bf16" in self.extras

    @property
    def is_x86(self) -> bool:
        return self.model.startswith("x86")


AVX512 = Cpu("AVX-512", "x86-64-v4", 64, 32)
AVX512_BF16 = AVX512._replace(name="AVX-512 with BF16", extras="+avx512bf16")
AVX2 = Cpu("AVX2", "x86-64-v3", 32, 16)
NEON = Cpu("NEON", "generic", 16, 32, "+neon")

_AVX2_FEATURES = {"avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
_AVX512_FEATURES = {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}


@functools.cache
def host() -> Cpu | None:
    """The best that this process can run, if any. `FNET_MAX_ISA=AVX2` holds it to that."""
    import llvmlite.binding as llvm

    architecture, limit = llvm.get_process_triple().split("-")[0], os.environ.get("FNET_MAX_ISA", "AVX512")
    if limit not in ("AVX2", "AVX512"):
        raise ValueError(f"FNET_MAX_ISA is {limit!r}, but needs to be AVX2 or AVX512")
    if architecture != "x86_64":
        return NEON if architecture in ("aarch64", "arm64") else None
    features = {name for name, is_present in llvm.get_host_cpu_features().items() if is_present}
    if not features >= _AVX2_FEATURES:
        return None
    if not features >= _AVX512_FEATURES or limit == "AVX2":
        return AVX2
    return AVX512_BF16 if "avx512bf16" in features else AVX512


def usable_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    own = [line.split(":", 2)[2].lstrip("/") for line in _read(OWN_CGROUPS).splitlines()]
    for group in {parent for path in ["", *own] for parent in (Path(path), *Path(path).parents)}:
        version_1 = (_read(CGROUPS / "cpu" / group / f"cpu.cfs_{name}_us") for name in ("quota", "period"))
        quota = _read(CGROUPS / group / "cpu.max").split() or " ".join(version_1).split()
        if len(quota) == 2 and quota[0].isdigit():  # otherwise "max" or -1
            cores = min(cores, math.ceil(int(quota[0]) / int(quota[1])))
    return cores


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
