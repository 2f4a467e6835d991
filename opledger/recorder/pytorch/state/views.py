"""Parameters that the script can write with no op, because it has a NumPy or DLPack view of them.

These are looked at when the view is made, around every step while it lives, and when it dies.
"""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, UntypedStorage

from opledger.recorder.patches import Patches
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.state.prints import local
from opledger.recorder.pytorch.state.stamps import Stamps


class Views:
    def __init__(self, mode: Mode, stamps: Stamps) -> None:
        self._mode = mode
        self._stamps = stamps
        self._count = f"{mode.target.memory.mark}_views"
        self._is_open = True
        self.exposed: dict[int, weakref.ref[UntypedStorage]] = {}
        """Watched buffers that have a view, or had one since they were last looked at."""

    def hook(self, patches: Patches) -> None:
        for name in ("numpy", "__dlpack__"):
            patches.wrap(Tensor, name, self._export)
        patches.callback(setattr, self, "_is_open", False)

    def meet(self, storage: UntypedStorage) -> None:
        """A watched buffer's views may be older than the watch."""
        if getattr(storage, self._count, 0):
            self.exposed[id(storage)] = weakref.ref(storage)

    def storages(self) -> list[UntypedStorage]:
        """Those to look at now."""
        found = {key: each() for key, each in self.exposed.copy().items()}
        for key, storage in found.items():
            if not getattr(storage, self._count, 0):
                self.exposed.pop(key, None)
        return [storage for storage in found.values() if storage is not None]

    def _export(self, method: Callable[..., Any], tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
        view = method(tensor, *args, **kwargs)
        if (plain := local(tensor)) is None or not plain.numel():
            return view
        storage = plain.untyped_storage()
        setattr(storage, self._count, getattr(storage, self._count, 0) + 1)
        # Nothing tells when the taker of a DLPack capsule is done with it.
        if hasattr(view, "__array_interface__"):
            weakref.finalize(view, self._release, weakref.ref(storage)).atexit = False
        if self._stamps.watch_of(storage):
            is_first = id(storage) not in self.exposed
            self.meet(storage)
            if is_first and self._mode.is_on:
                self._stamps.look([storage])
        return view

    def _release(self, reference: weakref.ref[UntypedStorage]) -> None:
        if (storage := reference()) is None or not self._is_open:
            return
        setattr(storage, self._count, count := getattr(storage, self._count) - 1)
        # With the mode off this is inside an op, which may have written the buffer.
        is_last = not count and self._stamps.watch_of(storage) and self._mode.is_on
        if is_last and self._stamps.look([storage]).storages:
            self.exposed.pop(id(storage), None)
