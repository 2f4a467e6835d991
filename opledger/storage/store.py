"""The place that holds a ledger. A file appears whole or not at all, and never changes."""

import contextlib
import copy
import os
import re
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.bucket import Bucket
from opledger.storage.folder import Folder
from opledger.storage.limits import check_entries, check_size
from opledger.storage.medium import Medium, UnreachableError, inside, is_url, numbered
from opledger.storage.readahead import ReadAhead
from opledger.storage.spool import Recovered, Spool, recover, spool_folder

T = TypeVar("T")
R = TypeVar("R")

_LITTER = re.compile(r"(?i)\.DS_Store|\._.*|Thumbs\.db|desktop\.ini|.*[:\uf03a]Zone\.Identifier")


class UnwritableError(UsageError, OSError):
    """A file could not be added to a ledger, as when its disk is full."""


class Store:
    """`location` is a folder or `s3://bucket/prefix`. With a `medium`, it only names the ledger."""

    def __init__(self, location: str | os.PathLike[str], medium: Medium | None = None) -> None:
        given = os.fspath(location)
        self.shared = is_url(given)
        """Whether `location` means the same ledger on every machine."""
        self.location = given if self.shared else str(Path(given).absolute())
        own = ReadAhead(Bucket.at(given)) if self.shared else Folder(Path(self.location))
        self.medium: Medium = medium or own
        self._name = str(own) if self.shared else self.location

    @classmethod
    def existing(cls, location: str | os.PathLike[str]) -> "Store":
        store = cls(location)
        if not store.runs():
            raise UsageError(f"{location} {store._why_no_ledger()}")
        return store

    def _why_no_ledger(self) -> str:
        advice = "so it is not a ledger. Name the one that `opledger run` wrote."
        if not self.shared and os.path.isfile(self.location):
            return "is a file, and a ledger is a folder. If it is an archive, unpack it first."
        names = self.names("")
        if not names and not os.path.exists(self.location):
            return f"does not exist, {advice}"
        for top in (layout.RUNS, layout.OPS):
            if self.is_link(top):
                return f"has a symbolic link as {top}, and none is followed inside a ledger."
        if any(layout.run_of(name.replace("\\", "/")) for name in names):
            return "has files with \\ in their names in place of folders. Unpack it with `unzip`."
        for name in names[:16]:
            with contextlib.suppress(UsageError):
                inner = self.names(f"{name}/{layout.RUNS}")
                if any(layout.run_of(f"{layout.RUNS}/{run}/") for run in inner):
                    return f"holds no runs, but its folder {name!r} does. Name that one."
        return f"holds no runs, {advice}"

    def prepare(self) -> None:
        """Make the folder if need be, and fail now if a ledger cannot be written there."""
        try:
            self.medium.prepare()
        except OSError as error:
            raise UsageError(
                f"Cannot write a ledger in {self.location}: {error.strerror}. "
                "Choose a folder that you can write, on a file system with hard links."
            ) from error
        if self.medium.remote:
            spool = spool_folder(self._name)
            Spool(self.medium, spool)  # It checks its settings.
            try:
                Folder(spool).prepare()
            except OSError as error:
                raise UsageError(
                    f"Cannot keep files in {spool} through an outage: {error.strerror}. "
                    "Set OPLEDGER_SPOOL to a local folder that you can write."
                ) from error
            self.recover()  # This run may resume from a checkpoint whose verdict is there.

    def create(self, path: str, data: bytes) -> None:
        """Write a new file durably. Raises FileExistsError rather than replace one."""
        try:
            check_size(inside(path), len(data))
            if place := numbered(path):
                check_entries(place[1] + 1)
            self.medium.create(path, data)
        except FileExistsError:
            raise
        except DamageError as error:
            raise UnwritableError(f"Cannot write to {self._name}: {error}.") from None
        except OSError as error:
            problem = str(error.strerror or error).rstrip(".")
            raise UnwritableError(f"Cannot write {path} in {self._name}: {problem}.") from error

    def spooled(self) -> "Store":
        """A store for this process's writes that outlasts an outage. Call `flush` at the end."""
        if not self.medium.remote or isinstance(self.medium, Spool):
            return self
        store = copy.copy(self)
        store.medium = Spool(self.medium, spool_folder(self._name))
        return store

    def flush(self, timeout: float = 60) -> None:
        """Wait for what was spooled to reach the ledger, or raise UnreachableError."""
        if isinstance(self.medium, Spool):
            self.medium.flush(timeout)

    def recover(self) -> Recovered:
        """Upload what processes on this machine have left in its spool."""
        medium = self.medium.target if isinstance(self.medium, Spool) else self.medium
        spool = spool_folder(self._name)
        try:
            return recover(medium, spool)
        except OSError as error:
            raise UsageError(f"Cannot read the spool {spool}: {error.strerror}.") from error

    @property
    def backlog(self) -> int:
        """Bytes that this store has spooled and not yet uploaded."""
        return self.medium.backlog if isinstance(self.medium, Spool) else 0

    @property
    def stuck(self) -> str | None:
        """Why the oldest spooled file could not be uploaded, if the last try failed."""
        return self.medium.stuck if isinstance(self.medium, Spool) else None

    def read(self, path: str) -> bytes:
        try:
            return self.medium.read(inside(path))
        except (FileNotFoundError, NotADirectoryError) as error:
            raise DamageError("missing", path, "is missing") from error
        except OSError as error:
            if self.medium.remote:
                raise UnreachableError(f"Cannot read {path} in {self._name}: {error}") from error
            raise DamageError("unreadable", path, f"cannot be read: {error.strerror}") from error

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`map` for a function that uses this store. Over a network, the calls overlap."""
        if not self.medium.remote:
            return list(map(function, items))
        with ThreadPoolExecutor(16, "opledger-store") as threads:
            return list(threads.map(function, items))

    def names(self, path: str) -> list[str]:
        """What a folder of the ledger holds, if it is there."""
        return self._list(self.medium.names, path)

    def files(self, path: str) -> list[str]:
        """Everything below a folder of the ledger that is not itself a plain folder."""
        return self._list(self.medium.files, path)

    def _list(self, lister: Callable[[str], list[str]], path: str) -> list[str]:
        try:
            return sorted(lister(path and inside(path)))
        except OSError as error:
            kind = UnreachableError if self.medium.remote else UsageError
            problem = error.strerror or error
            raise kind(f"Cannot list {path or 'the top'} in {self._name}: {problem}.") from error

    def is_link(self, path: str) -> bool:
        return not self.shared and os.path.islink(os.path.join(self.location, path))

    def is_litter(self, path: str) -> bool:
        """Whether macOS or Windows left this file, and no reader of Arrow could take it for ops."""
        try:
            name = path.rpartition("/")[2]
            return bool(_LITTER.fullmatch(name)) and not self.read(path).endswith(b"ARROW1")
        except (DamageError, UsageError):
            return False

    def count(self, path: str) -> int:
        """One more than the highest number among the seals or verdicts in a folder."""
        numbers = (layout.number_of(name) for name in self.names(path))
        return max((number + 1 for number in numbers if number is not None), default=0)

    def runs(self) -> list[str]:
        """The runs of which anything is left, oldest first."""
        found: set[str] = set()
        for top in (layout.RUNS, layout.OPS):
            runs = {f"{top}/{name}": layout.run_of(f"{top}/{name}/") for name in self.names(top)}
            new = {path: run for path, run in runs.items() if run and run not in found}
            # A run's folder exists a moment before its opening does, and until then it is no run.
            held = self.each(self.names, new)
            found |= {run for run, names in zip(new.values(), held, strict=True) if names}
        return sorted(found)

    def select(self, run: str | None) -> list[str]:
        """All runs, or the one that the user named."""
        runs = self.runs()
        if run is not None and run not in runs:
            raise UsageError(f"The ledger has no run {run}. Its latest: {', '.join(runs[-5:])}.")
        return runs if run is None else [run]
