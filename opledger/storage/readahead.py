"""Reading a bucket without waiting for one small file after another."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor, wait

from opledger.storage import layout
from opledger.storage.bucket import CONNECTIONS, Bucket
from opledger.storage.medium import UnreachableError, numbered
from opledger.storage.shelf import Shelf

_WINDOW, _QUEUED = 32, 1024
_SMALL, _SHELF = 4 << 20, 1 << 30


class ReadAhead:
    """Reading a numbered file fetches the next ones in its folder, in the reader's direction.

    Files are kept until the runs are next listed, which is how each look at a ledger begins.
    """

    remote = True

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        self._shelf = Shelf(_SHELF)
        self._threads = ThreadPoolExecutor(CONNECTIONS, "opledger-fetch")
        self._lock = threading.Lock()
        self._fetching: dict[str, Future[None]] = {}
        self._counts: dict[str, int] = {}
        self._latest: dict[str, int] = {}

    def __reduce__(self) -> tuple[type["ReadAhead"], tuple[Bucket]]:
        return ReadAhead, (self._bucket,)

    def __str__(self) -> str:
        return str(self._bucket)

    def prepare(self) -> None:
        self._bucket.prepare()

    def create(self, path: str, data: bytes) -> None:
        self._bucket.create(path, data)

    def names(self, path: str) -> list[str]:
        if path == layout.RUNS:
            wait(list(self._fetching.values()))
            self._shelf.clear()
            self._counts.clear()
        names = self._bucket.names(path)
        self._note([f"{path}/{name}" for name in names])
        return names

    def files(self, path: str) -> list[str]:
        self._note(files := self._bucket.files(path))
        return files

    def read(self, path: str) -> bytes:
        if place := numbered(path):
            self._look_ahead(*place)
        if fetching := self._fetching.get(path):
            wait([fetching])
        if (data := self._shelf.get(path)) is None:
            self._shelf.put(path, data := self._bucket.read(path))
        return data

    def _note(self, paths: list[str]) -> None:
        for folder, number, _ in filter(None, map(numbered, paths)):
            self._counts[folder] = max(self._counts.get(folder, 0), number + 1)

    def _look_ahead(self, folder: str, number: int, suffix: str) -> None:
        if folder not in self._counts:
            self.names(folder)
        count = self._counts.setdefault(folder, 0)
        step = -1 if 0 < self._latest.get(folder, number) - number <= _WINDOW else 1
        self._latest[folder] = number
        with self._lock:
            for other in range(number + step, number + step * (_WINDOW + 1), step):
                if not 0 <= other < count or len(self._fetching) >= _QUEUED:
                    break
                path = f"{folder}/{other:08}{suffix}"
                if path not in self._fetching and path not in self._shelf:
                    self._fetching[path] = self._threads.submit(self._fetch, path)

    def _fetch(self, path: str) -> None:
        """Whatever goes wrong here goes wrong again for the reader who wants the file."""
        try:
            with self._lock:
                is_wanted = path in self._fetching
            if is_wanted:
                self._shelf.put(path, self._bucket.read(path, _SMALL))
        except UnreachableError:
            with self._lock:
                self._fetching.clear()  # Or each would wait out the outage in turn.
        finally:
            with self._lock:
                self._fetching.pop(path, None)
