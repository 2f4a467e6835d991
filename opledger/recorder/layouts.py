"""Where each checkpoint format keeps its tensors' bytes, so that they can be read back."""

import json
import os
import struct
import zipfile
from collections.abc import Callable, Iterable
from typing import IO, TypeAlias

_ZIP_HEADER = struct.Struct("<26xHH")
_ZIP_END = b"PK\x05\x06"

Ranges: TypeAlias = Iterable[tuple[int, int]]
Layout: TypeAlias = Callable[[IO[bytes], int, int], Ranges]
"""Gives the offset and size of each tensor between two offsets, or raises one of `UNREADABLE`."""

UNREADABLE = (OSError, ValueError, KeyError, TypeError, struct.error, zipfile.BadZipFile)


def archives(file: IO[bytes], start: int, end: int) -> Ranges:
    """The layout of `torch.save`, and of a shard that is several such archives end to end."""
    while end > start:
        file.seek(max(end - zipfile.sizeEndCentDir, 0))  # type: ignore[attr-defined]
        if file.read(len(_ZIP_END)) != _ZIP_END:
            raise ValueError("no archive ends here")
        with zipfile.ZipFile(_Front(file, end)) as archive:
            entries = archive.infolist()
        for entry in entries:
            file.seek(entry.header_offset)
            lengths = _ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))
            offset = file.seek(sum(lengths), os.SEEK_CUR)
            is_swapped = entry.filename.endswith("/byteorder") and file.read(3) == b"big"
            if entry.compress_type != zipfile.ZIP_STORED or is_swapped:
                raise ValueError("the bytes are not stored as they are in memory")
            yield offset, entry.file_size
        end = min(entry.header_offset for entry in entries)


def safetensors(file: IO[bytes], start: int, end: int) -> Ranges:
    return _header(file, start, end).values()


class Safetensors:
    """The layouts of a file that is read a tensor at a time, for as long as it stays the same."""

    def __init__(self, path: str) -> None:
        self._version = file_version(os.stat(path))
        self._ranges: dict[str, tuple[int, int]] = {}

    def layout(self, name: str | None) -> Layout:
        """That of one tensor, or of all."""

        def ranges(file: IO[bytes], start: int, end: int) -> Ranges:
            if file_version(os.fstat(file.fileno())) != self._version:
                raise ValueError("the path names other bytes by now")
            self._ranges = self._ranges or _header(file, start, end)
            return self._ranges.values() if name is None else [self._ranges[name]]

        return ranges


def _header(file: IO[bytes], start: int, end: int) -> dict[str, tuple[int, int]]:
    file.seek(start)
    data = start + 8 + (size := int.from_bytes(file.read(8), "little"))
    entries = dict(json.loads(file.read(min(size, end))))
    entries.pop("__metadata__", None)
    bounds = {name: entry["data_offsets"] for name, entry in entries.items()}
    return {name: (data + low, high - low) for name, (low, high) in bounds.items()}


def file_version(found: os.stat_result) -> tuple[int, ...]:
    return found.st_ino, found.st_size, found.st_mtime_ns


class _Front:
    """A file as if it ended earlier, for `zipfile` to find the archive that ends there."""

    def __init__(self, file: IO[bytes], end: int) -> None:
        self._file, self._end = file, end
        self.tell = file.tell

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            return self._file.seek(self._end + offset)
        return self._file.seek(offset, whence)

    def read(self, size: int = -1) -> bytes:
        left = max(self._end - self._file.tell(), 0)
        return self._file.read(left if size < 0 else min(size, left))
