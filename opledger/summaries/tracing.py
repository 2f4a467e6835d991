"""The coordinator's half of a trace: passing marked calls between devices, one lot at a time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from pyroaring import BitMap, BitMap64

from opledger.summaries.device import Device
from opledger.summaries.line import NumberLine, Spans, union
from opledger.summaries.measure import ByRank, ByStream, Flops, merge
from opledger.summaries.sweep import Cell
from opledger.summaries.tree import Devices

MAX_HOPS = 64
"""Rounds in which one stream may bring new calls, within one lot.

A value that goes back and forth with no state on either side takes a round for each hop. Past this,
a trace takes all of the stream's earlier calls at once, and its result is an upper bound.
"""


class Traced(NamedTuple):
    """The ops of this run in a lineage, and the files that they loaded."""

    spans: Spans
    loads: list[str]
    needed: dict[str, set[int]]
    at_most: bool


class _Rest(NamedTuple):
    """The part of a trace's result that lies outside its own lot."""

    spans: Spans
    loads: BitMap
    at_most: bool


@dataclass
class _Trace:
    cells: dict[Cell, Flops] = field(default_factory=dict)
    seen: dict[str, BitMap64] = field(default_factory=dict)
    needed: dict[str, set[int]] = field(default_factory=dict)
    at_most: bool = False


class Tracer:
    def __init__(self, run: str, devices: Devices) -> None:
        self._devices = devices
        self.line = NumberLine(run)
        self._rests: list[_Rest] = []
        self._numbers: dict[str, int] = {}
        self._digests: list[str] = []

    def trace(self, roots: ByRank[list[int]]) -> Traced:
        """Mark the ancestors of the given ops of each device."""
        number, trace = len(self._rests), _Trace()
        own_loads, _ = self._sweep_lot(trace, number, roots)
        old_loads, adopted = BitMap(), []
        hit = False
        while lots := self._devices.ask(Device.leave, hit):
            loads, hit = self._sweep_lot(trace, max(lots), ByRank())
            old_loads |= loads
            if hit:
                adopted.append(earlier := self._rests[max(lots)])
                old_loads |= earlier.loads
                trace.at_most |= earlier.at_most

        own = self.line.split((), number, trace.cells.pop((), Flops()))
        split = (self.line.split(cell, number, flops) for cell, flops in trace.cells.items())
        rest = union([*(earlier.spans for earlier in adopted), *split])
        self._rests.append(_Rest(rest, old_loads, trace.at_most))
        digests = sorted(self._digests[at] for at in own_loads | old_loads)
        return Traced(union([own, rest]), digests, trace.needed, trace.at_most)

    def _sweep_lot(self, trace: _Trace, lot: int, roots: ByRank[list[int]]) -> tuple[BitMap, bool]:
        """Sweep until no new call turns up. Gives the loads, and whether the lot's memo applies."""
        loads, wanted, hops = BitMap(), ByStream[BitMap64](), Counter[str]()
        while True:
            swept = self._devices.ask(Device.sweep, lot, roots, wanted)
            merge(trace.cells, swept.cells)
            merge(trace.needed, swept.needed)
            loads.update(map(self._number, swept.loads))
            roots, wanted = ByRank(), ByStream()
            for stream, calls in swept.taken.items():
                seen = trace.seen.setdefault(stream, BitMap64())
                if new := calls - seen:
                    hops[stream] += 1
                    if hops[stream] > MAX_HOPS:
                        new, trace.at_most = BitMap64(range(new.max() + 1)) - seen, True
                    seen |= new
                    wanted[stream] = new
            if not wanted:
                return loads, not swept.misses

    def _number(self, digest: str) -> int:
        if digest not in self._numbers:
            self._numbers[digest] = len(self._digests)
            self._digests.append(digest)
        return self._numbers[digest]
