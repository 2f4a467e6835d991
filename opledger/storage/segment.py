"""Segments: one device's consecutive ops as a zstd Arrow IPC file."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from opledger.graph import Category
from opledger.storage.drain import Batch, Ints
from opledger.storage.ipc import decompressed_size
from opledger.storage.limits import END_OF_TIME, LIMITS, check_json, within
from opledger.storage.records import FORMAT
from opledger.storage.rows import BLOCKS_PER_OP, UNWRITTEN, Detail

FLOPS = pa.decimal128(38, 0)
_TEXT = pa.dictionary(pa.int32(), pa.string())

SCHEMA = pa.schema(
    {
        "seq": pa.int64(),
        "time": pa.timestamp("us"),
        "op": _TEXT,
        "category": _TEXT,
        "flops": FLOPS,
        "dtype": _TEXT,
        "args": _TEXT,
        "results": _TEXT,
        "module": _TEXT,
        "phase": _TEXT,
        "training": pa.bool_(),
        "checkable": pa.bool_(),
        "reads": pa.list_(pa.int64()),
        "writes": pa.int32(),
        "detail": _TEXT,
    },
    metadata={"opledger.format": str(FORMAT)},
)

CATEGORIES = list(Category)
_PLACES = {name: at for at, name in enumerate(SCHEMA.names)}
_TEXTS = frozenset(field.name for field in SCHEMA if field.type == _TEXT)
_details = msgspec.json.Decoder(Detail)


class Words(NamedTuple):
    """A column of text. Row `i` holds `words[which[i]]`."""

    words: list[str]
    which: NDArray[np.int32]

    def at(self, row: int) -> str:
        word: str = self.words[self.which[row]]
        return word

    def where(self, word: str) -> NDArray[np.bool_]:
        return self.passing(word.__eq__)

    def passing(self, test: Callable[[str], bool]) -> NDArray[np.bool_]:
        return np.array(list(map(test, self.words)), np.bool_)[self.which]

    def counts(self, rows: NDArray[np.bool_] | Ints | slice = slice(None)) -> Counter[str]:
        """The words that occur in some rows, and how often."""
        counts: Counter[str] = Counter()
        for at in np.flatnonzero(times := np.bincount(self.which[rows])).tolist():
            counts[self.words[at]] += int(times[at])
        return counts


@dataclass(frozen=True)
class Segment:
    """The columns of a segment that audits work on.

    Row `i` is op `first + i`, of category `CATEGORIES[category[i]]`. It reads the outputs of the
    ops `sources[offsets[i]:offsets[i + 1]]`, where -1 stands for memory that nothing wrote. Row
    `detail_rows[j]` has the detail `details[detail[j]]`. `outputs` stands beside `sources`, and
    says which of that op's outputs was read, counted from 1.
    """

    first: int
    time: Ints
    op: Words
    category: NDArray[np.int8]
    flops: Ints
    training: NDArray[np.bool_]
    checkable: NDArray[np.bool_]
    offsets: NDArray[np.int32]
    sources: Ints
    details: list[Detail]
    detail_rows: Ints
    detail: NDArray[np.int32]
    outputs: NDArray[np.int32]
    args: Words
    results: Words
    module: Words
    phase: Words
    dtype: Words
    text_bytes: int = 0

    def __len__(self) -> int:
        return len(self.flops)

    def in_category(self, category: Category) -> NDArray[np.bool_]:
        rows: NDArray[np.bool_] = self.category == CATEGORIES.index(category)
        return rows


def fitting(batch: Batch) -> Iterator[Batch]:
    """The batch, in as many parts as it takes for each to be a segment within the limits."""
    count = len(batch.site)
    texts = [(s.op, s.category, s.dtype, s.args, s.results, s.detail or "") for s in batch.sites]
    texts_of_scopes = [(scope.module, scope.phase) for scope in batch.scopes]
    size = sum(len("".join(words).encode()) for words in (*texts, *texts_of_scopes))
    rows = max(count, len(batch.sites), len(batch.scopes))
    if rows <= LIMITS.rows and len(batch.inputs) <= LIMITS.inputs and size <= LIMITS.text_bytes:
        yield batch
    elif count > 1:
        yield from fitting(_part(batch, 0, count // 2))
        yield from fitting(_part(batch, count // 2, count))
    else:
        yield _part(batch, 0, count)


def _part(batch: Batch, start: int, end: int) -> Batch:
    sites, site = np.unique(batch.site[start:end], return_inverse=True)
    scopes, scope = np.unique(batch.scope[start:end], return_inverse=True)
    offsets = batch.offsets[start : end + 1]
    return Batch(
        [batch.sites[at] for at in sites.tolist()],
        site,
        [batch.scopes[at] for at in scopes.tolist()],
        scope,
        batch.training[start:end],
        batch.time[start:end],
        offsets - offsets[0],
        batch.inputs[offsets[0] : offsets[-1]],
    )


def encode_segment(batch: Batch, first: int) -> bytes:
    """Raises ValueError past a limit, which of the parts from `fitting` only one op can be."""
    count = len(batch.site)
    seq = np.arange(first, first + count)
    flops = np.zeros((count, 2), np.int64)
    flops[:, 0] = np.array([site.flops for site in batch.sites], np.int64)[batch.site]
    # A training step repeats its distances to recent blocks and its ids of old ones, such as
    # frozen weights. Storing whichever repeats lets zstd reduce the column to almost nothing.
    own = np.repeat(seq * BLOCKS_PER_OP, np.diff(batch.offsets))
    recent = batch.inputs > first * BLOCKS_PER_OP
    reads = np.where(recent, own - batch.inputs, -batch.inputs)
    columns = {
        "seq": _array(pa.int64(), seq),
        "time": _array(pa.timestamp("us"), batch.time),
        "flops": _array(FLOPS, flops),
        "training": _booleans(batch.training),
        "checkable": _booleans(np.array([s.checkable for s in batch.sites], np.bool_)[batch.site]),
        "reads": pa.ListArray.from_arrays(
            _array(pa.int32(), batch.offsets.astype(np.int32)), _array(pa.int64(), reads)
        ),
        "writes": _array(
            pa.int32(), np.array([s.writes for s in batch.sites], np.int32)[batch.site]
        ),
    }
    for name in ("op", "category", "dtype", "args", "results", "detail"):
        columns[name] = _text([getattr(site, name) for site in batch.sites], batch.site)
    for name in ("module", "phase"):
        columns[name] = _text([getattr(scope, name) for scope in batch.scopes], batch.scope)
    table = pa.record_batch([columns[name] for name in SCHEMA.names], SCHEMA)
    _check_counts(table)
    _check_times(batch.time)
    for text in {text for s in batch.sites for text in (s.args, s.results, s.detail) if text}:
        check_json(text)

    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=pa.Codec("zstd", 3), use_threads=False)
    with pa.ipc.new_file(sink, SCHEMA, options=options) as writer:
        writer.write_batch(table)
    data: bytes = sink.getvalue().to_pybytes()
    return data


def _array(kind: pa.DataType, values: NDArray[np.integer], valid: pa.Buffer = None) -> pa.Array:
    return pa.Array.from_buffers(kind, len(values), [valid, pa.py_buffer(values)])


def _booleans(flags: NDArray[np.bool_]) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(flags), [None, _bits(flags)])


def _bits(flags: NDArray[np.bool_]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def _text(values: Sequence[str | None], which: Ints) -> pa.Array:
    words = {word: at for at, word in enumerate(dict.fromkeys(v for v in values if v is not None))}
    index = np.array([-1 if v is None else words[v] for v in values], np.int32)[which]
    valid = _bits(index >= 0) if None in values else None
    indices = _array(pa.int32(), np.maximum(index, 0), valid)
    return pa.DictionaryArray.from_arrays(indices, pa.array(words, pa.string()), safe=False)


def _check_counts(batch: pa.RecordBatch) -> None:
    within(batch.num_rows, LIMITS.rows, "ops")
    if "reads" in (names := batch.schema.names):
        within(len(batch["reads"].values), LIMITS.inputs, "inputs")
    for name in _TEXTS.intersection(names):
        within(len(batch[name].dictionary), LIMITS.rows, "distinct texts")
    within(_text_bytes(batch), LIMITS.text_bytes, "bytes of text")


def _check_times(time: Ints) -> None:
    if (time[1:] < time[:-1]).any():
        raise ValueError("its times run backward")
    if len(time) and not 0 <= time[0] <= time[-1] < END_OF_TIME:
        raise ValueError("its times are not between the years 1970 and 9999")


def _text_bytes(batch: pa.RecordBatch) -> int:
    texts = (batch[n].dictionary.buffers()[2] for n in _TEXTS.intersection(batch.schema.names))
    return sum(text.size for text in texts if text)


def read_batch(data: bytes, count: int, columns: Sequence[str] | None = None) -> pa.RecordBatch:
    """Columns of a segment of `count` ops, in the schema's order and safe to compute on.

    Raises ValueError if it is malformed or past a limit.
    """
    within(count, LIMITS.rows, "ops")
    within(decompressed_size(data), LIMITS.segment_bytes, "bytes when decompressed")
    try:
        reader = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False))
        if not reader.schema.equals(SCHEMA, check_metadata=True) or reader.num_record_batches != 1:
            raise ValueError("its schema or its number of batches is wrong")
        if columns is not None:
            # To Arrow, no fields means all of them.
            fields = sorted({_PLACES[name] for name in columns}) or [_PLACES["training"]]
            options = pa.ipc.IpcReadOptions(use_threads=False, included_fields=fields)
            reader = pa.ipc.open_file(data, options=options)
        batch = reader.get_batch(0)
        # Arrow trusts offsets and indices, and a bad one would crash the process.
        batch.validate(full=True)
    except (pa.ArrowException, OSError) as error:
        raise ValueError(str(error)) from error
    if batch.num_rows != count:
        raise ValueError("its ops are not the ones that its seal numbers")
    _check_counts(batch)
    return batch if columns is None or columns else batch.select([])


def decode_segment(data: bytes, first: int, count: int) -> Segment:
    """Read a segment whose seal gave `first` and `count`. Raises ValueError if it is malformed."""
    batch = read_batch(data, count)
    within(first + count, (1 << 62) // BLOCKS_PER_OP, "ops in a log")
    reads, details = batch["reads"], batch["detail"]
    if reads.values.null_count or any(batch[n].null_count for n in SCHEMA.names if n != "detail"):
        raise ValueError("it holds nulls")
    seq = batch["seq"].to_numpy()
    if first < 0 or not np.array_equal(seq, np.arange(first, first + count)):
        raise ValueError("its ops are not the ones that its seal numbers")
    flops = np.frombuffer(batch["flops"].buffers()[1] or b"", np.int64, 2 * count).reshape(count, 2)
    if flops[:, 1].any() or (flops[:, 0] < 0).any():
        raise ValueError("an op's FLOPs are negative or above 2^63")
    time = batch["time"].view(pa.int64()).to_numpy()
    _check_times(time)

    offsets = reads.offsets.to_numpy() if count else np.zeros(1, np.int32)
    stored = reads.flatten().to_numpy()
    own = np.repeat(seq, np.diff(offsets))
    blocks = np.where(stored > 0, own * BLOCKS_PER_OP - stored, -stored)
    sources = np.where(stored == UNWRITTEN, -1, blocks // BLOCKS_PER_OP)
    if offsets[0] or (blocks < 0).any() or (sources >= own).any():
        raise ValueError("an op reads a block that did not exist yet")

    writes = batch["writes"].to_numpy()
    if count and not 0 <= writes.min() <= writes.max() < BLOCKS_PER_OP:
        raise ValueError("an op writes an impossible number of blocks")

    categories, category = _words(batch["category"])
    valid, indices = details.indices.buffers()
    detail_rows = np.flatnonzero(_flags(valid, count) if valid else np.ones(count, np.bool_))
    args, results, texts = _words(batch["args"]), _words(batch["results"]), _words(details).words
    for text in (*args.words, *results.words, *texts):
        check_json(text)
    try:
        parsed = [_details.decode(text) for text in texts]
    except msgspec.DecodeError as error:
        raise ValueError(f"a detail is malformed: {error}") from error
    return Segment(
        first=first,
        time=time,
        op=_words(batch["op"]),
        category=np.array([CATEGORIES.index(Category(c)) for c in categories], np.int8)[category],
        flops=flops[:, 0].copy(),
        training=_flags(batch["training"].buffers()[1], count),
        checkable=_flags(batch["checkable"].buffers()[1], count),
        offsets=offsets,
        sources=sources,
        details=parsed,
        detail_rows=detail_rows,
        detail=np.frombuffer(indices or b"", np.int32, count)[detail_rows],
        outputs=(blocks % BLOCKS_PER_OP).astype(np.int32),
        args=args,
        results=results,
        module=_words(batch["module"]),
        phase=_words(batch["phase"]),
        dtype=_words(batch["dtype"]),
        text_bytes=_text_bytes(batch),
    )


def _words(column: pa.Array) -> Words:
    if column.dictionary.null_count:
        raise ValueError("it holds nulls")
    index = np.frombuffer(column.indices.buffers()[1] or b"", np.int32, len(column))
    return Words(column.dictionary.to_pylist(), index)


def _flags(bits: pa.Buffer, count: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(bits or b"", np.uint8)
    return np.unpackbits(packed, count=count, bitorder="little").view(np.bool_)
