"""A page about a ledger: one file, with no script, that asks the network for nothing."""

from opledger.analysis.report.contents import Contents, gather
from opledger.analysis.report.page import render
from opledger.analysis.report.verdict import Basis

__all__ = ["Basis", "Contents", "gather", "render"]
