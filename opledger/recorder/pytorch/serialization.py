"""`torch.save` and `torch.load`, hooked on the inside, however a script imported them."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.serialization
from torch import UntypedStorage
from torch.storage import TypedStorage

from opledger.graph import TensorSpec
from opledger.recorder.files import Files
from opledger.recorder.journal import BULK, Journal
from opledger.recorder.layouts import archives
from opledger.recorder.memory import Memory
from opledger.recorder.patches import Patches
from opledger.recorder.pytorch.mode import keep_from_dynamo
from opledger.recorder.readback import Claims, can_reread
from opledger.storage.hashing import Tee, hash_file, path_of

_OURS_OR_TORCHS = ("opledger.recorder", "torch.serialization")
_PICKLERS = (
    "torch.storage",
    "torch.distributed.optim.zero_redundancy_optimizer",
    "torch._export.serde.serialize",
    "torch.export.pt2_archive._package",
)
"""Modules that save to a buffer as a way to pickle, which makes no checkpoint."""
_SHARDS = "torch.distributed.checkpoint.filesystem"
"""The module that saves and loads each tensor as a piece of a larger file."""
_PICKLE_OVERHEAD = 256
"""About the bytes that a pickled storage takes besides its data."""


class _Thread(threading.local):
    """What this thread is in the middle of."""

    saved: list[int] | None = None
    loaded: int | None = None

    def __init__(self) -> None:
        self.seen: set[int] = set()
        """The ids of the storages behind `saved`. Many tensors may be views of one."""


class Serialization:
    def __init__(self, journal: Journal, memory: Memory, files: Files) -> None:
        self._journal = journal
        self._memory = memory
        self._files = files
        self._readbacks = files.readbacks
        self._thread = _Thread()

    def hook(self, patches: Patches) -> None:
        patches.wrap(torch.serialization, "_open_zipfile_writer", self._open_to_write)
        patches.wrap(torch.serialization, "_open_file_like", self._open_file)
        patches.wrap(torch.serialization, "location_tag", self._save_storage)
        patches.wrap(torch.serialization, "_get_restore_location", self._restorer)

    @contextmanager
    def collecting(self) -> Iterator[list[int]]:
        """Gather the blocks of the storages that this thread serialises."""
        thread, outer = self._thread, (self._thread.saved, self._thread.seen)
        thread.saved, thread.seen = [], set()
        try:
            yield thread.saved
        finally:
            thread.saved, thread.seen = outer

    @contextmanager
    def loading_from(self, block: int) -> Iterator[None]:
        """Have the storages that this thread deserialises come from a block."""
        outer, self._thread.loaded = self._thread.loaded, block
        try:
            yield
        finally:
            self._thread.loaded = outer

    @property
    def is_loading(self) -> bool:
        return self._thread.loaded is not None

    def _open_file(self, open_: Callable[..., Any], target: Any, mode: str) -> Any:
        if "w" in mode:
            return self._open_to_write(open_, target, mode)
        caller = _caller()
        if self.is_loading and caller == _SHARDS:
            return open_(target, mode)
        is_inner = self.is_loading or caller in _PICKLERS
        return (self._inside if is_inner else self._loading)(open_, target, mode)

    def _open_to_write(self, open_: Callable[..., Any], target: Any, *mode: str) -> Any:
        if (caller := _caller()) not in _PICKLERS:
            return self._saving(caller == _SHARDS, open_, target, *mode)
        if self._thread.saved is None:
            return self._pickling(open_, target, *mode)
        return self._inside(open_, target, *mode)

    @contextmanager
    def _inside(self, open_: Callable[..., Any], target: Any, *mode: str) -> Iterator[Any]:
        """Tensors that are pickled within a file are not among its records."""
        with self._readbacks.gathering(None), open_(target, *mode) as opened:
            yield opened

    @contextmanager
    def _saving(
        self, in_shard: bool, open_: Callable[..., Any], target: Any, *mode: str
    ) -> Iterator[Any]:
        path = path_of(target)
        # PyTorch puts a path's name into the archive, so a path must be passed on as a path.
        by_name = isinstance(target, str | os.PathLike)
        is_piece = path is None and self._files.folder is not None
        tee = None if by_name or is_piece else Tee(target, hide_descriptor=True)
        readbacks, is_archive = self._readbacks, not (mode or in_shard) and can_reread(target)
        claims: Claims | None = readbacks.claims if in_shard else []
        start = target.tell() if is_archive and not by_name else 0
        with self.collecting() as blocks, ExitStack() as files:
            with readbacks.gathering(claims), open_(tee or target, *mode) as opened:
                readable = by_name and os.path.isfile(target)
                file = files.enter_context(open(target, "rb")) if readable else None
                yield opened
            if claims and not in_shard:
                end = [target.tell()] if is_archive and not by_name else []
                written = (file or target) if is_archive else None
                readbacks.compare("save", path, claims, written, archives, start, *end)
            self._files.saved(
                path, tee.written() if tee else hash_file(file) if file else None, blocks
            )

    @contextmanager
    def _pickling(self, open_: Callable[..., Any], buffer: Any, *mode: str) -> Iterator[Any]:
        with self.collecting() as blocks, self._inside(open_, buffer, *mode) as opened:
            yield opened
        if buffer.tell() > _PICKLE_OVERHEAD + 4 * BULK:
            self._journal.note("to-host", "pickle", list(filter(None, blocks)))

    def _save_storage(self, tag: Callable[[Any], str], storage: Any) -> str:
        if self._thread.saved is not None:
            self._thread.saved += self._memory.read([_untyped(storage)])
            if (
                self._readbacks.claims is not None
                and id(_untyped(storage)) not in self._thread.seen
            ):
                self._thread.seen.add(id(_untyped(storage)))
                self._readbacks.saving(_untyped(storage), is_stored=not _skips_data())
        return tag(storage)

    @contextmanager
    def _loading(self, open_: Callable[..., Any], target: Any, mode: str) -> Iterator[Any]:
        path = path_of(target)
        with (
            open_(target, mode) as opened,
            self.loading_from(self._files.loaded(path, hash_file(opened))),
            self._readbacks.loading(path, opened, archives),
        ):
            yield opened

    def _restorer(self, get: Callable[..., Any], map_location: Any) -> Any:
        restore, file = get(map_location), self._thread.loaded
        if file is None:
            return restore
        # The older format fills its storages after this.
        is_filled = _function() == "_load" and not _skips_data()

        def restore_and_log(storage: Any, location: str) -> Any:
            # Both are marked, as a move to another device need not be an op.
            block = self._files.unpacked(file, TensorSpec("uint8", (_untyped(storage).nbytes(),)))
            self._memory.write(_untyped(storage), block)
            restored = restore(storage, location)
            self._memory.write(_untyped(restored), block)
            # A function of the script's may give anything in place of what was read.
            read = _untyped(storage if callable(map_location) else restored)
            self._readbacks.claim(read if is_filled else None)
            return restored

        keep_from_dynamo(restore_and_log)
        return restore_and_log


def _untyped(storage: UntypedStorage | TypedStorage) -> UntypedStorage:
    return storage._untyped_storage if isinstance(storage, TypedStorage) else storage


def _skips_data() -> bool:
    return bool(torch.serialization._serialization_tls.skip_data)


def _function() -> str:
    """The function of `torch.serialization` that called a hook."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__") != "torch.serialization":
        frame = frame.f_back
    return frame.f_code.co_name


def _caller() -> str:
    """The module that called `torch.save` or `torch.load`."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(_OURS_OR_TORCHS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
