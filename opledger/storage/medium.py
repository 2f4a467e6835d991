"""What a store needs from the place that holds its files."""

import re
from typing import Protocol

from opledger.errors import UsageError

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
