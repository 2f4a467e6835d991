"""Checkpoints that hold a program with its weights: TorchScript's and `torch.export`'s."""

import os
from collections.abc import Callable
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
        # A frozen module keeps its weights as constants, which cannot be followed.
        files.saved(path, file, memory.read(_weights(program)) or [journal.unknown_weights()])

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
        saved(path_of(f), hash_path(f) if _is_path(f) else None, ep)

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


def _weights(program: Any) -> list[Tensor]:
    constants = program.constants if isinstance(program, torch.export.ExportedProgram) else {}
    return list(tensors_in([*program.parameters(), *program.buffers(), *constants.values()]))
