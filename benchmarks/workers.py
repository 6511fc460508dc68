"""`python -m benchmarks.workers`: `fit` with one worker and with two, a core each, on 127.0.0.1. Needs Linux."""

import ipaddress
import os
import resource
import socket
import statistics
import subprocess
import sys
import time

import numpy as np
import optax

import fnet

from . import zoo

BATCH_SIZE = 128


class Images:
    """A source that makes its rows on demand."""

    def __init__(self, size: int) -> None:
        self.size, self.some = size, np.random.default_rng(0).random((BATCH_SIZE, 28, 28, 1), np.float32)

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return self.some[indices % BATCH_SIZE], indices % BATCH_SIZE % 10


def work(workers: int, rank: int, port: int, steps: int) -> None:
    fnet.tune_cpu()
    if workers > 1:
        address = f"127.0.0.1:{port}"
        fnet.init_workers(
            address, workers, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
        )
    ends: list[float] = []
    fnet.fit(
        zoo.SMALL_CNN,
        Images(steps * BATCH_SIZE),
        loss=fnet.losses.cross_entropy,
        optimizer=optax.adam(1e-3),
        epochs=4,
        batch_size=BATCH_SIZE,
        callback=lambda _: ends.append(time.perf_counter()),
        progress=False,
    )
    if rank == 0:
        rate, peak = (
            steps * BATCH_SIZE / statistics.median(np.diff(ends)),
            resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
        )
        print(f"{workers} worker(s), {steps} steps an epoch: {rate:.0f} images/s, peak {peak / 1024:.0f} MiB")


def main() -> None:
    if not ipaddress.ip_address(socket.gethostbyname(socket.gethostname())).is_loopback:
        raise SystemExit("the workers would listen on the host name's address, which is not a loopback one")
    cores = sorted(os.sched_getaffinity(0))
    for workers, steps in ((1, 15), (1, 150), (2, 150)):
        with socket.create_server(("127.0.0.1", 0)) as server:
            port = server.getsockname()[1]
        commands = (
            ["taskset", "-c", cores[rank], sys.executable, "-m", __spec__.name, workers, rank, port, steps]
            for rank in range(workers)
        )
        for process in [subprocess.Popen(list(map(str, command))) for command in commands]:
            process.wait()


if __name__ == "__main__":
    work(*map(int, sys.argv[1:])) if sys.argv[1:] else main()
