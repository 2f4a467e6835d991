"""Interval bound propagation."""

from opledger.certify import Certifier, Linear, Neuron


def least(neuron: Neuron, weight: float) -> float:
    bound: float = neuron.lower if weight >= 0 else neuron.upper
    return weight * bound


def most(neuron: Neuron, weight: float) -> float:
    bound: float = neuron.upper if weight >= 0 else neuron.lower
    return weight * bound


class Intervals(Certifier):
    lower: float
    upper: float

    def input(self, lower: float, upper: float) -> None:
        self.lower, self.upper = lower, upper

    def affine(self, value: Linear) -> None:
        self.lower, self.upper = value.map(least), value.map(most)

    def relu(self, x: Neuron) -> None:
        self.lower, self.upper = max(x.lower, 0), max(x.upper, 0)
