"""Reading one rank's execution trace into rows."""

import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from opledger.analysis.traces.dataflow import Dataflow
from opledger.analysis.traces.nodes import Nodes
from opledger.analysis.traces.operands import (
    MALFORMED,
    Side,
    Tensor,
    argument,
    decode_sides,
    flatten,
    value_of,
)
from opledger.analysis.traces.outline import Chosen, Outline, Role
from opledger.analysis.traces.reading import MOVES, PHASES, Reading, Rows
from opledger.analysis.traces.schemas import Schema, parse_schema
from opledger.analysis.traces.sightings import Seen, Sightings
from opledger.errors import UsageError
from opledger.graph import Argument, Category, Count, Form
from opledger.storage.rows import Note, Phase

_LONGEST_LIST = 4096
_NO_PHASE = PHASES.index(Phase.OTHER)
_OPAQUE = Count(Category.OPAQUE, 0)


class _Step(NamedTuple):
    """A row, for every node with the same schema, shapes and parameters."""

    site: int
    reads: list[Tensor]
    fresh: list[Tensor]
    written: list[Tensor]


def read_trace(path: Path, rows: Rows) -> Reading:
    nodes = Nodes(path)
    with tempfile.TemporaryFile() as scratch:
        outline = Outline(scratch)
        malformed = sum(map(outline.add, nodes))
        reading = Reading(path, rows, nodes.version, nodes.cut, nodes.unreadable + malformed)
        if not nodes.version and not nodes.cut:
            raise UsageError(f"{path} names no schema, so it is not a PyTorch execution trace.")
        translator = _Translator(outline, reading, nodes.time)
        for chosen in outline.chosen():
            try:
                translator.take(chosen)
            except MALFORMED:
                reading.unreadable += 1
            rows.settle()
        if outline.has_holes() and not (reading.cut or reading.unreadable):
            translator.lacks("What the observer left out, such as ops on strided nested tensors,")
    rows.settle(at_end=True)
    return reading


class _Translator:
    def __init__(self, outline: Outline, reading: Reading, time: int) -> None:
        self._outline, self._titles = outline, outline.titles()
        self._reading, self._rows, self._time = reading, reading.rows, time
        self._flow = Dataflow()
        self._sightings = Sightings(reading)

    def take(self, chosen: Chosen) -> None:
        inputs, outputs = sides = self._sides(chosen.node)
        title, values = self._titles[chosen.title], (inputs.values, outputs.values)
        if chosen.role == Role.GROUPS:
            return self._sightings.list_groups(inputs.values[0])
        if chosen.role in (Role.CALL, Role.RECORD):
            return self._call(chosen, title, sides)
        schema = parse_schema(title)
        parameters = [inputs.values[at] for at in schema.parameters]
        key = (title, inputs.outline(), outputs.outline(), msgspec.json.encode(parameters))
        steps: Any = self._rows.known.get(key)
        if steps is None:
            steps = self._rows.known[key] = list(self._plan(chosen.role, title, schema, sides))
        for site, reads, fresh, written in steps:
            if made := fresh or written:
                device = value_of(made[0], values)[5]
                if device == "meta":
                    continue  # Nothing was computed.
                self._reading.on_gpu |= device.startswith("cuda")
            if site < 0:
                self._flow.produce(fresh, values, None)
                continue
            base = self._rows.add(site, chosen.phase, self._time, self._flow.read(reads, values))
            self._flow.produce(fresh, values, base)
            self._flow.write(written, values, base + len(fresh))
        return None

    def lacks(self, subject: str, phase: int = _NO_PHASE) -> None:
        self._rows.add(self._note(subject).site, phase, self._time, [])

    def _sides(self, node: int) -> tuple[Side, Side]:
        return decode_sides(self._outline.operands(node))

    def _plan(
        self, role: int, title: str, schema: Schema, sides: tuple[Side, Side]
    ) -> Iterator[_Step]:
        inputs, outputs = sides[0].tensors(0), sides[1].tensors(1)
        if role == Role.ALLOCATION:
            yield _Step(-1, [], flatten(outputs), [])
        elif role == Role.COMPILED:
            yield self._note("What a compiled region ran in its own kernels")
        elif role == Role.KERNEL or "(" not in title:
            # Nothing says which of its tensors it writes.
            op, given = f"triton.{title}" if role == Role.KERNEL else schema.op, flatten(inputs)
            form = Form(op, {"input": argument(given)}, ())
            yield _Step(self._rows.site(form, len(given), None, _OPAQUE), given, [], given)
        elif "zipped" in schema.kinds:
            lists = [each for each in inputs + outputs if isinstance(each, list)]
            length = max(map(len, lists), default=0)
            for at in range(length):
                yield self._step(schema, sides[0].values, _column(inputs, at), _column(outputs, at))
            if length > _LONGEST_LIST:
                yield self._note(f"What {schema.op} did past item {length:,} of its lists")
        else:
            yield self._step(schema, sides[0].values, inputs, outputs)

    def _step(
        self, schema: Schema, values: list[Any], inputs: list[Any], outputs: list[Any]
    ) -> _Step:
        args: dict[str, Argument] = {}
        for at in sorted((*schema.shown, *schema.parameters)):
            value = argument(inputs[at]) if at in schema.shown else values[at]
            if value is not None and value != "<None>":
                args[schema.names[at]] = tuple(value) if isinstance(value, list) else value
        written = flatten([inputs[at] for at in schema.writes])
        results = flatten(outputs) or written
        fresh = [] if written and schema.returns_arguments else flatten(outputs)
        # A write through a view with holes leaves old data between.
        kept = [tensor for tensor in written if tensor.span != tensor.spec.elements]
        form = Form(schema.op, args, tuple(tensor.spec for tensor in results))
        reads = flatten([inputs[at] for at in schema.reads]) + kept
        return _Step(self._rows.site(form, len(fresh) + len(written)), reads, fresh, written)

    def _note(self, subject: str) -> _Step:
        site = self._rows.site(Form("opledger.note", {}, ()), 0, Note("unrecorded", subject))
        return _Step(site, [], [], [])

    def _call(self, chosen: Chosen, title: str, sides: tuple[Side, Side]) -> None:
        values, others = (sides[0].values, sides[1].values), (chosen.record, chosen.wrapper)
        record, wrapper = (self._sides(node) if node >= 0 else None for node in others)
        call: Seen | None
        if chosen.role == Role.RECORD:
            call = self._sightings.from_record(sides)
        else:
            call = self._sightings.from_op(parse_schema(title), sides, record, wrapper)
        if call is None:
            self.lacks(f"The communication of {parse_schema(title).op}", chosen.phase)
            return
        form = Form(call.op, {"input": argument(call.reads)}, tuple(t.spec for t in call.writes))
        key = (call.op, form.args["input"], form.results)
        if key not in self._rows.known:
            self._rows.known[key] = self._rows.site(form, len(call.writes), None, MOVES)
        reads = self._flow.read(call.reads, values)
        site: Any = self._rows.known[key]
        self._reading.saw(call.sighting, call.number)
        base = self._rows.add(site, chosen.phase, self._time, reads, call.sighting)
        self._flow.write(call.writes, values, base)


def _column(found: list[Any], at: int) -> list[Any]:
    return [(each[at] if each else None) if isinstance(each, list) else each for each in found]
