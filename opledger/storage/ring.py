"""The ring in shared memory through which a workload hands its ops to the notary.

The ring is a sequence of 64-bit words. Only the first word of a record is negative, so the reader
finds all records with one comparison:

    op           ~site, 2 * scope + training, microseconds, input block...
    definition   DEFINE, id, ASCII JSON of a Site or a Scope...
    padding      PAD, 0...   up to the end of the ring, so that no record wraps

A record is visible from the moment `append` returns, whatever then becomes of the workload.
"""

import itertools
import json
import mmap
import os
import struct
import time
from collections.abc import Callable
from threading import RLock

import msgspec

from opledger.storage.rows import SAVE, Scope, Site
from opledger.storage.settings import Settings

DEFINE, PAD = -1, -2
FIRST_ID = 2
OP_HEADER = 3

RELATIVE = 1 << 62
"""An input of `RELATIVE + n` is the block `n` below the op's own, for ops not yet numbered."""

CAPACITY = 1 << 21
"""Words in a ring: 16 MiB, or about 400,000 ops."""

MAX_INPUTS = 1 << 14
"""Inputs of one op. The recorder joins longer lists in rows of their own."""

GENERATION = 1 << 14
"""A writer may use a site until this many more ids have been defined; then it defines it again."""

PATIENCE = 120.0
"""Seconds for which a writer waits at a full ring in which nothing moves."""
_NAP = 0.001

# The control words, each on its own cache line.
_HEAD, _TAIL, _FINISHED, _ABANDONED, _SAVE, _SETTINGS, _CONTROL_WORDS = 0, 8, 16, 24, 32, 40, 1024
_TIMED_OUT = _ABANDONED + 1


def create_ring(capacity: int = CAPACITY) -> int:
    """Make a ring and return its descriptor. It has no name, so nothing outlives its users."""
    descriptor = os.memfd_create("opledger-ring")
    os.ftruncate(descriptor, 8 * (_CONTROL_WORDS + capacity))
    return descriptor


class Ring:
    """One process's view of a ring."""

    def __init__(self, descriptor: int) -> None:
        memory = memoryview(mmap.mmap(descriptor, 0)).cast("l")
        self.control = memory[:_CONTROL_WORDS]
        self.words = memory[_CONTROL_WORDS:]
        self.capacity = len(self.words)

    @property
    def head(self) -> int:
        """Words written so far."""
        return self.control[_HEAD] // 8

    @property
    def tail(self) -> int:
        """Words that are sealed, and whose room is free again."""
        return self.control[_TAIL]

    @property
    def holds_save(self) -> bool:
        """Whether a save waits to be sealed."""
        return self.control[_SAVE] > self.tail

    def release(self, tail: int) -> None:
        self.control[_TAIL] = tail

    @property
    def settings(self) -> Settings | None:
        """With none, the recorder makes no checks."""
        data = self.control[_SETTINGS + 1 :].cast("B")[: self.control[_SETTINGS]]
        return msgspec.msgpack.decode(data, type=Settings) if data else None

    def configure(self, settings: Settings) -> None:
        """Before the recorder starts."""
        data = msgspec.msgpack.encode(settings)
        self.control[_SETTINGS + 1 :].cast("B")[: len(data)] = data
        self.control[_SETTINGS] = len(data)

    @property
    def finished(self) -> bool:
        """Whether the script ran to its end without an error."""
        return bool(self.control[_FINISHED])

    def finish(self) -> None:
        self.control[_FINISHED] = 1

    @property
    def abandoned(self) -> bool:
        return bool(self.control[_ABANDONED])

    def abandon(self) -> None:
        """Say that nobody will read again, so that the workload goes on without waiting."""
        self.control[_ABANDONED] = 1

    @property
    def timed_out(self) -> bool:
        """Whether the writer gave the reader up."""
        return bool(self.control[_TIMED_OUT])

    def time_out(self) -> None:
        self.control[_TIMED_OUT] = 1
        self.abandon()


class _Packers(dict[int, Callable[..., bytes]]):
    def __missing__(self, words: int) -> Callable[..., bytes]:
        # A C long has 64 bits here too, and converts much faster than `q`.
        pack = struct.Struct(f"@{words}l").pack
        if words < 256:
            self[words] = pack
        return pack


PACK = _Packers()
"""`PACK[n]` makes a record of `n` words."""
assert len(PACK[1](0)) == 8


class RingWriter:
    """Appends records, from any thread or signal handler, and waits while the ring is full."""

    def __init__(self, ring: Ring) -> None:
        self._ring = ring
        self._control = ring.control
        self._bytes = ring.words.cast("B")
        self._lock = RLock()
        self._ids = itertools.count(FIRST_ID)
        self._muted = False
        self._seq = 0
        self._waited = 0.0
        # These three are in bytes.
        self._lap = 0  # written before the current pass over the ring
        self._offset = 0
        self._limit = 0  # how far this pass may go without looking at the reader

    def define(self, entry: Site | Scope) -> int:
        """Give a site or a scope the id by which ops refer to it."""
        number = next(self._ids)
        text = json.dumps(msgspec.to_builtins(entry), separators=(",", ":")).encode()
        self.append(PACK[2](DEFINE, number) + text + b" " * (-len(text) % 8), 0)
        if isinstance(entry, Site) and entry.op == SAVE:
            self._control[_SAVE] = self._ring.head + 1  # Its row comes next.
        return number

    def append(self, record: bytes, ops: int = 1) -> int:
        """Append records that hold so many ops, and return the number of the first."""
        size = len(record)
        with self._lock:
            while (end := self._offset + size) > self._limit:
                if not self._make_room(size):
                    return self._seq
            # Nothing below calls or loops, so Python runs no signal handler in the middle of it.
            self._bytes[self._offset : end] = record
            self._offset = end
            self._control[_HEAD] = self._lap + end
            seq = self._seq
            self._seq = seq + ops
            return seq

    def mute(self) -> None:
        """Discard all further records. For a forked child, which must not touch the ring."""
        self._lock = RLock()  # Its holder may be a thread that the child does not have.
        self._muted = True
        self._limit = 0

    def _make_room(self, size: int) -> bool:
        """Take one step towards room for a record. False if the reader is gone for good."""
        ring, capacity = self._ring, len(self._bytes)
        if self._muted or ring.abandoned:
            return False
        if size > capacity:
            raise ValueError(f"a record of {size} bytes does not fit a ring of {capacity}")
        lap, offset = self._lap, self._offset
        limit = min(capacity, 8 * ring.tail + capacity - lap)
        wraps = offset + size > capacity and limit == capacity
        padding = (
            PACK[1](PAD).ljust(capacity - offset, b"\0")[: capacity - offset] if wraps else b""
        )
        if self._lap != lap or self._offset != offset:
            return True  # A signal handler has written meanwhile.
        if wraps:
            self._bytes[offset:] = padding
            self._control[_HEAD] = self._lap = lap + capacity
            self._offset = self._limit = 0
        else:
            # By naps and not by the clock, which also runs while the whole job is suspended.
            self._waited = self._waited + _NAP if limit == self._limit else 0.0
            self._limit = limit
            if offset + size > limit:
                time.sleep(_NAP)
                if self._waited > PATIENCE:
                    ring.time_out()
        return True
