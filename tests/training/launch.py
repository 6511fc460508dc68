"""Starting and watching the processes of `job.py`."""

import json
import socket
import subprocess
import sys
import time

from ..support import ENVIRONMENT, ROOT


def start(workers=1, **options):
    """The job's processes, on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    flags = [f"--{name}={value}" for name, value in {"workers": workers, "port": port, **options}.items()]
    command = [sys.executable, "-m", "tests.training.job", *flags]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    environment = {**ENVIRONMENT, "JAX_PLATFORMS": "cpu"}
    return [
        subprocess.Popen([*command, f"--rank={rank}"], cwd=ROOT, env=environment, **pipes) for rank in range(workers)
    ]


def wait(processes, seconds=180):
    """Each one's exit status, output and errors. None outlives the call."""
    deadline = time.monotonic() + seconds
    try:
        outputs = [process.communicate(timeout=max(deadline - time.monotonic(), 0.1)) for process in processes]
    finally:
        for process in processes:
            process.kill()
    return [(process.returncode, *output) for process, output in zip(processes, outputs)]


def reports(processes):
    ends = wait(processes)
    assert all(status == 0 for status, _, _ in ends), ends
    return [json.loads(output.splitlines()[-1]) | {"errors": errors} for _, output, errors in ends]


def finish(workers=1, **options):
    """The result, on which all workers must agree."""
    first, *others = (report["result"] for report in reports(start(workers, **options)))
    assert all(other == first for other in others)
    return first


def until_training(processes):
    for line in processes[0].stdout:
        if line.startswith("epoch"):
            break
    return processes
