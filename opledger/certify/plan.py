"""A compiled certifier, laid out for one network.

Planning runs the IR on block-sparse tensors of lazy arrays. That settles every block's kind,
unrolls back-substitution, and leaves only arithmetic for each batch of inputs.
"""

from collections.abc import Mapping

from opledger.certify.compiler import Program
from opledger.certify.compiler.ir import ELEMENTWISE, NEURON, Frame, Value, make
from opledger.certify.network import Affine, Input, Network, Relu, as_block, as_column
from opledger.certify.rounding import error_bound
from opledger.certify.runtime.blocks import ZERO, Block, Constant, Diagonal, block_of
from opledger.certify.runtime.lazy import Lazy, unknown
from opledger.certify.runtime.sparse import ALL, ANY, Axis, Key, Sparse, elementwise, matmul, scalar


class Layout:
    """A network's layers as groups of rows and columns, with margins in place of the scores.

    Layer `n` has the key `2n`, and the rounding errors of an affine one come just before it.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.last = 2 * len(network.layers) - 2
        self.margins = unknown(network.classes - 1, network.classes)
        """From scores to margins. It depends on the label."""
        self.everything: dict[int, int] = {}
        for number, layer in enumerate(network.layers):
            if isinstance(layer, Affine):
                self.everything[2 * number - 1] = layer.size
            self.everything[2 * number] = layer.size - (2 * number == self.last)

    def rows(self, key: int) -> Axis:
        return {key: self.everything[key]}

    def column(self, key: int, block: Block) -> Sparse:
        return Sparse(self.rows(key), ANY, {(key, ALL): block})

    def affine(self, key: int, layer: Affine) -> tuple[Sparse, Sparse]:
        """The weights and the bias, before any margins are taken."""
        rows = {key: layer.size}
        blocks = {(key, 2 * source): as_block(each) for source, each in layer.weights.items()}
        bias = Sparse(rows, ANY, {(key, ALL): as_column(layer.bias)})
        return Sparse(rows, self.everything, blocks), bias

    def finished(self, key: int, tensor: Sparse) -> Sparse:
        if key != self.last:
            return tensor
        margins = Sparse(self.rows(key), tensor.rows, {(key, key): block_of(self.margins)})
        return matmul(margins, tensor)


class Plan:
    """With `rounding`, the bounds hold for the model in floating point, and not only exactly."""

    def __init__(self, program: Program, network: Network, rounding: bool = True) -> None:
        self.layout = layout = Layout(network)
        self._program = program
        self._fields: dict[str, dict[Key, Block]] = {}
        box = [unknown(network.layers[0].size, 1) for _ in range(2)]
        self.inputs = [*box, layout.margins]
        for number, layer in enumerate(network.layers):
            key = 2 * number
            match layer:
                case Input():
                    lower, upper = (layout.column(key, block_of(end)) for end in box)
                    self._apply("input", key, {"lower": lower, "upper": upper})
                case Relu():
                    self._apply("relu", key, {}, 2 * layer.source)
                case Affine():
                    weights, bias = layout.affine(key, layer)
                    if rounding:
                        weights = self._with_errors(key, layer, weights)
                    given = {"weights": weights, "bias": bias}
                    self._apply(
                        "affine", key, {k: layout.finished(key, v) for k, v in given.items()}
                    )

    def bound(self, end: str, layer: int = -1) -> Lazy:
        """A layer's `lower` or `upper` bounds, as a column."""
        key = self.layout.last if layer < 0 else 2 * layer
        return self._column(end).array(key)

    def _column(self, field: str) -> Sparse:
        return Sparse(self.layout.everything, ANY, self._fields[field])

    def _with_errors(self, key: int, layer: Affine, weights: Sparse) -> Sparse:
        bounds = self._column("lower"), self._column("upper")
        error = error_bound(self.layout.network, layer, weights, *bounds)
        upper = self.layout.column(key - 1, error.at(key))
        self._apply("input", key - 1, {"lower": elementwise("negative", upper), "upper": upper})
        blocks = {**weights.blocks, (key, key - 1): Diagonal(1.0, layer.size)}
        return weights._replace(blocks=blocks)

    def _apply(self, rule: str, key: int, given: Mapping[str, Sparse], source: int = 0) -> None:
        site = _Site(self.layout, self._fields, key, source, given)
        results = {name: site.whole(value) for name, value in self._program.rules[rule].items()}
        for name, tensor in results.items():
            tensor = tensor.spread(self.layout.rows(key), tensor.columns)
            self._fields.setdefault(name, {}).update(tensor.blocks)


