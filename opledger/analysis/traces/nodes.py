"""The nodes of an execution trace, a megabyte at a time."""

import contextlib
import re
from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Raw, Struct

from opledger.analysis.traces.files import chunks
from opledger.errors import UsageError

ID_BITS = 40
MAX_NODE = 32 << 20
"""Bytes. The observer cuts lists at 4,097 items, which keeps a node under 4 MiB."""

Id = Annotated[int, Meta(ge=0, lt=1 << ID_BITS)]
_NOTHING, _NONE = Raw(b"[]"), Raw(b"{}")
_NODES = re.compile(rb'"nodes"\s*:\s*\[')
_NAME = re.compile(rb'(?s)("name": ")(.*?)(", "(?:ctrl_deps|id)": \d)')
_NOT_FINITE = re.compile(rb"(?<=[\[,\s])-?(inf|nan|Infinity|NaN)(?=\s*[,\]])")


class Attribute(Struct, gc=False):
    name: str
    value: Any = None


class Node(Struct, gc=False):
    """Schema 1.0.1 has the fields from `parent` on. Later ones nest them."""

    id: Id
    name: str
    inputs: Raw = _NONE
    outputs: Raw = _NONE
    ctrl_deps: Id | None = None
    attrs: tuple[Attribute, ...] = ()
    parent: Id = 0
    rf_id: int = 0
    tid: int = 0
    fw_tid: int = 0
    seq_id: int = -1
    op_schema: str = ""
    input_shapes: Raw = _NOTHING
    input_types: Raw = _NOTHING
    output_shapes: Raw = _NOTHING
    output_types: Raw = _NOTHING

    def operands(self) -> bytes:
        """Its inputs and outputs as a JSON array, in the later schemas' shape."""
        if self.ctrl_deps is not None:
            return b"[%b,%b]" % (self.inputs, self.outputs)
        inputs = self.inputs, self.input_shapes, self.input_types
        outputs = self.outputs, self.output_shapes, self.output_types
        side = b'{"values":%b,"shapes":%b,"types":%b}'
        return b"[%b,%b]" % (side % inputs, side % outputs)


class _Document(Struct):
    nodes: list[Node]
    schema: str = ""
    time: str = ""


_nodes, _document = msgspec.json.Decoder(list[Node]), msgspec.json.Decoder(_Document)
_MALFORMED = (msgspec.DecodeError, UnicodeDecodeError, RecursionError)


class Nodes:
    """Iterate once. The other attributes are then known."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.version = ""
        self.time = 0
        self.cut = True
        self.unreadable = 0

    def __iter__(self) -> Iterator[list[Node]]:
        text, head, between = b"", b"", None
        for chunk in chunks(self._path):
            text += chunk
            if not head and (start := _NODES.search(text)):
                head, text = text[text.find(b"{") : start.end()], text[start.end() :]
                self._describe(head + b"]}")
            if head and not between and (key := re.match(rb'\s*\{\s*("\w+")', text)):
                # Every node begins with the same key. An attribute's name is followed by its type.
                start_of_node = rb'\{\s*%b\s*:(?!\s*"\w*",\s*"type")' % key[1]
                between = re.compile(rb"(?<=\})\s*,\s*(?=%b)" % start_of_node)
            if between and (last := _last(between, text)):
                yield self._decode(text[: last.start()], between)
                text = text[last.end() :]
            if len(text) > MAX_NODE:
                raise UsageError(f"{self._path} has a node of more than {MAX_NODE >> 20} MiB.")
        if whole := self._describe(head + text):
            self.cut = False
            yield whole.nodes
        elif head:
            # The last node that reached the disk may be whole.
            ends = [text.rstrip(b", \r\n\0"), text.rpartition(b"]")[0]]
            yield self._one(ends[0]) or self._one(ends[1])

    def _describe(self, text: bytes) -> _Document | None:
        try:
            document = _document.decode(text)
        except _MALFORMED:
            return None
        self.version = document.schema
        if self.version and not self.version.startswith("1."):
            raise UsageError(f"{self._path} has schema {self.version}, and opledger reads 1.x.")
        with contextlib.suppress(ValueError):
            # The host's local time, with no zone.
            began = datetime.fromisoformat(document.time).replace(tzinfo=UTC)
            self.time = max(int(began.timestamp()), 0) * 1_000_000
        return document

    def _decode(self, text: bytes, between: re.Pattern[bytes]) -> list[Node]:
        try:
            return _nodes.decode(b"[%b]" % text)
        except _MALFORMED:
            each = [self._one(piece) for piece in between.split(text)]
            self.unreadable += each.count([])
            return [node for nodes in each for node in nodes]

    @staticmethod
    def _one(text: bytes) -> list[Node]:
        """Mends what is not JSON: a label, which the observer does not escape, or a bare `inf`."""

        def escape(name: re.Match[bytes]) -> bytes:
            return name[1] + msgspec.json.encode(name[2].decode(errors="replace"))[1:-1] + name[3]

        try:
            return _nodes.decode(b"[%b]" % _NOT_FINITE.sub(b"null", _NAME.sub(escape, text, 1)))
        except _MALFORMED:
            return []


def _last(pattern: re.Pattern[bytes], text: bytes) -> re.Match[bytes] | None:
    for reach in (1 << 13, len(text)):
        if matches := list(pattern.finditer(text, max(len(text) - reach, 0))):
            return matches[-1]
    return None
