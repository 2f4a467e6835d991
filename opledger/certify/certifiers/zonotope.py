"""Zonotopes, as in DeepZ: each input and each undecided ReLU brings one noise symbol."""

from opledger.certify import Certifier, Linear, Neuron, Symbolic


class Zonotope(Certifier):
    lower: float
    upper: float
    form: Symbolic

    def input(self, lower: float, upper: float) -> None:
        self.lower, self.upper = lower, upper
        self.form = (lower + upper) / 2 + (upper - lower) / 2 * self.noise

    def affine(self, value: Linear) -> None:
        self.form = value.map(lambda neuron, weight: weight * neuron.form)
        self.lower = self.form.map(lambda _, weight: -abs(weight))
        self.upper = self.form.map(lambda _, weight: abs(weight))

    def relu(self, x: Neuron) -> None:
        self.lower, self.upper = max(x.lower, 0), max(x.upper, 0)
        if x.lower >= 0:
            self.form = x.form
        elif x.upper <= 0:
            self.form = 0 * x.form
        else:
            slope = x.upper / (x.upper - x.lower)
            self.form = slope * x.form - slope * x.lower / 2 * (1 + self.noise)
