"""Saves and loads in the safetensors format, whose library reads and writes memory directly."""

import functools
import io
import math
import os
import sys
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

from opledger.recorder.arrays import spec_of
from opledger.recorder.files import Files
from opledger.recorder.layouts import Safetensors, safetensors
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.mode import Mode, keep_from_dynamo
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.readback import Claims
from opledger.storage.hashing import hash_bytes, hash_path


class _Thread(threading.local):
    """What passes between two of the library's functions that it calls one after the other."""

    flattened: tuple[int, ...] = ()
    claims: Claims | None = None
    file: int = 0
    data: bytes = b""


def hook(mode: Mode, files: Files, patches: Patches) -> None:
    memory, readbacks, thread = mode.target.memory, files.readbacks, _Thread()

    def claimed(tensors: Any, claim: Callable[[Any], None] = readbacks.claim) -> Claims:
        claims: Claims = []
        with readbacks.gathering(claims):
            for tensor in tensors:
                claim(tensor)
        return claims

    def unpack(file: int, read: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        result = mode.without(read, *args, **kwargs)
        for tensor in tensors_in(result):
            memory.produce(tensor, files.unpacked(file, spec_of(tensor)))
        return result

    def flatten(original: Callable[..., Any], tensors: Any, *args: Any) -> Any:
        result = original(tensors, *args)
        thread.flattened = tuple(memory.read(tensors_in(tensors)))
        thread.claims = claimed(tensors_in(tensors), readbacks.saving)
        return result

    def to_file(
        original: Callable[..., Any], flat: Any, path: Any, *args: Any, **kwargs: Any
    ) -> Any:
        result = original(flat, path, *args, **kwargs)
        claims, thread.claims = thread.claims or [], None
        readbacks.compare("save", os.fsdecode(path), claims, path, safetensors)
        files.saved(os.fsdecode(path), hash_path(path), thread.flattened)
        return result

    def to_bytes(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        data = original(*args, **kwargs)
        claims, thread.claims = thread.claims or [], None
        readbacks.compare("save", None, claims, io.BytesIO(data), safetensors)
        files.saved(None, hash_bytes(data), thread.flattened)
        return data

    def from_bytes(original: Callable[..., Any], data: bytes) -> Any:
        thread.file, thread.data = files.loaded(None, hash_bytes(data)), data
        return original(data)

    def to_tensors(*call: Any) -> Any:
        data, thread.data, result = thread.data, b"", unpack(thread.file, *call)
        claims = claimed(tensors_in(result))
        readbacks.compare("load", None, claims, io.BytesIO(data), safetensors)
        return result

    def hook_torch(module: ModuleType) -> None:
        patches.wrap(
            module, "_flatten" if hasattr(module, "_flatten") else "_flatten_as_ptr", flatten
        )
        patches.wrap(module, "serialize_file", to_file)
        patches.wrap(module, "serialize", to_bytes)
        patches.wrap(module, "deserialize", from_bytes)
        patches.wrap(module, "_view2torch", to_tensors)

    def hook_open(module: ModuleType) -> None:
        original = require(module, "safe_open")

        class SafeOpen(_Reader):
            def __init__(self, filename: Any, *args: Any, **kwargs: Any) -> None:
                path, lock = os.path.abspath(filename), threading.Lock()
                # Opening a file to read its header is no load.
                load = functools.cache(lambda: files.loaded(os.fsdecode(filename), hash_path(path)))

                inner, stored = original(filename, *args, **kwargs), Safetensors(path)

                def read(name: str | None, size: int | None, *call: Any, **options: Any) -> Any:
                    with lock:
                        file = load()
                    result = unpack(file, *call, **options)
                    whole = (t if size in (None, t.numel()) else None for t in tensors_in(result))
                    readbacks.compare(
                        "load", os.fsdecode(filename), claimed(whole), path, stored.layout(name)
                    )
                    return result

                keep_from_dynamo(read)
                super().__init__(inner, read)

        keep_from_dynamo(SafeOpen)
        keep_from_dynamo(_Reader)
        _rebind(original, SafeOpen)
        patches.callback(_rebind, SafeOpen, original)

    patches.on_import("safetensors", hook_open)
    patches.on_import("safetensors.torch", hook_torch)


def _rebind(old: object, new: object) -> None:
    """Replace an object in each module that has imported it, under whatever name."""
    for user in list(sys.modules.values()):
        if type(user) is ModuleType:
            names = vars(user)
            names.update({name: new for name, value in list(names.items()) if value is old})


class _Reader:
    """An open file, or a slice of its tensor of that name.

    `read` takes the name of what is read and, if that may be a part, the elements of the whole.
    """

    def __init__(self, inner: Any, read: Callable[..., Any], name: str | None = None) -> None:
        self._inner = inner
        self._read = read
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        method = getattr(self._inner, attribute)
        if attribute == "get_slice":
            return lambda name: _Reader(method(name), self._read, name)
        if attribute == "get_tensor":
            return lambda name: self._read(name, None, method, name)
        is_read = attribute.startswith("get_tensor")
        return functools.partial(self._read, None, None, method) if is_read else method

    def __getitem__(self, index: Any) -> Any:
        size = math.prod(self._inner.get_shape())
        return self._read(self._name, size, self._inner.__getitem__, index)

    def __enter__(self) -> "_Reader":
        self._inner.__enter__()
        return self

    def __exit__(self, *error: object) -> Any:
        return self._inner.__exit__(*error)
