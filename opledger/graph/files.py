"""Graph files: reading any of the formats, and writing our own, which is JSON."""

import os
import stat
from collections.abc import Callable, Mapping
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import msgspec
from msgspec import Struct

from opledger.errors import UsageError
from opledger.graph.dag import Graph
from opledger.graph.declaration import Declaration
from opledger.graph.importers.sizes import Sizes

if TYPE_CHECKING:
    from opledger.graph.builder import Model

StrPath: TypeAlias = str | os.PathLike[str]

FORMAT = 1
MAX_JSON = 256 << 20
MAX_FILE = 2 << 30
"""Bytes of a file that is read whole. Of a `.pt2` only the graph is."""

_IMPORTERS = {
    ".onnx": "onnx",
    ".pt2": "pt2",
    **dict.fromkeys((".mlir", ".mlirbc", ".stablehlo"), "stablehlo"),
}
_OURS = (".graph", ".json")
_EXTRAS = {"onnx": "onnx", "jaxlib": "stablehlo"}


class _Version(Struct):
    opledger_graph: int


class _File(_Version, omit_defaults=True, forbid_unknown_fields=True):
    graph: Graph | None = None
    declaration: Declaration | None = None


def save(value: Graph | Declaration, path: StrPath) -> None:
    if Path(path).suffix.lower() not in _OURS:
        raise UsageError(f"Give {os.fspath(path)} a name that ends in {' or '.join(_OURS)}.")
    file = _File(FORMAT, value) if isinstance(value, Graph) else _File(FORMAT, None, value)
    try:
        Path(path).write_bytes(msgspec.json.encode(file) + b"\n")
    except OSError as error:
        raise UsageError(f"{os.fspath(path)} cannot be written: {error.strerror}.") from error


def load(path: StrPath, sizes: Mapping[str, int] | None = None) -> Graph | Declaration:
    """What a file holds, by its suffix. No code from the file runs, and no other file is read."""
    if Path(path).suffix.lower() not in _OURS:
        return load_model(path, sizes).graph
    Sizes(sizes).finish()
    data = read_bytes(Path(path), MAX_JSON)
    try:
        if (version := msgspec.json.decode(data, type=_Version).opledger_graph) != FORMAT:
            raise ValueError(f"it has format {version}, and this opledger reads format {FORMAT}")
        file = msgspec.json.decode(data, type=_File)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{os.fspath(path)} is not an opledger graph: {error}") from error
    if (found := file.declaration or file.graph) is None:
        raise UsageError(f"{os.fspath(path)} holds neither a graph nor a declaration.")
    if isinstance(found, Graph):
        # A declaration has no nodes for views, and its forms are checked against the run's.
        from opledger.graph.operators.consistency import check_shapes

        check_shapes(found)
    return found


def load_graph(path: StrPath, sizes: Mapping[str, int] | None = None) -> Graph:
    """Of a declaration, the usual step."""
    found = load(path, sizes)
    return found if isinstance(found, Graph) else found.graph


def load_model(
    path: StrPath, sizes: Mapping[str, int] | None = None, batch: int | None = None
) -> "Model":
    """A graph in another tool's format. Only ONNX files give weights too."""
    name = _IMPORTERS.get(Path(path).suffix.lower())
    if name is None:
        known = ", ".join((*_OURS, *_IMPORTERS))
        raise UsageError(f"{os.fspath(path)} is not named like a graph file: {known}.")
    try:
        importer = import_module(f"opledger.graph.importers.{name}")
    except ModuleNotFoundError as error:
        package = (error.name or "").partition(".")[0]
        if package not in _EXTRAS:
            raise
        raise UsageError(
            f"Reading {os.fspath(path)} needs {package}. Install opledger[{_EXTRAS[package]}]."
        ) from error
    return run_importer(importer.read, Path(path), Sizes(sizes, batch))


def run_importer(read: Callable[[Path, Sizes], "Model"], path: Path, sizes: Sizes) -> "Model":
    try:
        model = read(path, sizes)
    except UsageError:
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        # The formats allow far more than their parsers check.
        raise UsageError(f"{path} is malformed: {error!r}") from error
    sizes.finish()
    return model


def size_of(path: Path) -> int:
    """The bytes in a regular file. Opening anything else, such as a pipe, could wait for ever."""
    try:
        status = path.stat()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
    if not stat.S_ISREG(status.st_mode):
        raise UsageError(f"{path} is not a file.")
    return status.st_size


def read_bytes(path: Path, limit: int = MAX_FILE) -> bytes:
    if size_of(path) > limit:
        raise UsageError(f"{path} is larger than the limit of {limit >> 20:,} MiB.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error
