"""A network's values and gradients at single points, in float64."""

from opledger.certify.network import Affine, Network, Relu
from opledger.certify.plan import Layout
from opledger.certify.runtime.blocks import block_of
from opledger.certify.runtime.lazy import unknown
from opledger.certify.runtime.sparse import ALL, ANY, Sparse, elementwise, matmul, scalar
from opledger.certify.runtime.tape import Tape
from opledger.graph.operators.machine import NUMPY, Machine


class Evaluation:
    """Each tape takes points as columns."""

    def __init__(self, network: Network, machine: Machine = NUMPY) -> None:
        layout, point = Layout(network), unknown(network.layers[0].size, 1)
        values, weights = [layout.column(0, block_of(point))], {}
        for number, layer in enumerate(network.layers):
            if isinstance(layer, Relu):
                source = elementwise("maximum", values[layer.source], scalar(0))
                values.append(layout.column(2 * number, source.at(2 * layer.source)))
            elif isinstance(layer, Affine):
                weights[number], bias = layout.affine(2 * number, layer)
                known = {key: block for each in values for key, block in each.blocks.items()}
                before = Sparse(layout.everything, ANY, known)
                values.append(elementwise("add", matmul(weights[number], before), bias))
        arrays = [each.array(2 * number) for number, each in enumerate(values)]
        self.layers = Tape([point], arrays, machine)
        self.scores = Tape([point], arrays[-1:], machine)

        direction = unknown(1, network.classes)
        slopes = Sparse(ANY, layout.everything, {(ALL, layout.last): block_of(direction)})
        for number, layer in reversed(list(enumerate(network.layers))):
            own = slopes.at(ALL, 2 * number)
            if isinstance(layer, Affine):
                more = matmul(
                    Sparse(ANY, weights[number].rows, {(ALL, 2 * number): own}), weights[number]
                )
            elif isinstance(layer, Relu):
                active = elementwise("greater", values[layer.source], scalar(0)).as_row()
                passed = Sparse(ANY, active.columns, {(ALL, 2 * layer.source): own})
                more = elementwise("where", active, passed, scalar(0))
            else:
                break
            slopes = elementwise("add", slopes, more)
        self.gradient = Tape([point, direction], [slopes.array(ALL, 0)], machine)
        """Of a row of weights times the scores."""
