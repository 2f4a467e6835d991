"""The verdict in plain words: what was checked, on whose word, and what was not."""

from collections import defaultdict
from collections.abc import Iterable, Sequence, Set
from dataclasses import dataclass
from typing import NamedTuple

from opledger.audit import Report, RunState
from opledger.audit.limits import UNCHECKED
from opledger.audit.policy import is_violation
from opledger.findings import Finding
from opledger.storage.policy import Policy
from opledger.storage.records import Purpose
from opledger.storage.streams import name_ranks
from opledger.words import plural

LISTED = 30
"""Findings or gaps of one kind."""

_UNSOUND = {
    RunState.DAMAGED: "has files that were changed, lost or added, or that cannot be right",
    RunState.UNTRUSTED: "is signed by a key that was not trusted, so anyone could have written it",
    RunState.INCOMPLETE: "is incomplete: it is still running, it died, or its end was cut off",
}


@dataclass(frozen=True)
class Basis:
    """What the verification was given. `own` is the identity on the machine that made it."""

    trusted: Set[bytes]
    own: Set[bytes] = frozenset()
    run: str | None = None
    root: bytes | None = None
    policy: Policy | None = None


class Kind(NamedTuple):
    """Findings or gaps with one code: the first few, each with its run, and how many there are."""

    code: str
    listed: list[tuple[str | None, str]]
    total: int


def kinds(entries: Iterable[tuple[str, str | None, str]]) -> list[Kind]:
    by_code = defaultdict(list)
    for code, run, message in entries:
        by_code[code].append((run, message))
    return [Kind(code, alike[:LISTED], len(alike)) for code, alike in by_code.items()]


def headline(report: Report) -> str:
    if not report.ok:
        return "Not verified"
    is_imported = all(run.purpose is Purpose.IMPORTED for run in report.runs)
    return "Imported, and unchanged since" if is_imported else "Verified"


def reasons(report: Report) -> list[str]:
    """Why a ledger did not pass, or what it means that it did."""
    said = []
    if report.ok:
        said.append("Every seal holds, and every signed figure follows from the recorded ops.")
    for state, problem in _UNSOUND.items():
        if not report.ok and (runs := [run.run for run in report.runs if run.state is state]):
            said.append(f"{_subject(runs, report)} {problem}.")
    if any(map(is_violation, report.findings)):
        said.append("A policy or a declaration was broken.")
    if any(finding.code == UNCHECKED for finding in report.findings):
        said.append("A limit of a policy could not be checked, as some compute is left out.")
    if any(finding.code == "unknown-root" for finding in report.findings):
        said.append("The root that was given does not cover these runs.")
    unsound = {
        run.run for run in report.runs if run.state in (RunState.DAMAGED, RunState.UNTRUSTED)
    }
    others = [
        finding
        for finding in report.findings
        if finding.run not in unsound and not is_violation(finding)
        if finding.code not in ("incomplete", "unknown-root", UNCHECKED)
    ]
    if others or not said:
        others = others or report.findings
        ranks = {rank for finding in others for rank in finding.devices}
        is_one_run = len({finding.run for finding in others}) == 1
        named = f", and point to {name_ranks(ranks)}" if ranks and is_one_run else ""
        said.append(f"The checks found {plural(len(others), 'problem')}{named}.")
    if failed := [run.run for run in report.runs if run.state is RunState.FAILED]:
        said.append(f"{_subject(failed, report)} has a script that ended with an error.")
    if imported := [run.run for run in report.runs if run.purpose is Purpose.IMPORTED]:
        said.append(
            f"{_subject(imported, report)} was imported from another tool's files: "
            "its seal proves nothing about the time before the import."
        )
    return said


def _subject(runs: Sequence[str], report: Report) -> str:
    if len(runs) > 1:
        return f"Each of {len(runs):,} runs"
    return "The run" if len(report.runs) == 1 else f"Run {runs[0]}"


def finding_kinds(findings: Iterable[Finding]) -> list[Kind]:
    return kinds((finding.code, finding.run, finding.message) for finding in findings)


def gap_kinds(report: Report) -> list[Kind]:
    return kinds((gap.code, run.run, gap.message) for run in report.runs for gap in run.gaps)
