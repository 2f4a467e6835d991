"""Sampled values as they are kept for an auditor: a file for each, named by its keyed digest."""

import math
import os
import tempfile
from pathlib import Path

import msgspec
import numpy as np
from blake3 import blake3
from msgspec import Struct

from opledger.errors import UsageError
from opledger.graph.spot import Judged, Precision, Sample

_KEY = 32
MAX_BYTES = 1 << 28


class _Array(Struct, frozen=True):
    shape: tuple[int, ...]
    float64: memoryview


class _Body(Struct, frozen=True):
    kind: str
    precision: Precision
    operands: list[_Array | float | str | None]
    result: _Array


def _packed(array: np.ndarray) -> _Array:
    return _Array(array.shape, np.ascontiguousarray(array, "<f8").data)


def _unpacked(array: _Array) -> np.ndarray:
    return np.frombuffer(array.float64, "<f8").reshape(array.shape)


def prepare_samples(folder: str | None) -> None:
    """Before a run, so that it does not go by with every sample lost."""
    if folder is None:
        return
    try:
        os.makedirs(folder, 0o700, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UsageError(
            f"Cannot keep samples in {folder}, on {os.uname().nodename}: {error.strerror}. "
            "Name a folder that can be written."
        ) from error


def digest_and_keep(sample: Sample, key: bytes, folder: str | None) -> str:
    operands = [_packed(x) if isinstance(x, np.ndarray) else x for x in sample.operands]
    body = _Body(sample.kind, sample.precision, operands, _packed(sample.result))
    data = msgspec.msgpack.encode(body)
    digest = _digest(data, key)
    if folder is not None:
        os.makedirs(folder, 0o700, exist_ok=True)
        flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
        with open(os.open(_path(folder, digest), flags, 0o600), "wb") as file:
            file.writelines((key, data))
    return digest


def read_sample(folder: str, digest: str) -> Sample | None:
    """None if it is not there. Raises ValueError if the file is not the one with this digest."""
    path = _path(folder, bytes.fromhex(digest).hex())
    if not path.is_file():
        return None
    with path.open("rb") as file:
        key, data = file.read(_KEY), file.read(MAX_BYTES)
    if len(key) < _KEY or _digest(data, key) != digest:
        raise ValueError("it does not have the digest in the log")
    body = msgspec.msgpack.decode(data, type=_Body)
    operands = tuple(_unpacked(x) if isinstance(x, _Array) else x for x in body.operands)
    return Sample(body.kind, body.precision, operands, _unpacked(body.result))


def excess_of(judged: Judged) -> int:
    """As a log holds it: too coarse to tell anything about a value."""
    return math.ceil(math.log2(min(judged.excess, 2.0**64))) if judged.is_wrong else 0


def _digest(data: bytes, key: bytes) -> str:
    return blake3(data, key=key).hexdigest(16)


def _path(folder: str, digest: str) -> Path:
    return Path(folder, f"{digest}.sample")
