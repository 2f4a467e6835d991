"""From a static graph to a network. To support an op, add one entry to `_OPS`."""

import contextlib
from collections.abc import Callable, Mapping
from math import prod
from typing import Any, TypeAlias

import numpy as np

from opledger.certify.layers import Activation, Layers, matrix
from opledger.certify.network import Affine, Filters, Network
from opledger.certify.runtime.windows import Window
from opledger.errors import UsageError
from opledger.graph.builder import Model
from opledger.graph.dag import Node
from opledger.graph.form import TensorSpec
from opledger.graph.operators.shapes import Shape, require
from opledger.graph.operators.table import FLOATS

Operand: TypeAlias = Any
"""An `Activation`, or the array or number that a constant is."""

_OVERWRITTEN = "it reads memory that an earlier op changed in place"


class _Site:
    """One node, with its operands and parameters by their schema names."""

    def __init__(self, layers: Layers, node: Node, values: Mapping[str, Operand]) -> None:
        blocks = iter(node.inputs)
        self.layers, self.result, self.shape = layers, node.results[0], node.results[0].shape
        self.given: dict[str, Any] = node.attributes | {
            name: values[next(blocks)] if isinstance(each, TensorSpec) else each
            for name, each in node.args.items()
        }
        self.x: Operand = self.given.get("input", self.given.get("self"))

    def constant(self, name: str, default: float | None = None) -> Any:
        value = self.given.get(name, default)
        require(not isinstance(value, Activation), f"its {name} depends on the input")
        return np.asarray(value, np.float64)

    @property
    def places(self) -> Any:
        require(isinstance(self.x, Activation), "its operand does not depend on the input")
        return self.x.places

    def pair(self, name: str, default: Any) -> Any:
        """A parameter for each of two dimensions. With one, the first is a dummy."""
        value = self.given.get(name) or default
        value = (value,) if isinstance(value, int) else tuple(value)
        return (default[0], *value) if len(self.shape) == 3 else (value * 2)[:2]

    def spread(self, x: Operand) -> Any:
        """An operand, broadcast to the result: an affine, or a number for each of its rows."""
        if isinstance(x, Activation):
            return self.layers.ordered(x._replace(places=np.broadcast_to(x.places, self.shape)))
        return self.layers.each(np.broadcast_to(np.asarray(x, np.float64), self.shape))

    def made(self, affine: Affine) -> Activation:
        return self.layers.shaped(affine, self.shape)

    def times(self, x: Operand, factor: Operand) -> Operand:
        x, factor = (factor, x) if isinstance(factor, Activation) else (x, factor)
        if not isinstance(x, Activation):
            return x * factor
        require(not isinstance(factor, Activation), "both of its factors depend on the input")
        return self.made(self.layers.scaled(self.spread(x), self.spread(factor)))

    def plus(self, x: Operand, other: Operand) -> Operand:
        x, other = (other, x) if isinstance(other, Activation) else (x, other)
        if not isinstance(x, Activation):
            return x + other
        join = self.layers.added if isinstance(other, Activation) else self.layers.shifted
        return self.made(join(self.spread(x), self.spread(other)))

    def per_channel(self, values: Any) -> Any:
        return np.reshape(values, (-1, *[1] * (len(self.shape) - 2)))


def _moved(move: Callable[[_Site, Any], Any]) -> Callable[[_Site], Operand]:
    def translate(site: _Site) -> Operand:
        x = site.x
        require("dtype" not in site.given, "it reads the same bits as another dtype")
        if isinstance(x, Activation):
            return x._replace(places=move(site, x.places))
        return move(site, x)

    return translate


def _narrow(site: _Site, x: Any) -> Any:
    start = site.given["start"]
    return x.take(range(start, start + site.given["length"]), site.given["dim"])


def _dropout(site: _Site) -> Operand:
    require(not site.given.get("train"), "it is in training mode. Export after model.eval()")
    return site.x


