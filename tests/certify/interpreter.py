"""The compiler's oracle: calls a specification's rules on plain numbers, neuron by neuron."""

from collections import defaultdict
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from opledger.certify.language import (
    Certifier,
    Expression,
    Linear,
    Neuron,
    Replacement,
    Symbolic,
    apply_rule,
    conform,
    value_of,
)
from opledger.certify.network import (
    Affine,
    Input,
    Network,
    Relu,
    as_block,
    margin_matrices,
    written_out,
)
from opledger.certify.runtime.lazy import Array


class _Sum(NamedTuple):
    constant: Any
    terms: dict[tuple[int, int], Any]
    """The coefficients, by the layer and the place of a neuron or of its noise symbol."""


def interpret(
    certifier: type[Certifier], network: Network, lower: Array, upper: Array, label: int
) -> list[tuple[Array, Array]]:
    """Each layer's bounds for one box of inputs, with no allowance for rounding."""
    algebra, bounds = _Interpreter(), []
    for number, layer in enumerate(network.layers):
        last = number == len(network.layers) - 1
        arguments: list[tuple[Any, ...]]
        match layer:
            case Input():
                arguments = list(zip(lower, upper, strict=True))
            case Relu():
                arguments = [(algebra.neurons[layer.source, at],) for at in range(layer.size)]
            case Affine():
                margins = margin_matrices(np.array([label]), layer.size)[0] if last else None
                arguments = [(Linear(algebra, each),) for each in _sums(network, layer, margins)]
        made = []
        for at, given in enumerate(arguments):
            variable = _Sum(np.float64(0), {(number, at): np.float64(1)})
            neuron = certifier(algebra, np.float64(number), last, Symbolic(algebra, variable))
            with np.errstate(all="ignore"):
                made.append(apply_rule(neuron, type(layer).__name__.lower(), *given))
            facts = made[-1] | {"layer": np.float64(number)}
            algebra.neurons[number, at] = Neuron(algebra, variable, facts)
        ends = (np.array([each[end] for each in made], float) for end in ("lower", "upper"))
        bounds.append((next(ends), next(ends)))
    return bounds


def _sums(network: Network, layer: Affine, margins: Array | None) -> list[_Sum]:
    sums = [_Sum(bias, {}) for bias in (layer.bias if margins is None else margins @ layer.bias)]
    for source, weights in layer.weights.items():
        matrix = written_out(as_block(weights), layer.size, network.layers[source].size)
        for each, row in zip(sums, matrix if margins is None else margins @ matrix, strict=True):
            each.terms.update({(source, int(at)): row[at] for at in np.flatnonzero(row)})
    return sums


class _Interpreter:
    def __init__(self) -> None:
        self.neurons: dict[tuple[int, int], Neuron] = {}

    def is_number(self, value: object) -> bool:
        return isinstance(value, Real)

    def lift(self, number: Any, kind: type[Expression]) -> _Sum:
        return _Sum(np.float64(number), {})

    def add(self, *sums: _Sum) -> _Sum:
        terms: dict[tuple[int, int], Any] = defaultdict(float)
        for each in sums:
            for variable, coefficient in each.terms.items():
                terms[variable] += coefficient
        return _Sum(sum(each.constant for each in sums), {k: v for k, v in terms.items() if v})

    def multiply(self, value: _Sum, number: Any) -> _Sum:
        terms = {key: coefficient * number for key, coefficient in value.terms.items() if number}
        return _Sum(value.constant * number, terms)

    def constant(self, value: _Sum) -> Any:
        return value.constant

    def map(self, expression: Expression, replace: Replacement) -> Any:
        total, terms = value_of(expression)
        for key, coefficient in terms.items():
            noise = Symbolic(self, _Sum(np.float64(0), {key: np.float64(1)}))
            variable = self.neurons[key] if isinstance(expression, Linear) else noise
            total = total + replace(variable, coefficient)
        return total

    def substitute(self, expression: Linear, replace: Replacement) -> _Sum:
        whole: _Sum = value_of(expression)
        for layer in range(max(self.neurons)[0], -1, -1):
            rest = {key: each for key, each in whole.terms.items() if key[0] != layer}
            replaced = (
                value_of(conform(self, replace(self.neurons[key], each), Linear, "A replacement"))
                for key, each in whole.terms.items()
                if key[0] == layer
            )
            whole = self.add(_Sum(whole.constant, rest), *replaced)
        return whole
