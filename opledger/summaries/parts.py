"""A checkpoint's figures taken apart, from the marks that a run's traces have left on one log."""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opledger.storage.rows import Phase
from opledger.storage.segment import Segment
from opledger.summaries.log import Log
from opledger.summaries.measure import Flops, exact_sums, merge, training_rows
from opledger.summaries.sweep import Cell, Sweeper


class Fate(StrEnum):
    """What became of an op that ran before a save. The first that fits applies."""

    LINEAGE = "lineage"
    UNCLAIMED = "unclaimed"
    OTHER_CHECKPOINTS = "other_checkpoints"
    OTHER_TRAINING = "other_training"
    EVALUATION = "evaluation"


Fates: TypeAlias = dict[tuple[Fate, str, str], int]
"""FLOPs by fate, op and module."""


class Subject(NamedTuple):
    """A lineage, and the trace up to which the run's work is to be accounted for."""

    trace: int
    held: Mapping[Cell, tuple[bool, ...]]
    """Whether the lineage holds a cell's FLOPs of each category."""
    recounted: bool
    """Whether later traces have excused what they claimed."""


def fates(log: Log, sweeper: Sweeper, subject: Subject, executed: int, bound: int) -> Fates:
    """Account for the first `executed` ops, of which those before `bound` may be unclaimed."""
    found: Fates = {}
    kinds = list(Fate)
    for index in range(log.index_of(executed - 1) + 1):
        segment = log.page(index).segment
        counted = (segment.flops > 0) & (segment.category < len(Flops._fields))
        rows = np.flatnonzero(counted[: executed - segment.first])
        fate = _fate(segment, rows, *sweeper.cells(index), subject, bound)
        shape = (len(kinds), len(segment.op.words), len(segment.module.words))
        keys = np.ravel_multi_index(
            (fate, segment.op.which[rows], segment.module.which[rows]), shape
        )
        keys, groups = np.unique(keys, return_inverse=True)
        sums = exact_sums(segment.flops[rows], groups, len(keys))
        places = (each.tolist() for each in np.unravel_index(keys, shape))
        for kind, op, module, flops in zip(*places, sums, strict=True):
            merge(found, {(kinds[kind], segment.op.words[op], segment.module.words[module]): flops})
    return found


def _fate(
    segment: Segment,
    rows: NDArray[np.intp],
    cells: list[Cell],
    codes: NDArray[np.int32],
    subject: Subject,
    bound: int,
) -> NDArray[np.intp]:
    codes, nothing = codes[rows], (False,) * len(Flops._fields)
    held = np.array([subject.held.get(cell, nothing) for cell in cells])
    excused = [bool(cell) and (subject.recounted or cell[0] <= subject.trace) for cell in cells]
    training = segment.training | segment.phase.where(Phase.BACKWARD)
    tests = [
        held[codes, segment.category[rows]],
        training_rows(segment)[rows] & ~np.array(excused)[codes] & (rows < bound - segment.first),
        codes > 0,
        (training | segment.phase.where(Phase.OPTIMIZER))[rows],
    ]
    return np.select(tests, range(len(tests)), len(tests))
