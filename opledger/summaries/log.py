"""A device's log as an audit sees it: a small index in memory, and segments read on demand."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cached_property
from types import UnionType
from typing import NamedTuple, TypeVar, cast

import numpy as np

from opledger.graph import Category
from opledger.graph.form import is_floating
from opledger.storage.drain import Ints
from opledger.storage.rows import Call, Detail, Note, Phase
from opledger.storage.segment import Segment
from opledger.summaries.measure import Flops, flops_of, merge

D = TypeVar("D", bound=Detail)

_PAGES = 256
"""Segments in memory, however few ops they hold."""


class Calls(NamedTuple):
    """A segment's calls on one stream: call `i` is row `rows[i]`, and is `kinds[kind[i]]`."""

    rows: Ints
    kinds: list[Call]
    kind: Ints


class Page:
    """A segment in memory, with what has been derived from it."""

    def __init__(self, segment: Segment) -> None:
        self.segment = segment

    @cached_property
    def calls(self) -> dict[str, Calls]:
        segment = self.segment
        streams: dict[str, list[Call]] = {}
        numbers: dict[str, int] = {}
        stream, kind = np.full((2, len(segment.details)), -1)
        for at, detail in enumerate(segment.details):
            if isinstance(detail, Call):
                kinds = streams.setdefault(detail.stream, [])
                stream[at], kind[at] = numbers.setdefault(detail.stream, len(numbers)), len(kinds)
                kinds.append(detail)
        order = np.argsort(stream[segment.detail], kind="stable")
        parts = np.split(order, np.searchsorted(stream[segment.detail[order]], range(len(streams))))
        return {
            name: Calls(segment.detail_rows[part], kinds, kind[segment.detail[part]])
            for (name, kinds), part in zip(streams.items(), parts[1:], strict=True)
            if len(part)
        }

    def rows_with(self, kind: type[D] | UnionType) -> Iterator[tuple[int, D]]:
        """The rows whose details are of a kind."""
        segment = self.segment
        chosen = np.array([isinstance(d, kind) for d in segment.details], np.bool_)[segment.detail]
        rows, details = segment.detail_rows[chosen].tolist(), segment.detail[chosen].tolist()
        return ((row, cast(D, segment.details[at])) for row, at in zip(rows, details, strict=True))

    def uses(self) -> set[tuple[str, str]]:
        """What a policy may allow or not. Integers count as a dtype only in tensor math."""
        segment = self.segment
        dtypes = {dtype for dtype in segment.dtype.counts() if is_floating(dtype)}
        dtypes |= segment.dtype.counts(segment.in_category(Category.TENSOR_MATH)).keys() - {""}
        return {
            *(("op", op) for op in segment.op.counts()),
            *(("dtype", dtype) for dtype in dtypes),
            *(("phase", phase) for phase in segment.phase.counts()),
        }

    def gaps(self) -> Counter[tuple[str, str]]:
        segment = self.segment
        readers = np.searchsorted(segment.offsets, np.flatnonzero(segment.sources < 0), "right") - 1
        opaque = segment.in_category(Category.OPAQUE)
        gaps: Counter[tuple[str, str]] = Counter()
        for code, rows in (("opaque-op", opaque), ("unwritten-read", np.unique(readers))):
            gaps.update({(code, op): count for op, count in segment.op.counts(rows).items()})
        for note, count in zip(segment.details, np.bincount(segment.detail).tolist(), strict=False):
            if isinstance(note, Note):
                gaps[note.code, note.subject] += count
        return +gaps


class Log:
    """The segments read so far. At most `budget` ops stay in memory, however long the log is."""

    def __init__(self, load: Callable[[int], Segment], budget: int) -> None:
        self._load = load
        self._budget = budget
        self._pages: dict[int, Page] = {}
        self._held = 0
        self._calls: dict[int, dict[str, Calls]] = {}
        self._calls_held = 0
        # Entry i describes the log before segment i, and the last entry the whole log.
        self.firsts = [0]
        self._flops = [Flops()]
        self._times = [0]
        self._steps = [0]

    @property
    def segments(self) -> int:
        return len(self.firsts) - 1

    @property
    def ops(self) -> int:
        return self.firsts[-1]

    @property
    def latest(self) -> int:
        """The time of the last op, or 0."""
        return self._times[-1]

    def page(self, index: int) -> Page:
        page = self._pages.pop(index, None)
        if page is None:
            page = Page(self._load(index))
            self._held += _weight(page)
            while (self._held > self._budget or len(self._pages) >= _PAGES) and self._pages:
                self._held -= _weight(self._pages.pop(next(iter(self._pages))))
        self._pages[index] = page
        return page

    def calls(self, index: int) -> dict[str, Calls]:
        """The latest segments' calls outlast their pages, as each round of a trace needs them."""
        return self._calls[index] if index in self._calls else self.page(index).calls

    def advance(self) -> Page:
        """Take in the next segment."""
        page = self.page(self.segments)
        self._calls[self.segments] = page.calls
        self._calls_held += _weight_of_calls(page.calls)
        while self._calls_held > self._budget // 8 or len(self._calls) > _PAGES:
            self._calls_held -= _weight_of_calls(self._calls.pop(next(iter(self._calls))))
        segment = page.segment
        self._flops.append(merge(self._flops[-1], flops_of(segment, slice(None))))
        self._times.append(int(segment.time.max(initial=self._times[-1])))
        self._steps.append(self._end_of_step(self.segments, segment, len(segment)))
        self.firsts.append(segment.first + len(segment))
        return page

    def index_of(self, seq: int) -> int:
        return bisect_right(self.firsts, seq) - 1

    def ops_by(self, time: int) -> int:
        """How many ops had been logged at that time."""
        index = max(bisect_right(self._times, time) - 1, 0)
        if index == self.segments:
            return self.ops
        segment = self.page(index).segment
        return segment.first + int(np.searchsorted(segment.time, time, "right"))

    def flops(self, ops: int) -> Flops:
        """The FLOPs of the first so many ops."""
        index = self.index_of(ops)
        if ops == self.firsts[index]:
            return self._flops[index]
        segment = self.page(index).segment
        return merge(self._flops[index], flops_of(segment, slice(ops - segment.first)))

    def end_of_step(self, ops: int) -> int:
        """Where the last optimizer op among the first so many ends, or 0."""
        index = self.index_of(ops)
        if ops == self.firsts[index]:
            return self._steps[index]
        return self._end_of_step(index, self.page(index).segment, ops - self.firsts[index])

    def _end_of_step(self, index: int, segment: Segment, rows: int) -> int:
        steps = np.flatnonzero(segment.phase.where(Phase.OPTIMIZER)[:rows])
        return segment.first + int(steps[-1]) + 1 if len(steps) else self._steps[index]


def _weight(page: Page) -> int:
    """A page's memory in units of one op, counting its tables and its inputs."""
    segment = page.segment
    tables = 8 * len(segment.details) + segment.text_bytes // 32
    return 100 + len(segment) + len(segment.sources) // 8 + tables


def _weight_of_calls(streams: dict[str, Calls]) -> int:
    kinds = (call for calls in streams.values() for call in calls.kinds)
    rows = sum(len(calls.rows) for calls in streams.values())
    return rows // 4 + sum(8 + len(call.sends) + len(call.stream) // 32 for call in kinds)
