"""Sampled calls: did each member receive what was sent?"""

from collections.abc import Mapping, Sequence
from zlib import crc32

import numpy as np
from pyroaring import BitMap

from opledger.findings import Finding
from opledger.storage.digests import COMPARABLE, PIECES, PRIME, Message, Moments
from opledger.storage.records import Head, Opening
from opledger.storage.streams import member_runs, name_ranks
from opledger.summaries.checks.agreement import Comparer, Difference, Entry, Holder, members_of
from opledger.summaries.checks.halves import Ask, Context, Outcome
from opledger.summaries.log import Page
from opledger.summaries.measure import merge
from opledger.summaries.waiting import minority


class Inspector(Holder):
    def __init__(self, context: Context) -> None:
        super().__init__(context.rank)
        self._calls = context.calls
        self._counts = {"calls": 0, "comparable_calls": 0}

    def feed(self, index: int, page: Page) -> None:
        first = page.segment.first
        for stream, calls in page.calls.items():
            runs = member_runs(stream)
            if runs[0][0] == self._rank and sum(map(len, runs)) > 1:  # One member counts for all.
                counts = np.bincount(calls.kind).tolist()
                for call, count in zip(calls.kinds, counts, strict=False):
                    self._counts["calls"] += count * (call.kind != "barrier")
                    self._counts["comparable_calls"] += count * (call.kind in COMPARABLE)
        for row, message in page.rows_with(Message):
            stream, seq, found = message.stream, message.seq, None
            if stream in self._calls and 0 <= seq < first + row:
                if seq >= first and stream in page.calls:
                    number = self._calls.first_number(stream, index)
                    number += int(np.searchsorted(page.calls[stream].rows, seq - first))
                else:
                    number = self._calls.counts_before(seq)[stream]
                found = self._calls.call(stream, number)
            if found is None or found[0] != seq:
                raise ValueError(f"a digest on stream {stream} is of no call")
            call = found[1]
            form = crc32(f"{call.signature} {message.device} {len(message.pieces)}".encode())
            about = (call.kind, call.root, message.pieces)
            self.add(stream, number, Entry(form, message.digest, message.moments, about))

    def counts(self) -> dict[str, int]:
        return dict(self._counts)


class Judge:
    def __init__(self, opening: Opening) -> None:
        self._is_alone = len(opening.devices) == 1
        self._comparer = Comparer()
        self._common: BitMap | None = None
        """The ranks that are suspects in every difference so far."""

    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        if self._is_alone:
            return Outcome()
        found = [(each, _suspects(each)) for each in self._comparer.compare(ask)]
        for _, suspects in found:
            self._common = suspects if self._common is None else self._common & suspects
        common = self._common if self._common and len(self._common) == 1 else None
        figures = ask("counts") | {"calls_compared": self._comparer.compared}
        findings = [_corrupt(each, common or suspects) for each, suspects in found]
        return Outcome(findings, figures=figures if figures["calls"] else {})


def _suspects(difference: Difference) -> BitMap:
    members, sides = members_of(difference.stream), difference.sides
    kind, root, _ = next(iter(sides.by_about))
    if len(sides.by_digest) > 1 and kind == "broadcast":
        wrong = members - next((s for s in sides.by_digest.values() if root in s), BitMap())
        if len(wrong) < len(members) - 1:
            return wrong
        return BitMap([root]) if len(wrong) > 1 else members
    if len(sides.by_digest) > 1:
        return _alone(sides.by_about) or minority(sides.by_digest.values()) or members
    ends = _on_every_link(members, difference.moments) or _on_every_link(members, sides.moments)
    if len(ends) == 2 and root is not None and root in ends and len(members) > 2:
        ends.discard(root)  # Its links to the others are sound.
    return ends or members


def _alone(by_about: Mapping[tuple[str, int | None, str], BitMap]) -> BitMap:
    """The ranks that hold some piece of a result otherwise than all the others do."""
    found = BitMap()
    for at in range(0, 4 * PIECES, 4):
        sides: dict[str, BitMap] = {}
        for (_, _, pieces), ranks in by_about.items():
            merge(sides, {pieces[at : at + 4]: ranks.copy()})
        if (odd := minority(sides.values())) and len(odd) == 1:
            found |= odd
    return found


def _on_every_link(members: BitMap, moments: Moments) -> BitMap:
    """The sum of `error * (r - s) * (r - d)` is zero for a rank at one end of each bad link."""
    errors, sums, products = moments
    return BitMap(r for r in members if not (r * r * errors - r * sums + products) % PRIME)


def _corrupt(difference: Difference, suspects: BitMap) -> Finding:
    kind, _, _ = next(iter(difference.sides.by_about))
    what = "left its members with different results"
    if kind != "all_reduce":
        what = "delivered other data than was sent"
    message = (
        f"Call {difference.number + 1} on stream {difference.stream} ({kind}) {what}. "
        f"Test the links and the memory of {name_ranks(suspects)}."
    )
    return Finding("corrupt-message", message, tuple(suspects))
