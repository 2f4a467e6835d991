"""Reading one rank's Flight Recorder dump into rows."""

import codecs
import re
from collections import Counter
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from opledger.analysis.traces.files import chunks
from opledger.analysis.traces.operands import dtype_named
from opledger.analysis.traces.plain import RefusedError, load_plain
from opledger.analysis.traces.reading import (
    MESSAGES,
    MOVES,
    Group,
    Natural,
    Reading,
    Rows,
    Sighting,
    kind_named,
)
from opledger.errors import UsageError
from opledger.graph import Form, TensorSpec
from opledger.storage.rows import text

MAX_DUMP = 256 << 20

_MUTUAL = ("all_reduce", "all_gather", "reduce_scatter", "barrier")
_BATCH_ENDS = ("coalesced", "ALLGATHER_coalesced", "REDUCE_SCATTER_coalesced")
_NO_CALL = (*_BATCH_ENDS, "split", "new_window")
_TITLE = re.compile(r"(\w+):(\w+)(?: (\d{1,9})(?:->|<-)(\d{1,9}))?", re.ASCII)

_Word = Annotated[str, Meta(max_length=256)]
_Shapes = list[Annotated[list[Natural], Meta(max_length=64)]]


class _Entry(Struct):
    profiling_name: _Word
    process_group: tuple[_Word, _Word]
    collective_seq_id: Natural
    time_created_ns: Natural
    record_id: Natural
    pg_id: int = -1
    p2p_seq_id: Natural = 0
    is_p2p: bool = False
    input_sizes: _Shapes = []
    output_sizes: _Shapes = []
    input_dtypes: list[_Word] = []
    output_dtypes: list[_Word] = []
    state: _Word = ""
    retired: bool = False
    timeout_ms: Natural = 0
    time_discovered_completed_ns: Natural | None = None

    @property
    def batch(self) -> tuple[str, bool, int]:
        """Calls that were made as one share a number."""
        number = self.p2p_seq_id if self.is_p2p else self.collective_seq_id
        return self.process_group[0], self.is_p2p, number


class _Config(Struct):
    ranks: str


class _Status(Struct):
    last_completed_collective: int


class _Dump(Struct):
    version: _Word
    entries: list[Any] = []
    pg_config: dict[str, _Config] = {}
    pg_status: dict[int, _Status] = {}


@dataclass
class Tally:
    """A rank's calls in a group, or its messages one way between two places in it."""

    first: int
    last: int
    kind: str
    began: int
    """When the first was made, in microseconds."""
    unfinished: int = 0
    """The first such call, whose kind is then `kind`, and which is entry `age` of the dump."""
    age: int = 0
    mutual: int = 0


@dataclass
class Dump(Reading):
    tallies: dict[tuple[str, tuple[int, int] | None], Tally] = field(default_factory=dict)
    counters: dict[str, int] = field(default_factory=dict)
    """By group, the number of the last call that has finished."""
    defaults: set[str] = field(default_factory=set)
    """The name of the group of all ranks, if it was used."""
    is_whole: bool = False
    """Whether it holds every call since the job began."""
    latest: int = 0
    """When its last call was made."""
    succeeded: dict[str, int] = field(default_factory=dict)
    """By group, the last mutual call that finished and cannot have timed out."""
    ended: dict[str, tuple[int, int]] = field(default_factory=dict)
    """By group, a time by which a late mutual call had finished, and that call's number."""


def read_dump(path: Path, rows: Rows) -> Dump:
    dump = Dump(path, rows)
    try:
        if (loaded := _load(path)) is None:
            dump.cut = True
        else:
            _take(dump, *loaded)
    except UsageError:
        raise
    except ValueError as error:
        message = f"{path} is not a Flight Recorder dump that opledger can read: {error}."
        raise UsageError(message) from error
    rows.settle(at_end=True)
    return dump


def _load(path: Path) -> tuple[_Dump, list[_Entry]] | None:
    """None if it is cut off. Part of a dump would make its rank look like the one that lags."""
    data = bytearray()
    for chunk in chunks(path):
        data += chunk
        if len(data) > MAX_DUMP:
            raise UsageError(f"{path} is larger than {MAX_DUMP >> 20} MiB, the limit for a dump.")
    try:
        if data.startswith(b"\x80"):
            plain = load_plain(bytes(data))
        else:
            plain = msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8))
    except RefusedError as error:
        raise UsageError(
            f"{path} is a pickle that asks for {error}. A dump holds only plain data, so it was "
            "refused, and nothing in it has run."
        ) from error
    except (ValueError, RecursionError):
        return None
    found = msgspec.convert(plain, _Dump, strict=False, str_keys=True)
    # A pickle can name one large part many times, which PyTorch does only with strings.
    room = len(data) - sum(map(len, (config.ranks for config in found.pg_config.values()))) // 100
    entries = []
    for each in found.entries:
        entries.append(entry := msgspec.convert(each, _Entry))
        lists: tuple[list[Any], ...]
        lists = entry.input_sizes, entry.output_sizes, entry.input_dtypes, entry.output_dtypes
        if (room := room - 8 - sum(len(each) for each in lists)) < 0:
            break
    if room < 0:
        raise ValueError("it repeats its own parts")
    return found, entries


