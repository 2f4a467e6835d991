"""What is known of the values in a buffer that holds parameters or optimizer state."""

from collections.abc import Hashable, Iterable
from typing import Any

from opledger.recorder.arrays import extents
from opledger.recorder.memory import Memory
from opledger.recorder.pieces import Pieces


class Watch:
    """An attribute of the buffer's holder, so it dies with the memory and keeps nothing alive."""

    __slots__ = ("at", "changed", "is_on_host", "name", "prints", "replica", "version")

    def __init__(self, is_on_host: bool) -> None:
        self.is_on_host = is_on_host
        self.name = ""
        self.version: Hashable = None
        """The buffer's blocks and address when it had the fingerprint `prints.values[at]`."""
        self.prints: Any = None
        self.at = 0
        self.changed = False
        """Whether it has changed with no op, and that is yet to be logged."""
        self.replica: Any = None


def watch_mark(memory: Memory) -> str:
    return f"{memory.mark}_watch"


def blocks_of(holder: Any, mark: str) -> tuple[int, ...]:
    """All that a buffer holds, without counting as a read."""
    state = getattr(holder, mark, 0)
    return tuple(state.blocks) if isinstance(state, Pieces) else (state,)


def excuse(memory: Memory, arrays: Iterable[Any]) -> None:
    """The script has declared what changed these arrays."""
    for extent in (extent for array in arrays for extent in extents(array)):
        if watch := getattr(extent.holder, watch_mark(memory), None):
            watch.changed = False
