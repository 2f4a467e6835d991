"""Files on their way to a remote ledger, which wait on local disk while it cannot be reached.

A writer's files are uploaded in the order in which it made them, so a seal never comes before its
segment. Uploading a file twice is harmless, so anyone may upload what another writer has left.
"""

import contextlib
import errno
import os
import secrets
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import msgspec
import platformdirs
from blake3 import blake3

from opledger.errors import DamageError, UsageError
from opledger.storage import layout
from opledger.storage.folder import Folder
from opledger.storage.medium import Medium, UnreachableError, inside
from opledger.storage.shelf import Shelf

_WAITING, _BLOCK, _KEPT = "waiting", 4096, 256 << 20
_PATIENCE, _LONGEST_PAUSE = 0.3, 2.0
"""Seconds that `create` waits for an upload that is going well, and that a retry is put off."""


class _Parcel(NamedTuple):
    path: str
    data: bytes


class _Entry(NamedTuple):
    path: str
    file: Path
    room: int


class Recovered(NamedTuple):
    uploaded: int
    held: list[str]
    """For each writer whose files are still in the spool, the reason."""


def spool_folder(ledger: str) -> Path:
    root = os.environ.get("OPLEDGER_SPOOL") or platformdirs.user_state_path("opledger") / "spool"
    return Path(root).absolute() / blake3(os.fsencode(ledger)).hexdigest(12)


def _capacity() -> int:
    given = os.environ.get("OPLEDGER_SPOOL_MIB") or "1024"
    if not given.strip().isdecimal() or not int(given):
        raise UsageError(f"OPLEDGER_SPOOL_MIB is {given!r}. Give a whole number of MiB above 0.")
    return int(given) << 20


