"""Local copies of a remote ledger's files."""

import contextlib
import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from pathlib import Path

_FILES = 1 << 18


class Shelf:
    """The latest files, in one temporary file that has no name and so outlives no process.

    It is only a cache: what does not fit, or cannot be written, is not kept.
    """

    def __init__(self, capacity: int, folder: Path | None = None) -> None:
        self._capacity = capacity
        self._folder = folder
        self._descriptor: int | None = None
        self._places: OrderedDict[str, tuple[int, int]] = OrderedDict()
        self._end = 0
        self._lock = threading.Lock()

    def __contains__(self, path: str) -> bool:
        return path in self._places

    def get(self, path: str) -> bytes | None:
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is not None and path in self._places:
                start, size = self._places[path]
                return os.pread(self._descriptor, size, start % self._capacity)
        return None

    def put(self, path: str, data: bytes) -> None:
        if len(data) > self._capacity // 4:
            return
        with self._lock, contextlib.suppress(OSError):
            if self._descriptor is None:
                with tempfile.TemporaryFile(dir=self._folder) as file:
                    self._descriptor = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._descriptor).atexit = False
            room = -self._end % self._capacity
            start = self._end + (room if room < len(data) else 0)
            self._end = start + len(data)
            self._places.pop(path, None)
            while self._places and (
                len(self._places) >= _FILES
                or next(iter(self._places.values()))[0] < self._end - self._capacity
            ):
                self._places.popitem(last=False)
            if os.pwrite(self._descriptor, data, start % self._capacity) == len(data):
                self._places[path] = (start, len(data))

    def clear(self) -> None:
        with self._lock:
            self._places.clear()
            self._end = 0
