"""The one file format: safetensors with a version and a checksum. docs/checkpoints.md specifies it."""

import errno
import hashlib
import json
import os
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

VERSION = 2
"""The newest format. Weights have not changed since version 1, and are written as that."""
PARTIAL_SUFFIX = ".partial"
UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOLCK, errno.EBADF)
"""What a network or FUSE file system answers if it cannot lock a file or sync a folder."""

_DTYPES = {
    "BOOL": "bool",
    "BF16": jnp.bfloat16,
    "C64": "<c8",
    **{
        f"{kind}{8 * size}": f"<{kind.lower()}{size}"
        for kind in "FIU"
        for size in (1, 2, 4, 8)
        if (kind, size) != ("F", 1)
    },
}


class DamagedFileError(ValueError):
    """A file is cut short, altered, or not a safetensors file."""


class Contents(NamedTuple):
    arrays: dict[str, np.ndarray]
    description: Any


def write(path: Path, arrays: Mapping[str, Any], description: Any, version: int) -> None:
    """Replaces `path` in one step, once the new bytes are safely on disk."""
    # safetensors writes an array's memory as it lies, whatever its strides.
    tensors = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    storable = [np.dtype(dtype) for dtype in _DTYPES.values()]
    for name, tensor in tensors.items():
        if tensor.dtype not in storable:
            raise ValueError(f"{name} has dtype {tensor.dtype}, which safetensors cannot store")
    metadata = {"fnet_version": str(version), "description": json.dumps(description)}
    data = safetensors.numpy.save(tensors, {**metadata, "checksum": _checksum(tensors, metadata)})
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    if os.name == "posix":  # the rename itself lasts only once the folder is synced
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        except OSError as error:
            if error.errno not in UNSUPPORTED:
                raise
        finally:
            os.close(folder)


def decode_tensors(data: bytes, name: object) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata of any safetensors file."""
    try:
        entries = safetensors.deserialize(data)
    except safetensors.SafetensorError as error:
        if data.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
            raise DamagedFileError(
                f"{name} is a pickle or zip file, which fnet does not open because loading one can run code; "
                "convert it to safetensors, or load it yourself and pass the state dict"
            ) from None
        raise DamagedFileError(f"{name} is cut short, damaged or not a safetensors file ({error})") from None
    if unknown := {entry["dtype"] for _, entry in entries} - _DTYPES.keys():
        raise DamagedFileError(f"{name} holds arrays of the unsupported types {sorted(unknown)}")
    arrays = {
        key: np.frombuffer(entry["data"], _DTYPES[entry["dtype"]]).reshape(entry["shape"]) for key, entry in entries
    }
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    return arrays, header.get("__metadata__") or {}


def decode(data: bytes, name: object) -> Contents:
    """The verified contents of a file that `write` made."""
    arrays, metadata = decode_tensors(data, name)
    if "checksum" not in metadata:
        raise DamagedFileError(f"{name} is damaged, or was not written by fnet; for PyTorch's files use load_torch")
    if metadata.pop("checksum") != _checksum(arrays, metadata):
        raise DamagedFileError(f"{name} is damaged: its checksum does not match")
    if int(metadata["fnet_version"]) > VERSION:
        raise ValueError(f"{name} has format version {metadata['fnet_version']}, which needs a newer fnet")
    return Contents(arrays, json.loads(metadata["description"]))


def _checksum(arrays: Mapping[str, np.ndarray], metadata: Mapping[str, str]) -> str:
    layout = [[name, arrays[name].dtype.name, arrays[name].shape] for name in sorted(arrays)]
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