class _Site:
    """One rule at one layer. The frame `neuron` is that layer, and any other is all of them."""

    def __init__(
        self,
        layout: Layout,
        fields: Mapping[str, Mapping[Key, Block]],
        key: int,
        source: int,
        given: Mapping[str, Sparse],
    ) -> None:
        self._layout, self._fields, self._given = layout, fields, given
        self._key, self._source = key, source
        self._known: dict[Frame | None, dict[Value, Sparse]] = {None: {}}
        """By loop, so that a step forgets only what changes with it."""
        self._fronts: dict[Frame | None, Sparse] = {}

    def whole(self, value: Value) -> Sparse:
        """With all of its axes, even if it has turned out to be one number."""
        axes = [*map(self._axis, value.axes), ANY, ANY]
        return self._value(value).spread(*axes[:2])

    def _axis(self, frame: Frame) -> Axis:
        return self._layout.rows(self._key) if frame == NEURON else self._layout.everything

    def _value(self, value: Value) -> Sparse:
        known = self._known[value.step]
        if value not in known:
            known[value] = self._compute(value) if value.operands else self._leaf(value)
        return known[value]

    def _compute(self, value: Value) -> Sparse:
        op, operands = value.op, value.operands
        if op == "where" and not operands[0].axes:  # The other branch is never planned.
            return self._value(operands[1 + (self._value(operands[0]).at(ALL) == ZERO)])
        if op in ELEMENTWISE:
            return elementwise(op, *map(self._value, operands))
        if op == "matmul":
            return matmul(self.whole(operands[0]), self._value(operands[1]))
        (operand,) = operands
        if op == "broadcast":
            vector = self._value(operand)
            return vector if operand.axes[0] == value.axes[0] else vector.as_row()
        if op == "bind":
            return self._value(operand)
        known = self._known[value.step]
        known[make("terms_of", operand)], known[make("constant_of", operand)] = self._loop(operand)
        return known[value]

    def _loop(self, loop: Value) -> tuple[Sparse, Sparse]:
        first, start, more_terms, more_constant = loop.operands
        terms, constant, step = self.whole(first), self._value(start), loop.detail.step
        for key in sorted(self._layout.everything, reverse=True):
            front = {at: block for at, block in terms.blocks.items() if at[1] == key}
            if front:
                rest = {at: block for at, block in terms.blocks.items() if at[1] != key}
                self._known[step], self._fronts[step] = {}, terms._replace(blocks=front)
                constant = elementwise("add", constant, self._value(more_constant))
                terms = elementwise("add", terms._replace(blocks=rest), self._value(more_terms))
        return terms, constant

    def _leaf(self, value: Value) -> Sparse:
        match value.op:
            case "constant":
                return scalar(value.detail)
            case "this_layer":
                return scalar(_number(self._key))
            case "last":
                return scalar(self._key == self._layout.last)
            case "box" | "weights" | "bias":
                return self._given[value.detail or value.op]
            case "front":
                return self._fronts[value.step]
        sizes, own = self._layout.everything, self._source if value.op != "noise" else self._key
        keys = [own] if NEURON in value.frames else sizes
        blocks: Mapping[Key, Block]
        if value.op == "field":
            blocks = self._fields.get(value.detail, {})
        elif value.op == "layer":
            blocks = {(key, ALL): Constant(float(_number(key))) for key in keys}
        else:
            blocks = {(key, key): Diagonal(1.0, sizes[key]) for key in keys}
        if NEURON in value.frames:
            blocks = {(self._key, at[1]): block for at, block in blocks.items() if at[0] == own}
        return Sparse(self._axis(value.axes[0]), sizes if value.axes[1:] else ANY, blocks)


def _number(key: int) -> int:
    """Rounding errors are inputs, and so in layer 0."""
    return 0 if key % 2 else key // 2
