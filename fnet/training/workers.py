"""Keeping the processes of one run in step."""

import contextlib
from collections.abc import Iterator

import jax
import numpy as np
from jax.experimental import multihost_utils

from .. import process


def is_leader() -> bool:
    return jax.process_index() == 0


def from_leader(data: bytes) -> bytes:
    """The first process's bytes, in every process."""
    if jax.process_count() == 1:
        return data
    size = multihost_utils.broadcast_one_to_all(np.array(divmod(len(data), 2**30), np.int32))
    own = np.frombuffer(data, np.uint8) if is_leader() else np.zeros(int(size[0]) * 2**30 + int(size[1]), np.uint8)
    return np.asarray(multihost_utils.broadcast_one_to_all(own), np.uint8).tobytes() if own.size else b""


def wait_for_leader() -> None:
    from_leader(b"")


def gathered(number: int) -> list[int]:
    """Every process's number, each from 0 to 2**32 - 1."""
    if jax.process_count() == 1:
        return [number]
    return multihost_utils.process_allgather(np.array(number, np.uint32)).tolist()


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Around work that needs every process. No process leaves before all are done."""
    with process.needing_all_workers():
        yield
        gathered(0)
