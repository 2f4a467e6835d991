"""Finding buffers whose values changed while their blocks did not: no op wrote them."""

import threading
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import UntypedStorage
from torch.nn import Parameter

from opledger.recorder.memory import Memory
from opledger.recorder.pytorch.races import being_written
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.recorder.pytorch.state.prints import (
    Prints,
    is_capturing,
    is_pinned,
    local,
    on_host,
    whole,
)
from opledger.recorder.watch import Watch, blocks_of, watch_mark
from opledger.storage.digests import Changed
from opledger.storage.rows import text

_NAMED = 3


class Look(NamedTuple):
    """The buffers that were read. Some were `compared` with an earlier look."""

    storages: list[UntypedStorage]
    prints: Prints
    compared: int
    skipped: int


class Stamps:
    def __init__(self, memory: Memory, outbox: Outbox) -> None:
        self._mark = memory.mark
        self._watch = watch_mark(memory)
        self.called = f"{memory.mark}_called"
        """A storage's attribute: the block of a call that may still be writing it."""
        self._outbox = outbox
        self._changed: dict[Watch, None] = {}
        self._trainers: weakref.WeakSet[threading.Thread] = weakref.WeakSet()

    def watch_of(self, storage: UntypedStorage) -> Watch | None:
        return getattr(storage, self._watch, None)

    def watch(self, tensor: Any, name: str = "") -> UntypedStorage | None:
        """Count a tensor's buffer among parameters and state. None if it cannot be read."""
        try:
            plain = tensor if type(tensor) is Parameter else local(tensor)
            storage: UntypedStorage = plain.untyped_storage()  # type: ignore[union-attr]
            watch = getattr(storage, self._watch)
        except (AttributeError, RuntimeError):  # It is new here, or has no storage of its own.
            if (plain := local(tensor)) is None:
                return None
            storage = plain.untyped_storage()
            watch = self.watch_of(storage) or Watch(on_host(storage))
            setattr(storage, self._watch, watch)
        watch.name = name or watch.name
        return storage

    def trains_here(self) -> None:
        self._trainers.add(threading.current_thread())

    @property
    def is_quiet(self) -> bool:
        """Whether no other thread trains. Its op could have changed values and not yet blocks."""
        here = threading.current_thread()
        trainers = list(self._trainers) or [threading.main_thread()]
        return all(each is here or not each.is_alive() for each in trainers) and not is_capturing()

    def is_in_flight(self, storage: UntypedStorage, replaced: Iterable[int]) -> bool:
        """`replaced` are blocks that it may have held until a further call was logged."""
        return getattr(storage, self.called, -1) in (*blocks_of(storage, self._mark), *replaced)

    def look(self, storages: Iterable[UntypedStorage | None]) -> Look:
        """Compare watched buffers with their last fingerprints, and give them new ones."""
        given = list(storages)
        distinct = {id(storage): storage for storage in given if storage is not None}
        kept, watches, versions, may_be_pinned = [], [], [], torch.cuda.is_initialized()
        for storage in distinct.values() if self.is_quiet else ():
            blocks, watch = blocks_of(storage, self._mark), getattr(storage, self._watch)
            if not any(blocks) or getattr(storage, self.called, -1) in blocks:
                continue
            # Other processes write shared memory, and a device may still be filling pinned memory.
            if watch.is_on_host and (storage.is_shared() or (may_be_pinned and is_pinned(storage))):
                continue
            kept.append(storage)
            watches.append(watch)
            versions.append((storage.data_ptr(), storage.nbytes(), blocks))

        if all(watch.is_on_host for watch in watches):
            prints = Prints.at(version[:2] for version in versions)
        else:
            prints = Prints([whole(storage) for storage in kept])
        earlier = []
        for at, (watch, version) in enumerate(zip(watches, versions, strict=True)):
            if watch.version == version:
                earlier.append((watch, watch.prints, watch.at, at))
            watch.version, watch.prints, watch.at = version, prints, at

        def raced() -> set[int]:
            """Another thread, such as one that keeps an average, may have written some by now."""
            busy = being_written()
            return {
                at
                for at, storage in enumerate(kept)
                if id(storage) in busy or blocks_of(storage, self._mark) != versions[at][2]
            }

        def compare(excused: Callable[[], set[int]]) -> None:
            values = prints.values
            differ = {
                now: w for w, before, then, now in earlier if before.values[then] != values[now]
            }
            for at in sorted(differ.keys() - excused()) if differ else ():
                differ[at].changed, self._changed[differ[at]] = True, None

        needed = [prints, *{before for _, before, _, _ in earlier}]
        if all(each.ready for each in needed):
            compare(raced)
        else:
            self._outbox.later(needed, partial(compare, raced().copy))
        return Look(kept, prints, len(earlier), given.count(None) + len(distinct) - len(kept))

    def report(self) -> None:
        """Log the changes found so far, which the script has had its chance to declare."""
        if self._changed or self._outbox.is_waiting:
            self._outbox.later((), self._news)

    def _news(self) -> Changed | None:
        found, self._changed = self._changed, {}
        names = [watch.name or "a parameter" for watch in found if watch.changed]
        for watch in found:
            watch.changed = False
        return Changed(tuple(map(text, names[:_NAMED])), len(names)) if names else None
