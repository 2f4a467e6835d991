"""Which block each byte of memory holds.

The answer is an attribute of the buffer's holder, so it outlives views, dies with the memory and
keeps nothing alive. It is a block or `Pieces` of blocks, and is absent if no op has touched it.
"""

import itertools
import sys
from collections.abc import Iterable
from typing import Any

from opledger.graph import TensorSpec
from opledger.recorder.arrays import Extent, extents, spec_of
from opledger.recorder.journal import BULK, Journal
from opledger.recorder.pieces import MAX_PIECES, Pieces
from opledger.storage.rows import UNWRITTEN, Note

_memories = itertools.count()


class Foreign(int):
    """A block of bulk floating-point data that came from the host, or a copy or rescaling of one.

    As a batch it is an input like any other. If it is trained or saved then it is weights, whose
    ancestry is unknown.
    """


class Memory:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self.mark = sys.intern(f"_opledger_{next(_memories)}")
        """The attribute's name. Blocks from an earlier recording in this process are void here."""
        self.awaited: set[Any] = set()
        """Sampled messages, which are digested when first read, before anything changes them."""

    def read(self, arrays: Iterable[Any]) -> list[int]:
        blocks: list[int] = []
        for extent in (extent for array in arrays for extent in extents(array)):
            found = self._read(extent)
            # C++ fills small tables of integers in place, with no op.
            blocks += found if extent.floating else filter(None, found)
            if extent.learned and Foreign in map(type, found):
                blocks.append(self._journal.unknown_weights())
        return blocks

    def one_block(self, array: Any) -> int:
        """A block that stands for all of an array."""
        blocks = self.read([array])
        return blocks[0] if len(blocks) == 1 else self._journal.join(list(filter(None, blocks)))

    def kept(self, arrays: Iterable[Any]) -> list[int]:
        """The blocks that survive within the new one if these arrays are overwritten.

        A block is a range of bytes, so one written through a view with holes holds old data too.
        """
        gapped = (extent for array in arrays for extent in extents(array) if not extent.dense)
        return [block for extent in gapped for block in self._read(extent) if block]

    def write(self, array: Any, block: int) -> None:
        for extent in extents(array):
            if extent.start == 0 and extent.end >= extent.size:
                setattr(extent.holder, self.mark, block)
                continue
            state = self._state(extent)
            if not isinstance(state, Pieces):
                setattr(extent.holder, self.mark, state := Pieces(state))
            state.write(extent.start, extent.end, block)
            if len(state.blocks) > MAX_PIECES:
                written = sorted(set(state.blocks) - {UNWRITTEN})
                merged = self._journal.join(written, Note("merged-writes"))
                setattr(extent.holder, self.mark, merged)

    def produce(self, array: Any, block: int) -> None:
        """Write a result, which if it is in new memory stands for all of that."""
        self.claim(array, block)
        self.write(array, block)

    def claim(self, array: Any, block: int) -> None:
        """Give a block to a result, unless it turns out to be a view of older memory."""
        for extent in extents(array):
            if not hasattr(extent.holder, self.mark):
                setattr(extent.holder, self.mark, block)

    def allocate(self, holder: Any) -> None:
        setattr(holder, self.mark, Pieces(UNWRITTEN))

    def taint(self, array: Any) -> None:
        """Note that an array was just made from foreign data."""
        for extent in extents(array):
            if extent.floating and len(blocks := self._read(extent)) == 1:
                self.write(extent, Foreign(blocks[0]))

    def all_foreign(self, arrays: Iterable[Any]) -> bool:
        """Whether all bulk floating-point data among these arrays is foreign."""
        return all(
            Foreign in map(type, self._read(extent))
            for array in arrays
            if spec_of(array).elements > BULK
            for extent in extents(array)
            if extent.floating
        )

    def is_new(self, array: Any) -> bool:
        return not any(hasattr(extent.holder, self.mark) for extent in extents(array))

    def _read(self, extent: Extent) -> list[int]:
        state = self._state(extent)
        return state.read(extent.start, extent.end) if isinstance(state, Pieces) else [state]

    def _state(self, extent: Extent) -> int | Pieces:
        state: int | Pieces | None = getattr(extent.holder, self.mark, None)
        if state is None:
            setattr(extent.holder, self.mark, state := self._first_seen(extent))
        return state

    def _first_seen(self, extent: Extent) -> int:
        spec = TensorSpec(extent.dtype, (extent.size // extent.itemsize,))
        bulk = spec.elements > BULK
        note = Note("from-host", spec.dtype) if bulk else None
        block = self._journal.event("opledger.from_host", note, (), spec)
        return Foreign(block) if bulk and extent.floating else block


@extents.register
def _(extent: Extent) -> tuple[Extent]:
    return (extent,)
