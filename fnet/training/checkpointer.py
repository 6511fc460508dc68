"""A folder of checkpoints that survives a kill at any moment."""

import os
import re
import warnings
from pathlib import Path
from typing import Any, NamedTuple, Self

from filelock import FileLock, Timeout

from ..layers import _inputs
from ..weights import file, pytrees
from . import workers

_NAME = re.compile(r"step-(\d+)\.safetensors")


class Checkpoint(NamedTuple):
    step: int
    tree: Any
    notes: Any


class Checkpointer:
    """Saves and restores any pytree of arrays, random keys, numbers and strings. It locks its folder until closed.

    With several processes, all make the same calls; only the first one touches the folder.

    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as folder, Checkpointer(folder) as checkpoints:
    ...     checkpoints.save(10, {"rate": 0.5})
    ...     checkpoints.restore().tree
    {'rate': 0.5}
    """

    def __init__(self, directory: str | os.PathLike[str], *, keep: int = 5) -> None:
        self.directory, self._keep = Path(directory), _inputs.whole("Checkpointer", "keep", keep)
        self._lock = FileLock(self.directory / ".lock", blocking=False, thread_local=False)
        self._closed = False
        if workers.is_leader():
            self.directory.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except Timeout:
                raise RuntimeError(f"{self.directory} is locked: another run is using it") from None
            except (OSError, NotImplementedError) as error:
                if isinstance(error, OSError) and error.errno not in file.UNSUPPORTED:
                    raise
                message = f"{self.directory} cannot be locked ({error}), so nothing keeps a second run out of it"
                warnings.warn(message, stacklevel=2)
            for leftover in self.directory.glob(f".step-*{file.PARTIAL_SUFFIX}"):
                leftover.unlink()

    def save(self, step: int, tree: Any, notes: Any = None) -> None:
        """Writes `tree` and any JSON `notes` as the newest checkpoint, then deletes all but the last `keep`."""
        step = _inputs.whole("Checkpointer", "step", step, least=0)
        if self._closed:
            raise RuntimeError(f"the Checkpointer of {self.directory} is closed")
        if not workers.is_leader():
            return
        if (saved := self._saved()) and step < saved[-1][0]:
            raise ValueError(f"{self.directory} already holds step {saved[-1][0]}, which is later than {step}")
        arrays, outline = pytrees.encode(tree)
        description = {"kind": "checkpoint", "step": step, "outline": outline, "notes": notes}
        file.write(self.directory / f"step-{step:09d}.safetensors", arrays, description, file.VERSION)
        for _, path in self._saved()[: -self._keep]:
            path.unlink()

    def restore(self, like: Any = None) -> Checkpoint | None:
        """The newest intact checkpoint, or None. Damaged ones are renamed to `*.damaged`, with a warning.

        `like` is a tree with the expected structure and shapes. It is needed for named tuples and other custom
        nodes, such as an optimiser's state. It may also be a function from the notes to such a tree.
        """
        data = workers.from_leader(self._newest_intact() if workers.is_leader() else b"")
        if not data:
            return None
        arrays, description = file.decode(data, self.directory)
        like = like(description["notes"]) if callable(like) else like
        return Checkpoint(
            description["step"], pytrees.decode(arrays, description["outline"], like), description["notes"]
        )

    def close(self) -> None:
        self._closed = True
        self._lock.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _saved(self) -> list[tuple[int, Path]]:
        return sorted(
            (int(match[1]), path) for path in self.directory.iterdir() if (match := _NAME.fullmatch(path.name))
        )

    def _newest_intact(self) -> bytes:
        for _, path in reversed(self._saved()):
            data = path.read_bytes()
            try:
                file.decode(data, path)
            except file.DamagedFileError as error:
                aside = path.replace(path.with_name(path.name + ".damaged"))
                warnings.warn(f"{error}. It is set aside as {aside.name}", stacklevel=3)
            else:
                return data
        return b""
