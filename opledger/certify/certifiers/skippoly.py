"""SkipPoly: DeepPoly in which a ReLU's bounds skip the layer before it, which halves the steps."""

from opledger.certify import Neuron
from opledger.certify.certifiers.deeppoly import DeepPoly


class SkipPoly(DeepPoly):
    def relu(self, x: Neuron) -> None:
        self.lower, self.upper = max(x.lower, 0), max(x.upper, 0)
        self.relax(x.lower, x.upper, x.below, x.above)
