"""What the operator signs into the opening of an imported run: its files, and what they lack."""

from enum import StrEnum

from msgspec import Struct

from opledger.storage.records import Opening, Purpose, unpack

CAVEAT = "Its seals show that nothing changed since the import, and nothing about the time before."


class Format(StrEnum):
    EXECUTION_TRACE = "execution traces"
    FLIGHT_RECORDER = "Flight Recorder dumps"


class Standing(Struct, frozen=True, array_like=True):
    """How far a rank had come on a stream when it was dumped, in calls counted from 1.

    `kind` is that of its first unfinished call, or else of its last. `mutual` is its first
    unfinished call of a kind that no member can finish before all have begun it, or 0.
    Unless `listed`, the stream names only the ranks that used the group, which may have more.
    """

    stream: str
    made: int
    finished: int
    kind: str = "a call"
    mutual: int = 0
    listed: bool = True


class Source(Struct, frozen=True, omit_defaults=True):
    """One rank's file. `digest` is the BLAKE3 hash of its stored bytes, in hexadecimal."""

    rank: int
    name: str
    digest: str
    size: int
    version: str = ""
    cut: bool = False
    """Whether it stops before its end."""
    unreadable: int = 0
    """Nodes that are damaged."""
    standings: tuple[Standing, ...] = ()
    """On the streams whose members are not level, the one with its oldest unfinished call first."""


class Imported(Struct, frozen=True):
    format: Format
    sources: tuple[Source, ...]
    missing: tuple[int, ...] = ()
    """Ranks that the files tell of, and that have no file."""
    uncompared: dict[str, int] = {}
    """Collective and point-to-point calls whose partners cannot be told."""

    @property
    def timed(self) -> bool:
        """An execution trace has no time for each op, so all its ops bear the time it began."""
        return self.format is Format.FLIGHT_RECORDER


def imported(opening: Opening) -> Imported | None:
    """Raises ValueError if the run is an import and its statement is malformed."""
    if opening.purpose is not Purpose.IMPORTED:
        return None
    return unpack(opening.statement or b"", Imported)
