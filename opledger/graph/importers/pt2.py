"""`.pt2` archives from `torch.export.save`.

Only the JSON graph is read. `torch.export.load` would unpickle other members and evaluate the
text of symbolic sizes, and either runs code. This module does not need torch.
"""

import json
import re
import zipfile
import zlib
from pathlib import Path
from typing import Any

from opledger.errors import UsageError
from opledger.graph.builder import Builder, Model, Value, values_in
from opledger.graph.files import MAX_JSON, size_of
from opledger.graph.form import TensorSpec
from opledger.graph.importers.aten import INLINED, add_call, latest
from opledger.graph.importers.sizes import Sizes

_SCHEMA = 8
_GRAPH = re.compile(r"(.*/)?(models/[^/]+|serialized_exported_program)\.json")
_DTYPES = {
    **dict(enumerate(("uint8", "int8", "int16", "int32", "int64", "float16", "float32"), 1)),
    **dict(enumerate(("float64", "complex32", "complex64", "complex128", "bool", "bfloat16"), 8)),
    **dict(enumerate(("uint16", "float8_e4m3fn", "float8_e5m2", "float8_e4m3fnuz"), 28)),
    **dict(enumerate(("float8_e5m2fnuz", "float8_e8m0fnu", "uint32", "uint64"), 32)),
}
_PLAIN = {f"as_{kind}{s}" for kind in ("int", "bool", "string") for s in ("", "s")}
_LISTS = {"as_tensors": "as_tensor", "as_sym_ints": "as_sym_int", "as_floats": "as_float"}


def read(path: Path, sizes: Sizes) -> Model:
    program = read_program(path)
    if (version := program["schema_version"]["major"]) != _SCHEMA:
        raise UsageError(f"{path} has export schema {version}, and opledger reads {_SCHEMA}.")
    try:
        return _convert(program, sizes)
    except AttributeError as error:
        raise ValueError("a part of its graph has the wrong type") from error


def _convert(program: Any, sizes: Sizes) -> Model:
    module, builder = program["graph_module"], Builder()
    graph = module["graph"]
    names = [given["as_tensor"]["name"] for given in graph["inputs"] if "as_tensor" in given]
    for name in names:
        for dim, size in enumerate(graph["tensor_values"][name]["sizes"]):
            if "as_expr" in size:
                sizes.place_expression(size["as_expr"]["expr_str"], name, dim)
    if any("gradient_to" in kind for spec in module["signature"]["output_specs"] for kind in spec):
        builder.phase = "backward"  # A joint graph does not say where its forward pass ends.

    scope = _Scope(builder, sizes, graph)
    specs = {name: scope.spec(name) for name in names}
    outputs = scope.run([builder.block(name, spec) for name, spec in specs.items()])
    for symbol, limits in program["range_constraints"].items():
        sizes.check(symbol, limits["min_val"], limits["max_val"])
    return builder.model(*outputs)


def read_program(path: Path) -> Any:
    size_of(path)
    try:
        with zipfile.ZipFile(path) as archive:
            members = [info for info in archive.infolist() if _GRAPH.fullmatch(info.filename)]
            if len(members) != 1:
                raise UsageError(f"{path} holds {len(members)} exported graphs, and not one.")
            if members[0].file_size > MAX_JSON:
                raise UsageError(f"The graph in {path} is past the limit of {MAX_JSON >> 20} MiB.")
            with archive.open(members[0]) as member:
                program = json.loads(member.read(MAX_JSON))
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, RuntimeError) as error:
        raise UsageError(f"{path} is not a .pt2 archive: {error}.") from error
    json.dumps(program, ensure_ascii=False).encode()  # Raises if a name is not valid Unicode.
    return program


class _Scope:
    """One graph of the archive. A higher-order op's graph has names of its own."""

    def __init__(self, builder: Builder, sizes: Sizes, graph: Any) -> None:
        self._builder = builder
        self._sizes = sizes
        self._graph = graph
        self._values: dict[str, Value] = {}
        self._rewritten: dict[str, Value] = {}

    def run(self, inputs: list[Value]) -> list[Value]:
        self._values.update(zip(_tensor_names(self._graph["inputs"]), inputs, strict=True))
        for node in self._graph["nodes"]:
            self._add(node)
        return [self._value(name, "The output") for name in _tensor_names(self._graph["outputs"])]

    def spec(self, name: str) -> TensorSpec:
        meta = self._graph["tensor_values"][name]
        return TensorSpec(_DTYPES[meta["dtype"]], tuple(map(self._size, meta["sizes"])))

    def _size(self, size: Any) -> int:
        if "as_name" in size:
            return self._size(self._graph["sym_int_values"][size["as_name"]])
        if "as_expr" in size:
            return self._sizes.evaluate(size["as_expr"]["expr_str"])
        return int(size["as_int"])

    def _value(self, name: str, reader: str) -> Value:
        if name not in self._values:
            raise UsageError(f"{reader} reads {name!r}, which no earlier node writes.")
        return latest(self._values[name], self._rewritten)

    def _add(self, node: Any) -> None:
        outputs, target = _tensor_names(node["outputs"]), node["target"]
        if not (outputs or target.startswith("torch.ops.")):
            return  # Arithmetic on sizes.
        op = ".".join(target.removeprefix("torch.ops.").split(".")[:2])
        name = str(node.get("name") or (outputs or [op])[0])
        arguments = {
            str(given["name"] or f"arg{at}"): self._argument(given["arg"], f"Node {name!r} ({op})")
            for at, given in enumerate(node["inputs"])
        }
        if op.removeprefix("higher_order.") in INLINED:
            (body,) = (i["arg"]["as_graph"] for i in node["inputs"] if "as_graph" in i["arg"])
            inner = _Scope(self._builder, self._sizes, body["graph"])
            made = inner.run(list(values_in(list(arguments.values()))))
        else:
            results = [self.spec(output) for output in outputs]
            made, rewritten = add_call(self._builder, op, arguments, results, name)
            self._rewritten |= rewritten
        self._values.update(zip(outputs, made, strict=True))

    def _argument(self, argument: Any, reader: str) -> Any:
        ((kind, value),) = argument.items()
        if kind in _LISTS:
            return [self._argument({_LISTS[kind]: item}, reader) for item in value]
        match kind:
            case "as_tensor":
                return self._value(value["name"], reader)
            case "as_optional_tensors":
                return [self._argument(item, reader) for item in value]
            case "as_sym_int":
                return self._size(value)
            case "as_float":
                return float(value)  # One that is not finite comes as text.
            case "as_scalar_type":
                return _DTYPES[value]
        return value if kind in _PLAIN else None


def _tensor_names(arguments: Any) -> list[str]:
    return [
        tensor["name"]
        for argument in arguments
        for tensor in argument.get("as_tensors", [argument.get("as_tensor")])
        if tensor
    ]
