"""The FLOP number line, on which a lineage is a set of intervals.

Each run has one line per category. A cell owns an interval as long as its FLOPs. When a trace marks
part of a cell, that part takes the front of the interval, so earlier lineages stay valid. The union
of two lineages then counts their shared ancestors once, which a sum of totals would not.
"""

from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from opledger.summaries.measure import Flops, merge
from opledger.summaries.sweep import Cell

Spans: TypeAlias = dict[str, tuple[tuple[int, int], ...]]
"""Sorted, disjoint intervals on each line. A line is named `RUN/CATEGORY`."""


class NumberLine:
    def __init__(self, run: str) -> None:
        self._lines = [f"{run}/{category}" for category in Flops._fields]
        self._starts: dict[Cell, Flops] = {(): Flops()}

    def split(self, cell: Cell, trace: int, marked: Flops) -> Spans:
        """Give the part of a cell that a trace marked its own interval."""
        start = self._starts[(*cell, trace)] = self._starts[cell]
        end = self._starts[cell] = merge(start, marked)
        return {
            line: ((a, b),) for line, a, b in zip(self._lines, start, end, strict=True) if a < b
        }

    def held_by(self, spans: Spans) -> dict[Cell, tuple[bool, ...]]:
        """Whether a lineage holds each cell's FLOPs of each category. It holds all or none."""
        edges = [[edge for span in spans.get(line, ()) for edge in span] for line in self._lines]
        return {
            cell: tuple(bisect_right(e, at) % 2 == 1 for e, at in zip(edges, start, strict=True))
            for cell, start in self._starts.items()
        }


def union(parts: Iterable[Mapping[str, Iterable[tuple[int, int]]]]) -> Spans:
    lines: dict[str, list[tuple[int, int]]] = {}
    for part in parts:
        for line, intervals in part.items():
            lines.setdefault(line, []).extend(intervals)
    return {line: _join(lines[line]) for line in sorted(lines)}


def _join(intervals: list[tuple[int, int]]) -> tuple[tuple[int, int], ...]:
    joined: list[tuple[int, int]] = []
    for interval in sorted(intervals):
        if joined and interval[0] <= joined[-1][1]:
            joined[-1] = (joined[-1][0], max(joined[-1][1], interval[1]))
        else:
            joined.append(interval)
    return tuple(joined)


def length(spans: Spans, category: str) -> int:
    """The FLOPs of one category."""
    lines = (intervals for line, intervals in spans.items() if line.endswith(f"/{category}"))
    return sum(end - start for intervals in lines for start, end in intervals)