def _sum(sign: int) -> Callable[[_Site], Operand]:
    def translate(site: _Site) -> Operand:
        factor, other = sign * site.given.get("alpha", 1), site.given["other"]
        return site.plus(site.x, other if factor == 1 else site.times(other, factor))

    return translate


def _divide(site: _Site) -> Operand:
    require(not site.given.get("rounding_mode"), "it rounds to whole numbers")
    divisor = site.constant("other")
    if isinstance(site.x, Activation):
        return site.times(site.x, 1 / divisor)
    return site.x / site.given["other"]


def _weighted(site: _Site, x: Activation, rows: Any, weights: Any) -> Activation:
    """Each row of `weights` times each row of `rows`, which picks the affine's own."""
    whole = matrix(len(rows) * len(weights), x.affine.size)
    for part, columns in zip(np.split(whole, len(rows)), rows, strict=True):
        if len(np.unique(columns)) < len(columns):
            raise ValueError("it sums over an operand that was broadcast")
        part[:, columns] = weights
    return site.made(site.layers.through(site.layers.current(x.affine), whole))


def _product(left: str, right: str, bias: str = "", turned: bool = True) -> Any:
    def translate(site: _Site) -> Operand:
        x, weights = site.given[left], site.constant(right)
        require(isinstance(x, Activation), "its left operand does not depend on the input")
        require(weights.ndim == 2, "its weights are not a matrix")
        weights = (weights.T if turned else weights) * site.given.get("alpha", 1)
        y = _weighted(site, x, site.layers.rows(x).reshape(-1, weights.shape[1]), weights)
        return site.plus(y, site.times(site.given.get(bias, 0), site.given.get("beta", 1)))

    return translate


def _mean(site: _Site) -> Operand:
    index = site.places
    dims = site.given.get("dim") or range(index.ndim)
    moved = np.moveaxis(index, dims, range(-len(dims), 0))
    terms = prod(moved.shape[-len(dims) :])
    rows = site.layers.rows(site.x._replace(places=moved)).reshape(-1, terms)
    return _weighted(site, site.x, rows, np.full((1, terms), 1 / terms))


def _slide(site: _Site, taps: Any, stride: Any, before: Any) -> Activation:
    shape = site.places.shape
    require(len(shape) in (3, 4), "only batches of one or two dimensions are supported")
    image, places = ((1, *each[2:])[-2:] for each in (shape, site.shape))
    require(shape[1] == taps.shape[1] and shape[0] == site.layers.examples, "it is not on a batch")
    window = Window(shape[1], image, taps.shape[2:], stride, before, places)  # type: ignore[arg-type]
    return site.made(site.layers.through(site.layers.ordered(site.x), Filters(taps, window)))


