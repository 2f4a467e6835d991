"""ZID: zonotopes for the first layers, intervals after them, and DeepPoly for the margins."""

from opledger.certify import Linear, Neuron
from opledger.certify.certifiers.deeppoly import DeepPoly
from opledger.certify.certifiers.ibp import least, most
from opledger.certify.certifiers.zonotope import Zonotope

ZONOTOPE_LAYERS = 4


class Zid(DeepPoly, Zonotope):
    def input(self, lower: float, upper: float) -> None:
        DeepPoly.input(self, lower, upper)
        Zonotope.input(self, lower, upper)

    def affine(self, value: Linear) -> None:
        self.below = self.above = value
        self.form = 0 * self.noise
        if self.last:
            DeepPoly.affine(self, value)
        elif self.layer <= ZONOTOPE_LAYERS:
            Zonotope.affine(self, value)
        else:
            self.lower, self.upper = value.map(least), value.map(most)

    def relu(self, x: Neuron) -> None:
        # Later layers do not read the form, so the compiler drops it there.
        Zonotope.relu(self, x)
        DeepPoly.relu(self, x)
