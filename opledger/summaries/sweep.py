"""A device's half of a trace: marking the ancestors of a save in its own log.

Traces are numbered. An op's *cell* lists the traces that have walked over it, and the first of
them is its *lot*. A trace marks every ancestor, so an op never depends on a newer lot. A trace
therefore takes one lot at a time, newest first, while ancestors in older lots wait in its frontier.

What is left of a trace depends on its frontier alone. Each trace keeps the frontier that it had on
leaving its own lot. A later trace that leaves that lot with all of that frontier, on every device,
*adopts* the rest of the earlier result instead of walking it again. In steady training each op is
walked twice, however many checkpoints follow.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyroaring import BitMap, BitMap64

from opledger.storage.drain import Ints
from opledger.storage.rows import Load
from opledger.storage.segment import Segment
from opledger.summaries.calls import CallIndex
from opledger.summaries.log import Log, Page
from opledger.summaries.measure import Flops, flops_by_group, flops_of, merge, training_rows

Cell: TypeAlias = tuple[int, ...]
Codes = NDArray[np.int32]

_DONE, _OPEN, _OLDER = range(3)
_CODEC = pa.Codec("zstd", 1)


class Swept(NamedTuple):
    """What one round of a trace found."""

    cells: dict[Cell, Flops]
    """The FLOPs that it marked, by the cell that they were in."""
    taken: dict[str, BitMap64]
    """The marked calls that hold other members' data."""
    needed: dict[str, set[int]]
    """The last of those that needs the data of every member."""
    loads: set[str]
    misses: int
    """Devices on which the frontier lacks part of the one that this lot's own trace had."""


class _Marks:
    """The cell of each op in a segment. The codes repeat with the steps, so they compress well."""

    def __init__(self, size: int, unclaimed: int) -> None:
        self.cells: list[Cell] = [()]
        self.unclaimed = unclaimed
        self._size = size
        self._packed: bytes | None = None

    def codes(self) -> Codes:
        if self._packed is None:
            return np.zeros(self._size, np.int32)
        return np.frombuffer(_CODEC.decompress(self._packed, 4 * self._size), np.int32).copy()

    def store(self, codes: Codes) -> None:
        self._packed = _CODEC.compress(codes, asbytes=True)


