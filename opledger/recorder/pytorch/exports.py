"""Checkpoints that hold a program with its weights: TorchScript's and `torch.export`'s."""

import io
import os
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from opledger.recorder.arrays import spec_of
from opledger.recorder.files import Files, Folder
from opledger.recorder.patches import Patches, require
from opledger.recorder.pytorch.mode import Mode
from opledger.recorder.pytorch.tensors import tensors_in
from opledger.recorder.watch import excuse
from opledger.storage.hashing import hash_bytes, hash_file, hash_path, path_of
from opledger.storage.rows import File


def hook(mode: Mode, files: Files, patches: Patches) -> None:
    journal, memory = mode.target.journal, mode.target.memory

    def saved(path: str | None, file: File | None, program: Any) -> None:
        # Freezing leaves a module no attributes, and may fold its weights where no op is seen.
        unknown = [] if _held(program) else [journal.unknown_weights()]
        files.saved(path, file, memory.read(_weights(program)) + unknown)

    def save_module(save: Callable[..., Any], module: Any, f: Any, **kwargs: Any) -> None:
        save(module, f, **kwargs)
        saved(str(f), hash_path(str(f)), module)

    def pack_module(pack: Callable[..., bytes], module: Any, *args: Any, **kwargs: Any) -> bytes:
        data = pack(module, *args, **kwargs)
        saved(None, hash_bytes(data), module)
        return data

    def save_program(save: Callable[..., Any], ep: Any, f: Any, **kwargs: Any) -> None:
        with files.into(Folder()):  # It pickles its example inputs, which are no checkpoint.
            save(ep, f, **kwargs)
        saved(path_of(f), _written(f), ep)

    def load_program(load: Callable[..., Any], f: Any, *args: Any, **kwargs: Any) -> Any:
        opened = None if _is_path(f) else hash_file(f)
        program = load(f, *args, **kwargs)
        source = files.loaded(path_of(f), opened or hash_path(f))
        for tensor in (weights := _weights(program)):
            memory.produce(tensor, files.unpacked(source, spec_of(tensor)))
        excuse(memory, weights)
        return program

    for name in ("ScriptModule", "RecursiveScriptModule"):
        patches.wrap(require(torch.jit._script, name), "save", save_module)
        patches.wrap(require(torch.jit._script, name), "save_to_buffer", pack_module)
    patches.wrap(torch.export, "save", save_program)
    for package in (torch.jit, torch.export):
        patches.wrap(package, "load", load_program)


def _is_path(target: object) -> bool:
    return isinstance(target, str | os.PathLike)


def _written(target: Any) -> File | None:
    """What a path, a buffer or an open file holds after a save, if that can be read."""
    if _is_path(target):
        return hash_path(target)
    if isinstance(target, io.BytesIO):
        return hash_bytes(target.getvalue())
    if (path := path_of(target)) is None or not os.path.isfile(path):
        return None
    target.flush()
    return hash_path(path) if zipfile.is_zipfile(path) else None  # Not so through `gzip.open`.


def _weights(program: Any) -> list[Tensor]:
    return [*_held(program), *tensors_in(list(_inlined(program)))]


def _held(program: Any) -> list[Tensor]:
    """Parameters, buffers, and tensors that are plain attributes."""
    if isinstance(program, torch.export.ExportedProgram):
        values = [*program.parameters(), *program.buffers(), *program.constants.values()]
    else:
        listed = require(torch._C, "_jit_debug_module_iterators")(program._c)
        values = [value for _, value in listed["named_attributes_r"]]
    return list(tensors_in(values))


def _inlined(program: Any) -> Iterator[Any]:
    """The tensors that tracing or freezing has made constants of TorchScript's code."""
    if isinstance(program, torch.jit.ScriptModule):
        for name in program._c._method_names():
            graph = program._c._get_method(name).inlined_graph
            for node in graph.findAllNodes("prim::Constant"):
                if "Tensor" in node.output().type().annotation_str:
                    yield node.output().toIValue()
