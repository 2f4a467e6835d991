"""A ledger in a folder. Below that folder, no symbolic link is ever followed."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from opledger.errors import DamageError
from opledger.storage import layout
from opledger.storage.limits import LIMITS, check_entries, check_size

LINK = "is a symbolic link, and none is followed inside a ledger (`cp -rL` makes a copy with none)"

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


@dataclass(frozen=True)
class Folder:
    root: Path
    remote = False

    def prepare(self) -> None:
        probe = f"{layout.TMP}/{secrets.token_hex(16)}"
        self.create(probe, b"probe")
        os.unlink(self.root / probe)
        for top in (layout.RUNS, layout.OPS):
            with contextlib.suppress(FileNotFoundError), self._open(top):
                pass

    def create(self, path: str, data: bytes) -> None:
        parent, _, name = path.rpartition("/")
        temporary = secrets.token_hex(16)
        with self._open(layout.TMP, make=True) as tmp, self._open(parent, make=True) as folder:
            try:
                made = os.open(temporary, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666, dir_fd=tmp)
                with open(made, "wb", buffering=0):
                    left = memoryview(data)
                    while left:
                        left = left[os.write(made, left) :]
                    os.fsync(made)
                os.link(temporary, name, src_dir_fd=tmp, dst_dir_fd=folder)
            finally:
                with contextlib.suppress(OSError):
                    os.unlink(temporary, dir_fd=tmp)
            os.fsync(folder)

    def read(self, path: str) -> bytes:
        parent, _, name = path.rpartition("/")
        with self._open(parent) as folder:
            # Merely opening a pipe can wait, and opening a device can set it going.
            found = os.stat(name, dir_fd=folder, follow_symlinks=False)
            if stat.S_ISLNK(found.st_mode):
                raise _link(path)
            if not stat.S_ISREG(found.st_mode):
                raise DamageError("malformed", path, "is not a regular file")
            check_size(path, found.st_size)
            flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
            with open(os.open(name, flags, dir_fd=folder), "rb") as file:
                return file.read(found.st_size)

    def names(self, path: str) -> list[str]:
        return list(self._entries(path))

    def files(self, path: str) -> list[str]:
        """A folder that lies too deep is named in place of what it holds."""
        found = []
        for name, is_folder in self._entries(path).items():
            child = f"{path}/{name}".removeprefix("/")
            found += (
                self.files(child) if is_folder and child.count("/") < LIMITS.nesting else [child]
            )
        return found

    def _entries(self, path: str) -> dict[str, bool]:
        found: dict[str, bool] = {}
        try:
            with self._open(path) as folder, os.scandir(folder) as entries:
                for entry in entries:
                    found[entry.name] = entry.is_dir(follow_symlinks=False)
                    check_entries(len(found))
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
                raise
        return found

    @contextlib.contextmanager
    def _open(self, path: str, make: bool = False) -> Iterator[int]:
        """A descriptor of a folder, reached a step at a time so that nothing can redirect it."""
        if make:
            _make_folder(self.root)
        folder, names = os.open(self.root, _FOLDER), path.split("/") if path else []
        try:
            for depth, name in enumerate(names, 1):
                try:
                    inner = _enter(folder, name, make)
                except NotADirectoryError:
                    if stat.S_ISLNK(os.lstat(name, dir_fd=folder).st_mode):
                        raise _link("/".join(names[:depth])) from None
                    raise
                os.close(folder)
                folder = inner
            yield folder
        finally:
            os.close(folder)


def _link(path: str) -> OSError:
    return OSError(errno.ELOOP, f"{path} {LINK}")


def _enter(folder: int, name: str, make: bool) -> int:
    try:
        return os.open(name, _FOLDER | os.O_NOFOLLOW, dir_fd=folder)
    except FileNotFoundError:
        if not make:
            raise
    with contextlib.suppress(FileExistsError):
        os.mkdir(name, dir_fd=folder)
    os.fsync(folder)
    return _enter(folder, name, make=False)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        descriptor = os.open(folder.parent, _FOLDER)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
