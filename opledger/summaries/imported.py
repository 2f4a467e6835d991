"""What an audit adds for an imported run: what its files lack, and who stalled a dumped job.

A dump lists the calls that a host has queued, far ahead of its GPU. So a rank that is missing from
a call is at fault only if it has no unfinished call of its own.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import TypeAlias

from msgspec.structs import replace
from pyroaring import BitMap

from opledger.findings import Finding
from opledger.storage.imported import Format, Imported, Standing
from opledger.storage.streams import members, name_ranks
from opledger.summaries.device import Idle
from opledger.summaries.waiting import Pending, Ranks, blame, unite

Streams: TypeAlias = dict[str, dict[int, Standing]]


def import_gaps(run: Imported) -> Counter[tuple[str, str]]:
    gaps = Counter({("uncompared-call", kind): count for kind, count in run.uncompared.items()})
    gaps["imported", run.format.value] = 1
    if run.format is Format.FLIGHT_RECORDER:
        gaps["unrecorded", "Computation, which no dump lists,"] = 1
    return gaps


def import_findings(
    run: Imported, mismatches: Sequence[Finding], waits: list[Finding]
) -> list[Finding]:
    """These replace `waits`, the calls without partners in the logs, where a dump knows more."""
    stalls = _stalls(run, bool(mismatches)) if run.format is Format.FLIGHT_RECORDER else []
    causes = {
        "there is no file for {}": run.missing,
        "the file stops before its end on {}": [s.rank for s in run.sources if s.cut],
        "the file has nodes that cannot be read on {}": [
            s.rank for s in run.sources if s.unreadable
        ],
    }
    # Where the dumps show who is at fault, a rank is not accused for having left none.
    lacking = [
        Finding(
            "incomplete",
            f"The import is incomplete: {cause.format(name_ranks(ranks))}.",
            () if stalls else tuple(ranks),
        )
        for cause, ranks in causes.items()
        if ranks
    ]
    return (stalls if run.format is Format.FLIGHT_RECORDER else waits) + lacking


def _stalls(run: Imported, explained: bool) -> list[Finding]:
    """`explained` says that some calls differ between their members, which hangs a job too."""
    streams: Streams = defaultdict(dict)
    oldest: dict[int, str] = {}
    for source in run.sources:
        for standing in source.standings:
            streams[standing.stream][source.rank] = standing
            if standing.finished < standing.made:
                oldest.setdefault(source.rank, standing.stream)

    found = [*_overtaken(streams), *_idle(streams, BitMap(oldest))]
    if not found and not explained:
        found = _gridlock(streams, oldest, run)
    return found


def _overtaken(streams: Streams) -> Iterator[Finding]:
    """Ranks that began a call, or nobody could have finished it, and never came to its end."""
    cases: dict[int, str] = {}
    for stream, sides in streams.items():
        furthest = max(sides, key=lambda rank: sides[rank].finished)
        for rank, own in sides.items():
            if 0 < own.mutual <= sides[furthest].finished:
                case = f"call {own.mutual} on stream {stream}, which rank {furthest} finished"
                cases.setdefault(rank, f"Rank {rank} never finished {case}.")
    if ranks := sorted(cases):
        evidence = " ".join(cases[rank] for rank in ranks[:3])
        message = f"The device, its link or its watchdog stopped on {name_ranks(ranks)}. {evidence}"
        yield Finding("stalled", message, tuple(ranks))


def _idle(streams: Streams, blocked: BitMap) -> Iterator[Finding]:
    """Ranks that others wait for, and that wait for nobody."""
    calls = []
    for stream, sides in streams.items():
        level = min((own.made for rank, own in sides.items() if rank not in blocked), default=None)
        if level is None:
            continue
        # Gloo marks a call that has timed out as finished, and then no rank is blocked.
        ahead = [
            r for r, own in sides.items() if own.made > level and (r in blocked or not blocked)
        ]
        if any(sides[rank].finished < sides[rank].made or not blocked for rank in ahead):
            absent = BitMap(rank for rank, own in sides.items() if own.made <= level)
            calls.append(_pending(stream, level, {rank: sides[rank] for rank in ahead}, absent))
    named = BitMap()
    for finding in sorted(_blame(calls, blocked), key=lambda finding: -len(finding.devices)):
        if not BitMap(finding.devices) <= named:
            named.update(finding.devices)
            yield finding


def _gridlock(streams: Streams, oldest: dict[int, str], run: Imported) -> list[Finding]:
    """Every rank that matters waits. Each is taken to be in its oldest unfinished call."""
    inside: dict[tuple[str, int], dict[int, Standing]] = defaultdict(dict)
    for rank, stream in oldest.items():
        inside[stream, streams[stream][rank].finished][rank] = streams[stream][rank]
    devices, dumped = len(run.sources) + len(run.missing), [s for s in run.sources if not s.cut]
    free = BitMap(range(devices)) - BitMap(oldest)
    undumped = free - BitMap(source.rank for source in dumped)
    calls, unseen, whole, unlisted = [], [], [], []
    for (stream, number), present in sorted(inside.items()):
        sides, call = streams[stream], f"call {number + 1} on stream {stream}"
        absent = BitMap(r for r, own in sides.items() if own.finished <= number) - BitMap(present)
        if absent:
            calls.append(_pending(stream, number, present, absent))
        elif others := BitMap(members(stream, devices)) - BitMap(sides):
            unseen.append((call, BitMap(present), others))
        elif all(own.listed for own in sides.values()):
            whole.append((call, BitMap(present)))
        else:
            # A member that made an earlier call would be known, unless its dump is lost.
            unlisted.append(_unlisted(call, (undumped if number else free) - BitMap(sides)))
    if whole:
        message = "Every member has reached {}, and it has not finished on {}. A link may be down."
        return [Finding("stalled", message.format(c, name_ranks(r)), tuple(r)) for c, r in whole]
    if unseen:
        # One that died is awaited by a whole group, and its innocent neighbours by few.
        most = max(len(present) for _, present, _ in unseen)
        calls_at, ranks = zip(*((c, o) for c, p, o in unseen if len(p) == most), strict=True)
        suspects = unite(ranks)
        message = f"Only {name_ranks(suspects)}, with no whole dump, may be missing from"
        message += f" {calls_at[0]}."
        if others := undumped - suspects:
            message += f" The cause may lie further back: {name_ranks(others)} left none either."
        return [Finding("stalled", message, tuple(suspects))]
    return unlisted or _blame(calls, BitMap())


def _unlisted(call: str, suspects: BitMap) -> Finding:
    message = f"The dumps do not list the members of {call}, which has not finished."
    if suspects:
        message += f" Of the ranks that they tell of, only {name_ranks(suspects)} may be missing."
    else:
        message += " A member may have left no dump or be in another call, or a link may be down."
    return Finding("stalled", message, tuple(suspects))


def _pending(stream: str, number: int, present: dict[int, Standing], absent: BitMap) -> Pending:
    sides: dict[str, BitMap] = defaultdict(BitMap)
    for rank, own in present.items():
        is_that_call = min(own.finished + 1, own.made) == number + 1
        sides[own.kind if is_that_call else "a call"].add(rank)
    return Pending(stream, number, dict(sides), absent)


def _blame(calls: list[Pending], explained: BitMap) -> list[Finding]:
    """A dump is a job's last word, and does not say how any rank ended."""
    everyone, nobody = unite(chain(*((c.present, c.absent) for c in calls))), BitMap()
    ranks = Ranks(Idle(nobody, nobody, nobody), everyone, nobody, nobody, explained, closing=True)
    waiting = unite(call.present for call in calls)
    return [
        replace(finding, code="deadlock" if BitMap(finding.devices) <= waiting else "stalled")
        for finding in blame(calls, ranks)
    ]
