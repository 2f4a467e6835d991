"""Two runs or two devices side by side."""

from typing import NamedTuple

from msgspec import Struct

from opledger.analysis.parting import OWN, Parting, first_parting
from opledger.analysis.sealed import LedgerError
from opledger.analysis.sql import Database
from opledger.errors import UsageError
from opledger.storage.records import Purpose
from opledger.words import plural


class Totals(Struct, frozen=True):
    """Of a run or one of its devices, without the recorder's own rows."""

    run: str
    script: str
    imported: bool
    closed: bool
    devices: tuple[int, ...]
    ops: int
    flops: int


class Change(Struct, frozen=True):
    op: str
    counts: tuple[int, int]
    flops: tuple[int, int]


class Diff(Struct, frozen=True):
    """`partings` has one for each pair of devices that part, the earliest first."""

    same: bool
    a: Totals
    b: Totals
    partings: list[Parting]
    changes: list[Change]


class Side(NamedTuple):
    database: Database
    run: str
    device: int | None

    @classmethod
    def named(cls, database: Database, name: str) -> "Side":
        """`RUN`, `RUN:DEVICE` or a `DEVICE` of the latest run. An id's start will do for a run."""
        if name.isdecimal() and len(name) < len("YYYYMMDD"):
            name = f"{latest(database, 1)[0]}:{name}"
        start, colon, device = name.partition(":")
        runs = [run for run in database.logs.runs if run.startswith(start)]
        if len(runs) != 1:
            known = ", ".join((runs or list(database.logs.runs))[-5:])
            raise UsageError(f"{start} names {plural(len(runs), 'run')}. Choose among {known}.")
        whole = cls(database, runs[0], None)
        if colon and device not in map(str, whole.devices):
            raise UsageError(
                f"Run {whole.run} has no device {device}. Its last is {whole.devices[-1]}."
            )
        return cls(database, whole.run, int(device)) if colon else whole

    @property
    def devices(self) -> range:
        if self.device is not None:
            return range(self.device, self.device + 1)
        return range(len(self.database.logs.runs[self.run].opening.devices))


def latest(database: Database, count: int) -> list[str]:
    """The last runs that have ops to compare, oldest first."""
    openings = sorted((run.opening for run in database.logs.runs.values()), key=lambda o: o.time)
    runs = [o.run for o in openings if o.purpose in (Purpose.WORKLOAD, Purpose.IMPORTED)]
    if len(runs) < count:
        advice = " To compare two of its devices, give their numbers." * bool(runs)
        raise UsageError(f"The ledger has {plural(len(runs), 'run')} of a script.{advice}")
    return runs[-count:]


def compare(a: Side, b: Side) -> Diff:
    """Two runs are compared rank by rank."""
    if (a.device is None) != (b.device is None):
        raise UsageError("A run cannot be compared with a device. Give two of a kind.")
    left, right = _by_op(a), _by_op(b)
    found = (
        first_parting(
            a.database.logs.segments(a.run, pair[0]), b.database.logs.segments(b.run, pair[1]), pair
        )
        for pair in zip(a.devices, b.devices, strict=False)
    )
    partings = sorted(filter(None, found), key=lambda parting: parting.shared)
    # Logs with holes are neither the same nor different.
    if damage := [f for side in (a, b) for f in side.database.logs.damage if f.run == side.run]:
        raise LedgerError(*dict.fromkeys(damage))
    changes = [
        Change(op, *zip(left.get(op, (0, 0)), right.get(op, (0, 0)), strict=True))
        for op in sorted(left.keys() | right.keys())
        if left.get(op) != right.get(op)
    ]
    changes.sort(key=lambda c: (-abs(c.flops[1] - c.flops[0]), -abs(c.counts[1] - c.counts[0])))
    same = not partings and len(a.devices) == len(b.devices)
    return Diff(same, _totals(a, left), _totals(b, right), partings, changes)


def _by_op(side: Side) -> dict[str, tuple[int, int]]:
    """How often each op ran, and its FLOPs."""
    query = """select coalesce(op, ''), count(*), coalesce(sum(flops), 0) from ops
        where run = ? and device between ? and ? group by op"""
    with side.database.refusing():
        values = [side.run, side.devices[0], side.devices[-1]]
        rows = side.database.connection.execute(query, values).fetchall()
    return {op: (count, int(flops)) for op, count, flops in rows if not op.startswith(OWN)}


def _totals(side: Side, by_op: dict[str, tuple[int, int]]) -> Totals:
    run = side.database.logs.runs[side.run]
    return Totals(
        run=run.id,
        script=run.opening.script,
        imported=run.opening.purpose is Purpose.IMPORTED,
        closed=run.closed,
        devices=tuple(side.devices),
        ops=sum(count for count, _ in by_op.values()),
        flops=sum(flops for _, flops in by_op.values()),
    )
