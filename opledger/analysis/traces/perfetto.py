"""A run as trace events in JSON, which Perfetto opens.

A log has one time for each op: when the host logged it, after an op and before a call. So an op's
slice reaches back to the row before it, and a call's forward to the row after it.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from opledger.analysis.lineage import utc
from opledger.analysis.sealed import Logs
from opledger.audit import Run
from opledger.storage.drain import Ints
from opledger.storage.imported import CAVEAT, imported
from opledger.storage.segment import CATEGORIES, Segment, Words
from opledger.summaries.log import Page

HOST_TIME = "host time, not GPU time"
ORDER_ONLY = "order only: the import has no times"

_OPS, _PHASES = 1, 2
_PART = 1 << 16
_NEVER = 1 << 62


@dataclass
class Exported:
    clock: str
    ops: int = 0
    arrows: int = 0


def export(
    logs: Logs,
    run: Run,
    file: IO[bytes],
    devices: Sequence[int],
    start: float = 0,
    end: float | None = None,
) -> Exported:
    """`start` and `end` are seconds from the first op of these devices."""
    source = imported(run.opening)
    is_timed = source is None or source.timed
    firsts = (_first_time(logs, run.id, device) for device in devices)
    origin = min((time for time in firsts if time is not None), default=0)
    window = round(start * 1e6), _NEVER if end is None else round(min(end * 1e6, _NEVER))
    writer = _Writer(file, Exported(HOST_TIME if is_timed else ORDER_ONLY), window)

    notes = {"run": run.id, "clock": writer.done.clock, "zero": utc(origin).isoformat()}
    notes |= {"imported": f"From {source.format}. {CAVEAT}"} if source else {}
    file.write(b'{"otherData":%b,"traceEvents":[\n' % json.dumps(notes).encode())
    for device in devices:
        writer.label(device, "process_name", name=f"rank {device}" + " (imported)" * bool(source))
        writer.label(device, "process_sort_index", sort_index=device)
        writer.label(device, "thread_name", _OPS, name=f"ops ({writer.done.clock})")
        writer.label(device, "thread_name", _PHASES, name="phase")
        segments = filter(len, logs.segments(run.id, device))
        writer.device(device, segments, origin if is_timed else _NEVER)
    writer.arrows()
    last = {"ph": "i", "s": "g", "ts": window[0], "pid": 0, "name": f"Run {run.id}", "args": notes}
    file.write(json.dumps(last).encode() + b"\n]}\n")
    return writer.done


def _first_time(logs: Logs, run: str, device: int) -> int | None:
    for index in range(logs.length(run, device)):
        if batch := logs.batch(run, device, index, ["time"]):
            return int(batch["time"][0].value)
    return None


class _Writer:
    def __init__(self, file: IO[bytes], done: Exported, window: tuple[int, int]) -> None:
        self._file, self.done, self._window = file, done, window
        self._calls: dict[str, list[Ints]] = defaultdict(list)
        """By stream, columns of a call's number, its slice's start and its device."""

    def label(self, device: int, what: str, track: int = _OPS, **args: object) -> None:
        event = {"ph": "M", "name": what, "pid": device + 1, "tid": _tid(device, track)}
        self._file.write(json.dumps(event | {"args": args}).encode() + b",\n")

    def device(self, device: int, segments: Iterator[Segment], origin: int) -> None:
        made: Counter[str] = Counter()
        # Each slice takes at least a microsecond, so that it can be seen and none overlap.
        before, after_call, free = 0, True, 0
        for segment, following in pairwise(chain(segments, [None])):
            assert segment is not None
            time, calls = np.maximum(segment.time - origin, 0), Page(segment).calls
            is_call, steps = np.zeros(len(segment), np.bool_), np.arange(len(segment))
            number = np.zeros(len(segment), np.int64)
            for stream, own in calls.items():
                is_call[own.rows] = True
                number[own.rows] = made[stream] + 1 + np.arange(len(own.rows))
                made[stream] += len(own.rows)
            is_instant = is_call | np.append(after_call, is_call[:-1])
            start = np.where(is_instant, time, np.append(before, time[:-1]))
            start = np.maximum.accumulate(np.maximum(start - steps, free)) + steps
            horizon = max(int(following.time[0]) - origin, 0) if following else int(time[-1])
            end = np.maximum(np.where(is_call, np.append(time[1:], horizon), time), start + 1)
            end[:-1] = np.minimum(end[:-1], start[1:])
            before, after_call, free = int(time[-1]), bool(is_call[-1]), int(end[-1])

            shown = (end > self._window[0]) & (start <= self._window[1])
            for stream, own in calls.items():
                rows = own.rows[shown[own.rows]]
                self._calls[stream].append(np.stack([number[rows], start[rows], rows * 0 + device]))
            self._slices(device, segment, np.flatnonzero(shown), start, end, number)
            if start[-1] > self._window[1]:
                break

    def _slices(
        self, device: int, segment: Segment, shown: Ints, start: Ints, end: Ints, number: Ints
    ) -> None:
        detail = np.zeros(len(segment), np.int32)
        detail[segment.detail_rows] = segment.detail + 1
        streams = ["", *(getattr(each, "stream", "") for each in segment.details)]
        category = Words([each.value for each in CATEGORIES], segment.category.astype(np.int32))
        ops, phases = (f'"pid":{device + 1},"tid":{_tid(device, t)}' for t in (_OPS, _PHASES))
        for at in range(0, len(shown), _PART):
            rows = shown[at : at + _PART]
            call = _join(
                ',"stream":', _text(Words(streams, detail), rows), ',"call":', number[rows]
            )
            self._write(
                *(f'{{"ph":"X",{ops},"ts":', start[rows], ',"dur":', (end - start)[rows]),
                *(',"name":', _text(segment.op, rows)),
                *(',"cat":', _text(category, rows), ',"args":{"seq":', rows + segment.first),
                *(',"flops":', segment.flops[rows], ',"module":', _text(segment.module, rows)),
                *(',"args":', _text(segment.args, rows, "'")),
                *(',"results":', _text(segment.results, rows, "'")),
                pc.if_else(pa.array(number[rows] > 0), call, ""),
                "}},\n",
            )
        if len(shown):
            turns = np.flatnonzero(np.diff(segment.phase.which[shown]))
            first, last = shown[np.append(0, turns + 1)], shown[np.append(turns, -1)]
            self._write(
                *(f'{{"ph":"X",{phases},"ts":', start[first], ',"dur":', end[last] - start[first]),
                *(',"name":', _text(segment.phase, first), "},\n"),
            )
        self.done.ops += len(shown)

    def arrows(self) -> None:
        """From each member of a call to the last that reached it."""
        for parts in self._calls.values():
            calls = np.concatenate(parts, axis=1)
            number, start, device = calls[:, np.lexsort(calls[::-1])]
            last = np.searchsorted(number, number, "right") - 1
            tails = np.flatnonzero(last != np.arange(len(last)))
            for at in range(0, len(tails), _PART):
                tail = tails[at : at + _PART]
                ids = self.done.arrows + 1 + np.arange(len(tail))
                # Within the slices' first microsecond, and the tail before the head.
                for kind, rows, fraction in (("s", tail, ".25"), ("f", last[tail], ".5")):
                    self._write(
                        *(f'{{"ph":"{kind}","bp":"e","cat":"call","name":"call","id":', ids),
                        *(',"pid":', device[rows] + 1, ',"tid":', _tid(device[rows], _OPS)),
                        *(',"ts":', start[rows], fraction + "},\n"),
                    )
                self.done.arrows += len(tail)

    def _write(self, *pieces: Any) -> None:
        lines = _join(*pieces)
        _, offsets, data = lines.buffers()
        self._file.write(memoryview(data)[: np.frombuffer(offsets, np.int64)[len(lines)]])


def _tid(device: Any, track: int) -> Any:
    """Perfetto wants threads apart from all processes' ids and from each other."""
    return (track << 24) + device


def _text(column: Words, rows: Ints, quote: str = '"') -> pa.Array:
    """JSON strings. Another `quote` spares a form's own JSON a backslash before each of its own."""
    words = [json.dumps(word.replace('"', quote)) for word in column.words]
    return pa.array(words, pa.large_string()).take(column.which[rows])


def _join(*pieces: Any) -> pa.Array:
    texts = (pa.scalar(each) if isinstance(each, str) else pa.array(each) for each in (*pieces, ""))
    return pc.binary_join_element_wise(*(each.cast(pa.large_string()) for each in texts))
