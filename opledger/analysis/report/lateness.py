"""Which devices keep the others waiting, from the times at which they arrive at their calls.

A device is behind from when half of a call's members have arrived until it does. It waits from
when it arrives until the last one does. A moment counts once, however many calls span it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from opledger.analysis.report.tally import Floats, Tally
from opledger.storage.drain import Ints

NOISE = 2000
"""Microseconds. Machines' clocks may differ by this much, so a shorter delay counts as none."""
SHARE = 0.05
"""Of the run's time, that a straggler has cost."""
TIMES = 3
"""A straggler was late at least so often. Fewer are a hiccup."""


class Straggler(NamedTuple):
    device: int
    microseconds: int
    late: int
    calls: int
    stream: str

    @property
    def is_steady(self) -> bool:
        """Whether a clock that is ahead would look the same."""
        return self.late >= 0.95 * self.calls


class Lateness(NamedTuple):
    """`behind` is each device's share of each slot. `compared` counts the collectives."""

    behind: Floats
    stragglers: list[Straggler]
    compared: int


class _Stream(NamedTuple):
    name: str
    ranks: Ints
    behind: Ints
    waited: Ints
    late: Ints
    calls: int


def lateness(tally: Tally) -> Lateness:
    messages = {c.stream for device in tally.devices for c in device.calls if c.kind == "message"}
    shares, waited = np.zeros(tally.ops.shape), np.zeros(len(tally.devices), np.int64)
    groups = []
    for name, ranks, times in _arrivals(tally):
        half, last = _median(times), times.max(axis=0)
        # The first call only shows who started first.
        now, is_late = times[:, 1:], times[:, 1:] - half[1:] > NOISE
        waits = (last[1:] - np.maximum(now, last[:-1])) * (last[1:] - now > NOISE)
        waited[ranks] += waits.sum(axis=1)
        if name in messages:
            continue  # The stages of a pipeline are meant to follow one another.
        behind = (now - np.maximum(half[1:], times[:, :-1])) * is_late
        for at in np.flatnonzero(is_late.any(axis=1)):
            own = _spread(now[at], behind[at], tally.edges)
            shares[ranks[at]] = np.maximum(shares[ranks[at]], own)
        sums = behind.sum(axis=1), waits.sum(axis=1), is_late.sum(axis=1)
        groups.append(_Stream(name, ranks, *sums, now.shape[1]))

    found = [each for group in groups for each in _stragglers(group, waited, tally.span)]
    worst: dict[int, Straggler] = {}
    for each in sorted(found, key=lambda each: (-each.microseconds, each.device)):
        worst.setdefault(each.device, each)
    return Lateness(shares, list(worst.values()), sum(group.calls for group in groups))


def _arrivals(tally: Tally) -> Iterator[tuple[str, Ints, Ints]]:
    """For each stream, the ranks that called, and a row for each of the calls that all made."""
    streams: dict[str, dict[int, list[Ints]]] = defaultdict(dict)
    for rank, device in enumerate(tally.devices):
        for name, parts in device.arrivals.items():
            streams[name][rank] = parts
    for name, members in streams.items():
        rows = [np.concatenate(parts) for parts in members.values()]
        if len(rows) > 1 and (calls := min(map(len, rows))) > 1:
            yield name, np.array(list(members)), np.stack([row[:calls] for row in rows])


def _median(values: Ints) -> Any:
    """Over ranks. Of two, the lower."""
    middle = (len(values) - 1) // 2
    return np.partition(values, middle, axis=0)[middle]


def _spread(ends: Ints, lengths: Ints, edges: Ints) -> Floats:
    """The share of each slot that disjoint, ascending intervals cover."""
    total = np.cumsum(lengths)
    points = np.stack((ends - lengths, ends), axis=1).ravel() - edges[0]
    covered = np.stack((total - lengths, total), axis=1).ravel()
    shares: Floats = np.diff(np.interp(edges - edges[0], points, covered)) / np.diff(edges)
    return shares


def _stragglers(group: _Stream, waited: Ints, span: int) -> Iterator[Straggler]:
    """A device that is late because it waited more than its peers did only passes a delay on."""
    elsewhere = waited[group.ranks] - group.waited
    usual = _median(group.behind)
    cost = group.behind - usual - np.maximum(elsewhere - _median(elsewhere), 0)
    for at in np.flatnonzero((cost >= max(SHARE * span, usual)) & (group.late >= TIMES)):
        rank, late = int(group.ranks[at]), int(group.late[at])
        yield Straggler(rank, int(cost[at]), late, group.calls, group.name)
