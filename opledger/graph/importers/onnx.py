"""ONNX models, through the `onnx` package's parser and its shape inference.

Shapes are inferred one node at a time, and arithmetic on shapes is worked out on the way, because
exporters compute the sizes of a reshape in the graph. Weights in other files are never opened.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from numpy.typing import NDArray
from onnx import helper, inliner, numpy_helper

from opledger.errors import UsageError
from opledger.graph.builder import Builder, Model, Value
from opledger.graph.dag import check_size
from opledger.graph.files import read_bytes
from opledger.graph.form import TensorSpec
from opledger.graph.importers.onnx_ops import TRANSLATIONS, Site
from opledger.graph.importers.operands import by_letter
from opledger.graph.importers.sizes import Sizes

_STANDARD = ("", "ai.onnx")
_SMALL = 1024
"""The most elements in a tensor that may hold sizes."""
_FOLDED = frozenset(
    """Abs Add And Cast CastLike Ceil Concat ConstantOfShape Div Equal Expand Floor Gather Greater
    GreaterOrEqual Less LessOrEqual Max Min Mod Mul Neg Not Or Range ReduceProd Reshape Slice Split
    Squeeze Sub Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_REFUSALS = (
    onnx.defs.SchemaError,
    onnx.checker.ValidationError,
    onnx.shape_inference.InferenceError,
)


def read(path: Path, sizes: Sizes) -> Model:
    try:
        model = onnx.load_model_from_string(read_bytes(path))
    except DecodeError as error:
        raise UsageError(f"{path} is not an ONNX model: {error}") from error
    if not model.graph.output:
        raise UsageError(f"{path} is not an ONNX model: it has no graph with an output.")
    bodies = {(f.domain, f.name): f.node for f in model.functions}
    check_size(_inlined_size(model.graph.node, bodies, {}))
    if bodies:
        model = inliner.inline_local_functions(model)
    return _Reader(model, sizes).read()


def _inlined_size(nodes: Any, bodies: dict[Any, Any], known: dict[Any, int | None]) -> int:
    total = 0
    for node in nodes:
        key = node.domain, node.op_type
        if key in bodies and key not in known:
            known[key] = None
            known[key] = _inlined_size(bodies[key], bodies, known)
        if (size := known.get(key, 1)) is None:
            raise UsageError(f"The function {node.op_type!r} is on a cycle: it calls itself.")
        total += size + sum(_inlined_size(a.g.node, bodies, known) for a in node.attribute)
    return total


def _dtype(code: int) -> str:
    return np.dtype(helper.tensor_dtype_to_np_dtype(code)).name


def _type(spec: TensorSpec) -> onnx.TypeProto:
    return helper.make_tensor_type_proto(
        helper.np_dtype_to_tensor_dtype(np.dtype(spec.dtype)), spec.shape
    )


def _attributes(node: onnx.NodeProto) -> Iterator[tuple[str, Any]]:
    for attribute in node.attribute:
        value = helper.get_attribute_value(attribute)
        if isinstance(value, onnx.TensorProto):
            if value.data_location == onnx.TensorProto.EXTERNAL:
                raise UsageError(f"Node {node.name!r} keeps {attribute.name!r} in another file.")
            value = numpy_helper.to_array(value)
        yield attribute.name, value.decode(errors="replace") if isinstance(value, bytes) else value


def _reads(node: onnx.NodeProto) -> Iterator[str]:
    """A node's inputs, and every name that its subgraphs read."""
    yield from node.input
    for attribute in node.attribute:
        yield from (info.name for info in attribute.g.output)
        for inner in attribute.g.node:
            yield from _reads(inner)


def _is_plain(value: Any) -> bool:
    return all(
        isinstance(v, int | float | str) for v in (value if type(value) is list else [value])
    )


