"""Gathering a graph's linear ops into as few affine layers as their structure allows."""

from math import prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from opledger.certify.network import Affine, Filters, Input, Layer, Relu, Weights, applied
from opledger.certify.runtime.lazy import Array
from opledger.graph.operators.shapes import require

MAX_MATRIX = 1 << 28
"""Elements of a matrix that the model does not hold, and that has to be made for it."""

Rows = NDArray[np.int64]


class Activation(NamedTuple):
    """A tensor that depends on the input."""

    affine: Affine
    places: Rows
    """In the tensor's shape: the example's number times the affine's size, plus the row."""


class Layers:
    def __init__(self, size: int, examples: int) -> None:
        self.layers: list[Layer] = [Input(size)]
        self.examples = examples
        self._made: dict[int, int] = {}
        """The layer of each affine that has one, by its identity."""

    def read(self, layer: int, shape: tuple[int, ...]) -> Activation:
        size = self.layers[layer].size
        return self.shaped(Affine({layer: np.ones(size)}, np.zeros(size), np.zeros(size), 0), shape)

    def shaped(self, affine: Affine, shape: tuple[int, ...]) -> Activation:
        return Activation(affine, np.arange(prod(shape)).reshape(shape))

    def rows(self, x: Activation) -> Rows:
        """The affine's row for each element of one example."""
        starts = np.arange(self.examples)[:, None] * x.affine.size
        rows: Rows = self.each(self._by_example(x.places) - starts)
        require(0 <= rows.min() <= rows.max() < x.affine.size, "it mixes a batch's examples")
        return rows

    def each(self, array: Any) -> Any:
        """One example's part of an array, flat, if all examples have the same."""
        parts = self._by_example(array)
        same = np.array_equal(parts[1:], parts[:-1], equal_nan=True)
        require(same, "it mixes a batch's examples, or treats them differently")
        return parts[0]

    def _by_example(self, array: Any) -> Any:
        fits = self.examples == 1 or array.shape[:1] == (self.examples,)
        require(fits, "it mixes a batch's examples")
        return array.reshape(self.examples, -1)

    def ordered(self, x: Activation) -> Affine:
        """An affine whose rows are the tensor's elements, in order."""
        rows, affine = self.rows(x), self.current(x.affine)
        if np.array_equal(rows, np.arange(affine.size)):
            return affine
        weights = {
            source: each[rows]
            for source, each in affine.weights.items()
            if not isinstance(each, Filters) and each.ndim == 2
        }
        if len(weights) == len(affine.weights):
            return affine._replace(weights=weights, bias=affine.bias[rows], bulk=affine.bulk[rows])
        picks = matrix(len(rows), affine.size)
        picks[np.arange(len(rows)), rows] = 1
        return self.through(affine, picks)

    def relu(self, x: Activation) -> Activation:
        self.layers.append(Relu(self.layer_of(x.affine), x.affine.size))
        return self.read(len(self.layers) - 1, ())._replace(places=x.places)

    def scaled(self, affine: Affine, factors: Array) -> Affine:
        if (factors == 1).all():
            return affine
        weights = {source: _scale_rows(each, factors) for source, each in affine.weights.items()}
        kept = {source: each for source, each in weights.items() if each is not None}
        if len(kept) < len(weights):
            return self.scaled(self._own_layer(affine), factors)
        # The factor itself may be rounded, or be a reciprocal or a root.
        errors = _errors(affine, 6, abs(factors).max())
        return Affine(kept, affine.bias * factors, affine.bulk * abs(factors), *errors)

    def shifted(self, affine: Affine, shifts: Array) -> Affine:
        if not shifts.any():
            return affine
        bias, bulk = affine.bias + shifts, affine.bulk + abs(shifts)
        return Affine(affine.weights, bias, bulk, *_errors(affine, 2, shift=abs(shifts).max()))

    def added(self, a: Affine, b: Affine) -> Affine:
        """Weights are never summed, as their rounding errors would not cancel with them."""
        if a.weights.keys() & b.weights.keys():
            a, b = (b, a) if _source_of(b) is not None else (a, b)
            b = self._own_layer(b)
        errors = max(a.roundings, b.roundings) + 1, a.gain + b.gain, a.underflows + b.underflows + 1
        return Affine({**a.weights, **b.weights}, a.bias + b.bias, a.bulk + b.bulk, *errors)

    def through(self, affine: Affine, weights: Weights) -> Affine:
        """After a matrix or a convolution."""
        (source, own), *others = affine.weights.items()
        diagonal = not others and isinstance(own, np.ndarray) and own.ndim == 1
        joined = _scale_columns(weights, np.asarray(own)) if diagonal else None
        if joined is None:
            return self.through(self._own_layer(affine), weights)
        taps = weights.taps if isinstance(weights, Filters) else weights
        rows = abs(taps).reshape(len(taps), -1)
        sizes = weights._replace(taps=abs(taps)) if isinstance(weights, Filters) else rows
        terms = int(np.count_nonzero(rows, axis=1).max())
        bias, bulk = applied(weights, affine.bias), applied(sizes, affine.bulk)
        return Affine({source: joined}, bias, bulk, *_errors(affine, terms + 1, rows.sum(1).max()))

    def layer_of(self, affine: Affine) -> int:
        affine = self.current(affine)
        if _source_of(affine) is None:
            self._own_layer(affine)
            return len(self.layers) - 1
        return next(iter(affine.weights))

    def _own_layer(self, affine: Affine) -> Affine:
        self.layers.append(affine)
        self._made[id(affine)] = len(self.layers) - 1
        return self.read(len(self.layers) - 1, ()).affine

    def current(self, affine: Affine) -> Affine:
        made = self._made.get(id(affine))
        return affine if made is None else self.read(made, ()).affine


def matrix(rows: int, columns: int) -> Array:
    require(rows * columns <= MAX_MATRIX, f"it would need a matrix of {rows:,} by {columns:,}")
    return np.zeros((rows, columns))


def _errors(
    affine: Affine, roundings: int, factor: float = 1, shift: float = 0
) -> tuple[int, float, float]:
    """Its last three fields, after an op that multiplies and adds at most so much."""
    gain = affine.gain * max(1, factor) + shift
    return affine.roundings + roundings, gain, affine.underflows * factor + roundings


def _source_of(affine: Affine) -> int | None:
    """The layer that it is, if it only stands for one."""
    return None if affine.roundings else next(iter(affine.weights))


def _by_channel(factors: Array, channels: int) -> Array | None:
    parts = factors.reshape(channels, -1)
    return parts[:, :1, None] if (parts == parts[:, :1]).all() else None


def _scale_rows(weights: Weights, factors: Array) -> Weights | None:
    if not isinstance(weights, Filters):
        return weights * (factors if weights.ndim == 1 else factors[:, None])
    each = _by_channel(factors, len(weights.taps))
    return None if each is None else weights._replace(taps=weights.taps * each[:, None])


def _scale_columns(weights: Weights, factors: Array) -> Weights | None:
    if not isinstance(weights, Filters):
        return weights * factors
    each = _by_channel(factors, weights.window.channels)
    return None if each is None else weights._replace(taps=weights.taps * each)
