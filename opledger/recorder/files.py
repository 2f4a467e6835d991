"""Logging saves and loads by content, and following saved files as they are renamed."""

import builtins
import functools
import io
import os
import re
import shutil
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from opledger.graph import TensorSpec
from opledger.recorder.journal import Journal
from opledger.recorder.memory import Foreign
from opledger.recorder.patches import Patches
from opledger.recorder.readback import Readbacks
from opledger.storage.hashing import hash_file, path_of
from opledger.storage.rows import SAVE, File, Load, Rename, Save, Written, text

_RECENT = 64
"""How many nameless saves, and how many files written since, are compared."""
_SECRETS = re.compile(r"(?<=://)[^/@:]*:[^/]*@|\?.*", re.DOTALL)
"""The parts of a URL that may hold a password, a key or a signature."""


@dataclass
class Folder:
    """This device's part of a save to several files. `Save` explains the last three fields."""

    files: dict[str, File] = field(default_factory=dict)
    blocks: list[int] = field(default_factory=list)
    path: str | None = None
    key: str | None = None
    parts: int = 1
    as_of: int | None = None


class _Thread(threading.local):
    folder: Folder | None = None


class WatchedOpen:
    """Stands in for `open`. Like it, and unlike a function, it binds no `self` in a class."""

    def __init__(self, open_: Callable[..., Any], note: Callable[[Any], None]) -> None:
        functools.update_wrapper(self, open_, updated=())
        self.__module__ = "io"
        self._open = open_
        self._note = note

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self._note(file := self._open(*args, **kwargs))
        return file

    def __reduce__(self) -> str:
        return "open"


