"""Checkpoints that are folders: `torch.distributed.checkpoint`, and the trainers' own."""

import inspect
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import torch.distributed as dist

from opledger.recorder.files import Files, Folder
from opledger.recorder.layouts import archives
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.collectives import group_of
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.serialization import Serialization
from opledger.recorder.readback import Claims
from opledger.storage.hashing import Tee, hash_file

FOLDER_SAVES = (
    # The module, the class and its method, and whether every rank calls it each time.
    ("transformers.modeling_utils", "PreTrainedModel", "save_pretrained", False),
    ("transformers.trainer", "Trainer", "_save", False),
    ("transformers.trainer", "Trainer", "_save_checkpoint", True),
    ("peft.peft_model", "PeftModel", "save_pretrained", False),
    ("accelerate.accelerator", "Accelerator", "save_model", False),
    ("accelerate.accelerator", "Accelerator", "save_state", False),
    ("diffusers.models.modeling_utils", "ModelMixin", "save_pretrained", False),
)
"""Methods whose saves, however many files they make, are one checkpoint."""

_DCP = "torch.distributed.checkpoint"


def hook(mode: Mode, files: Files, serialization: Serialization, patches: Patches) -> None:
    folders = _Folders(mode, files, serialization)

    def hook_method(owner: str, method: str, shared: bool, module: ModuleType) -> None:
        # Were the method gone, its files would still be recorded, each as a checkpoint of its own.
        if hasattr(getattr(module, owner, None), method):
            patches.wrap_around(
                getattr(module, owner), method, lambda *_, **__: folders.saving(shared)
            )

    def hook_sharded(package: ModuleType) -> None:
        filesystem, threads = package.filesystem, package._async_thread_executor
        patches.wrap(package.state_dict_saver, "_save_state_dict", folders.save_sharded)
        patches.wrap(filesystem, "_write_files_from_queue", folders.write_shards)
        patches.wrap_around(
            require(filesystem, "FileSystemReader"), "read_data", folders.read_shards
        )
        executor = require(threads, "_ThreadBasedAsyncCheckpointExecutor")
        patches.wrap(executor, "execute_save", folders.save_later)
        executor = require(package._async_process_executor, "_ProcessBasedAsyncCheckpointExecutor")
        patches.wrap(executor, "execute_save", folders.save_elsewhere)

    for name, owner, method, shared in FOLDER_SAVES:
        patches.on_import(name, partial(hook_method, owner, method, shared))
    patches.on_import(_DCP, hook_sharded)


class _Thread(threading.local):
    as_of: int | None = None


class _Folders:
    def __init__(self, mode: Mode, files: Files, serialization: Serialization) -> None:
        self._journal = mode.target.journal
        self._files = files
        self._serialization = serialization
        self._thread = _Thread()
        self._saves: Counter[str] = Counter()
        self._by_planner: dict[int, Folder] = {}

    def saving(self, shared: bool) -> Any:
        return self._files.saving(self._new_folder(shared))

    def _new_folder(self, shared: bool, process_group: Any = None) -> Folder:
        folder = Folder(as_of=self._thread.as_of)
        if shared and dist.is_initialized():
            group = group_of(process_group or dist.group.WORLD)
            if group.is_inside(self._journal):
                self._saves[group.stream] += 1
                folder.key = f"{group.stream}/{self._saves[group.stream]}"
                folder.parts = len(group.ranks)
        return folder

    def save_sharded(self, save: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Log this rank's part when it is written: once all are, any rank may move the folder."""
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        writer = given["storage_writer"]
        new = self._new_folder(not given.get("no_dist"), given.get("process_group"))

        def write_data(original: Callable[..., Any], plan: Any, planner: Any) -> Any:
            path = getattr(writer, "checkpoint_id", None)
            new.path = os.fsdecode(path) if isinstance(path, str | os.PathLike) else None
            with self._files.saving(new) as self._by_planner[id(planner)]:
                try:
                    (written := original(plan, planner)).wait()
                finally:
                    del self._by_planner[id(planner)]
            if not new.blocks and plan.items and self._files.folder is None:
                self._journal.note("unrecorded", f"What {type(writer).__name__} saves")
            return written

        with Patches() as patches:
            patches.wrap(writer, "write_data", write_data)
            return save(*args, **kwargs)

    def write_shards(self, write: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs on each of a writer's threads."""
        given = inspect.signature(write).bind(*args, **kwargs).arguments
        create, folder = given["create_stream"], self._by_planner.get(id(given["planner"]))
        if folder is None:
            return write(*args, **kwargs)

        @contextmanager
        def create_and_hash(path: Any, mode: str) -> Iterator[Tee]:
            readbacks, name = self._files.readbacks, os.fsdecode(path)
            claims: Claims = []
            with create(path, mode) as stream, readbacks.gathering(claims):
                yield (tee := Tee(stream, hide_descriptor=False))
            folder.files[name] = tee.written()
            readbacks.compare("save", name, claims, name, archives)

        with self._files.into(folder):
            return write(**given | {"create_stream": create_and_hash})

    @contextmanager
    def read_shards(self, reader: Any, *args: Any, **kwargs: Any) -> Iterator[None]:
        @contextmanager
        def open_and_hash(create: Callable[..., Any], path: Any, mode: str) -> Iterator[Any]:
            with ExitStack() as stack:
                stream = stack.enter_context(create(path, mode))
                file = self._files.loaded(os.fsdecode(path), hash_file(stream))
                stack.enter_context(self._serialization.loading_from(file))
                stack.enter_context(
                    self._files.readbacks.loading(os.fsdecode(path), stream, archives)
                )
                yield stream

        with Patches() as patches:
            patches.wrap(reader.fs, "create_stream", open_and_hash)
            yield

    def save_later(
        self, submit: Callable[..., Any], executor: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Tell the executor's one thread when the state was staged. Training goes on meanwhile."""
        executor._executor.submit(setattr, self._thread, "as_of", time.time_ns() // 1000)
        return submit(executor, *args, **kwargs)

    def save_elsewhere(self, submit: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self._journal.note("unrecorded", "A checkpoint that another process saves")
        return submit(*args, **kwargs)
