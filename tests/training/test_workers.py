"""Real processes on 127.0.0.1."""

import ipaddress
import signal
import socket

import pytest

from fnet.testing import assert_close

from . import kills, launch


@pytest.fixture
def loopback():
    """Gloo listens on the host name's address."""
    try:
        address = socket.gethostbyname(socket.gethostname())
    except OSError:
        pytest.skip("this machine's host name has no address")
    if not ipaddress.ip_address(address).is_loopback:
        pytest.skip("this machine's host name is not a loopback address")


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("cnn", {}),
        ("frozen", {"every": 3}),
        ("lstm", {"every": 3}),
        ("ragged", {"every": 3}),
        ("batches", {"every": 3}),
    ],
)
def test_two_workers_resume_bit_for_bit(loopback, tmp_path, kind, options):
    whole = launch.finish(2, kind=kind, folder=tmp_path, **options)
    for path in sorted(tmp_path.glob("*.safetensors"))[-2:]:
        path.unlink()
    assert launch.finish(2, kind=kind, folder=tmp_path, **options) == whole


def test_one_and_two_workers_agree_and_each_reads_only_its_rows(loopback, tmp_path):
    (one,) = launch.reports(launch.start(1, epochs=2, folder=tmp_path))
    two = launch.reports(launch.start(2, epochs=3))
    assert_close(two[0]["result"]["history"][:2], one["result"]["history"], tolerance=1e-5)
    assert (
        sum(report["rows_read"] for report in two) <= 3 * 51 + 2
    )  # a row for the shape of an empty share each epoch, and an example each
    resumed = launch.reports(launch.start(2, epochs=3, folder=tmp_path))[0]
    assert "bits may differ" in resumed["errors"]
    assert_close(resumed["result"]["history"], two[0]["result"]["history"], tolerance=1e-5)


def test_kills_lose_nothing(tmp_path):
    kills.survive(3, 1, tmp_path)


@pytest.mark.parametrize(("workers", "number"), [(1, signal.SIGINT), (2, signal.SIGTERM)])
def test_a_signal_saves_and_stops(request, tmp_path, workers, number):
    if workers > 1:
        request.getfixturevalue("loopback")
    processes = launch.until_training(launch.start(workers, folder=tmp_path, epochs=10**6))
    processes[-1].send_signal(number)
    assert all(status in (128 + number, -number) for status, _, _ in launch.wait(processes, 30))
    epochs = kills.newest_step(tmp_path) // 8 + 1
    assert launch.finish(workers, folder=tmp_path, epochs=epochs) == launch.finish(workers, epochs=epochs)


@pytest.mark.parametrize("status", [3, 4], ids=["in a callback", "before fit"])
def test_one_workers_exit_ends_the_others(loopback, status):
    processes = launch.start(2, epochs=10**6, exits=status)
    launch.until_training(processes[1:])
    other, own = launch.wait(processes, 30)
    assert (other[0], own[0]) == (1, status)
    assert "worker 1 has exited" in other[2]


def test_one_workers_callback_stops_all(loopback):
    assert len(launch.finish(2, stops=2)["history"]) == 2


@pytest.mark.parametrize("fault", ["dies", "raises"])
def test_one_workers_failure_ends_the_others(loopback, fault):
    processes = launch.until_training(launch.start(2, epochs=10**6, raises=int(fault == "raises")))
    if fault == "dies":
        processes[0].kill()
    ends = launch.wait(processes, 30)
    assert all(status != 0 for status, _, _ in ends)
    assert fault == "dies" or "planted fault" in ends[1][2]
