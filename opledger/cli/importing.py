"""`opledger import`."""

import shlex
from collections.abc import Sequence
from typing import Any

from msgspec.structs import asdict

from opledger.analysis.traces.sealing import import_files
from opledger.audit import History, Run
from opledger.cli.terminal import (
    counting,
    gaps_json,
    out,
    print_json,
    say,
    show_findings,
    show_gaps,
)
from opledger.findings import Finding
from opledger.storage.imported import Imported, imported
from opledger.storage.policy import read_policy
from opledger.storage.store import Store
from opledger.words import flops, plural, safe


def show_import(files: Sequence[str], ledger: str, policy: str | None, json: bool) -> int:
    store, rules = Store(ledger), None if policy is None else read_policy(policy)
    with counting("Importing") as progress:
        run = import_files(files, store, rules, progress)
    statement, findings = imported(run.opening), History(store).read([run.id]).findings(run.id)
    assert statement
    if json:
        print_json(_as_json(run, statement, store, findings))
        return int(bool(findings))

    conclusion = run.verdicts[-1].conclusion
    ranks = f"{len(statement.sources):,} of " * bool(statement.missing)
    ranks += plural(len(run.opening.devices), "rank")
    say(out, "Imported", "bold", f"{statement.format} of {ranks} as run {run.id}.")
    figures = conclusion.flops
    counted = f", {flops(figures.total)} FLOPs ({flops(figures.tensor_math)} in tensor math)"
    out.print(plural(conclusion.ops, "op") + counted * bool(figures.total) + ".\n")
    show_gaps(run.gaps())
    show_findings(out, findings)
    if findings:
        say(out, "The audit failed:", "bold red", f"{plural(len(findings), 'finding')}.")
    else:
        say(out, "The audit passed.", "bold green", "It covers only what the files hold.")
    place = safe(shlex.quote(ledger))
    out.print(f"Next: opledger report {place} -o report.html", style="dim")
    return int(bool(findings))


def _as_json(
    run: Run, statement: Imported, store: Store, findings: list[Finding]
) -> dict[str, Any]:
    verdict = run.verdicts[-1]
    return {
        "ok": not findings,
        "run": run.id,
        "ledger": store.location,
        "imported": True,
        "format": statement.format,
        "devices": len(run.opening.devices),
        "missing": statement.missing,
        "sources": [
            {name: value for name, value in asdict(source).items() if name != "standings"}
            for source in statement.sources
        ],
        "ops": verdict.conclusion.ops,
        "flops": verdict.conclusion.flops.total,
        "flops_by_category": verdict.conclusion.flops._asdict(),
        "root": verdict.root.hex(),
        "findings": findings,
        "gaps": gaps_json(run.id, run.gaps()),
    }
