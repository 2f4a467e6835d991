"""Telling the recorder what it cannot see: ops on NumPy or CuPy arrays, and files in any format.

Outside a recorded run these only check their arguments, so a script also runs without opledger.
"""

import operator
import os
from collections.abc import Iterable, Mapping
from typing import Any

from opledger.errors import UsageError
from opledger.graph import Argument, Category, Count, Form, count
from opledger.recorder.arrays import spec_of
from opledger.recorder.declared import log_declared
from opledger.recorder.files import Folder
from opledger.recorder.recording import Recording
from opledger.recorder.watch import excuse
from opledger.storage.hashing import hash_path, hash_tree
from opledger.storage.rows import AUDIT, Phase

_OPERANDS = ("self", "other")
"""What the op table calls the inputs of an op that come without names."""


def declare(
    op: str,
    inputs: Any,
    outputs: Any,
    *,
    flops: int | None = None,
    category: Category | str = Category.TENSOR_MATH,
    phase: Phase | str = Phase.OTHER,
    module: str = "",
) -> None:
    """Log an op that has just read `inputs` and written `outputs`: an array each, or several.

    With no `flops`, the op table counts it, and a name with no namespace is one of ATen's, such as
    `matmul`, `add` or `sum`. An op that the table lacks is opaque. An array that was updated in
    place belongs in both `inputs` and `outputs`.
    """
    given, written = _arrays(inputs), _arrays(outputs)
    unnamed = (_OPERANDS[at] if at < len(_OPERANDS) else f"input{at}" for at in range(len(given)))
    names = map(str, inputs) if isinstance(inputs, Mapping) else unnamed
    args: dict[str, Argument] = dict(zip(names, map(spec_of, given), strict=True))
    name = op if "." in op or flops is not None else f"aten.{op}"
    form = Form(name, args, tuple(map(spec_of, written)))
    counted = None if flops is None else _counted(op, flops, category)
    phase = Phase(phase)
    if recording := Recording.active:
        scope = recording.journal.scope(module, phase) + (phase is Phase.BACKWARD)
        log_declared(recording.journal, recording.memory, form, given, written, scope, counted)
        excuse(recording.memory, written)
        if (counted or count(form)).category is Category.TENSOR_MATH:
            recording.kernels.math_declared()


def checkpoint(path: str | os.PathLike[str], arrays: Any) -> None:
    """Log that these arrays have just been saved in a file or a folder."""
    path, saved = _existing(path), _arrays(arrays)
    if recording := Recording.active:
        blocks = recording.memory.read(saved)
        if os.path.isdir(path):
            with recording.files.saving(Folder(path=path)) as folder:
                folder.files |= {os.path.join(path, file.name): file for file in hash_tree(path)}
                folder.blocks += blocks
        else:
            recording.files.saved(path, hash_path(path), blocks)


def load(path: str | os.PathLike[str], arrays: Any) -> None:
    """Log that these arrays have just been read from a file or a folder."""
    path, loaded = _existing(path), _arrays(arrays)
    if recording := Recording.active:
        files = [recording.files.loaded(os.path.join(path, f.name), f) for f in hash_tree(path)]
        source = recording.journal.join(files)
        for array in loaded:
            recording.memory.produce(array, recording.files.unpacked(source, spec_of(array)))
        excuse(recording.memory, loaded)


def request_audit() -> None:
    """Have the run audited within about a second, as a save would. It does not wait."""
    if recording := Recording.active:
        recording.journal.event(AUDIT)


def _counted(op: str, flops: int, category: Category | str) -> Count:
    counted = Count(Category(category), operator.index(flops))
    if not 0 <= counted.flops < 1 << 63:
        raise UsageError(f"The FLOPs of {op} must be from 0 to 2^63, not {flops}.")
    if counted.flops and counted.category not in list(Category)[:3]:
        raise UsageError(
            f"An op of category {counted.category} has no FLOPs, and {op} has {flops}."
        )
    return counted


def _arrays(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [array for item in value.values() for array in _arrays(item)]
    if (
        isinstance(value, Iterable)
        and not isinstance(value, str | bytes)
        and not hasattr(value, "shape")
    ):
        return [array for item in value for array in _arrays(item)]
    spec_of(value)  # Refuses what is no array.
    return [value]


def _existing(path: str | os.PathLike[str]) -> str:
    if not os.path.exists(path):
        raise UsageError(f"{path} does not exist. Write it first, and give its name in full.")
    return os.fspath(path)