class Sweeper:
    def __init__(self, log: Log, calls: CallIndex) -> None:
        self._log = log
        self._calls = calls
        self._marks: list[_Marks] = []
        self._frontiers: list[BitMap64] = []
        self._adoptions: list[BitMap] = []
        self._begin()

    def _begin(self) -> None:
        self._trace = self._lot = len(self._adoptions)
        self._waiting: defaultdict[Cell, BitMap64] = defaultdict(BitMap64)
        self._frontier = BitMap64()  # every op that has waited during this trace
        self._adopted = BitMap()  # the traces whose walks over older lots this one has taken over
        self._claimed = Flops()
        self._end = 0

    def add(self, segment: Segment) -> None:
        training = flops_of(segment, np.flatnonzero(training_rows(segment))).total
        self._marks.append(_Marks(len(segment), training))

    def sweep(self, lot: int, roots: list[int], wanted: Mapping[str, BitMap64]) -> Swept:
        """Mark, within one lot, the ancestors of some ops and of the giving side of some calls."""
        self._lot = lot
        seeds = [np.array(roots, np.int64)]
        seeds += [_numbers(self._waiting.pop(c)) for c in list(self._waiting) if c[0] >= lot]
        for stream, numbers in wanted.items():
            if stream in self._calls:
                for seqs, kinds, kind in self._calls.find(stream, _numbers(numbers)):
                    seeds.append(seqs[np.array([call.gives for call in kinds])[kind]])

        swept = Swept({}, {}, {}, set(), 0)
        pending: defaultdict[int, list[Ints]] = defaultdict(list)
        if roots or len(seeds) > 1:
            self._post(np.concatenate(seeds), pending)
        while pending:
            index = max(pending)
            rows = np.concatenate(pending.pop(index)) - self._log.firsts[index]
            self._post(self._sweep_segment(index, rows, swept), pending)
        hit = lot < self._trace and self._frontiers[lot] <= self._frontier
        return swept._replace(misses=int(not hit))

    def leave(self, adopt: bool) -> set[int]:
        """Leave the current lot. Returns the newest lot in which an ancestor waits, if any."""
        if self._lot == self._trace:
            self._frontiers.append(self._frontier.copy())
        if adopt:
            self._adopted |= self._adoptions[self._lot]
            for cell in [cell for cell in self._waiting if self._state(cell) == _DONE]:
                del self._waiting[cell]
        return {max(cell[0] for cell in self._waiting)} if self._waiting else set()

    def finish(self) -> tuple[Flops, int]:
        """End the trace. Returns its own lot's FLOPs, and where in the log they end."""
        self._adopted.add(self._trace)
        self._adopted.run_optimize()
        self._adoptions.append(self._adopted)
        result = self._claimed, self._end
        self._begin()
        return result

    def unclaimed(self, ops: int) -> int:
        """The FLOPs of training, among the first so many ops, that no trace has marked."""
        index = self._log.index_of(ops)
        total = sum(marks.unclaimed for marks in self._marks[:index])
        if ops > self._log.firsts[index] and self._marks[index].unclaimed:
            segment = self._log.page(index).segment
            rows = training_rows(segment) & (self._marks[index].codes() == 0)
            total += flops_of(segment, np.flatnonzero(rows[: ops - segment.first])).total
        return total

    def cells(self, index: int) -> tuple[list[Cell], Codes]:
        """Row `i` of a segment is in `cells[codes[i]]`. Code 0 is for ops that no trace marked."""
        return self._marks[index].cells, self._marks[index].codes()

    def _state(self, cell: Cell) -> int:
        if not cell:
            return _OPEN
        if cell[-1] == self._trace or any(trace in self._adopted for trace in cell[1:]):
            return _DONE
        return _OPEN if cell[0] >= self._lot else _OLDER

    def _post(self, seqs: Ints, pending: defaultdict[int, list[Ints]]) -> None:
        """Hand ops to the segments that hold them."""
        seqs = np.unique(seqs)
        while len(seqs):
            index = self._log.index_of(int(seqs[-1]))
            start = np.searchsorted(seqs, self._log.firsts[index])
            pending[index].append(seqs[start:])
            seqs = seqs[:start]

    def _sweep_segment(self, index: int, seeds: Ints, swept: Swept) -> Ints:
        """Mark what the seeds reach in one segment. Returns the earlier ops that those read."""
        marks, first = self._marks[index], self._log.firsts[index]
        codes = marks.codes()
        states = np.array([self._state(cell) for cell in marks.cells], np.int8)
        reached, earlier = seeds, seeds[:0]
        if (states[codes[seeds]] == _OPEN).any():
            page = self._log.page(index)
            is_open = states[codes] == _OPEN
            hit = _reach(page.segment, seeds, is_open)
            reached = np.flatnonzero(hit & ~is_open)
            hit &= is_open
            self._mark(marks, page.segment, codes, np.flatnonzero(hit), swept)
            self._report(index, page, hit, swept)
            earlier = page.segment.sources[np.repeat(hit, np.diff(page.segment.offsets))]
            earlier = earlier[(earlier < first) & (earlier >= 0)]

        older = reached[states[codes[reached]] == _OLDER]
        for code in np.unique(codes[older]).tolist():
            ops = BitMap64((older[codes[older] == code] + first).tolist())
            self._waiting[marks.cells[code]] |= ops
            self._frontier |= ops
        return earlier

    def _mark(
        self, marks: _Marks, segment: Segment, codes: Codes, rows: Ints, swept: Swept
    ) -> None:
        old = codes[rows]
        sums = flops_by_group(segment, rows, old, len(marks.cells))
        new = np.zeros(len(marks.cells), np.int32)
        for code in np.flatnonzero(np.bincount(old)).tolist():
            cell = marks.cells[code]
            merge(swept.cells, {cell: sums[code]})
            if (child := (*cell, self._trace)) not in marks.cells:
                marks.cells.append(child)
            new[code] = marks.cells.index(child)
        codes[rows] = new[old]
        marks.store(codes)

        fresh = rows[old == 0]
        if len(fresh := fresh[segment.flops[fresh] > 0]):
            marks.unclaimed -= flops_of(segment, fresh[training_rows(segment)[fresh]]).total
            self._claimed = merge(self._claimed, sums[0])
            self._end = max(self._end, segment.first + int(fresh[-1]) + 1)

    def _report(self, index: int, page: Page, hit: NDArray[np.bool_], swept: Swept) -> None:
        for stream, calls in page.calls.items():
            first = self._calls.first_number(stream, index)
            taken = hit[calls.rows] & np.array([call.takes for call in calls.kinds])[calls.kind]
            if taken.any():
                numbers = BitMap64((np.flatnonzero(taken) + first).tolist())
                merge(swept.taken, {stream: numbers})
                swept.taken[stream].run_optimize()
            # A taker that does not give hears from one member, who must have called by then.
            from_all = taken & np.array([call.gives for call in calls.kinds])[calls.kind]
            if from_all.any():
                last = first + int(np.flatnonzero(from_all)[-1])
                swept.needed[stream] = {max({last} | swept.needed.get(stream, set()))}
        swept.loads.update(load.digest for row, load in page.rows_with(Load) if hit[row])


def _numbers(bitmap: BitMap64) -> Ints:
    return np.frombuffer(bitmap.to_array(), np.int64)


def _reach(segment: Segment, seeds: Ints, is_open: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """The rows that the seeds reach, passing only through open ones."""
    # SciPy takes longer to import than most commands take to run.
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    size = len(segment)
    # One more node stands for the seeds. Edges that must not be followed lead back to it.
    targets = segment.sources - segment.first
    follow = np.repeat(is_open, np.diff(segment.offsets)) & (targets >= 0)
    targets = np.concatenate((np.where(follow, targets, size), seeds), dtype=np.int32)
    offsets = np.append(segment.offsets, np.int32(len(targets)))
    graph = csr_array((np.ones(len(targets)), targets, offsets), shape=(size + 1, size + 1))
    hit = np.zeros(size + 1, np.bool_)
    hit[breadth_first_order(graph, size, return_predecessors=False)] = True
    return hit[:size]
