"""Holding the tensors of a save or a load against the bytes of its file.

A file is known by its hash, so this carries "a load gave what was saved" from one run to another
with no key in common.
"""

import io
import os
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, Any, Literal, NamedTuple, Protocol, TypeAlias

from xxhash import xxh3_64

from opledger.recorder.layouts import UNREADABLE, Layout, file_version
from opledger.storage.digests import Readback

_CHUNK = 1 << 18
_LOCAL_FILES = (io.BufferedReader, io.BufferedWriter, io.BufferedRandom, io.FileIO)

Kind: TypeAlias = Literal["save", "load"]


class Claim(NamedTuple):
    """A tensor in memory. It is steady if no op has written it since its bytes were hashed."""

    size: int
    hash: int
    is_steady: Callable[[], bool]


Claims: TypeAlias = list[Claim | None]
"""None stands for a tensor that could not be read."""


class Witness(Protocol):
    def claim(self, array: Any) -> Claim | None: ...
    def saving(self, array: Any) -> None: ...
    def saved(self) -> None: ...
    def log(self, detail: Readback) -> None: ...


class _Thread(threading.local):
    claims: Claims | None = None


class Readbacks:
    """Does nothing until it has a witness."""

    def __init__(self, name: Callable[[str], str]) -> None:
        self._name = name
        self.witness: Witness | None = None
        self._thread = _Thread()

    @property
    def claims(self) -> Claims | None:
        return self._thread.claims

    @contextmanager
    def gathering(self, claims: Claims | None) -> Iterator[None]:
        """Put the tensors that this thread saves or loads in a list, or nowhere."""
        outer, self._thread.claims = self._thread.claims, claims
        try:
            yield
        finally:
            self._thread.claims = outer

    def claim(self, array: Any) -> None:
        """None is for a tensor that is not stored byte for byte."""
        if self.witness and self._thread.claims is not None:
            self._thread.claims.append(None if array is None else self.witness.claim(array))

    def saving(self, array: Any, is_stored: bool = True) -> None:
        if self.witness and self._thread.claims is not None:
            self.witness.saving(array)
            self.claim(array if is_stored else None)

    @contextmanager
    def loading(self, path: str | None, file: Any, layout: Layout) -> Iterator[None]:
        """Compare what this thread loads meanwhile with an open file, from where that stands."""
        claims: Claims = []
        with self._opened(file, layout, file.tell()) as contents, self.gathering(claims):
            yield
            self._judge("load", path, claims, contents)

    def compare(
        self, kind: Kind, path: str | None, claims: Claims, file: Any, layout: Layout, *bounds: int
    ) -> None:
        with self._opened(file if claims else None, layout, *bounds) as contents:
            self._judge(kind, path, claims, contents)

    def _judge(self, kind: Kind, path: str | None, claims: Claims, file: "Contents | None") -> None:
        if not (self.witness and claims):
            return
        found = [file.holds(claim) if file and claim else None for claim in claims]
        if False in found and file and not file.is_steady():
            found = [each or None for each in found]
        name = path and self._name(path)
        self.witness.log(Readback(kind, name, *map(found.count, (True, False, None))))

    @contextmanager
    def _opened(self, target: Any, layout: Layout, *bounds: int) -> Iterator["Contents | None"]:
        """A path, a buffer or a local file. Anything else may be costly or impossible to reread."""
        with ExitStack() as stack:
            file: IO[bytes] | None = target if isinstance(target, io.BytesIO) else None
            with suppress(OSError, ValueError):
                if isinstance(target, _LOCAL_FILES):
                    target = f"/proc/self/fd/{target.fileno()}"
                if (
                    self.witness
                    and isinstance(target, str | os.PathLike)
                    and os.path.isfile(target)
                ):
                    file = stack.enter_context(open(target, "rb"))
            yield Contents(file, layout, *bounds) if file else None


def can_reread(target: Any) -> bool:
    if isinstance(target, _LOCAL_FILES):
        return target.seekable()
    return isinstance(target, str | os.PathLike | io.BytesIO)


class Contents:
    """The tensors in a file. Each is hashed once, when one of its size is first asked for."""

    def __init__(
        self, file: IO[bytes], layout: Layout, start: int = 0, end: int | None = None
    ) -> None:
        self._file = file
        self._version = self._stat()
        self._layout, self._bounds = layout, (start, end)
        self._unread: defaultdict[int, list[int]] | None = None
        self._hashes: set[tuple[int, int]] = set()
        self._is_whole = False

    def holds(self, claim: Claim) -> bool | None:
        """None if that cannot be told."""
        with suppress(*UNREADABLE), ExitStack() as stack:
            stack.callback(self._file.seek, self._file.tell())  # A buffer is the script's own.
            unread = self._index()[claim.size]
            while (claim.size, claim.hash) not in self._hashes and unread:
                self._hashes.add((claim.size, self._hash(unread[-1], claim.size)))
                unread.pop()
            if (claim.size, claim.hash) in self._hashes:
                return True
            if self._is_whole and claim.is_steady():
                return False
        return None

    def is_steady(self) -> bool:
        """Whether nobody has written the file since it was opened."""
        return self._stat() == self._version

    def _index(self) -> defaultdict[int, list[int]]:
        if self._unread is None:
            self._unread, (start, end) = defaultdict(list), self._bounds
            with suppress(*UNREADABLE):
                end = self._file.seek(0, os.SEEK_END) if end is None else end
                for offset, size in self._layout(self._file, start, end):
                    self._unread[size].append(offset)
                self._is_whole = True
            for offsets in self._unread.values():
                offsets.sort(reverse=True)
        return self._unread

    def _hash(self, offset: int, size: int) -> int:
        # Not mapped: a mapping that shrinks is fatal.
        self._file.seek(offset)
        hasher = xxh3_64()
        while size and (chunk := self._file.read(min(size, _CHUNK))):
            hasher.update(chunk)
            size -= len(chunk)
        return hasher.intdigest()

    def _stat(self) -> tuple[int, ...]:
        return (
            ()
            if isinstance(self._file, io.BytesIO)
            else file_version(os.fstat(self._file.fileno()))
        )
