"""Rows that are worked out once and logged many times: a compiled region, or a CUDA graph."""

import time
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from opledger.recorder.arrays import Extent, extents
from opledger.recorder.journal import Journal
from opledger.recorder.memory import Memory
from opledger.recorder.pieces import Pieces
from opledger.storage.ring import FIRST_ID, OP_HEADER, RELATIVE
from opledger.storage.rows import BLOCKS_PER_OP, Scope, Site


class Tape:
    """Stands in for the ring. Rows are numbered from 0, and input `i` is the block `~i`."""

    def __init__(self) -> None:
        self._sites: list[Site | Scope] = []
        self._order: Sequence[int] = ()
        self._rows: list[Sequence[int]] = []

    def define(self, entry: Site | Scope) -> int:
        self._sites.append(entry)
        return FIRST_ID + len(self._sites) - 1

    def append(self, record: bytes, ops: int = 1) -> int:
        assert ops == 1
        self._rows.append(np.frombuffer(record, np.int64).tolist())
        return len(self._rows) - 1

    def finish(self, order: Sequence[int]) -> None:
        """Say in what order `play` will be given the inputs. Each must be there."""
        if sorted(order) != self.inputs:
            raise ValueError("an input of the tape is gone")
        self._order = order

    @property
    def inputs(self) -> list[int]:
        """The inputs that some row reads."""
        return sorted({~block for row in self._rows for block in row[OP_HEADER:] if block < 0})

    def has(self, category: str) -> bool:
        return any(isinstance(site, Site) and site.category == category for site in self._sites)

    def play(self, journal: Journal, inputs: Sequence[int], scope: int | None = None) -> int:
        """Log the rows, in their own scopes or this one, given a block for each input.

        Returns what to add to a block of the tape to get the real one.
        """
        if not self._rows:
            return 0
        words, slots, which = journal.layouts.get((self, scope)) or self._lay_out(journal, scope)
        record = words.copy()
        record[slots] = np.array(inputs, np.int64)[which]
        record[2] = time.time_ns() // 1000  # The reader carries this on to the rows that follow.
        return journal.append(record.tobytes(), len(self._rows)) * BLOCKS_PER_OP

    def _lay_out(self, journal: Journal, scope: int | None) -> list[NDArray[np.int64]]:
        """The rows as the ring takes them, and which input goes into which of their words."""
        words: list[int] = []
        slots, which = [], []
        places = {number: at for at, number in enumerate(self._order)}
        for seq, row in enumerate(self._rows):
            site = self._sites[~row[0] - FIRST_ID]
            assert isinstance(site, Site)
            word = journal.sites.get(site) or journal.define_site(site, site)
            words += word, row[1] if scope is None else scope, 0
            for block in row[OP_HEADER:]:
                if block < 0:
                    slots.append(len(words))
                    which.append(places[~block])
                words.append(RELATIVE + seq * BLOCKS_PER_OP - block if block > 0 else 0)
        layout = [np.array(column, np.int64) for column in (words, slots, which)]
        journal.layouts[self, scope] = layout
        return layout


class Buffer:
    """Memory that CUDA graphs go on using, by its address, after its tensor has been freed.

    Graphs that met the same memory share one of these, which then takes the place of its holder.
    """

    _known: ClassVar[weakref.WeakValueDictionary[int, "Buffer"]] = weakref.WeakValueDictionary()

    def __init__(self, holder: Any) -> None:
        self._holder = weakref.ref(holder)

    @classmethod
    def of(cls, holder: Any) -> "Buffer":
        buffer = cls._known.get(id(holder))
        if buffer is None or buffer.holder is not holder:
            buffer = cls._known[id(holder)] = cls(holder)
        return buffer

    @property
    def holder(self) -> Any:
        holder = self._holder()
        return self if holder is None else holder

    @property
    def is_freed(self) -> bool:
        return self._holder() is None


class TapeMemory(Memory):
    """Memory as a tape sees it: whatever it has not written itself is one of its inputs."""

    def __init__(self, journal: Journal) -> None:
        super().__init__(journal)
        self._inputs: list[tuple[Buffer, Extent]] = []

    def input(self, number: int, live: Memory | None = None) -> Extent | None:
        """The buffer that an input came from, if it is still there or `live` has written it."""
        buffer, extent = self._inputs[number]
        if buffer.is_freed and not (live and hasattr(buffer, live.mark)):
            return None
        return extent._replace(holder=buffer.holder)

    def written(self, array: Any) -> Iterator[tuple[Extent, int]]:
        """The parts of an array's buffer that the tape wrote, with their blocks."""
        for extent in extents(array):
            state = getattr(extent.holder, self.mark, 0)
            pieces = state if isinstance(state, Pieces) else Pieces(state)
            ends = [*pieces.starts[1:], extent.size]
            for start, end, block in zip(pieces.starts, ends, pieces.blocks, strict=True):
                if block > 0 and start < end:
                    yield extent._replace(start=start, end=end, dense=True), block

    def _first_seen(self, extent: Extent) -> int:
        whole = extent._replace(holder=None, start=0, end=extent.size, dense=True)
        self._inputs.append((Buffer.of(extent.holder), whole))
        return -len(self._inputs)