def _take(dump: Dump, found: _Dump, entries: list[_Entry]) -> None:
    dump.version = text(found.version)
    dump.is_whole = bool(entries) and all(e.record_id == at for at, e in enumerate(entries))
    for name, config in found.pg_config.items():
        ranks = _ranks(config.ranks)
        if name or ranks:  # Gloo has one entry with no name.
            dump.groups[name] = Group(ranks or None)
    counters = _counters(found, entries)
    sizes, ends = Counter(entry.batch for entry in entries), {}
    titles = [_TITLE.match(entry.profiling_name) for entry in entries]
    for entry, title in zip(entries, titles, strict=True):
        if title is None:
            raise ValueError(f"it has a call named {entry.profiling_name!r}")
        if title[2] in _BATCH_ENDS:
            ends[entry.batch] = entry
        if title[1] == "gloo":  # It counts otherwise than it numbers.
            counters.clear()
    dump.counters = counters

    time, previous = 0, dict[str, tuple[int, int]]()
    for age, (entry, title) in enumerate(zip(entries, titles, strict=True)):
        assert title
        if title[2] in _NO_CALL:
            continue
        group, _, number = entry.batch
        # Only a batch's last entry learns that it has finished, and may then be left out.
        last = ends.get(entry.batch, entry)
        is_done = last.state == "completed" or (title[1] == "gloo" and last.retired)
        in_batch = sizes[entry.batch] > 1
        is_done |= in_batch and last is entry and number <= counters.get(group, 0)
        call, form = _describe(entry, title, is_done)
        key = (form.op, *form.args.values(), form.results)
        site: Any = dump.rows.known.get(key)
        if site is None:
            site = dump.rows.known[key] = dump.rows.site(form, 0, None, MOVES)
        dump.latest = time = max(time, entry.time_created_ns // 1000)
        dump.rows.add(site, 0, time, [], call)
        dump.rows.settle()
        dump.on_gpu |= title[1] != "gloo"
        dump.defaults |= {group} if entry.process_group[1] == "default_pg" else set()

        seen, ends_of = dump.saw(call, number), None
        if call.kind in MESSAGES:
            if call.peer is None:
                continue
            seen.places.add(own := int(title[3]))
            ends_of = (own, call.peer) if call.kind == "send" else (call.peer, own)
            number = 1 + (known.last if (known := dump.tallies.get((group, ends_of))) else 0)
        # The start of a batch may have been overwritten.
        first = number + (in_batch and not age and not dump.is_whole and not ends_of)
        tally = dump.tallies.setdefault((group, ends_of), Tally(first, number, call.kind, time))
        tally.last = number
        if not tally.unfinished:
            tally.kind, tally.unfinished, tally.age = call.kind, number * (not is_done), age
        if not is_done and not tally.mutual and call.kind in _MUTUAL:
            tally.mutual = number
        if is_done and call.kind in _MUTUAL:
            by, in_time = _end_of(last)
            if title[1] == "gloo":
                # It marks a call that timed out as finished, so only going on shows success.
                dump.ended |= {group: previous[group]} if group in previous else {}
                previous |= {group: (by, number)} if by else {}
            elif in_time:
                dump.succeeded[group] = number
                dump.ended |= {group: (by, number)} if by else {}


def _end_of(entry: _Entry) -> tuple[int, bool]:
    """When a finished call had ended at the latest, or 0, and whether that was within its time."""
    deadline = entry.timeout_ms and entry.time_created_ns // 1000 + entry.timeout_ms * 1000
    seen = (entry.time_discovered_completed_ns or 0) // 1000
    return seen or deadline, not deadline or seen < deadline


@lru_cache(1 << 16)
def _ranks(listed: str) -> tuple[int, ...]:
    """Every member spells out its group, and one copy serves them all."""
    return tuple(msgspec.json.decode(listed, type=list[Natural]))


def _counters(found: _Dump, entries: list[_Entry]) -> dict[str, int]:
    """Counters go by a number that is local to the rank, in the order of the groups' names."""
    names = {entry.pg_id: entry.process_group[0] for entry in entries}
    if len(found.pg_config) == len(found.pg_status) and all(map(str.isdecimal, found.pg_config)):
        inferred = dict(zip(sorted(found.pg_status), sorted(found.pg_config, key=int), strict=True))
        names = inferred if names.items() <= inferred.items() else names
    statuses = found.pg_status.items()
    return {names[at]: max(s.last_completed_collective, 0) for at, s in statuses if at in names}


def _describe(entry: _Entry, title: re.Match[str], is_done: bool) -> tuple[Sighting, Form]:
    inputs, outputs = (
        tuple(TensorSpec(text(dtype_named(d)), tuple(s)) for d, s in zip(*side, strict=False))
        for side in (
            (entry.input_dtypes, entry.input_sizes),
            (entry.output_dtypes, entry.output_sizes),
        )
    )
    kind = kind_named(title[2])
    if kind == "scatter" and title[1] != "gloo":  # NCCL passes its two sides the other way round.
        inputs, outputs = outputs, inputs
    call = Sighting(entry.process_group[0], kind, peer=int(title[4]) if title[4] else None)
    # A dump has no splits, and the totals of an all-to-all differ from rank to rank.
    if kind not in ("barrier", "all_to_all"):
        call = call.sized(inputs, outputs)
    form = Form(f"{title[1]}.{title[2]}", {"input": inputs, "finished": is_done}, outputs)
    return call, form
