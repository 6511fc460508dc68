"""Whether this process uses the native engine."""

import functools
import platform
import sys
import threading
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

from . import cpu, ffi
from .cpu import Cpu

TESTED_PLATFORMS = {("linux", "x86_64")}
"""Where the whole test suite runs. Anywhere else, kernels must pass their self-checks first."""

_self_checks: list[Callable[[], bool]] = []
_lock = threading.Lock()
_on_trial: ContextVar[Cpu | None] = ContextVar("on_trial", default=None)


class Verdict(NamedTuple):
    cpu: Cpu | None
    explanation: str


def self_check(check: Callable[[], bool]) -> Callable[[], bool]:
    """Registers a quick comparison of a native kernel with the plain engine."""
    _self_checks.append(check)
    return check


@functools.cache
def _decide() -> Verdict:
    import llvmlite.binding as llvm

    if not (host := cpu.host()):
        return Verdict(None, "this CPU has neither AVX2 nor NEON")
    if ffi.version() not in ffi.KNOWN_VERSIONS:
        return Verdict(None, f"version {'.'.join(map(str, ffi.version()))} of XLA's FFI is unknown; upgrade fnet")
    try:
        llvm.check_jit_execution()
        if (sys.platform, platform.machine()) in TESTED_PLATFORMS:
            return Verdict(host, host.name)
        # In a thread of its own, to be outside the caller's traces, meshes and settings.
        with ThreadPoolExecutor(1, initializer=_on_trial.set, initargs=(host,)) as pool:
            if all(pool.submit(check).result() for check in _self_checks):
                return Verdict(host, f"{host.name}, self-checked")
        return Verdict(None, "the self-check gave wrong values")
    except Exception as error:
        return Verdict(None, f"the self-check raised {error!r}")


def verdict() -> Verdict:
    with _lock:
        return _decide()


def usable_cpu() -> Cpu | None:
    if _on_trial.get():
        return _on_trial.get()
    if (found := verdict()).cpu is None:
        _warn(found.explanation)
    return found.cpu


@functools.cache
def _warn(explanation: str) -> None:
    warnings.warn(f"fnet takes its slower, portable path, because {explanation}", RuntimeWarning, stacklevel=1)
