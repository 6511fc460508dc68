"""Kills a run at random moments and checks that nothing is lost: `python -m tests.training.kills [count] [workers]`."""

import random
import sys
import tempfile
import time
from pathlib import Path

from . import launch


def newest_step(folder):
    return max((int(path.stem.removeprefix("step-")) for path in Path(folder).glob("*.safetensors")), default=0)


def survive(kills, workers, folder, kind="ragged"):
    """Returns how many kills fell inside a save. Every step is saved, so saving takes most of the time.

    By default the run reads single examples of different lengths, and keeps a moving average.
    """
    chance, during_saves = random.Random(0), 0
    for _ in range(kills):
        before = newest_step(folder)
        processes = launch.until_training(launch.start(workers, kind=kind, folder=folder, every=1, epochs=10**6))
        time.sleep(chance.uniform(0, 0.1))
        for process in chance.sample(processes, workers):
            process.kill()
        assert all(status == -9 for status, _, _ in launch.wait(processes))
        assert newest_step(folder) > before
        during_saves += any(Path(folder).glob(".*.partial"))
    epochs = newest_step(folder) // 8 + 2
    assert launch.finish(workers, kind=kind, folder=folder, epochs=epochs) == launch.finish(
        workers, kind=kind, epochs=epochs
    )
    assert not list(Path(folder).glob("*.damaged"))
    return during_saves


if __name__ == "__main__":
    count, processes = map(int, [*sys.argv[1:], *["50", "1"][len(sys.argv) - 1 :]])
    with tempfile.TemporaryDirectory() as directory:
        print(f"{count} kills, {survive(count, processes, directory)} of them inside a save: the result is identical")