def _before(site: _Site, size: Shape) -> Shape:
    """The padding at the start. What comes at the end follows from the result's shape."""
    if site.given.get("padding") in ("same", "valid"):
        return tuple((each - 1) // 2 * (site.given["padding"] == "same") for each in size)
    return tuple(p if isinstance(p, int) else p[0] for p in site.pair("padding", (0,)))


def _convolution(site: _Site) -> Operand:
    """Groups and dilation become zeros among the taps."""
    require(not site.given.get("transposed"), "it is transposed")
    weights, groups = site.constant("weight"), site.given.get("groups", 1)
    require(weights.ndim in (3, 4), "only one or two dimensions are supported")
    weights = weights.reshape(*weights.shape[:2], *(1, *weights.shape[2:])[-2:])
    (filters, channels, *size), (down, across) = weights.shape, site.pair("dilation", (1,))
    size = [(size[0] - 1) * down + 1, (size[1] - 1) * across + 1]
    taps = matrix(filters, channels * groups * prod(size)).reshape(filters, -1, *size)
    for group, part in enumerate(np.split(weights, groups)):
        rows = slice(group * len(part), (group + 1) * len(part))
        taps[rows, group * channels : (group + 1) * channels, ::down, ::across] = part
    y = _slide(site, taps, site.pair("stride", (1,)), _before(site, taps.shape[2:]))
    return site.plus(y, site.per_channel(site.constant("bias", 0)))


def _pooled(site: _Site, size: Shape, stride: Shape, before: Shape) -> Activation:
    require(len(site.shape) == 4, "it is not on a batch")
    taps = np.eye(site.shape[1])[:, :, None, None] * np.full(size, 1 / prod(size))
    return _slide(site, taps, stride, before)


def _average(site: _Site) -> Operand:
    special = site.given.get("ceil_mode") or site.given.get("divisor_override")
    require(not special, "it has ceil_mode or divisor_override")
    size = site.pair("kernel_size", ())
    stride, before = site.pair("stride", size), _before(site, size)
    y = _pooled(site, size, stride, before)
    if site.given.get("count_include_pad", True):
        return y
    inside = []
    for axis, (length, places) in enumerate(
        zip(site.places.shape[2:], site.shape[2:], strict=True)
    ):
        starts = np.arange(places) * stride[axis] - before[axis]
        inside.append(np.minimum(starts + size[axis], length) - np.maximum(starts, 0))
    return site.times(y, prod(size) / np.outer(*inside))


def _adaptive(site: _Site) -> Operand:
    size, rest = zip(*map(divmod, site.places.shape[-2:], site.shape[-2:]), strict=True)
    require(not any(rest), "its windows are not all of one size")
    return _pooled(site, size, size, (0, 0))


def _batch_norm(site: _Site) -> Operand:
    trains = site.given.get("training") or "running_var" not in site.given
    require(not trains, "it uses the batch's statistics. Export after model.eval()")
    deviation = np.sqrt(site.constant("running_var") + site.given.get("eps", 1e-5))
    centred = site.plus(site.x, site.per_channel(-site.constant("running_mean")))
    scaled = site.times(centred, site.per_channel(site.constant("weight", 1) / deviation))
    return site.plus(scaled, site.per_channel(site.constant("bias", 0)))


def _relu(site: _Site) -> Operand:
    return site.layers.relu(site.x) if isinstance(site.x, Activation) else np.maximum(site.x, 0)


def _each(names: str, translate: Callable[[_Site], Operand]) -> dict[str, Any]:
    return {f"aten.{name}": translate for name in names.split()}


_VIEWS = "reshape view _unsafe_view flatten unflatten squeeze unsqueeze contiguous detach alias"
_MOVES = {
    **_each(_VIEWS, _moved(lambda site, x: x.reshape(site.shape))),
    "aten.permute": _moved(lambda site, x: x.transpose(site.given["dims"])),
    "aten.transpose": _moved(lambda site, x: x.swapaxes(site.given["dim0"], site.given["dim1"])),
    "aten.t": _moved(lambda site, x: x.T),
    "aten.narrow": _moved(_narrow),
    "aten.dropout": _dropout,
}
"""Ops whose result may share its operand's memory."""
_OPS: dict[str, Callable[[_Site], Operand]] = {
    **_MOVES,
    **_each("clone lift_fresh_copy", lambda site: site.x),
    "aten.full": lambda site: np.full(site.shape, float(site.given["fill_value"])),
    "aten.relu": _relu,
    "aten.add": _sum(1),
    "aten.sub": _sum(-1),
    "aten.neg": lambda site: site.times(site.x, -1),
    "aten.mul": lambda site: site.times(site.x, site.given["other"]),
    "aten.div": _divide,
    "aten.matmul": _product("self", "other"),
    "aten.mm": _product("self", "mat2"),
    "aten.addmm": _product("mat1", "mat2", "self"),
    "aten.linear": _product("input", "weight", "bias", turned=False),
    "aten.mean": _mean,
    **_each("convolution conv1d conv2d", _convolution),
    "aten.avg_pool2d": _average,
    **_each("adaptive_avg_pool2d _adaptive_avg_pool2d", _adaptive),
    **_each("batch_norm _native_batch_norm_legit_no_training", _batch_norm),
}


def network_of(model: Model) -> Network:
    graph = model.graph
    if len(graph.outputs) != 1:
        raise UsageError(f"The model has {len(graph.outputs)} outputs. It needs one, the scores.")
    needed = {node.name for node in graph.pruned().nodes}
    nodes = [node for node in graph.nodes if node.name in needed or _may_write(node)]
    if unsupported := [node for node in nodes if node.op.removesuffix("_") not in _OPS]:
        raise UsageError(_refusal(unsupported))
    read = {*graph.outputs, *(block for node in nodes for block in node.inputs)}
    free = [each for each in graph.inputs if each.name in read and each.name not in model.weights]
    if len(free) != 1:
        raise UsageError(
            f"The model must have one input besides its weights, and has {len(free)}: "
            f"{', '.join(each.name for each in free[:4])}. --weights FILE gives missing weights."
        )
    name, spec = free[0].name, free[0].spec
    examples = spec.shape[0] if len(spec.shape) > 1 else 1
    if not spec.elements:
        raise UsageError(f"The model's input {name!r} is empty.")
    layers = Layers(spec.elements // examples, examples)
    values = {**model.weights, name: layers.read(0, spec.shape)}
    _run(nodes, layers, values)
    dtypes = {graph.specs[name].dtype for name, x in values.items() if isinstance(x, Activation)}
    if others := dtypes.difference(FLOATS):
        raise UsageError(f"The model computes in {others.pop()}. It must be {', '.join(FLOATS)}.")
    with _about("The model's output"):
        require(graph.outputs[0] in values, _OVERWRITTEN)
        scores: Operand = values[graph.outputs[0]]
        require(isinstance(scores, Activation), "it does not depend on the input")
        layers.layers.append(last := layers.ordered(scores))
        require(last.size > 1, "it needs a score for each of two classes or more")
    shape = spec.shape[len(spec.shape) > 1 :]
    return Network(tuple(layers.layers), shape, min(dtypes, key=FLOATS.index))


def _may_write(node: Node) -> bool:
    """Whether it may matter though nothing reads its result. A custom op's name does not say."""
    standard = node.op.startswith(("aten.", "onnx."))
    return node.op.endswith("_") or "out" in node.args or not standard


def _run(nodes: list[Node], layers: Layers, values: dict[str, Operand]) -> None:
    memory: dict[str, str] = {}
    for node in nodes:
        with _about(str(node)), np.errstate(all="ignore"):
            require("out" not in node.args, "it writes in place, through `out`")
            require(values.keys() >= set(node.inputs), _OVERWRITTEN)
            op, result = node.op.removesuffix("_"), node.outputs[0]
            value = _OPS[op](_Site(layers, node, values))
            if isinstance(value, Activation):
                require(_is_finite(value.affine), "its weights are not all finite")
            else:
                value = np.asarray(value, node.results[0].dtype)
            if op in _MOVES or op != node.op:
                memory[result] = root = memory.get(node.inputs[0], node.inputs[0])
                if op not in _MOVES:
                    for block in [each for each in values if memory.get(each, each) == root]:
                        del values[block]
            values[result] = value


def _is_finite(affine: Affine) -> bool:
    arrays = [each.taps if isinstance(each, Filters) else each for each in affine.weights.values()]
    return all(np.isfinite(each).all() for each in (*arrays, affine.bulk))


@contextlib.contextmanager
def _about(subject: str) -> Any:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(f"{subject} cannot be certified: {error}.") from error


def _refusal(nodes: list[Node]) -> str:
    names = ", ".join(sorted({node.op for node in nodes}))
    hint = " Export the scores from before the softmax." * ("softmax" in names.lower())
    return (
        f"The certifier does not support {names}, first used by {nodes[0].name!r}. It takes dense, "
        f"convolutional and residual networks with ReLU.{hint}"
    )
