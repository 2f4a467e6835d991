"""Stored logs, with every seal and hash checked."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from opledger.audit.history import Run, damage_finding
from opledger.errors import DamageError
from opledger.findings import Finding
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.folder import LINK
from opledger.storage.medium import numbered
from opledger.storage.records import Opening
from opledger.storage.rows import text
from opledger.storage.segment import Segment
from opledger.storage.store import Store


class Reader(Protocol):
    """Is given a log's segments once each and in order, up to the first that is damaged."""

    def add(self, segment: Segment) -> None: ...


class Expected(NamedTuple):
    """What a run's signed records say about its logs."""

    opening: Opening
    digest: bytes
    audited: list[int]
    """How many of each device's segments the verdicts cover."""
    reader: Callable[[], Reader] | None = None
    """Makes one for each log, which then shares the decoding with the checks."""

    @classmethod
    def of(cls, run: Run) -> "Expected":
        heads = run.verdicts[-1].heads if run.verdicts else ()
        audited = [head.segments for head in heads] or [0] * len(run.opening.devices)
        return cls(run.opening, run.digests[0], audited)


class StoredLog:
    """A log ends with its exit. Without one it may outlast the run, as on a machine cut off."""

    def __init__(self, store: Store, expected: Expected, rank: int, read: bool = True) -> None:
        run, audited = expected.opening.run, expected.audited[rank]
        self.chain = chain = Chain(store, run, rank, expected.digest)
        self.length = max(audited, store.count(layout.seals(run, rank)))
        self.intact: list[str] = []
        """The segments that are as they were sealed."""
        self.damage: list[Finding] = []
        for index in range(self.length):
            segment = layout.segment(run, rank, index)
            try:
                if chain.heads[-1].exit:
                    file = layout.seal(run, rank, index)
                    raise DamageError("unexpected-file", file, "comes after the end of the log")
                chain.follow(expected.opening.devices[rank].key)
            except DamageError as error:
                error.problem += f", so nothing vouches for {segment} or the segments after it"
                self.damage.append(damage_finding(error, run, rank))
                return
            if not read:  # The caller checks each segment as it reads it.
                continue
            try:
                # Deriving the verdicts again decodes the segments that they cover.
                chain.data(index) if index < audited else chain.segment(index)
                self.intact.append(segment)
            except DamageError as error:
                self.damage.append(damage_finding(error, run, rank))


def stored_logs(store: Store, run: Run) -> list[StoredLog]:
    expected = Expected.of(run)
    return store.each(partial(StoredLog, store, expected), range(len(run.opening.devices)))


def files_of(store: Store, run: str) -> list[str]:
    """List them before reading the logs, or a live run's newer files would look like strays."""
    return [*store.files(layout.segments(run)), *store.files(layout.records(run))]


def unexpected(
    store: Store, run: Run, files: list[str], lengths: Sequence[int]
) -> Iterator[Finding]:
    """The files that have no place in logs of these lengths, or among the verdicts."""
    most = len(files) + 1  # A stray with a high number must not excuse itself.
    audits = min(store.count(layout.verdicts(run.id)), most)
    series = {layout.verdict(run.id, 0): range(1, audits)}
    for rank, length in enumerate(lengths):
        # A segment is written just before its seal.
        is_open = not (run.verdicts and run.verdicts[-1].heads[rank].exit)
        series[layout.segment(run.id, rank, 0)] = range(min(length + is_open, most))
        series[layout.seal(run.id, rank, 0)] = range(min(length, most))

    def has_place(file: str) -> bool:
        if not (place := numbered(file)):
            return file == layout.opening(run.id)
        folder, number, suffix = place
        return number in series.get(f"{folder}/{0:08}{suffix}", ())

    strays = (file for file in files if not has_place(file) and not store.is_litter(file))
    return (unexpected_file(store, file, run.id) for file in strays)


def unexpected_file(store: Store, file: str, run: str | None) -> Finding:
    problem = LINK if store.is_link(file) else "is under no seal or signature"
    file = text(file)
    return Finding("unexpected-file", f"{file} {problem}.", (), file, run)
