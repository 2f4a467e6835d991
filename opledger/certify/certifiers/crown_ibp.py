"""CROWN-IBP: intervals for the hidden layers, and one back-substitution for the margins."""

from opledger.certify import Linear
from opledger.certify.certifiers.deeppoly import DeepPoly
from opledger.certify.certifiers.ibp import least, most


class CrownIbp(DeepPoly):
    def affine(self, value: Linear) -> None:
        if self.last:
            super().affine(value)
        else:
            self.lower, self.upper = value.map(least), value.map(most)
            self.below = self.above = value