class _Reader:
    def __init__(self, model: onnx.ModelProto, sizes: Sizes) -> None:
        self._model = model
        self._sizes = sizes
        self._builder = Builder()
        self._opset = max(
            (o.version for o in model.opset_import if o.domain in _STANDARD), default=0
        )
        self._stated = {info.name: info for info in (*model.graph.value_info, *model.graph.output)}
        self._values: dict[str, Value] = {}
        self._constants: dict[str, NDArray[Any]] = {}
        """A constant becomes a weight when a node first computes with it."""

    def read(self) -> Model:
        graph = self._model.graph
        if self._model.training_info:
            self._builder.phase = "backward"
        stored = {tensor.name: tensor for tensor in graph.initializer}
        inputs = [info for info in graph.input if info.name not in stored]
        for info in inputs:
            for at, dim in enumerate(info.type.tensor_type.shape.dim):
                if dim.dim_param:
                    self._sizes.place(dim.dim_param, info.name, at)
        for info in inputs:
            self._input(info.name, self._spec(info.name, info.type))
        for name, tensor in stored.items():
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                self._input(name, TensorSpec(_dtype(tensor.data_type), tuple(tensor.dims)))
            else:
                self._constants[name] = numpy_helper.to_array(tensor)
        for node in graph.node:
            self._add(node)
        self._require([info.name for info in graph.output], "The graph's output")
        return self._builder.model(*(self._value(info.name) for info in graph.output))

    def _input(self, name: str, spec: TensorSpec) -> None:
        self._values[name] = self._builder.block(name, spec)

    def _spec(self, name: str, kind: onnx.TypeProto) -> TensorSpec:
        if not kind.tensor_type.HasField("shape"):
            raise UsageError(
                f"{name!r} is not a tensor with a known number of dimensions. State its type and "
                "shape in the model, which for a node's result is done in the graph's value_info."
            )
        shape = (
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else self._sizes[dim.dim_param or f"{name}.{at}"]
            for at, dim in enumerate(kind.tensor_type.shape.dim)
        )
        return TensorSpec(_dtype(kind.tensor_type.elem_type), tuple(shape))

    def _require(self, names: Any, reader: str) -> None:
        for name in names:
            if name and name not in self._values and name not in self._constants:
                raise UsageError(f"{reader} reads {name!r}, which no earlier node writes.")

    def _value(self, name: str) -> Value:
        if name not in self._values:
            self._values[name] = self._builder.weight(name, self._constants[name])
        return self._values[name]

    def _spec_of(self, name: str) -> TensorSpec:
        array = self._constants.get(name)
        return (
            self._values[name].spec if array is None else TensorSpec(array.dtype.name, array.shape)
        )

    def _add(self, node: onnx.NodeProto) -> None:
        standard = node.domain in _STANDARD
        name = node.name or next(iter(node.output), node.op_type)
        op = f"{'onnx' if standard else node.domain.replace('.', '_')}.{node.op_type}"
        self._require(node.input, f"Node {name!r} ({op})")
        attributes = dict(_attributes(node))
        if standard and (constant := self._evident(node, attributes)) is not None:
            self._constants[node.output[0]] = constant
            return
        try:
            results = self._infer(node, standard)
        except _REFUSALS as error:
            raise UsageError(f"Node {name!r} ({op}) is wrong: {error}") from error
        except UsageError as error:
            raise type(error)(
                f"Node {name!r} ({op}) has a result whose shape cannot be inferred. {error}"
            ) from error
        if standard and self._fold(node, results):
            return

        inputs, specs = list(node.input), list(results.values())
        while inputs and not inputs[-1]:
            inputs.pop()  # An optional input that is omitted may be listed with no name.

        def operand(at: int) -> Any:
            return self._value(inputs[at]) if at < len(inputs) and inputs[at] else None

        constants = [self._constants.get(each) for each in inputs]
        site = Site(self._builder, name, self._opset, attributes, operand, constants, specs)
        translate = TRANSLATIONS.get(node.op_type) if standard else None
        made = translate(site) if translate else None
        if made is None:
            plain = {key: value for key, value in attributes.items() if _is_plain(value)}
            operands = by_letter([operand(at) for at in range(len(inputs))])
            made = self._builder.node(op, plain | operands, specs, name)
        self._values.update(zip(results, [made] if isinstance(made, Value) else made, strict=False))

    def _evident(self, node: onnx.NodeProto, attributes: dict[str, Any]) -> NDArray[Any] | None:
        """The result of an op that needs no operand's values."""
        if node.op_type == "Shape":
            span = slice(attributes.get("start"), attributes.get("end"))
            return np.array(self._spec_of(node.input[0]).shape[span], np.int64)
        if node.op_type == "Size":
            return np.array(self._spec_of(node.input[0]).elements, np.int64)
        if node.op_type == "Identity":
            return self._constants.get(node.input[0])
        if node.op_type == "Constant":
            ((key, value),) = attributes.items()
            return np.asarray(value, np.float32 if key.startswith("value_float") else None)
        return None

    def _small(self, names: Any) -> dict[str, NDArray[Any]]:
        known = {name: self._constants[name] for name in names if name in self._constants}
        return {name: array for name, array in known.items() if array.size <= _SMALL}

    def _infer(self, node: onnx.NodeProto, standard: bool) -> dict[str, TensorSpec]:
        """Where inference leaves a size open, the file may state it, or else the user must."""
        inferred: dict[str, onnx.TypeProto] = {}
        if standard and node.op_type == "If":
            inferred = self._infer_branches(node)
        elif standard and not any(a.HasField("g") for a in node.attribute):
            inferred = self._ask_onnx(node, node.input)
        results: dict[str, TensorSpec] = {}
        for name in filter(None, node.output):
            kind = inferred.get(name, onnx.TypeProto())
            tensor = kind.tensor_type
            whole = tensor.HasField("shape") and all(
                d.HasField("dim_value") for d in tensor.shape.dim
            )
            stated = self._stated[name].type if name in self._stated else onnx.TypeProto()
            if not whole and stated.tensor_type.HasField("shape"):
                kind = stated
            if node.op_type == "Dropout" and results and not whole:
                kind = inferred[node.output[0]]  # Old opsets infer nothing for the mask.
            results[name] = self._spec(name, kind)
        return results

    def _ask_onnx(self, node: onnx.NodeProto, reads: Any) -> dict[str, onnx.TypeProto]:
        return onnx.shape_inference.infer_node_outputs(
            onnx.defs.get_schema(node.op_type, self._opset),
            node,
            {name: _type(self._spec_of(name)) for name in reads if name},
            {name: numpy_helper.from_array(a) for name, a in self._small(node.input).items()},
            opset_imports=list(self._model.opset_import),
        )

    def _infer_branches(self, node: onnx.NodeProto) -> dict[str, onnx.TypeProto]:
        """What both branches of an `If` give: as inferred, or else as they state it."""
        outer = {name for name in _reads(node) if name in self._values or name in self._constants}
        try:
            return self._ask_onnx(node, outer)
        except _REFUSALS:
            # ONNX gives up on a branch that has an op which it does not know.
            branches = [a.g.output for a in node.attribute if a.HasField("g")]
            return {
                name: first.type
                for name, first, second in zip(node.output, *branches, strict=True)
                if first.type == second.type
            }

    def _fold(self, node: onnx.NodeProto, results: dict[str, TensorSpec]) -> bool:
        """Work out an op on sizes now."""
        known = self._small(node.input)
        if node.op_type not in _FOLDED or not all(name in known for name in node.input if name):
            return False
        if any(
            s.elements > _SMALL or s.dtype not in ("int32", "int64", "bool")
            for s in results.values()
        ):
            return False
        from onnx.reference import ReferenceEvaluator

        evaluator = ReferenceEvaluator(node, opsets={"": self._opset})
        values = evaluator.run(None, known)
        self._constants.update(zip(results, map(np.asarray, values), strict=True))
        return True
