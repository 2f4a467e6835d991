"""The place that holds a ledger. A file appears whole or not at all, and never changes."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.folder import Folder
from opledger.storage.medium import Medium

T = TypeVar("T")
R = TypeVar("R")


class Store:
    """`location` is a folder or `s3://bucket/prefix`. With a `medium`, it only names the ledger."""

    def __init__(self, location: str | os.PathLike[str], medium: Medium | None = None) -> None:
        self.shared = "://" in os.fspath(location)
        """Whether `location` means the same ledger on every machine."""
        self.location = os.fspath(location) if self.shared else str(Path(location).absolute())
        if self.shared and not medium:
            raise UsageError(f"{location} is a URL, and a ledger is a folder. Give a local path.")
        self.medium = medium or Folder(Path(self.location))

    @property
    def folder(self) -> Path:
        return Path(self.location)

    @classmethod
    def existing(cls, location: str | os.PathLike[str]) -> "Store":
        store = cls(location)
        if not store.runs():
            problem = "holds no runs" if os.path.exists(store.location) else "does not exist"
            raise UsageError(
                f"{location} {problem}, so it is not a ledger. "
                "Name the folder that `opledger run` wrote."
            )
        return store

    def prepare(self) -> None:
        """Make the folder if need be, and fail now if a ledger cannot be written there."""
        try:
            self.medium.prepare()
        except OSError as error:
            raise UsageError(
                f"Cannot write a ledger in {self.location}: {error.strerror}. "
                "Choose a folder that you can write, on a file system with hard links."
            ) from error

    def create(self, path: str, data: bytes, after: Sequence[str] = ()) -> None:
        """Write a new file durably. Raises FileExistsError rather than replace one.

        A spool holds it back until the files `after`, which others write, are in the ledger.
        """
        self.medium.create(path, data)

    def spooled(self) -> "Store":
        """A store for this process's writes that outlasts an outage. Call `flush` at the end."""
        return self

    def flush(self, timeout: float = 60) -> None:
        """Wait for what was spooled to reach the ledger, or raise UnreachableError."""

    def recover(self) -> int:
        """Upload what dead processes on this machine had spooled. Returns how many files."""
        return 0

    @property
    def backlog(self) -> int:
        """Bytes that this store has spooled and not yet uploaded."""
        return 0

    def read(self, path: str) -> bytes:
        try:
            return self.medium.read(path)
        except (FileNotFoundError, NotADirectoryError) as error:
            raise DamageError("missing", path, "is missing") from error
        except OSError as error:
            raise DamageError("unreadable", path, f"cannot be read: {error.strerror}") from error

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`map` for a function that uses this store. Over a network, the calls overlap."""
        if not self.medium.remote:
            return list(map(function, items))
        with ThreadPoolExecutor(16) as threads:
            return list(threads.map(function, items))

    def filesystem(self) -> Any:
        """A `pyarrow.fs.FileSystem` on which the paths of `layout` can be opened."""
        from pyarrow import fs

        return fs.SubTreeFileSystem(self.location, fs.LocalFileSystem())

    def names(self, path: str) -> list[str]:
        """What a folder of the ledger holds, if it is there."""
        return self._list(self.medium.names, path)

    def files(self, path: str) -> list[str]:
        """Everything below a folder of the ledger that is not itself a plain folder."""
        return self._list(self.medium.files, path)

    def _list(self, lister: Callable[[str], list[str]], path: str) -> list[str]:
        try:
            return sorted(lister(path))
        except OSError as error:
            raise UsageError(f"Cannot list {self.location}/{path}: {error.strerror}.") from error

    def count(self, path: str) -> int:
        """One more than the highest number among the seals or verdicts in a folder."""
        numbers = (layout.number_of(name) for name in self.names(path))
        return max((number + 1 for number in numbers if number is not None), default=0)

    def runs(self) -> list[str]:
        """The runs of which anything is left, oldest first."""
        paths = (f"{top}/{name}/" for top in (layout.RUNS, layout.OPS) for name in self.names(top))
        # A run's folder exists a moment before its opening does, and until then it is no run.
        return sorted({run for path in paths if (run := layout.run_of(path)) and self.names(path)})

    def select(self, run: str | None) -> list[str]:
        """All runs, or the one that the user named."""
        runs = self.runs()
        if run is not None and run not in runs:
            raise UsageError(f"The ledger has no run {run}. Its latest: {', '.join(runs[-5:])}.")
        return runs if run is None else [run]
