"""The questions of an audit, as one device answers them from its own log."""

from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct
from pyroaring import BitMap, BitMap64

from opledger.findings import Finding
from opledger.storage.policy import Policy
from opledger.storage.records import Opening, Record, unpack
from opledger.storage.rows import Call, FileEvent, Phase, Save
from opledger.storage.segment import Segment
from opledger.summaries.calls import CallIndex
from opledger.summaries.checks import CHECKS, Context
from opledger.summaries.log import Log
from opledger.summaries.measure import ByRank, ByStream, Flops, merge
from opledger.summaries.parts import Fates, Subject, fates
from opledger.summaries.sweep import Sweeper, Swept

if TYPE_CHECKING:
    from opledger.summaries.declared import Checker

BUDGET = 1 << 20
"""Ops that a device keeps in memory between questions."""

_SETTLED = 2_000_000
"""Microseconds without an op, after which a device may be waiting and not just between two."""
_TRAINING = (Phase.BACKWARD, Phase.OPTIMIZER)


class Event(NamedTuple):
    """A save, a load or a change of name. `calls` is how far a saver's streams had come."""

    time: int
    device: int
    seq: int
    detail: FileEvent
    calls: dict[str, int]


class Cut(NamedTuple):
    """Where the devices stand. `events` and `gaps` are those since the previous audit."""

    ops: int
    flops: Flops
    empty: int
    counts: dict[str, dict[int, BitMap]]
    events: dict[tuple[int, int], Event]
    gaps: dict[tuple[str, str], int]
    diverged: dict[int, Finding]
    """Where devices have left the run's declaration."""


class Idle(NamedTuple):
    """Devices that have been silent for a moment, for too long, and since making a call."""

    settled: BitMap
    stuck: BitMap
    in_call: BitMap


class Share(NamedTuple):
    """A device's part in a checkpoint's figures."""

    claimed: Flops
    """In this lineage and in no earlier one of the run."""
    executed: int
    unclaimed: int


class Statement(Struct, frozen=True):
    """What a device vouches for at the end of an audit."""

    ops: int
    flops: Flops
    calls: dict[str, int]
    shares: tuple[Share, ...]


class Summary(Record, frozen=True):
    """A statement as its device signs it, bound to one audit."""

    kind = "summary"
    run: str
    device: int
    root: bytes
    statement: Statement


