"""Comparing numbered digests among the members of a stream, with one small answer for each stream.

Members may lack some numbers, for now or for good. So an audit first finds the numbers that all
have, then compares sums over those, and bisects only where the sums differ.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from pyroaring import BitMap, BitMap64

from opledger.storage.digests import PRIME, Moments
from opledger.storage.streams import member_runs
from opledger.summaries.checks.halves import Ask
from opledger.summaries.measure import ByStream
from opledger.summaries.waiting import unite

HELD = 1 << 16
"""Digests that a device keeps until the others have theirs. The oldest go first."""


class Entry(NamedTuple):
    """Only entries of one `form` are comparable. `about` is for the words of a finding."""

    form: int
    digest: int
    moments: Moments
    about: Any


class Tally(NamedTuple):
    forms: set[int]
    digests: set[int]
    moments: Moments

    @property
    def differs(self) -> bool:
        is_unbalanced = any(moment % PRIME for moment in self.moments)
        return len(self.forms) == 1 and (len(self.digests) > 1 or is_unbalanced)


class Sides(NamedTuple):
    by_digest: dict[int, BitMap]
    by_about: dict[Any, BitMap]
    moments: Moments


class Difference(NamedTuple):
    """The first number at which a stream's members differ, and the moments over all compared."""

    stream: str
    number: int
    sides: Sides
    moments: Moments


class Holder:
    """A device's half. Its public methods, but for `add`, are questions."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._entries: dict[tuple[str, int], Entry] = {}
        self._compared: dict[str, BitMap64] = {}

    def add(self, stream: str, number: int, entry: Entry) -> None:
        if not (0 <= number < 1 << 63 and any(self._rank in run for run in member_runs(stream))):
            raise ValueError(f"a digest on stream {stream} is out of place")
        self._entries[stream, number] = entry
        if len(self._entries) > HELD + HELD // 8:
            self._entries = dict(list(self._entries.items())[-HELD:])

    def held(self) -> dict[str, dict[bytes, int]]:
        """For each stream, how many devices hold each set of numbers. It begins an audit."""
        for stream, numbers in self._compared.items():
            for number in numbers:
                self._entries.pop((stream, number), None)
        self._compared = {}
        held: dict[str, BitMap64] = {}
        for stream, number in self._entries:
            held.setdefault(stream, BitMap64()).add(number)
        for numbers in held.values():
            numbers.run_optimize()
        return {stream: {numbers.serialize(): 1} for stream, numbers in held.items()}

    def sums(self, asked: ByStream[BitMap64]) -> dict[str, Tally]:
        tallies = {}
        for stream, numbers in asked.items():
            if (stream, numbers.min()) not in self._entries:
                continue
            self._compared.setdefault(stream, numbers)
            sums = [0] * 5
            for number in numbers:
                entry, weight = self._entries[stream, number], number + 1
                for at, value in enumerate((entry.form, entry.digest, *entry.moments)):
                    sums[at] += value * weight
            form, digest, *moments = (each % PRIME for each in sums)
            tallies[stream] = Tally({form}, {digest}, (moments[0], moments[1], moments[2]))
        return tallies

    def sides(self, asked: ByStream[int]) -> dict[str, Sides]:
        entries = {stream: self._entries.get((stream, at)) for stream, at in asked.items()}
        return {
            stream: Sides(
                {e.digest: BitMap([self._rank])}, {e.about: BitMap([self._rank])}, e.moments
            )
            for stream, e in entries.items()
            if e
        }


class Comparer:
    """The judge's half. It reports each stream once: what has come apart usually stays so."""

    def __init__(self) -> None:
        self.compared = 0
        self._reported: set[str] = set()

    def compare(self, ask: Ask) -> list[Difference]:
        common = ByStream(_common(ask("held")))
        tallies: dict[str, Tally] = ask("sums", common) if common else {}
        self.compared += sum(len(common[s]) for s, each in tallies.items() if len(each.forms) == 1)
        bad = {s: common[s] for s, t in tallies.items() if t.differs and s not in self._reported}
        self._reported |= bad.keys()
        while fronts := ByStream({s: _front(n) for s, n in bad.items() if len(n) > 1}):
            for stream, tally in ask("sums", fronts).items():
                bad[stream] = fronts[stream] if tally.differs else bad[stream] - fronts[stream]
        first = ByStream({stream: numbers.min() for stream, numbers in bad.items()})
        sides = ask("sides", first) if first else {}
        return [Difference(s, first[s], sides[s], tallies[s].moments) for s in sorted(first)]


def members_of(stream: str) -> BitMap:
    return unite(map(BitMap, member_runs(stream)))


def _common(held: Mapping[str, Mapping[bytes, int]]) -> Iterator[tuple[str, BitMap64]]:
    for stream, sets in held.items():
        if sum(sets.values()) == sum(map(len, member_runs(stream))) and (shared := _shared(sets)):
            yield stream, shared


def _shared(sets: Iterable[bytes]) -> BitMap64:
    first, *rest = map(BitMap64.deserialize, sets)
    return first.intersection(*rest) if rest else first


def _front(numbers: BitMap64) -> BitMap64:
    return BitMap64(list(numbers)[: len(numbers) // 2])
