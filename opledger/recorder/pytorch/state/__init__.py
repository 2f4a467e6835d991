"""Checks on values at rest and on the move: snapshots of memory, and digests of messages."""

import os
import weakref
from types import CodeType
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from opledger.recorder.files import Files
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.handlers import Handlers
from opledger.recorder.pytorch.mode import RecordingMode, keep_from_dynamo
from opledger.recorder.pytorch.races import being_written, is_shared
from opledger.recorder.pytorch.scopes import OPTIMIZER_STEP
from opledger.recorder.pytorch.state.messages import Messages
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.recorder.pytorch.state.prints import Span, exact_hash, span_of, whole
from opledger.recorder.pytorch.state.replicas import Replicas
from opledger.recorder.pytorch.state.snapshots import Snapshots
from opledger.recorder.pytorch.state.stamps import Stamps
from opledger.recorder.pytorch.state.traffic import Traffic
from opledger.recorder.pytorch.state.views import Views
from opledger.recorder.readback import Claim, Contents, Readbacks
from opledger.recorder.watch import blocks_of
from opledger.storage.digests import Readback
from opledger.storage.rows import Note
from opledger.storage.settings import Settings


def hook(mode: RecordingMode, files: Files, settings: Settings, patches: Patches) -> None:
    """After the mode's own hooks, so that the last look comes before it stops."""
    journal, memory, pid = mode.target.journal, mode.target.memory, os.getpid()
    outbox = Outbox(journal, settings.secret)
    stamps, traffic = Stamps(memory, outbox), Traffic(outbox)

    def tick() -> None:
        messages.let_go()
        traffic.poll()
        outbox.flush()

    messages = Messages(mode, stamps, outbox, tick)
    replicas = Replicas(journal, stamps, outbox, messages.in_backward)
    snapshots = Snapshots(mode, stamps, replicas, outbox, settings.snapshot_every, tick)

    def close() -> None:
        files.readbacks.witness = None
        if os.getpid() != pid:  # A forked child, such as a DataLoader's worker.
            return
        try:
            messages.close()
            snapshots.close()
            traffic.read()
        except RuntimeError:  # The device has failed, which the script has been told.
            outbox.put(Note("unchecked", "The last state of a device"))
        outbox.close()

    assert isinstance(mode.handlers, Handlers)
    mode.handlers.collectives.observer = messages
    mode.handlers[torch.ops._c10d_functional.wait_tensor.default] = messages.wait_tensor
    files.readbacks.witness = _Witness(memory.mark, snapshots, outbox)
    messages.hook(patches)
    snapshots.hook(patches)
    traffic.hook(patches)
    patches.callback(close)
    _run_eagerly(OPTIMIZER_STEP, patches)  # It calls the hooks of a step.
    for hooks in (Snapshots, Views, Messages, Readbacks, Contents):
        keep_from_dynamo(hooks)


def _run_eagerly(code: CodeType, patches: Patches) -> None:
    """Have `torch.compile` leave a function alone, and go on compiling those that it calls."""
    frames = require(torch._C._dynamo, "eval_frame")
    strategy, action = frames._FrameExecStrategy, frames._FrameAction
    frames.set_code_exec_strategy(code, strategy(action.SKIP, action.DEFAULT))
    patches.callback(frames.set_code_exec_strategy, code, strategy(action.DEFAULT, action.DEFAULT))


class _Witness:
    """Reads the tensors and storages of saves and loads."""

    def __init__(self, mark: str, snapshots: Snapshots, outbox: Outbox) -> None:
        self._mark = mark
        self._snapshots = snapshots
        self._outbox = outbox
        self.saved = snapshots.saved

    def claim(self, array: Any) -> Claim | None:
        span = _span(array)
        if span is None or is_shared(span.storage):
            return None
        storage, blocks = weakref.ref(span.storage), blocks_of(span.storage, self._mark)

        def is_steady() -> bool:
            if (alive := storage()) is None:
                return True
            return id(alive) not in being_written() and blocks_of(alive, self._mark) == blocks

        return Claim(span.end - span.start, exact_hash(span), is_steady)

    def saving(self, array: Any) -> None:
        if span := _span(array):
            self._snapshots.saving(span.storage)

    def log(self, detail: Readback) -> None:
        self._outbox.put(detail)
        self._outbox.flush()


def _span(array: Tensor | UntypedStorage) -> Span | None:
    if isinstance(array, Tensor):
        return span_of(array)
    return whole(array) if array.device.type in ("cpu", "cuda", "xpu") else None
