"""Starting and stopping all of the recorder's hooks in one process."""

import os
from types import ModuleType
from typing import ClassVar

from opledger.graph import recording
from opledger.recorder import children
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
            children.hook(self.journal, patches)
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


def _after_fork() -> None:
    if Recording.active:
        Recording.active.leave_to_parent()


os.register_at_fork(after_in_child=_after_fork)
