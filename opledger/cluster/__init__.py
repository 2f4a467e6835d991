"""Launching a run on Ray. No other package imports Ray, and this one only once it is configured."""

from opledger.cluster.launch import Job, Outcome, launch
from opledger.cluster.placement import Shape

__all__ = ["Job", "Outcome", "Shape", "launch"]
