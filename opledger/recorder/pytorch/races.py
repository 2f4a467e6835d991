"""Memory that may change while a check reads it, through no fault of the device."""

import gc
import sys
import threading
from contextlib import suppress
from types import FrameType

import torch
from torch import UntypedStorage

from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.pytorch.unseen import unseen

_lock = threading.RLock()


def is_shared(storage: UntypedStorage) -> bool:
    """Whether another process may write it."""
    return storage.device.type == "cpu" and storage.is_shared()


def being_written() -> set[int]:
    """The ids of the storages that were given to other threads' running ops, if those write any.

    Such an op may have changed values and not yet blocks, so ask this before looking at blocks.
    """
    found: set[int] = set()
    frame: FrameType | None
    for frame in _other_frames():
        while frame is not None:
            if frame.f_code.co_qualname == "Mode.__torch_dispatch__":
                found |= _written_in(frame)
            frame = frame.f_back
    return found


def _other_frames() -> list[FrameType]:
    """Early releases of Python 3.11 can deadlock if the collector runs inside this call."""
    with _lock:
        was_on = gc.isenabled()
        gc.disable()
        try:
            frames = sys._current_frames()
        finally:
            if was_on:
                gc.enable()
    del frames[threading.get_ident()]  # It would make a cycle, and keep the callers' locals alive.
    return list(frames.values())


def _written_in(frame: FrameType) -> set[int]:
    func, *values = map(frame.f_locals.get, ("func", "args", "kwargs"))
    if isinstance(func, torch._ops.OpOverload) and not func._schema.is_mutable:
        return set()
    found = set()
    for tensor in tensors_in(values):
        with unseen(), suppress(RuntimeError):  # It has no storage.
            found.add(id(tensor.untyped_storage()))
    return found