class Spool:
    """One writer's view of a medium: what is there, and what it has written."""

    remote = True

    def __init__(self, medium: Medium, folder: Path) -> None:
        self.target = medium
        self._folder = folder
        self._capacity = _capacity()
        self._writer, self._count = secrets.token_hex(8), 0
        self._queue: deque[_Entry] = deque()
        self._files: dict[str, Path] = {}
        self._kept = Shelf(min(_KEPT, self._capacity), folder)
        self._creating, self._changed = threading.Lock(), threading.Condition()
        self._error: Exception | None = None
        self.backlog = 0
        """Bytes of disk that the waiting files take."""

    def __reduce__(self) -> tuple[type["Spool"], tuple[Medium, Path]]:
        return Spool, (self.target, self._folder)

    @property
    def stuck(self) -> str | None:
        return _reason(error) if (error := self._error) else None

    def prepare(self) -> None:
        self.target.prepare()

    def create(self, path: str, data: bytes) -> None:
        parcel = _Parcel(path, data)
        with self._creating:
            if path in self._files or path in self._kept:
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), path)
            if isinstance(self._error, FileExistsError):
                raise self._error
            try:
                is_first = self._put(parcel)
            except OSError as error:
                problem = f"{error.strerror} in the spool {self._folder}"
                return self._bypass(parcel, OSError(error.errno, problem))
        if is_first:
            with self._changed:
                self._changed.wait_for(lambda: self._error or path not in self._files, _PATIENCE)
                if isinstance(self._error, FileExistsError):
                    raise self._error
        return None

    def _put(self, parcel: _Parcel) -> bool:
        packed = msgspec.msgpack.encode(parcel)
        room = -(-len(packed) // _BLOCK) * _BLOCK
        if self.backlog + room > self._capacity:
            raise OSError(errno.ENOSPC, f"No room within {self._capacity >> 20} MiB")
        self._count += 1
        name = f"{_WAITING}/{self._writer}-{self._count:012}"
        Folder(self._folder).create(name, packed)
        with self._changed:
            self._queue.append(_Entry(parcel.path, self._folder / name, room))
            self._files[parcel.path] = self._folder / name
            self.backlog += room
            if is_first := len(self._queue) == 1:
                threading.Thread(target=self._upload, name="opledger-upload", daemon=True).start()
        return is_first

    def _bypass(self, parcel: _Parcel, full: OSError) -> None:
        """With no room here, go at the medium's pace for as long as it works."""
        with self._changed:
            self._changed.wait_for(lambda: self._error or not self._queue)
            cause = self._error
        if not cause:
            try:
                return _deliver(self.target, parcel)
            except UnreachableError as error:
                cause = error
        raise OSError(full.errno, f"{full.strerror}. {_reason(cause)}") from cause

    def _upload(self) -> None:
        pause = 0.0
        while True:
            entry = self._queue[0]
            try:
                if parcel := _unpack(entry.file):
                    _deliver(self.target, parcel)
                    if parcel.path.startswith(f"{layout.OPS}/"):
                        self._kept.put(parcel.path, parcel.data)
                    entry.file.unlink(missing_ok=True)
                else:  # Another process has uploaded it, unless someone emptied the spool.
                    self.target.read(entry.path)
            except Exception as error:
                with self._changed:
                    self._error = error
                    self._changed.notify_all()
                if isinstance(error, FileExistsError):
                    return
                time.sleep(pause := min(2 * pause or 0.05, _LONGEST_PAUSE))
                continue
            with self._changed:
                del self._files[self._queue.popleft().path]
                self.backlog -= entry.room
                self._error, pause = None, 0.0
                self._changed.notify_all()
                if not self._queue:
                    return

    def flush(self, timeout: float) -> None:
        with self._changed:
            self._changed.wait_for(
                lambda: not self._queue or isinstance(self._error, FileExistsError), timeout
            )
            if self._queue:
                raise UnreachableError(
                    f"{self.stuck or 'The upload is slow.'} Not in the ledger yet: "
                    f"{len(self._queue):,} of its files, which are kept in {self._folder} on "
                    f"{os.uname().nodename}. Run `opledger upload LEDGER` there."
                )

    def read(self, path: str) -> bytes:
        if (file := self._files.get(path)) and (parcel := _unpack(file)):
            return parcel.data
        data = self._kept.get(path)
        return self.target.read(path) if data is None else data

    def names(self, path: str) -> list[str]:
        own = {name.partition("/")[0] for name in self._below(path)}
        return list(own.union(self.target.names(path)))

    def files(self, path: str) -> list[str]:
        own = {f"{path}/{name}".removeprefix("/") for name in self._below(path)}
        return list(own.union(self.target.files(path)))

    def _below(self, path: str) -> list[str]:
        start = f"{path}/".removeprefix("/")
        return [file[len(start) :] for file in list(self._files) if file.startswith(start)]


def recover(medium: Medium, folder: Path) -> Recovered:
    """Upload what any writer has in this spool in that writer's order."""
    # A listing may miss a file that is made meanwhile and yet show the next. A second has both.
    newest = {name[:16]: name for name in sorted(Folder(folder).names(_WAITING))}
    writers: dict[str, deque[Path]] = {writer: deque() for writer in newest}
    for name in sorted(Folder(folder).names(_WAITING)):
        if name <= newest.get(name[:16], ""):
            writers[name[:16]].append(folder / _WAITING / name)

    def drain(files: deque[Path]) -> str | None:
        while files:
            try:
                if parcel := _unpack(files[0]):
                    _deliver(medium, parcel)
                files[0].unlink(missing_ok=True)
            except (OSError, DamageError) as error:
                return f"{files[0]} and {len(files) - 1:,} more stay: {_reason(error)}"
            except msgspec.DecodeError:
                return f"{files[0]} is damaged, and the files after it stay."
            files.popleft()
        return None

    before = sum(map(len, writers.values()))
    with ThreadPoolExecutor(16) as threads:
        held = list(filter(None, threads.map(drain, writers.values())))
    return Recovered(before - sum(map(len, writers.values())), held)


def _reason(error: Exception) -> str:
    if isinstance(error, FileExistsError):
        return f"The ledger has another file as {error.filename}."
    return f"{str(error).rstrip('.')}."


def _unpack(file: Path) -> _Parcel | None:
    with contextlib.suppress(FileNotFoundError):
        return msgspec.msgpack.decode(file.read_bytes(), type=_Parcel)
    return None


def _deliver(medium: Medium, parcel: _Parcel) -> None:
    try:
        medium.create(inside(parcel.path), parcel.data)
    except FileExistsError:
        # An earlier try may have got through, and only its reply been lost.
        if medium.read(parcel.path) != parcel.data:
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST), parcel.path) from None
