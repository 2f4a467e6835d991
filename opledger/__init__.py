"""Show what a GPU cluster really computed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from opledger.analysis.ledger import Ledger, LedgerWarning, open
    from opledger.analysis.sealed import LedgerError
    from opledger.api import attest_devices, declare_flops, declare_training_step, record
    from opledger.graph import register_formula
    from opledger.recorder import checkpoint, declare, load, request_audit
    from opledger.train import AuditError, attach

__all__ = [
    "AuditError",
    "Ledger",
    "LedgerError",
    "LedgerWarning",
    "attach",
    "attest_devices",
    "checkpoint",
    "declare",
    "declare_flops",
    "declare_training_step",
    "load",
    "open",
    "record",
    "register_formula",
    "request_audit",
]

# Every workload imports this package, so nothing is loaded before it is used.
_HOMES = {
    **dict.fromkeys(("attest_devices", "declare_flops", "declare_training_step", "record"), "api"),
    **dict.fromkeys(("checkpoint", "declare", "load", "request_audit"), "recorder"),
    **dict.fromkeys(("Ledger", "LedgerError", "LedgerWarning", "open"), "analysis.ledger"),
    **dict.fromkeys(("AuditError", "attach"), "train"),
    "register_formula": "graph",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
