"""All that the page draws from ops, summed up as verification reads each segment."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from opledger.storage.drain import Ints
from opledger.storage.rows import Call
from opledger.storage.segment import Segment, Words
from opledger.summaries.log import Page
from opledger.summaries.measure import exact_sums

Floats = NDArray[np.float64]

SLOTS = 256
"""A run's time is cut into at most about so many slots, and at least half as many."""


class Slots(NamedTuple):
    """Ops and FLOPs in slots of time. A slot is a power of two long, so short ones nest in long."""

    starts: Ints
    ops: Ints
    flops: Floats


@dataclass
class DeviceTally:
    """`flops` is by column, word and phase. `arrivals` has the times of each stream's calls."""

    ops: int = 0
    first: int = 0
    last: int = 0
    flops: Counter[tuple[str, str, str]] = field(default_factory=Counter)
    slots: list[Slots] = field(default_factory=list)
    calls: Counter[Call] = field(default_factory=Counter)
    arrivals: dict[str, list[Ints]] = field(default_factory=lambda: defaultdict(list))

    def add(self, segment: Segment) -> None:
        if not len(segment):
            return
        time, phase = segment.time, segment.phase
        self.first = self.first if self.ops else int(time[0])
        self.last = max(self.last, int(time[-1]))
        self.ops += len(segment)

        columns = {"op": segment.op, "dtype": segment.dtype, "module": segment.module}
        for column, words in columns.items():
            for (word, of), flops in _sums(segment.flops, words, phase):
                self.flops[column, word, of] += flops

        slot = time >> _shift(self.last - self.first)
        rows = np.concatenate(([0], np.flatnonzero(slot[1:] != slot[:-1]) + 1))
        work = np.add.reduceat(segment.flops, rows, dtype=np.float64)
        self.slots.append(Slots(time[rows], np.diff(rows, append=len(time)), work))

        for stream, calls in Page(segment).calls.items():
            self.arrivals[stream].append(time[calls.rows])
            for call, count in zip(calls.kinds, np.bincount(calls.kind).tolist(), strict=False):
                self.calls[call] += count


class Tally:
    """A run's devices together. `ops` and `flops` have a column for each slot, between `edges`."""

    def __init__(self, devices: Iterable[DeviceTally]) -> None:
        self.devices: list[DeviceTally] = []
        self.by: Counter[tuple[str, str, str]] = Counter()
        for device in devices:
            self.by.update(device.flops)
            device.flops.clear()
            self.devices.append(device)
        active = [device for device in self.devices if device.ops]
        self.first = min((device.first for device in active), default=0)
        self.last = max((device.last for device in active), default=0)

        shift = _shift(self.last - self.first)
        base, count = self.first >> shift, (self.last >> shift) - (self.first >> shift) + 1
        self.edges = (base + np.arange(count + 1)) << shift
        self.ops = np.zeros((len(self.devices), count), np.int64)
        self.flops = np.zeros(count)
        for row, device in zip(self.ops, self.devices, strict=True):
            for slots in device.slots:
                where = np.clip((slots.starts >> shift) - base, 0, count - 1)
                np.add.at(row, where, slots.ops)
                np.add.at(self.flops, where, slots.flops)

    @property
    def span(self) -> int:
        """Microseconds from the first op to the last."""
        return self.last - self.first


def _sums(flops: Ints, first: Words, second: Words) -> Iterator[tuple[tuple[str, str], int]]:
    """Exact, for each pair of words that has any."""
    width = len(second.words)
    keys, size = first.which * np.intp(width) + second.which, len(first.words) * width
    if size <= len(keys):
        pairs = np.arange(size)
    else:
        pairs, keys = np.unique(keys, return_inverse=True)
    if int(flops.max()) * len(flops) < 1 << 63:
        np.add.at(sums := np.zeros(len(pairs), np.int64), keys, flops)
    else:
        sums = np.array(exact_sums(flops, keys, len(pairs)), object)
    used = np.flatnonzero(sums)
    for pair, total in zip(pairs[used].tolist(), sums[used].tolist(), strict=True):
        yield (first.words[pair // width], second.words[pair % width]), total


def _shift(span: int) -> int:
    return (span // SLOTS).bit_length()
