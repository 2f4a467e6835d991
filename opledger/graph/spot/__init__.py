"""Spot checks: a few entries of an op's result, held to the reference in float64.

Nothing here needs the device or PyTorch, so an auditor who has a sample can judge it again.
"""

from opledger.graph.spot.judging import Judged, Sample, judge
from opledger.graph.spot.precision import Precision

__all__ = ["Judged", "Precision", "Sample", "judge"]
