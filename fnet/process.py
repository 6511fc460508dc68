"""The only calls that change settings of the whole process."""

import contextlib
import ctypes
import os
import platform
import sys
from typing import Any

import jax

# From glibc's <malloc.h>.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def tune_cpu(*, devices: int | None = None) -> None:
    """Sets the process up for speed on a CPU. Call it before anything makes a JAX array.

    JAX gets one CPU device for each core that the process may use, or `devices` of them, and `fit` splits its
    batches among those. With glibc, the allocator keeps freed memory instead of fetching fresh pages for every
    step, so the process stays at its peak size.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        jax.config.update("jax_num_cpu_devices", devices or cores)
    except RuntimeError as error:
        raise RuntimeError("fnet.tune_cpu() must be called first, before JAX makes any array") from error
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(M_MMAP_MAX, 0)
        mallopt(M_TRIM_THRESHOLD, -1)
        mallopt(M_ARENA_MAX, 1)  # other arenas map each large block afresh


def init_workers(*args: Any, **kwargs: Any) -> None:
    """`jax.distributed.initialize`, with the same arguments, set up so that one worker's failure ends all quickly.

    A silent worker is given up after 10 seconds instead of 100, an uncaught exception ends its process without
    waiting for the others, and SIGTERM is left to Python, and so to `fit`. On Linux, the process is
    scheduled as a batch job.
    """
    jax.config.update("jax_enable_preemption_service", False)
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # Otherwise a message's arrival preempts the computing thread, and each exchange can stall for a time slice.
        with contextlib.suppress(OSError):  # sandboxes may forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    jax.distributed.initialize(*args, **{"heartbeat_timeout_seconds": 10, **kwargs})
    report = sys.excepthook

    def report_and_exit(kind: type[BaseException], error: BaseException, trace: Any) -> None:
        report(kind, error, trace)
        sys.stdout.flush()
        sys.stderr.flush()
        os._exit(130 if isinstance(error, KeyboardInterrupt) else 1)  # a normal exit waits for the other workers

    sys.excepthook = report_and_exit
