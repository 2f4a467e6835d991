"""Robustness certifiers: specifications in Python, their compiler and its runtime.

These names are all that a specification needs.
"""

from opledger.certify.language import Certifier, Linear, Neuron, Symbolic

__all__ = ["Certifier", "Linear", "Neuron", "Symbolic"]
