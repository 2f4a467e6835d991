"""Writing rows to the ring."""

import json
import time
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import msgspec

from opledger.graph import Category, Count, Form, TensorSpec, count
from opledger.storage.ring import GENERATION, MAX_INPUTS, OP_HEADER, PACK
from opledger.storage.rows import BLOCKS_PER_OP, Detail, Load, Note, Phase, Scope, Site, text

BULK = 64
"""A tensor with more elements than this is a gap when it passes through the host."""


class Writer(Protocol):
    """The ring, or a tape."""

    def define(self, entry: Site | Scope) -> int: ...
    def append(self, record: bytes, ops: int = 1) -> int: ...


class Journal:
    """A device's log as its workload writes it.

    Writing an op returns the id just below its first output block. Callers keep sites in `sites`,
    and records made of sites in `layouts`, under keys of their choice. Both are emptied from time
    to time, so that memory stays flat.
    """

    def __init__(self, writer: Writer, rank: int, devices: int) -> None:
        self.rank = rank
        self.devices = devices
        self.append = writer.append
        self.sites: dict[Hashable, int] = {}
        self.layouts: dict[Hashable, Any] = {}
        self._writer = writer
        self._generation = 0
        self._scopes: dict[Scope, int] = {}
        self._unknown_weights = 0
        self.outside = self.scope("", Phase.OTHER)

    @property
    def ops(self) -> int:
        """How many have been written."""
        return self.append(b"", 0)

    def onto(self, writer: Writer) -> "Journal":
        """A journal for the same device and with the same scopes, that writes elsewhere."""
        journal = Journal(writer, self.rank, self.devices)
        journal.outside = self.outside
        return journal

    def scope(self, module: str, phase: Phase) -> int:
        """The word that puts an op in a module and a phase. Add 1 for an op of training."""
        scope = Scope(text(module), phase)
        if scope not in self._scopes:
            self._scopes[scope] = 2 * self._writer.define(scope)
        return self._scopes[scope]

    def define(
        self,
        key: Hashable,
        form: Form,
        writes: int,
        detail: Detail | None = None,
        counted: Count | None = None,
        checkable: bool = False,
    ) -> int:
        """The word that starts an op of this form."""
        return self.define_site(key, site_of(form, writes, detail, counted, checkable))

    def define_site(self, key: Hashable, site: Site) -> int:
        number = self._writer.define(site)
        if number - self._generation >= GENERATION // 2:
            self._generation = number
            self.sites.clear()
            self.layouts.clear()
        self.sites[key] = ~number
        return ~number

    def write(self, site: int, scope: int, inputs: Sequence[int]) -> int:
        while len(inputs) > MAX_INPUTS:
            parts = range(0, len(inputs), MAX_INPUTS)
            inputs = [self.join(inputs[at : at + MAX_INPUTS]) for at in parts]
        record = PACK[OP_HEADER + len(inputs)](site, scope, time.time_ns() // 1000, *inputs)
        return self.append(record) * BLOCKS_PER_OP

    def event(
        self,
        op: str,
        detail: Detail | None = None,
        inputs: Sequence[int] = (),
        result: TensorSpec | None = None,
    ) -> int:
        """Write one of the recorder's own rows. Returns its output block, if it has a result."""
        key = (op, detail, result)
        results = (result,) if result else ()
        site = self.sites.get(key) or self.define(key, Form(op, {}, results), len(results), detail)
        return self.write(site, self.outside, inputs) + 1

    def note(self, code: str, subject: str = "", inputs: Sequence[int] = ()) -> None:
        """Report a gap."""
        self.event("opledger.note", Note(code, text(subject)), inputs)

    def join(self, blocks: Sequence[int], detail: Note | None = None) -> int:
        """One block that depends on all of these."""
        return self.event("opledger.join", detail, blocks, TensorSpec("uint8", (0,)))

    def unknown_weights(self) -> int:
        """A block that gives whatever depends on it unknown ancestry."""
        if not self._unknown_weights:
            load = Load(None, None)
            self._unknown_weights = self.event("opledger.load", load, (), TensorSpec("uint8", (0,)))
        return self._unknown_weights


def site_of(
    form: Form,
    writes: int,
    detail: Detail | None = None,
    counted: Count | None = None,
    checkable: bool = False,
) -> Site:
    counted = counted or count(form)
    if not 0 <= counted.flops < 1 << 63:
        counted = Count(Category.OPAQUE, 0)
    return Site(
        op=text(form.op),
        category=counted.category,
        flops=int(counted.flops),
        dtype=form.dtype,
        args=_json(form.args),
        results=_json(form.results),
        writes=min(writes, BLOCKS_PER_OP - 1),
        detail=None if detail is None else _json(msgspec.to_builtins(detail)),
        checkable=checkable,
    )


def _json(value: Any) -> str:
    return json.dumps(value, default=str, separators=(",", ":"))
