"""A model with its weights, and the files that they came from. No code in any of them runs."""

import io
import json
import pickle
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from opledger.errors import UsageError
from opledger.graph.builder import Model
from opledger.graph.dag import Graph
from opledger.graph.files import MAX_FILE, MAX_JSON, load, load_model, read_bytes, size_of
from opledger.graph.form import is_floating
from opledger.storage.hashing import hash_bytes, hash_path
from opledger.storage.rows import File, text

Arrays: TypeAlias = dict[str, NDArray[Any]]

_CHECKPOINTS = (".pt", ".pth", ".ckpt", ".bin", ".safetensors", ".npz")
_WRAPPERS = ("module.", "_orig_mod.")
_STATE = (".weight", ".bias", ".running_mean", ".running_var")
_MALFORMED = (ValueError, TypeError, LookupError, OSError, EOFError, RuntimeError, MemoryError)
_BAD_FILE = (*_MALFORMED, zipfile.BadZipFile, zlib.error, pickle.UnpicklingError)


class Loaded(NamedTuple):
    model: Model
    graph: File
    weights: tuple[File, ...]


def named(file: File, path: str | Path) -> File:
    return replace(file, name=text(str(path)))


def load_weighted(path: str, checkpoint: str | None = None) -> Loaded:
    """A checkpoint's tensors replace the model's own, by name."""
    graph, suffix = _hashed(Path(path)), Path(path).suffix.lower()
    if suffix in (".graph", ".json"):
        if not isinstance(found := load(path), Graph):
            raise UsageError(f"{path} is a declaration, which leaves out views. Give a model.")
        model = Model(found, {})
    elif suffix in _CHECKPOINTS:
        raise UsageError(
            f"{path} holds weights and no graph. Export the model as .pt2 or .onnx, and give that "
            f"with --weights {path}."
        )
    else:
        # PyTorch takes a symbolic size to be at least 2.
        model = load_model(path, batch=2 if suffix == ".pt2" else 1)
    names = {each.name: each.name for each in model.graph.inputs}
    files, learned = [graph], {name for name in names if _looks_learned(model, name)}
    try:
        if suffix == ".pt2":
            names, learned = _exported(Path(path), model)
        elif suffix == ".onnx" and len(names) > len(model.weights) + 1:
            files += _external(Path(path), model)
    except _BAD_FILE as error:
        raise UsageError(f"The weights of {path} cannot be read: {error}") from error
    if graph != _hashed(Path(path)):
        raise UsageError(f"{path} changed while it was being read.")
    if checkpoint is not None:
        files = [_replace(model, names, learned, Path(checkpoint))]
    return Loaded(model, graph, tuple(files))


def _hashed(path: Path) -> File:
    size_of(path)
    try:
        return named(hash_path(path), path)
    except OSError as error:
        raise UsageError(f"{path} cannot be read: {error.strerror}.") from error


def _looks_learned(model: Model, name: str) -> bool:
    """Only a `.pt2` says which of its constants belong to the state dict."""
    is_matrix = sum(n > 1 for n in model.graph.specs[name].shape) > 1
    return is_matrix or f".{name}".endswith(_STATE)


def _exported(path: Path, model: Model) -> tuple[dict[str, str], set[str]]:
    """Adds a `.pt2`'s tensors. Gives each one's block by its name, and the state dict's names."""
    from opledger.graph.importers.pt2 import read_program

    names, learned = {}, set()
    for entry in read_program(path)["graph_module"]["signature"]["input_specs"]:
        for kind, spec in entry.items():
            if kind in ("parameter", "buffer", "tensor_constant"):
                names[spec[f"{kind}_name"]] = spec["arg"]["name"]
            if kind == "parameter" or (kind == "buffer" and spec["persistent"]):
                learned.add(spec[f"{kind}_name"])
    with zipfile.ZipFile(path) as archive:

        def member(name: str, limit: int) -> bytes:
            if archive.getinfo(name).file_size > limit:
                raise ValueError(f"{name} is past the limit of {limit >> 20:,} MiB")
            return archive.read(name)

        for listing in archive.namelist():
            if not listing.endswith(("_weights_config.json", "_constants_config.json")):
                continue
            for name, entry in json.loads(member(listing, MAX_JSON))["config"].items():
                spec = model.graph.specs.get(names.get(name, ""))
                if spec and not entry["use_pickle"] and spec.dtype in np.sctypeDict:
                    data = member(f"{listing.rpartition('/')[0]}/{entry['path_name']}", MAX_FILE)
                    meta, dtype = entry["tensor_meta"], np.dtype(spec.dtype).newbyteorder("<")
                    start = meta["storage_offset"]["as_int"] * dtype.itemsize
                    steps = [each["as_int"] * dtype.itemsize for each in meta["strides"]]
                    if data:  # NumPy holds the strides to any buffer but an empty one.
                        model.weights[names[name]] = np.ndarray(
                            spec.shape, dtype, data, start, steps
                        )
    return names, learned


