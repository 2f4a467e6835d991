"""Does every call have matching partners?

Devices cut their logs at different moments, so a stream is compared only up to its *watermark*,
the fewest calls that any member has made. Calls past it are in flight, unless ranks wait in them.
"""

import signal
from collections.abc import Iterable, Mapping, Sequence

from pyroaring import BitMap

from opledger.findings import Finding
from opledger.storage.records import Exit, Head
from opledger.storage.rows import Call
from opledger.storage.streams import member_runs
from opledger.summaries.calls import MODULUS
from opledger.summaries.device import Device
from opledger.summaries.measure import ByStream, merge
from opledger.summaries.tree import Devices
from opledger.summaries.waiting import Pending, Ranks, blame, minority, spell_sides, unite

Counts = Mapping[str, Mapping[int, BitMap]]

_LONG_SILENCE = 30_000_000
"""Microseconds. A rank that is stopped after so long a silence was hanging, and not just slow."""
_STOPS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


class Matcher:
    """Reports each stream at most once: after its first difference, nothing on it lines up."""

    def __init__(self, devices: Devices, count: int) -> None:
        self._devices = devices
        self._count = count
        self._members: dict[str, BitMap] = {}
        self._broken: set[str] = set()
        self._absent: dict[str, BitMap] = {}
        self._long_ago = -1
        """An audit has seen a long silence on each device that has no op after this time."""
        self.watermarks: dict[str, int] = {}

    def compare(self, counts: Counts) -> list[Finding]:
        """Compare the calls that every member of a stream has made."""
        spans, self._absent = {}, {}
        for stream, sides in counts.items():
            members = self._members_of(stream)
            present = unite(sides.values()) if len(sides) > 1 else next(iter(sides.values()))
            if not present <= members:
                raise ValueError(f"a device that is no member of stream {stream} has calls on it")
            least = min(sides) if len(present) == len(members) else 0
            if len(sides) > 1 or not least:
                self._absent[stream] = sides[least] if least else members - present
            if least > (before := self.watermarks.get(stream, 0)) and stream not in self._broken:
                spans[stream] = before, least
            self.watermarks[stream] = least

        differing = self._first_differences(spans)
        self._broken |= differing.keys()
        calls = self._devices.ask(Device.describe, differing) if differing else {}
        return [self._mismatch(s, differing[s], calls[s]) for s in sorted(differing)]

    def wait(
        self, heads: Sequence[Head], until: int | None, patience: int, lost: BitMap
    ) -> list[Finding]:
        """Judge the calls that only some members have made. The closing audit has no `until`.

        The `lost` devices may have made calls that their logs lack, so they are never late.
        """
        if until is not None:
            self._long_ago = max(self._long_ago, until - min(patience, _LONG_SILENCE))
        streams = sorted(
            s for s in self._absent.keys() - self._broken if not self._absent[s] & lost
        )
        if not streams:
            return []
        if until is None:
            # A log does not say when its script ended, so the earlier audits are the clock.
            idle = self._devices.ask(Device.idle, self._long_ago, 0)
        else:
            idle = self._devices.ask(Device.idle, until, patience)
            if not idle.settled:
                return []
        calls = self._devices.ask(
            Device.describe, ByStream({s: self.watermarks[s] for s in streams})
        )
        pending = [
            Pending(s, self.watermarks[s], _by_signature(calls[s]), self._absent[s])
            for s in streams
        ]
        exits = {rank: head.exit for rank, head in enumerate(heads) if head.exit}
        ranks = Ranks(
            idle=idle,
            ended=BitMap(range(len(heads)) if until is None else exits),
            succeeded=BitMap(rank for rank, exit in exits.items() if not exit.status),
            interrupted=_interrupted(exits, len(heads)),
            explained=unite(
                members
                for s, members in self._members.items()
                if s in self._broken or members & lost
            ),
            closing=until is None,
        )
        return list(blame(pending, ranks))

    def _members_of(self, stream: str) -> BitMap:
        if stream not in self._members:
            runs = member_runs(stream)
            if any(run.stop > self._count for run in runs):
                raise ValueError(f"stream {stream} has members outside the run")
            self._members[stream] = unite(map(BitMap, runs))
        return self._members[stream]

    def _disagree(self, lengths: Iterable[tuple[str, int]]) -> set[str]:
        asked = ByStream(lengths)
        tallies = self._devices.ask(Device.tally, asked) if asked else {}
        return {
            s for s, (digests, balance) in tallies.items() if len(digests) > 1 or balance % MODULUS
        }

    def _first_differences(self, spans: dict[str, tuple[int, int]]) -> ByStream[int]:
        """Bisect each span, from a length at which the members agree to one not yet compared."""
        bad = self._disagree((stream, end) for stream, (_, end) in spans.items())
        spans = {stream: spans[stream] for stream in bad}
        while middles := {s: (a + b) // 2 for s, (a, b) in spans.items() if b - a > 1}:
            bad = self._disagree(middles.items())
            for stream, middle in middles.items():
                agreed, differs = spans[stream]
                spans[stream] = (agreed, middle) if stream in bad else (middle, differs)
        return ByStream({stream: agreed for stream, (agreed, _) in spans.items()})

    def _mismatch(self, stream: str, number: int, calls: Mapping[Call, BitMap]) -> Finding:
        sides = _by_signature(calls)
        if len(sides) > 1:
            problem, devices = spell_sides(sides), minority(sides.values()) or self._members[stream]
        else:
            problem, devices = _unbalanced(list(self._members[stream]), calls)
        message = f"Call {number + 1} on stream {stream} differs between its members: {problem}."
        return Finding("call-mismatch", message, tuple(devices))


def _interrupted(exits: Mapping[int, Exit], count: int) -> BitMap:
    """SIGKILL stops a job only if all get it: the kernel sends it to one that is out of memory."""
    if sum(exit.status == -signal.SIGKILL for exit in exits.values()) == count:
        return BitMap(exits)
    return BitMap(rank for rank, exit in exits.items() if -exit.status in _STOPS)


def _by_signature(calls: Mapping[Call, BitMap]) -> dict[str, BitMap]:
    sides: dict[str, BitMap] = {}
    for call, devices in calls.items():
        merge(sides, {call.signature: devices.copy()})
    return sides


def _unbalanced(ranks: list[int], calls: Mapping[Call, BitMap]) -> tuple[str, BitMap]:
    """The pairs of an all-to-all that disagree on a size, and the rank that is in all of them."""
    made = {rank: call for call, devices in calls.items() for rank in devices}
    pairs = [
        (source, destination, made[source].sends[j], made[destination].receives[i])
        for i, source in enumerate(ranks)
        for j, destination in enumerate(ranks)
        if made[source].sends[j] != made[destination].receives[i]
    ]
    words = "rank {} sends to rank {} {:,} bytes where {:,} are expected"
    ends = [BitMap(pair[:2]) for pair in pairs]
    common = BitMap.intersection(*ends) if len(ranks) > 2 else BitMap()
    return "; ".join(words.format(*pair) for pair in pairs[:3]), common or unite(ends)
