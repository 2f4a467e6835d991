"""Sorting a segment's rows into matched, dynamic and outside ones."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opledger.graph import Category
from opledger.graph.declaration import OPTIMIZER
from opledger.storage.drain import Ints
from opledger.storage.rows import Phase
from opledger.storage.segment import Segment
from opledger.summaries.declared.forms import UNKNOWN, Forms

Mask: TypeAlias = NDArray[np.bool_]

NO_REGION = -1

START = -2
"""In place of the form before a log's first matched op."""


class Candidates(NamedTuple):
    """The rows that could be matched, and the region of every row of the segment.

    A row is `optional` if it is light arithmetic on a training tensor, outside any module. That is
    a loss if it may follow the last matched op, and otherwise logging, which may come and go.
    """

    rows: Ints
    optional: Mask
    region: Ints


class Sorted(NamedTuple):
    """The matched rows with the numbers of their forms, and the region of every row."""

    rows: Ints
    forms: Ints
    region: Ints


def candidates(segment: Segment, regions: Sequence[str], trains: bool) -> Candidates:
    forward = segment.phase.where(Phase.FORWARD)
    inside = segment.training | segment.phase.where(Phase.OPTIMIZER) | (forward & (not trains))
    # Reading a value out, as `loss.item()` does, changes nothing.
    inside &= ~(segment.results.where("[]") & segment.in_category(Category.MOVEMENT))

    region = np.full(len(segment), NO_REGION)
    for number, pattern in reversed(list(enumerate(regions))):
        region[inside & _covered(segment, pattern)] = number

    rows = np.flatnonzero(inside & (region == NO_REGION))
    optional = forward & segment.training & segment.module.where("")
    optional &= ~segment.in_category(Category.TENSOR_MATH)
    return Candidates(rows, optional[rows], region)


class Sorter:
    """Takes a log's segments in order. `pairs` are the forms that may come one after the other."""

    def __init__(
        self, forms: Forms, pairs: Iterable[tuple[int, int]], regions: Sequence[str], trains: bool
    ) -> None:
        self._forms = forms
        self._pairs = {_pair(*pair) for pair in pairs}
        self._sorted_pairs = np.array([*sorted(self._pairs), np.iinfo(np.int64).max], np.int64)
        self._regions = regions
        self._trains = trains
        self._last = START

    def sort(self, segment: Segment) -> Sorted:
        rows, optional, region = candidates(segment, self._regions, self._trains)
        numbers = self._forms.of(segment, rows)
        known = ~optional | (numbers != UNKNOWN)
        rows, numbers, optional = rows[known], numbers[known], optional[known]
        matched = self._in_place(numbers, optional)
        rows, numbers = rows[matched], numbers[matched]
        self._last = int(numbers[-1]) if len(numbers) else self._last
        return Sorted(rows, numbers, region)

    def _in_place(self, numbers: Ints, optional: Mask) -> Mask:
        """All but the optional rows that may not follow the last row that is kept."""
        before = np.append(self._last, numbers)
        chosen = np.flatnonzero(optional)
        pairs = _pair(before[chosen], numbers[chosen])
        strays = chosen[self._sorted_pairs[np.searchsorted(self._sorted_pairs, pairs)] != pairs]
        kept, at = np.ones(len(numbers), np.bool_), -1
        # Only logging is walked: once a row is kept, those after it were judged by the right one.
        for stray in strays.tolist():
            if stray <= at:
                continue
            at, last = stray, int(before[stray])
            while at < len(kept) and optional[at] and _pair(last, numbers[at]) not in self._pairs:
                kept[at] = False
                at += 1
        return kept


def _pair(before: Any, after: Any) -> Any:
    return (before << 32) + after


def _covered(segment: Segment, pattern: str) -> Mask:
    if pattern == OPTIMIZER:
        return segment.phase.where(Phase.OPTIMIZER)
    inner = f"{pattern}.*"
    return segment.module.passing(
        lambda name: fnmatchcase(name, pattern) or fnmatchcase(name, inner)
    )
