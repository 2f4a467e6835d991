"""What a store needs from the place that holds its files."""

import re
from typing import Protocol

from opledger.errors import DamageError, UsageError

_NUMBERED = re.compile(r"(.+)/(\d{8})(\.arrow|\.msgpack)", re.ASCII)


class UnreachableError(UsageError):
    """The place did not answer, or refused us. That says nothing about the ledger in it."""


class Medium(Protocol):
    """Paths are relative, with `/`. It can be pickled, and used from several threads.

    Any method may raise UnreachableError, which means that trying later may help.
    """

    @property
    def remote(self) -> bool:
        """Whether calls cross a network, so that they should overlap and writes be spooled."""

    def prepare(self) -> None:
        """Raise OSError now if files could not be created."""

    def create(self, path: str, data: bytes) -> None:
        """Write a file whole and durably, or raise FileExistsError, or another OSError."""

    def read(self, path: str) -> bytes:
        """Raises FileNotFoundError, or DamageError for what is too large or no regular file."""

    def names(self, path: str) -> list[str]:
        """What a folder holds, in any order. Empty if it is not there."""

    def files(self, path: str) -> list[str]:
        """The paths of everything below a folder that is not itself a plain folder."""


def numbered(path: str) -> tuple[str, int, str] | None:
    """The folder, number and suffix of a segment, a seal or a verdict."""
    match = _NUMBERED.fullmatch(path)
    return (match[1], int(match[2]), match[3]) if match else None


def inside(path: str) -> str:
    """Paths come from `layout`, but a run's name in one may have come from a record."""
    if "\0" in path or not {"", ".", ".."}.isdisjoint(path.split("/")):
        raise DamageError("malformed", ascii(path), "is no path inside a ledger")
    return path


def is_url(location: str) -> bool:
    """Also one that lost a slash on its way through `Path`, so that no folder `s3:` is made."""
    return bool(re.match(r"(?i)s3:/|[a-z][a-z0-9+.-]*://", location))