class Files:
    def __init__(self, journal: Journal, patches: Patches) -> None:
        self._journal = journal
        self._patches = patches
        self._cwd = os.getcwd()
        self._thread = _Thread()
        self._names: dict[str, str] = {}  # of this device's saves, by absolute path
        self._nameless: deque[File] = deque(maxlen=_RECENT)
        self._opened: deque[str] = deque(maxlen=_RECENT)
        self._watching = False
        self.readbacks = Readbacks(self._name)
        for owner, name in ((os, "rename"), (os, "replace"), (shutil, "move")):
            patches.wrap(owner, name, self._move)
        patches.callback(self._find_nameless)

    @property
    def folder(self) -> Folder | None:
        """The save that this thread is in the middle of, if it is one to several files."""
        return self._thread.folder

    @contextmanager
    def into(self, folder: Folder) -> Iterator[None]:
        """Make what this thread saves a part of a folder."""
        outer, self._thread.folder = self._thread.folder, folder
        try:
            yield
        finally:
            self._thread.folder = outer

    @contextmanager
    def saving(self, folder: Folder) -> Iterator[Folder]:
        """Log all that the block saves as one checkpoint. Yields the folder that gets it."""
        outer = self.folder
        if outer and outer.parts >= folder.parts:
            yield outer
            return
        with self.into(folder):
            yield folder
        if folder.files or folder.blocks or folder.parts > 1:
            self._log_folder(folder)

    def saved(self, path: str | None, file: File | None, blocks: Sequence[int]) -> None:
        """Log a save to a path or a buffer. `file` is None if the bytes could not be hashed."""
        if folder := self.folder:
            folder.blocks += blocks
            folder.files |= {path: file} if path and file else {}
            return
        self._log(path, Save(None, (file,) if file else ()), blocks)
        if path is None and file:
            self._nameless.append(file)
            self._watch_opens()

    def loaded(self, path: str | None, file: File) -> int:
        """Returns the block that stands for the file."""
        load = Load(None if path is None else self._name(path), file)
        return self._journal.event("opledger.load", load, (), TensorSpec("uint8", (file.size,)))

    def unpacked(self, file: int, spec: TensorSpec) -> int:
        """A block for one tensor of a loaded file."""
        return self._journal.event("opledger.unpack", None, [file], spec)

    def uploaded(self, folder: str, copy: str) -> None:
        """Name the saves in a folder after its copy, a path or a URL, which outlasts it."""
        self._find_nameless()
        self._renamed(self._name(folder), self._name(copy))

    def _log_folder(self, folder: Folder) -> None:
        root = folder.path
        if root is None and folder.files:
            first = min(folder.files, key=len)
            common = os.path.commonpath([os.path.dirname(os.path.abspath(p)) for p in folder.files])
            root = common if os.path.isabs(first) else os.path.relpath(common)
        # Every empty file has the same hash, which tells nothing.
        files = [
            replace(file, name=text(os.path.relpath(path, root)))
            for path, file in sorted(folder.files.items())
            if file.size
        ]
        self._log(
            root, Save(None, tuple(files), folder.key, folder.parts, folder.as_of), folder.blocks
        )

    def _log(self, path: str | None, save: Save, blocks: Sequence[int]) -> None:
        self._find_nameless()
        if self.readbacks.witness:  # First, so that the save's audit has what this finds.
            self.readbacks.witness.saved()
        if Foreign in map(type, blocks):
            blocks = [*blocks, self._journal.unknown_weights()]
        name = None if path is None else self._remember(path)
        self._journal.event(SAVE, replace(save, path=name), blocks)

    def _name(self, path: str) -> str:
        """A path as the script gave it; if relative, then to the folder that the run began in."""
        if "://" in path:
            return text(_SECRETS.sub("", path))
        return text(
            os.path.normpath(path) if os.path.isabs(path) else os.path.relpath(path, self._cwd)
        )

    def _remember(self, path: str) -> str:
        name = self._names[os.path.abspath(path)] = self._name(path)
        return name

    def _move(self, move: Callable[..., Any], src: Any, dst: Any, *args: Any, **kwargs: Any) -> Any:
        self._find_nameless()
        result = move(src, dst, *args, **kwargs)
        if kwargs.get("src_dir_fd") is None and kwargs.get("dst_dir_fd") is None:
            self._moved(os.fsdecode(src), os.fsdecode(result or dst))
        return result

    def _moved(self, old: str, new: str) -> None:
        source = os.path.abspath(old)

        def after(path: str) -> str | None:
            path = os.path.abspath(path)
            return new + path[len(source) :] if f"{path}/".startswith(f"{source}/") else None

        if folder := self.folder:
            folder.files = {after(path) or path: file for path, file in folder.files.items()}
        is_folder = os.path.isdir(new)
        for path in list(self._names) if is_folder else self._names.keys() & {source}:
            if moved := after(path):
                self._renamed(self._names.pop(path), self._remember(moved))
        if is_folder:  # It may hold the saves of other ranks too.
            self._renamed(self._name(old), self._name(new))

    def _renamed(self, old: str, new: str) -> None:
        self._journal.event("opledger.rename", Rename(old, new))

    def _watch_opens(self) -> None:
        """Only scripts that save to a buffer pay for this."""

        def note(file: Any) -> None:
            if self._nameless and getattr(file, "mode", "") in ("wb", "xb", "rb+", "xb+"):
                self._opened.extend(filter(None, [path_of(file)]))

        if not self._watching:
            self._watching = True
            watched = {open_: WatchedOpen(open_, note) for open_ in (builtins.open, io.open)}
            for owner in (builtins, io):
                self._patches.replace(owner, "open", watched[owner.open])

    def _find_nameless(self) -> None:
        """Name each save to a buffer whose bytes have since reached a file."""
        for path in list(self._opened):
            with suppress(OSError, ValueError):
                if os.path.getsize(path) in {file.size for file in self._nameless}:
                    with open(path, "rb") as opened:
                        found = hash_file(opened)
                    self._opened.remove(path)
                    self._nameless.remove(found)
                    written = Written(found.digest, self._remember(path))
                    self._journal.event("opledger.written", written)