class Device:
    def __init__(
        self,
        rank: int,
        opening: Opening,
        load: Callable[[int], Segment],
        budget: int = BUDGET,
        seed: bytes | None = None,
    ) -> None:
        self._rank = rank
        self._log = Log(load, budget)
        self._calls = CallIndex(self._log, rank, len(opening.devices))
        self._sweeper = Sweeper(self._log, self._calls)
        self._declaration = opening.declaration
        context = Context(rank, opening, self._calls, seed)
        self._inspectors = {name: inspector(context) for name, (inspector, _) in CHECKS.items()}
        self._uses: set[tuple[str, str]] = set()
        self._sealed = 0
        self._executed = 0
        self._ends: list[int] = []
        self._bounds: list[int] = []
        self._shares: list[Share] = []

    def answer(self, question: str, *args: Any) -> Any:
        return getattr(self, question)(*args)

    @cached_property
    def _checker(self) -> "Checker | None":
        """Made in the first audit, where a malformed declaration is a finding."""
        return _checker(self._declaration, self._rank) if self._declaration else None

    def cut_at(self, segments: int) -> None:
        """Begin an audit that covers so many segments."""
        self._sealed = segments
        self._shares = []

    def statement(self) -> Statement:
        ops = self._log.ops
        return Statement(ops, self._log.flops(ops), self._calls.counts(), tuple(self._shares))

    # Each method below is a question. Its answers from different devices merge.

    def cut(self) -> Cut:
        log = self._log
        events: dict[tuple[int, int], Event] = {}
        gaps: dict[tuple[str, str], int] = {}
        diverged: dict[int, Finding] = {}
        for index in range(log.segments, self._sealed):
            page = log.advance()
            self._calls.add(index, page)
            self._sweeper.add(page.segment)
            for inspector in self._inspectors.values():
                inspector.feed(index, page)
            merge(gaps, dict(page.gaps()))
            self._uses |= page.uses()
            if self._checker and (finding := self._checker.feed(page.segment)):
                diverged[self._rank], self._checker = finding, None
            detail: FileEvent
            for row, detail in page.rows_with(FileEvent):
                seq, time = page.segment.first + row, int(page.segment.time[row])
                calls = self._calls.counts_before(seq) if isinstance(detail, Save) else {}
                events[self._rank, seq] = Event(time, self._rank, seq, detail, calls)
        counts = {name: {count: self._me()} for name, count in self._calls.counts().items()}
        return Cut(log.ops, log.flops(log.ops), int(not log.ops), counts, events, gaps, diverged)

    def inspect(self, check: str, method: str, *args: Any) -> Any:
        return getattr(self._inspectors[check], method)(*args)

    def tally(self, lengths: ByStream[int]) -> dict[str, tuple[set[int], int]]:
        """The digest and the balance of the first so many calls on some streams."""
        prefixes = {s: self._calls.prefix(s, n) for s, n in lengths.items() if s in self._calls}
        return {stream: ({prefix.digest}, prefix.balance) for stream, prefix in prefixes.items()}

    def describe(self, numbers: ByStream[int]) -> dict[str, dict[Call, BitMap]]:
        calls = {s: self._calls.call(s, n) for s, n in numbers.items() if s in self._calls}
        return {stream: {found[1]: self._me()} for stream, found in calls.items() if found}

    def idle(self, now: int, patience: int) -> Idle:
        quiet = now - self._log.latest
        settled = quiet >= min(_SETTLED, patience)
        in_call = settled and self._calls.is_last(self._log.ops - 1)
        return Idle(
            *(BitMap([self._rank] * is_so) for is_so in (settled, quiet >= patience, in_call))
        )

    def silent_since(self, time: int) -> BitMap:
        return BitMap([self._rank] * (self._log.latest < time))

    def offences(self, policy: Policy) -> dict[tuple[str, str], BitMap]:
        """The ops, dtypes and phases in the log that a policy does not allow."""
        allows: dict[str, Callable[[str], bool]] = {
            "op": policy.allows_op,
            "dtype": policy.allows_dtype,
            "phase": lambda phase: not policy.inference_only or phase not in _TRAINING,
        }
        return {(kind, name): self._me() for kind, name in self._uses if not allows[kind](name)}

    def sweep(self, lot: int, roots: ByRank[list[int]], wanted: ByStream[BitMap64]) -> Swept:
        return self._sweeper.sweep(lot, roots.get(self._rank, []), wanted)

    def leave(self, adopt: bool) -> set[int]:
        return self._sweeper.leave(adopt)

    def finish(self, time: int, saves: ByRank[int], calls: ByStream[int]) -> Share:
        """End the trace of a checkpoint, given its savers' last ops and their streams' lengths."""
        claimed, end = self._sweeper.finish()
        by_then = self._log.ops_by(time)
        self._executed = max(self._executed, by_then, end)
        if self._rank in saves:
            bound = min(saves[self._rank], max(end, by_then))
        else:
            # This device may already be in the next step, which the checkpoint cannot hold yet.
            # It is judged up to its last optimizer op, or the last call shared with the saver.
            shared = [
                self._calls.call(s, n - 1) for s, n in calls.items() if n and s in self._calls
            ]
            met = max((found[0] for found in shared if found), default=0)
            bound = max(end, min(met, by_then), self._log.end_of_step(by_then))
        self._ends.append(self._executed)
        self._bounds.append(bound)
        executed = self._log.flops(self._executed).total
        self._shares.append(Share(claimed, executed, self._sweeper.unclaimed(bound)))
        return self._shares[-1]

    def recount(self, traces: list[int]) -> dict[int, int]:
        """Earlier checkpoints' unclaimed FLOPs, now that later ones may have claimed them."""
        return {trace: self._sweeper.unclaimed(self._bounds[trace]) for trace in traces}

    def fates(self, subject: Subject) -> Fates:
        ends = self._ends[subject.trace], self._bounds[subject.trace]
        return fates(self._log, self._sweeper, subject, *ends)

    def _me(self) -> BitMap:
        return BitMap([self._rank])


def _checker(declaration: bytes, rank: int) -> "Checker":
    # Few runs have a declaration, and the others need not import graphs.
    from opledger.graph.declaration import Declaration
    from opledger.summaries.declared import Checker

    return Checker(unpack(declaration, Declaration), rank)
