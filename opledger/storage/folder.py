"""A ledger in a folder."""

import os
import secrets
import stat
from dataclasses import dataclass
from pathlib import Path

from opledger.errors import DamageError
from opledger.storage import layout
from opledger.storage.limits import LIMITS


@dataclass(frozen=True)
class Folder:
    root: Path
    remote = False

    def prepare(self) -> None:
        probe = f"{layout.TMP}/{secrets.token_hex(16)}"
        self.create(probe, b"")
        (self.root / probe).unlink()

    def create(self, path: str, data: bytes) -> None:
        target = self.root / path
        temporary = self.root / layout.TMP / secrets.token_hex(16)
        _make_folder(temporary.parent)
        _make_folder(target.parent)
        try:
            with temporary.open("xb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            os.link(temporary, target)
        finally:
            temporary.unlink(missing_ok=True)
        _sync(target.parent)

    def read(self, path: str) -> bytes:
        target = self.root / path
        found = target.stat()
        if not stat.S_ISREG(found.st_mode):
            raise DamageError("malformed", path, "is not a regular file")
        if found.st_size > LIMITS.file_bytes:
            raise DamageError("malformed", path, f"is larger than {LIMITS.file_bytes >> 20} MiB")
        return target.read_bytes()

    def names(self, path: str) -> list[str]:
        try:
            return os.listdir(self.root / path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, path: str) -> list[str]:
        found = []
        for name in self.names(path):
            child = f"{path}/{name}"
            is_folder = os.path.isdir(self.root / child) and not os.path.islink(self.root / child)
            found += self.files(child) if is_folder else [child]
        return found


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