def _external(path: Path, model: Model) -> list[File]:
    """Adds the tensors that an ONNX file keeps beside it. `onnx` opens none outside its folder."""
    import onnx
    from onnx import external_data_helper, numpy_helper

    places = set()
    for tensor in onnx.load_model_from_string(read_bytes(path)).graph.initializer:
        if external_data_helper.uses_external_data(tensor):
            places.add(path.parent / external_data_helper.ExternalDataInfo(tensor).location)
            try:
                model.weights[tensor.name] = numpy_helper.to_array(tensor, str(path.parent))
            except onnx.checker.ValidationError as error:
                raise ValueError(error) from error
    return [_hashed(place) for place in sorted(places)]


def _replace(model: Model, names: Mapping[str, str], learned: set[str], path: Path) -> File:
    """It must hold all that was learned and no more, or the result is about some other model."""
    data = read_bytes(path)
    try:
        groups = list(_groups(_READERS.get(path.suffix.lower(), _pytorch)(data)))
    except ModuleNotFoundError as error:
        raise UsageError(f"Reading {path} needs {error.name}, which is not installed.") from error
    except _BAD_FILE as error:
        reason = str(error).partition("\n")[0].partition(". ")[0]
        raise UsageError(f"{path} cannot be read as a state dict of tensors: {reason}.") from error
    matching = [each for each in map(_unwrapped(names), groups) if each.keys() & names.keys()]
    if len(matching) != 1:
        raise UsageError(
            f"{path} must hold one set of tensors that are named like the model's weights, "
            f"and holds {len(matching)}."
        )
    (state,) = matching
    for name, array in state.items():
        if name in names:
            spec = model.graph.specs[names[name]]
            if array.shape != spec.shape:
                raise UsageError(
                    f"{name} is {list(array.shape)} in {path}, and {spec} in the model."
                )
            model.weights[names[name]] = array.astype(
                spec.dtype if spec.dtype in np.sctypeDict else float
            )
        elif array.dtype.kind == "f":
            raise UsageError(
                f"The model has no weight named {name}, which {path} holds. ONNX exporters rename "
                "and merge weights as they optimise; a .pt2 keeps their names."
            )
    for name in sorted(learned - state.keys()):
        if names[name] in model.weights and is_floating(model.graph.specs[names[name]].dtype):
            raise UsageError(f"{path} lacks the model's weight {name}.")
    return named(hash_bytes(data), path)


def _groups(value: Any) -> Iterator[Arrays]:
    """Each mapping of tensors, such as a model's beside its optimizer's."""
    if isinstance(value, Mapping):
        yield {str(key): each for key, each in value.items() if isinstance(each, np.ndarray)}
        for each in value.values():
            yield from _groups(each)


def _unwrapped(names: Mapping[str, str]) -> Callable[[Arrays], Arrays]:
    def unwrap(state: Arrays) -> Arrays:
        for prefix in _WRAPPERS * 2:
            if not state.keys() & names.keys() and all(key.startswith(prefix) for key in state):
                state = {key.removeprefix(prefix): array for key, array in state.items()}
        return state

    return unwrap


def _pytorch(data: bytes) -> Any:
    import torch

    return _arrays(torch.load(io.BytesIO(data), map_location="cpu", weights_only=True))


def _safetensors(data: bytes) -> Any:
    from safetensors import SafetensorError
    from safetensors.torch import load as load_tensors

    try:
        return _arrays(load_tensors(data))
    except SafetensorError as error:
        raise ValueError(error) from error


def _arrays(value: Any) -> Any:
    import torch

    if isinstance(value, torch.Tensor):
        return (value.double() if value.is_floating_point() else value).detach().numpy()
    if isinstance(value, Mapping):
        return {key: _arrays(each) for key, each in value.items()}
    return value


_READERS: dict[str, Callable[[bytes], Any]] = {
    ".npz": lambda data: dict(np.load(io.BytesIO(data), allow_pickle=False)),
    ".safetensors": _safetensors,
}
