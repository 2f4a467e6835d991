"""What a reader must know before believing an answer."""

from collections.abc import Sequence

from opledger.analysis.lineage import is_imported
from opledger.audit import History
from opledger.storage.imported import CAVEAT

UNVERIFIED = (
    "Not verified: what is read is checked against its seals, but nothing has checked who signed "
    "them, or that the verdicts follow from the ops."
)


def imported(history: History, runs: Sequence[str]) -> list[str]:
    found = [run for run in runs if is_imported(history, run)]
    return [f"Imported, not recorded: {_listed(found)}. {CAVEAT}"] if found else []


def failed(history: History, runs: Sequence[str]) -> list[str]:
    findings = {run: found for run in runs if (found := history.findings(run))}
    codes = ", ".join(sorted({each.code for found in findings.values() for each in found}))
    return [f"There are findings ({codes}) in {_listed(list(findings))}."] if findings else []


def _listed(runs: Sequence[str]) -> str:
    more = f" and {len(runs) - 3:,} more" * (len(runs) > 3)
    return f"run{'s' * (len(runs) > 1)} {', '.join(runs[:3])}{more}"
