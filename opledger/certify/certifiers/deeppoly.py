"""DeepPoly, also known as CROWN: linear bounds, substituted all the way back to the inputs."""

from typing import Any

from opledger.certify import Certifier, Linear, Neuron


def from_below(neuron: Neuron, weight: float) -> Any:
    return weight * (neuron.below if weight >= 0 else neuron.above)


def from_above(neuron: Neuron, weight: float) -> Any:
    return weight * (neuron.above if weight >= 0 else neuron.below)


class DeepPoly(Certifier):
    lower: float
    upper: float
    below: Linear
    above: Linear

    def input(self, lower: Any, upper: Any) -> None:
        self.lower = self.below = lower
        self.upper = self.above = upper

    def affine(self, value: Linear) -> None:
        # Inputs are bounded by numbers, so only the constant is left at the end.
        self.lower = value.substitute(from_below).constant
        self.upper = value.substitute(from_above).constant
        self.below = self.above = value

    def relu(self, x: Neuron) -> None:
        self.lower, self.upper = max(x.lower, 0), max(x.upper, 0)
        self.relax(x.lower, x.upper, x, x)

    def relax(self, lower: float, upper: float, below: Linear, above: Linear) -> None:
        if lower >= 0:
            self.below, self.above = below, above
        elif upper <= 0:
            self.below = self.above = 0 * below
        else:
            self.below = below if upper > -lower else 0 * below
            self.above = upper / (upper - lower) * (above - lower)
