"""`opledger run`. While the script runs, the terminal is its own, and we only add whole lines."""

import contextlib
import shlex
import signal
from typing import Any

from msgspec.structs import replace

from opledger.analysis.lineage import lineages
from opledger.audit import History, Verdict, bearing_on
from opledger.audit.verdict import CUT_SHORT
from opledger.cli.checks import checks_json, show_checks
from opledger.cli.lineage import show_checkpoints
from opledger.cli.terminal import (
    err,
    gaps_json,
    out,
    print_json,
    say,
    show_findings,
    show_gaps,
    working,
)
from opledger.cluster import Job, Outcome, launch
from opledger.findings import Finding
from opledger.storage.identity import spell_key
from opledger.storage.store import Store
from opledger.words import flops, plural


class Announcer:
    def __init__(self, ledger: str) -> None:
        self._audit = shlex.join(["opledger", "audit", ledger])

    def working(self, what: str) -> contextlib.AbstractContextManager[object]:
        return working(what)

    def started(self, run: str, devices: int, kind: str) -> None:
        self._line(
            "bold", f"run {run} on {plural(devices, 'GPU' if kind == 'gpu' else 'CPU worker')}"
        )

    def audited(self, verdict: Verdict) -> None:
        saved = verdict.conclusion.checkpoints
        parts = [plural(verdict.conclusion.ops, "op")]
        if saved:
            others = f" and {len(saved) - 1} more" * (len(saved) > 1)
            name = dict(verdict.conclusion.paths).get(
                saved[-1].number, saved[-1].path or "a buffer"
            )
            figure = "at least " * saved[-1].at_least + flops(saved[-1].flops)
            parts.append(f"{name} ({figure} FLOPs){others}")
        outcome = "passed" if verdict.ok else "FAILED"
        self._line(
            "green" if verdict.ok else "red",
            f"audit {verdict.number} {outcome}: {', '.join(parts)}",
        )
        if not verdict.closing:
            for finding in verdict.findings:
                self.problem(finding.message)
            for wait in verdict.waits:
                self._line("yellow", wait.message)
            if verdict.waits and verdict.ok:
                self._line("yellow", f"If the job hangs, `{self._audit}` names the rank at fault.")

    def problem(self, message: str) -> None:
        self._line("bold red", message)

    def _line(self, style: str, message: str) -> None:
        # A terminal that has gone away must not keep the run from being sealed.
        with contextlib.suppress(OSError, SystemExit):
            say(err, "opledger:", style, message)


def run_job(job: Job, ledger: str, json: bool) -> int:
    outcome = launch(job, ledger, Announcer(Store(ledger).location))
    result = report_run(Store(ledger), outcome, show=not json)
    if json:
        print_json(result)
    return 3 if outcome.failed else int(not result["ok"])


def report_run(store: Store, outcome: Outcome, show: bool) -> dict[str, Any]:
    names = [*outcome.earlier, outcome.run]
    history = History(store).read(bearing_on(store, names))
    run = history.runs.get(outcome.run)
    before = [finding for name in outcome.earlier for finding in history.findings(name)]
    unexcused = history.unexcused([outcome.run])
    cut_short = [f for f in before if f.code in CUT_SHORT and f.run not in unexcused]
    findings = [*(f for f in before if f not in cut_short), *history.findings(outcome.run)]
    checkpoints = lineages(history, names)
    by_run = {name: history.gaps(history.runs[name]) for name in names if name in history.runs}
    gaps = [gap for each in by_run.values() for gap in each]
    last = run.verdicts[-1] if run and run.verdicts else None
    root = last.root.hex() if last else None
    checks = (last.conclusion.checks, last.conclusion.flops.total) if last else ({}, 0)
    key = spell_key(run.opening.operator) if run else None
    if show:
        out.print()
        show_checkpoints(checkpoints)
        out.print()
        show_checks(*checks)
        show_gaps(gaps)
        show_findings(out, (f if f.run == outcome.run else _with_run(f) for f in findings))
        if outcome.earlier:
            for finding in cut_short:
                say(out, "Earlier:", "yellow", _with_run(finding).message)
            last_run = f"{len(outcome.earlier)}. Check the job with `verify --run {outcome.run}`."
            say(out, "Restarts:", "yellow", last_run)
        if outcome.failed or outcome.stopped:
            say(out, "Script: ", "bold red", _failure(outcome))
        verdict = f"FAILED, with {plural(len(findings), 'finding')}" if findings else "passed"
        verdict += f" and {plural(len(gaps), 'gap')}" * bool(gaps and findings)
        verdict += f", with {plural(len(gaps), 'gap')}" * bool(gaps and not findings)
        verdict += " (the log is whole, though the script failed)" * (
            outcome.failed and not findings
        )
        say(out, "Verdict:", "bold red" if findings else "bold green", verdict)
        if root and key:
            say(out, "Root:   ", "bold", root)
            say(out, "Key:    ", "bold", key)
            out.print(
                "Publish both. An auditor runs: opledger verify LEDGER --trust KEY --root ROOT",
                style="dim",
            )
    return {
        "ok": not findings,
        "run": outcome.run,
        "earlier": outcome.earlier,
        "earlier_findings": cut_short,
        "exits": [exit.status for exit in outcome.exits],
        "root": root,
        "key": key,
        "checkpoints": checkpoints,
        "checks": checks_json(*checks),
        "findings": findings,
        "gaps": [gap for name, each in by_run.items() for gap in gaps_json(name, each)],
    }


def _with_run(finding: Finding) -> Finding:
    return replace(finding, message=f"{finding.run}: {finding.message}")


def _failure(outcome: Outcome) -> str:
    if outcome.stopped:
        return "stopped by the policy"
    if outcome.lost:
        return f"the ranks on {', '.join(outcome.lost)} were lost"
    if outcome.first_failure is None:
        return "stopped by a signal to the launcher"
    status = outcome.exits[outcome.first_failure].status
    how = (
        f"exited with status {status}"
        if status > 0
        else f"was killed ({signal.strsignal(-status)})"
    )
    return f"rank {outcome.first_failure} {how}; its own output is above"
