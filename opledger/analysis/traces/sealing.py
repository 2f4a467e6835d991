"""Importing: reading every file, and only then sealing and auditing a run."""

import contextlib
import os
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, pairwise
from typing import Any

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.analysis.traces.dumps import read_dump
from opledger.analysis.traces.execution import read_trace
from opledger.analysis.traces.files import find_files, format_of
from opledger.analysis.traces.partners import Partners, trace_partners
from opledger.analysis.traces.ranks import assign_ranks
from opledger.analysis.traces.reading import Reading, Rows
from opledger.analysis.traces.standings import line_up
from opledger.audit import Charter, Coordinator, Run, open_run
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.drain import Batch
from opledger.storage.hashing import hash_path
from opledger.storage.identity import identity
from opledger.storage.imported import Format, Imported, Source, Standing
from opledger.storage.medium import UnreachableError
from opledger.storage.policy import Policy
from opledger.storage.records import Enrolled, Exit, Head, Purpose, pack, public_key, sign
from opledger.storage.rows import text
from opledger.storage.segment import fitting
from opledger.storage.store import Store
from opledger.summaries import Device, Devices, Summary
from opledger.summaries.device import BUDGET

PATIENCE = 30
"""Seconds without an upload, after which the rest stays in the spool."""


def import_files(
    files: Sequence[str | os.PathLike[str]],
    store: Store,
    policy: Policy | None = None,
    on_file: Callable[[int, int], object] = lambda done, total: None,
) -> Run:
    """Add one job's execution traces or Flight Recorder dumps to a ledger, as one run."""
    if not (paths := find_files(files)):
        raise UsageError("Give at least one file.")
    kind, key = format_of(paths), identity()
    read = read_dump if kind is Format.FLIGHT_RECORDER else read_trace
    try:
        with tempfile.TemporaryFile() as scratch:
            found: list[Any] = []
            for path in paths:
                on_file(len(found), len(paths))
                found.append(read(path, Rows(scratch)))
            ranks, world = assign_ranks(found, kind is Format.FLIGHT_RECORDER)
            readings = dict(sorted(zip(ranks, found, strict=True)))
            if kind is Format.FLIGHT_RECORDER:
                partners, standings = line_up(readings, world)
            else:
                partners, standings = trace_partners(readings, world), {}
            statement = Imported(
                kind,
                tuple(_source(r, each, standings.get(r, ())) for r, each in readings.items()),
                tuple(rank for rank in range(world) if rank not in readings),
                _uncompared(readings, partners),
            )
            charter = Charter(policy, purpose=Purpose.IMPORTED, statement=pack(statement))
            return _seal(store, key, charter, statement, readings, partners)
    except UsageError:
        raise
    except OSError as error:
        place = f"scratch files in {tempfile.gettempdir()}"
        raise UsageError(f"Cannot write {place}: {error.strerror}. Set TMPDIR.") from error


def _source(rank: int, reading: Reading, standings: tuple[Standing, ...]) -> Source:
    file, name = hash_path(reading.path), text(reading.path.name)
    state = reading.version, reading.cut, reading.unreadable
    return Source(rank, name, file.digest, file.size, *state, standings)


def _uncompared(readings: dict[int, Reading], partners: Partners) -> dict[str, int]:
    uncompared: Counter[str] = Counter()
    for rank, reading in readings.items():
        place = partners.placer(rank, reading, uncompared)
        for call in reading.rows.calls():
            place(call)
    return dict(+uncompared)


class _Scribe:
    """Stands where a notary would. It seals and answers, and proves nothing."""

    def __init__(self) -> None:
        self.key = Ed25519PrivateKey.generate()

    def start(self, store: Store, run: Run, rank: int) -> None:
        self._run, self._rank = run.id, rank
        self.chain = Chain(store, run.id, rank, run.digests[0])
        budget = BUDGET // len(run.opening.devices)
        self._device = Device(rank, run.opening, self.chain.segment, budget)

    def write(self, batches: Iterator[Batch], end: Exit | None) -> None:
        parts = (part for batch in batches for part in fitting(batch))
        for part, following in pairwise(chain(parts, [None])):
            assert part
            self.chain.append(part, self.key, None if following else end)

    def cut(self) -> Head:
        self._device.cut_at(self.chain.heads[-1].segments)
        return self.chain.heads[-1]

    def answer(self, question: str, *args: Any) -> Any:
        return self._device.answer(question, *args)

    def sign(self, root: bytes) -> bytes:
        return sign(Summary(self._run, self._rank, root, self._device.statement()), self.key)


def _seal(
    store: Store,
    key: Ed25519PrivateKey,
    charter: Charter,
    statement: Imported,
    readings: dict[int, Reading],
    partners: Partners,
) -> Run:
    store.prepare()
    coordinator = Coordinator()
    scribes = [_Scribe() for _ in range(len(readings) + len(statement.missing))]
    kind = "gpu" if any(reading.on_gpu for reading in readings.values()) else "cpu"
    roster = [Enrolled(public_key(scribe.key), kind) for scribe in scribes]
    name = statement.sources[0].name + f" and {len(readings) - 1:,} more" * (len(readings) > 1)
    run = Run(store, open_run(store, key, name, coordinator.enrol(), roster, charter).run)
    with _staged(store, run.id) as near:
        for rank, scribe in enumerate(scribes):
            scribe.start(near, run, rank)
            if reading := readings.get(rank):
                # Only a trace that was closed tells of a rank that reached its end.
                is_closed = statement.format is Format.EXECUTION_TRACE and not reading.cut
                batches = reading.rows.batches(partners.placer(rank, reading, Counter()))
                scribe.write(batches, Exit(0) if is_closed else None)
        coordinator.start(near, run.id, Devices.local(scribes))
        coordinator.audit(None)
    run.follow()
    return run


@contextlib.contextmanager
def _staged(store: Store, run: str) -> Iterator[Store]:
    """A remote run is made on local disk and then spooled, so that an outage cannot halve it."""
    if not store.medium.remote:
        yield store
        return
    with tempfile.TemporaryDirectory() as folder:
        near, far, opening = Store(folder), store.spooled(), layout.opening(run)
        near.create(opening, store.read(opening))
        yield near
        files = [*near.files(layout.segments(run)), *near.files(layout.records(run))]
        # Segments, then their seals, then the verdict.
        for file in sorted(files, key=lambda file: file.startswith(layout.verdicts(run))):
            if file != opening:
                far.create(file, near.read(file))
    while waiting := far.backlog:
        try:
            far.flush(PATIENCE)
        except UnreachableError:
            if far.backlog == waiting:
                raise
