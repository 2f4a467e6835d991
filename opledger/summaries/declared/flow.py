"""Where each matched op's inputs come from, as distances that are the same in every step.

Matched ops are numbered among themselves. Output `k` of the op `n` before the reader is at
distance `n * BLOCKS_PER_OP - k`. Data is followed through an outside op by that op's first input,
so a clipped or copied gradient is still that gradient. A matrix product ends the trail.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from opledger.graph import Category
from opledger.storage.drain import Ints
from opledger.storage.rows import BLOCKS_PER_OP
from opledger.storage.segment import Segment
from opledger.summaries.declared.rows import NO_REGION, Mask, Sorted

OUTSIDE, DYNAMIC = 0, -1
"""The distances of data that no recent matched op wrote, and of data from a region."""

PAUSE = 1 << 18
"""Data is not followed through outside ops that come later than this after an op of a step."""

WINDOW = 1 << 20
"""How many unmatched ops are remembered. A long pause does not use them up."""


class Ops(NamedTuple):
    """Consecutive matched ops. Op `i` has `reads[i]` entries in `distances` and in `blocks`."""

    forms: Ints
    reads: Ints
    distances: Ints
    blocks: Ints

    def after(self, ops: int) -> "Ops":
        reads = int(self.reads[:ops].sum())
        return Ops(self.forms[ops:], self.reads[ops:], self.distances[reads:], self.blocks[reads:])


NO_OPS = Ops(*[np.zeros(0, np.int64)] * 4)


def joined(parts: Sequence[Ops]) -> Ops:
    return Ops(*map(np.concatenate, zip(NO_OPS, *parts, strict=True)))


def offsets_of(reads: Ints) -> Ints:
    return np.concatenate(([0], np.cumsum(reads)))


class _Writers(NamedTuple):
    """Rows that a later one may read. `origins` is a matched op's first block less 1, or for any
    other row the block that it passes on. `ticks` counts the unmatched rows that are followed."""

    seqs: Ints
    origins: Ints
    matched: Mask
    ticks: Ints


class Flow:
    """Holds the last `horizon` matched ops, and at most `WINDOW` others."""

    def __init__(self, horizon: int) -> None:
        self.matched = 0
        self._horizon = horizon
        self._ticks = 0
        self._last_in_step = -PAUSE - 1
        none = np.zeros(0, np.int64)
        self._held = _Writers(none, none, np.zeros(0, np.bool_), none)

    def __len__(self) -> int:
        return len(self._held.seqs)

    def follow(self, segment: Segment, sorted_rows: Sorted) -> Ops:
        """Take in the next segment, which is not empty."""
        rows, reads = sorted_rows.rows, np.diff(segment.offsets)
        own, passing = self._own(segment, sorted_rows)
        # One table: the rows held, this segment's rows, and a last entry for all that is unknown.
        table = _Writers(
            *(
                np.concatenate((a, b, np.zeros(1, a.dtype)))
                for a, b in zip(self._held, own, strict=True)
            )
        )
        slots = self._slots(segment, table, np.repeat(own.ticks, reads))
        outputs = np.where(table.matched[slots], segment.outputs, 0)

        passers = np.flatnonzero(passing & (reads > 0))
        firsts = segment.offsets[passers]
        _pass_on(table, len(self) + passers, slots[firsts], outputs[firsts])

        wanted = np.repeat(own.matched, reads)
        origins = table.origins[slots[wanted]] + outputs[wanted]
        distances = np.repeat(own.origins[rows], reads[rows]) - origins
        distances[(origins == OUTSIDE) | (distances > self._horizon * BLOCKS_PER_OP)] = OUTSIDE
        distances[origins == DYNAMIC] = DYNAMIC

        self.matched += len(rows)
        oldest = max(self.matched - self._horizon, 1) * BLOCKS_PER_OP
        useful = (table.origins >= oldest) | (table.origins == DYNAMIC)
        kept = np.flatnonzero(useful & (table.matched | (self._ticks - table.ticks <= WINDOW)))
        self._held = _Writers(
            table.seqs[kept], table.origins[kept], table.matched[kept], table.ticks[kept]
        )
        blocks = segment.sources[wanted] * BLOCKS_PER_OP + segment.outputs[wanted]
        return Ops(sorted_rows.forms, reads[rows].astype(np.int64), distances, blocks)

    def _own(self, segment: Segment, sorted_rows: Sorted) -> tuple[_Writers, Mask]:
        """The segment's rows as writers, and which of them pass data on."""
        rows, dynamic = sorted_rows.rows, sorted_rows.region != NO_REGION
        seqs = np.arange(segment.first, segment.first + len(segment))
        origins = np.where(dynamic, DYNAMIC, OUTSIDE)
        origins[rows] = (self.matched + 1 + np.arange(len(rows))) * BLOCKS_PER_OP
        in_step = origins != OUTSIDE
        latest = np.maximum.accumulate(np.where(in_step, seqs, self._last_in_step))
        passing = ~in_step & (seqs - latest <= PAUSE) & ~segment.in_category(Category.TENSOR_MATH)
        ticks = self._ticks + np.cumsum(passing | dynamic)
        self._ticks, self._last_in_step = int(ticks[-1]), int(latest[-1])
        return _Writers(seqs, origins, origins > 0, ticks), passing

    def _slots(self, segment: Segment, table: _Writers, ticks: Ints) -> Ints:
        """For each read, its writer's place in the table."""
        sources, unknown = segment.sources, len(table.seqs) - 1
        slots = sources + (len(self) - segment.first)
        older = np.flatnonzero(sources < segment.first)
        found = np.searchsorted(self._held.seqs, sources[older])
        slots[older] = np.where(table.seqs[found] == sources[older], found, unknown)
        # What another cut into segments would have forgotten by now is forgotten here too.
        slots[~table.matched[slots] & (ticks - table.ticks[slots] > WINDOW)] = unknown
        return slots


def _pass_on(table: _Writers, passers: Ints, parents: Ints, outputs: Ints) -> None:
    """Give each passer its parent's origin. Chains are halved until each points at its end."""
    table.origins[passers] = table.origins[parents] + outputs
    ends = np.arange(len(table.origins))
    ends[passers] = np.where(table.matched[parents], passers, parents)
    moving = passers
    while len(moving):
        further = ends[ends[moving]]
        changed = further != ends[moving]
        ends[moving] = further
        moving = moving[changed]
    table.origins[passers] = table.origins[ends[passers]]
