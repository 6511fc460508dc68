"""The only calls that change settings of the whole process."""

import atexit
import contextlib
import ctypes
import os
import platform
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn, cast

import jax

from .layers.kernels.native.cpu import usable_cores

EXITED = "fnet/exited"
"""The key, in the store that JAX's workers share, under which one says that its program has ended."""
GRACE_SECONDS = 5

_shared_work: list[None] = []

# From glibc's <malloc.h>.
M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def tune_cpu(*, devices: int | None = None) -> None:
    """Sets the process up for speed on a CPU. Call it before anything makes a JAX array.

    JAX gets one CPU device for each core that the process may use, within any container's quota, or `devices` of
    them, and `fit` splits its batches among those. With glibc, the allocator keeps freed memory instead of fetching
    fresh pages for every step, so the process stays at its peak size.
    """
    try:
        jax.config.update("jax_num_cpu_devices", devices or usable_cores())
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
    waiting for the others, a worker that exits ends those that still need it, and SIGTERM is left to Python, and so to
    `fit`. On Linux, the process is scheduled as a batch job.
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
        _exit_now(130 if isinstance(error, KeyboardInterrupt) else 1)

    sys.excepthook = report_and_exit
    _watch_for_exits()


def _exit_now(status: int) -> NoReturn:
    """A normal exit waits for the other workers."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


@contextlib.contextmanager
def needing_all_workers() -> Iterator[None]:
    _shared_work.append(None)
    try:
        yield
    finally:
        _shared_work.pop()


def _watch_for_exits() -> None:
    """A worker that calls `sys.exit` waits for the others to end, while they would wait for it in their next step."""
    from jax._src.distributed import global_state  # JAX has no public name for its store

    store = cast(Any, global_state.client)
    is_exiting = threading.Event()

    def watch() -> None:
        seconds = 0
        while not is_exiting.wait(1) and global_state.client:
            seconds = seconds + 1 if _shared_work and (gone := store.key_value_dir_get(EXITED)) else 0
            if seconds > GRACE_SECONDS:
                print(f"fnet: worker {gone[0][1]} has exited, so this one cannot go on", file=sys.stderr)
                store.shutdown()  # which lets that worker end with its own status
                _exit_now(1)

    def announce() -> None:
        is_exiting.set()
        watcher.join()
        if global_state.client:
            store.key_value_set(f"{EXITED}/{global_state.process_id}", str(global_state.process_id))

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    atexit.register(announce)
