"""Starting and stopping all of the recorder's hooks in one process."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, ClassVar

from opledger.graph import recording
from opledger.recorder.executed import ExecutorRecorder
from opledger.recorder.files import Files
from opledger.recorder.journal import Journal
from opledger.recorder.kernels import Kernels, loaders
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches
from opledger.storage.ring import Ring, RingWriter


class Recording:
    """Records from now until `close`. PyTorch is hooked when it is imported, if it is not yet."""

    active: ClassVar["Recording | None"] = None

    def __init__(self, ring: Ring, rank: int, devices: int) -> None:
        self._writer = RingWriter(ring)
        self._patches = patches = Patches()
        self.settings = ring.settings
        self.journal = Journal(self._writer, rank, devices)
        self.memory = Memory(self.journal)
        self.files = Files(self.journal, patches)
        self.kernels = Kernels(self.journal)
        patches.replace(recording, "active", ExecutorRecorder(self.journal, self.memory))
        try:
            patches.wrap(os, "fork", self._fork)
            patches.on_import("multiprocessing.process", self._note_children)
            if self.settings:
                loaders.hook(self.kernels, patches)
            patches.on_import("torch", self._hook_pytorch)
        except BaseException:
            patches.close()
            raise
        Recording.active = self

    def leave_to_parent(self) -> None:
        """A forked child shares the ring, and two writers would corrupt it."""
        self._writer.mute()
        self.close()

    def close(self) -> None:
        Recording.active = None
        self._patches.close()

    def _hook_pytorch(self, torch: ModuleType) -> None:
        from opledger.recorder.pytorch import hook

        hook(self.journal, self.memory, self.files, self.kernels, self._patches, self.settings)

    def _fork(self, fork: Callable[[], int]) -> int:
        if not sys._getframe(2).f_globals["__name__"].startswith("multiprocessing."):
            self.journal.note("child-process")
        return fork()

    def _note_children(self, module: ModuleType) -> None:
        def start(original: Callable[[Any], None], process: Any) -> None:
            # What a DataLoader's worker hands over is reported as data from the host.
            if getattr(process._target, "__module__", "") != "torch.utils.data._utils.worker":
                self.journal.note("child-process")
            original(process)

        self._patches.wrap(module.BaseProcess, "start", start)


def _after_fork() -> None:
    if Recording.active:
        Recording.active.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
