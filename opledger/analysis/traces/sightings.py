"""The collectives of an execution trace.

An op of `c10d` has the tensors and no group. NCCL adds a record with the group inside it, a
functional collective around it names the group, and a plain call on gloo has neither.
"""

from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from opledger.analysis.traces.operands import Side, Tensor, flatten
from opledger.analysis.traces.reading import MESSAGES, Group, Natural, Reading, Sighting, kind_named
from opledger.analysis.traces.schemas import Schema
from opledger.storage.collectives import COLLECTIVES, ROOTED

UNNAMED = "?"
"""Begins the name of a group that the trace does not name."""

Sides = tuple[Side, Side]

_OPS = COLLECTIVES | {"c10d.recv_any_source_": COLLECTIVES["c10d.recv_"]}


class _Listed(Struct):
    """A group that existed when the observer started. One of all ranks lists none."""

    pg_name: str
    group_size: Natural
    ranks: list[Natural] = []
    backend_id: int | None = None


class _Record(Struct, array_like=True):
    """`rank` is the root or the partner if the call has one, and else the rank's own place."""

    number: Natural
    group: int | str
    rank: int
    name: str
    input_splits: list[Natural]
    output_splits: list[Natural]
    start: int = -1
    stride: int = -1
    size: Natural = 0


class Seen(NamedTuple):
    op: str
    sighting: Sighting
    number: int | None
    reads: list[Tensor]
    writes: list[Tensor]


class Sightings:
    def __init__(self, reading: Reading) -> None:
        self._groups = reading.groups
        self._backends: dict[int, str] = {}
        self._unnamed = UNNAMED

    def list_groups(self, text: str) -> None:
        listed = msgspec.json.decode(text, type=list[_Listed])
        for each in listed:
            group = self._groups.setdefault(each.pg_name, Group())
            group.ranks, group.size = each.ranks or range(each.group_size), each.group_size
            if each.backend_id is not None:
                self._backends[each.backend_id] = each.pg_name
        if listed and all(len(each.ranks) in (0, listed[0].group_size) for each in listed):
            # Whichever group a call is in, it has all ranks.
            self._unnamed = listed[0].pg_name if len(listed) == 1 else "all"
            self._groups.setdefault(self._unnamed, Group(range(listed[0].group_size)))

    def from_op(
        self, schema: Schema, sides: Sides, inner: Sides | None, wrapper: Sides | None
    ) -> Seen | None:
        if (entry := _OPS.get(schema.op)) is None:
            return None
        named = dict(zip(schema.names, sides[0].values, strict=True))
        tensors = dict(zip(schema.names, sides[0].tensors(0), strict=True))
        reads, writes = (flatten(tensors.get(name or "")) for name in (entry.reads, entry.writes))
        if entry.writes is None:
            writes = flatten(sides[1].tensors(1))
        record = _record(inner) if inner else None
        # A functional collective's last string is its group, after the name of a reduction.
        words = [v for v in (wrapper or sides)[0].values if isinstance(v, str) and v[:1] != "<"]
        is_named = words and (wrapper or "group_name" in named)
        name = self._group(record) if record else words[-1] if is_named else self._unnamed
        peer = next((named[key] for key in ("root_rank", "src", "dst") if key in named), None)
        sighting = Sighting(name, entry.kind, peer=peer, tag=named.get("tag", 0))
        splits = named.get("input_split_sizes"), named.get("output_split_sizes")
        return self._seen(schema.op, sighting, record, reads, writes, splits)

    def from_record(self, sides: Sides) -> Seen:
        """For a call that went to the backend without an op."""
        record = _record(sides)
        kind, reads = kind_named(record.name), flatten(sides[0].tensors(0))
        peer = record.rank if kind in (*ROOTED, *MESSAGES) else None
        sighting = Sighting(self._group(record), kind, peer=peer)
        splits = record.input_splits, record.output_splits
        writes = flatten(sides[1].tensors(1))
        return self._seen(f"c10d.{kind}", sighting, record, reads, writes, splits)

    def _group(self, record: _Record) -> str:
        if isinstance(record.group, int):
            name = self._backends.setdefault(record.group, f"{UNNAMED}{len(self._backends)}")
        else:
            name = record.group
        group = self._groups.setdefault(name, Group())
        if kind_named(record.name) not in (*ROOTED, *MESSAGES) and record.rank >= 0:
            group.places.add(record.rank)
        stride = 1 if record.size == 1 else record.stride
        if group.ranks is None and record.start >= 0 and record.size and stride > 0:
            group.ranks = range(record.start, record.start + record.size * stride, stride)
        group.size = max(group.size, record.size)
        return name

    def _seen(
        self,
        op: str,
        call: Sighting,
        record: _Record | None,
        reads: list[Tensor],
        writes: list[Tensor],
        splits: tuple[Any, Any],
    ) -> Seen:
        if call.kind != "barrier":
            call = call.sized([t.spec for t in reads], [t.spec for t in writes])
        if call.kind == "all_to_all":
            sends, receives = _bytes(reads, splits[0]), _bytes(writes, splits[1])
            call = call._replace(elements=0, sends=sends, receives=receives)
            if isinstance(sends, tuple):
                group = self._groups.setdefault(call.group, Group())
                group.size = max(group.size, len(sends))
        msgspec.convert([call.peer or 0, abs(call.tag)], list[Natural])
        return Seen(op, call, record.number if record else None, reads, writes)


def _record(sides: Sides) -> _Record:
    values = sides[0].values
    fields = values[[type(value) is str and value[:1] != "<" for value in values].index(True) - 3 :]
    if len(fields) == 7:  # Schema 1.0.2 has the size alone.
        fields[6:6] = -1, -1
    # Later versions pair the number with whether it is a message's, and a name with a description.
    fields[:2] = (each[0] if isinstance(each, list) else each for each in fields[:2])
    return msgspec.convert(fields[:9], _Record)


def _bytes(tensors: list[Tensor], rows: list[int] | None) -> tuple[int, ...] | int:
    """`rows` is None if there is a tensor for each member, and empty for even shares."""
    if rows is None:
        sizes = [tensor.spec.bytes for tensor in tensors]
    elif rows:
        sizes = [sum(t.spec.bytes for t in tensors) * count // (sum(rows) or 1) for count in rows]
    else:
        return msgspec.convert([tensors[0].spec.bytes], list[Natural])[0]
    return tuple(msgspec.convert(sizes, list[Natural]))
