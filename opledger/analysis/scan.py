"""The segments as one Arrow dataset, which reads only the files and columns that a query needs.

A plain dataset would hand DuckDB whatever is at a path when the query runs. This one hashes and
validates the very bytes that it hands over.
"""

import functools
import operator
import os
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.fs

from opledger.analysis.sealed import Logs
from opledger.storage.records import Purpose
from opledger.storage.segment import SCHEMA

T = TypeVar("T")
R = TypeVar("R")

_AHEAD = min(2 * len(os.sched_getaffinity(0)), 16)
"""Segments that are being read, or wait for the query, at one time."""
_PLACE = pa.schema(
    {"run": pa.dictionary(pa.int32(), pa.string()), "device": pa.int32(), "imported": pa.bool_()}
)


class _Place(NamedTuple):
    run: str
    device: int
    imported: bool


class _Scanner(NamedTuple):
    to_reader: Callable[[], pa.RecordBatchReader]


class Segments(ds.Dataset):  # type: ignore[misc]
    """DuckDB asks a dataset for its `schema`, and for a `scanner` with columns and a filter."""

    schema = pa.schema([*_PLACE, *SCHEMA])

    def __init__(self, logs: Logs) -> None:
        self._logs = logs
        self._places = [
            _Place(name, device, run.opening.purpose is Purpose.IMPORTED)
            for name, run in logs.runs.items()
            for device in range(len(run.opening.devices))
        ]
        self.failure: BaseException | None = None
        """Why a scan stopped. Through DuckDB, only an error's text gets out."""

    def scanner(
        self, columns: Sequence[str] | None = None, filter: ds.Expression | None = None
    ) -> _Scanner:
        columns = self.schema.names if columns is None else list(columns)
        schema = pa.schema(map(self.schema.field, columns))
        batches = self._batches(columns, filter)
        return _Scanner(lambda: pa.RecordBatchReader.from_batches(schema, batches))

    def _batches(
        self, columns: Sequence[str], filter: ds.Expression | None
    ) -> Iterator[pa.RecordBatch]:
        # An expression does not list its fields. A word that only looks like one costs a column.
        tested = set(re.findall(r"\w+", str(filter)))
        by_row = not tested.isdisjoint(SCHEMA.names)
        needed = tested.union(columns) if by_row else set(columns)
        stored = [name for name in SCHEMA.names if name in needed] or ["training"]

        def read(item: tuple[_Place, int]) -> list[pa.RecordBatch]:
            place, index = item
            if not (batch := self._logs.batch(place.run, place.device, index, stored)):
                return []
            for field, value in zip(_PLACE, place, strict=True):
                if field.name in needed:
                    batch = batch.append_column(field, _constant(value, field.type, len(batch)))
            if not by_row:
                return [batch.select(columns)]
            kept = ds.dataset(batch).to_table(columns=columns, filter=filter, use_threads=False)
            return list(kept.to_batches())

        try:
            places = self._places
            if filter is not None and not by_row:
                logs = pa.Table.from_pylist([place._asdict() for place in places], _PLACE)
                places = [_Place(**row) for row in logs.filter(filter).to_pylist()]
            elif not tested.isdisjoint(_PLACE.names):
                places = self._passing(filter)
            lengths = _ahead(lambda place: self._logs.length(place.run, place.device), places)
            items = ((p, at) for p, n in zip(places, lengths, strict=True) for at in range(n))
            for batches in _ahead(read, items):
                yield from batches
        except (Exception, KeyboardInterrupt) as error:
            self.failure = error
            raise

    def _passing(self, filter: ds.Expression) -> list[_Place]:
        """The logs that a filter does not rule out, by Arrow's reasoning about partitions."""
        partitions = [
            functools.reduce(operator.and_, (ds.field(k) == v for k, v in place._asdict().items()))
            for place in self._places
        ]
        numbers = list(map(str, range(len(partitions))))
        logs = ds.FileSystemDataset.from_paths(
            numbers, self.schema, ds.IpcFileFormat(), pyarrow.fs.LocalFileSystem(), partitions
        )
        return [self._places[int(log.path)] for log in logs.get_fragments(filter)]


def _constant(value: object, kind: pa.DataType, count: int) -> pa.Array:
    if pa.types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(np.zeros(count, np.int32), [value], safe=False)
    return pa.repeat(pa.scalar(value, kind), count)


def _ahead(function: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    """`map` on threads, which stays only a few results ahead of its reader."""
    threads, waiting = ThreadPoolExecutor(_AHEAD), deque[Future[R]]()
    try:
        for item in items:
            waiting.append(threads.submit(function, item))
            if len(waiting) >= _AHEAD:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
