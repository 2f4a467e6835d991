"""A network as certifiers see it: flat layers of neurons, each an input, affine or a ReLU."""

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from opledger.certify.runtime.blocks import Block, Constant, Diagonal, Kernel, block_of, values
from opledger.certify.runtime.lazy import Array, Data, expanded, known
from opledger.certify.runtime.products import matmul
from opledger.certify.runtime.tape import Tape
from opledger.certify.runtime.windows import Window
from opledger.graph.operators.shapes import Shape


class Filters(NamedTuple):
    taps: Array
    """As (filter, channel, height, width)."""
    window: Window


Weights: TypeAlias = Array | Filters
"""A matrix with a row for each neuron, the diagonal of one, or a convolution."""


class Input(NamedTuple):
    size: int


class Affine(NamedTuple):
    """The sum of a bias and of earlier layers, by their numbers, each through its weights."""

    weights: Mapping[int, Weights]
    bias: Array
    bulk: Array
    """The sum of the magnitudes that went into the bias."""
    roundings: int
    """The most times that the model rounds any one term on its way here."""
    gain: float = 1
    """No value on the way is more than so many times the largest source, or than this itself."""
    underflows: float = 0
    """The roundings on the way, each times the most that later factors can enlarge it."""

    @property
    def size(self) -> int:
        return len(self.bias)


class Relu(NamedTuple):
    source: int
    size: int


Layer: TypeAlias = Input | Affine | Relu


class Network(NamedTuple):
    """Its first layer is its only input, and its last is affine and gives the classes' scores."""

    layers: tuple[Layer, ...]
    shape: Shape
    """Of one input."""
    dtype: str
    """The least precise that the model computes in."""

    @property
    def classes(self) -> int:
        return self.layers[-1].size


def as_block(weights: Weights) -> Block:
    if isinstance(weights, Filters):
        taps = weights.taps.reshape(len(weights.taps), -1).T
        return Kernel(known(taps[:, :, None]), weights.window)
    if weights.ndim == 1:
        return Diagonal(_column(weights), len(weights))
    return block_of(known(weights))


def as_column(vector: Array) -> Block:
    return block_of(_column(vector))


def _column(vector: Array) -> Data:
    return float(vector[0]) if (vector == vector[0]).all() else known(vector[:, None])


def written_out(block: Block, rows: int, columns: int) -> Array:
    if isinstance(block, Constant):
        return np.full((rows, columns), block.data)
    return np.array(Tape((), [expanded(values(block), rows, columns)])()[0][0])


def applied(weights: Weights, vector: Array) -> Array:
    if not isinstance(weights, Filters):
        return weights * vector if weights.ndim == 1 else weights @ vector
    block = as_block(weights)
    assert isinstance(block, Kernel)
    return written_out(matmul(block, as_column(vector), len(vector)), block.rows, 1)[:, 0]


def margin_matrices(labels: NDArray[np.int64], classes: int) -> Array:
    """For each label, the rows that take each other class from it, in ascending order."""
    others = np.arange(classes - 1) + (np.arange(classes - 1) >= labels[:, None])
    rows = np.zeros((len(labels), classes - 1, classes))
    np.put_along_axis(rows, others[:, :, None], -1.0, 2)
    rows[np.arange(len(labels)), :, labels] = 1.0
    return rows
