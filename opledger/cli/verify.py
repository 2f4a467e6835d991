"""`opledger verify`."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from contextlib import ExitStack
from itertools import chain
from typing import Any

from msgspec.structs import asdict
from threadpoolctl import threadpool_limits

from opledger.audit import Report, RunState, verify
from opledger.audit.late import with_late_gaps
from opledger.audit.parents import read_parents
from opledger.audit.samples import with_samples
from opledger.audit.verify import RunReport
from opledger.cli.attestation import attestation_json, show_devices
from opledger.cli.checks import checks_json, show_checks, show_witness
from opledger.cli.terminal import (
    counting,
    err,
    gaps_json,
    out,
    print_json,
    say,
    show_findings,
    show_gaps,
    table,
)
from opledger.errors import UsageError
from opledger.storage.identity import trusted_keys
from opledger.storage.imported import CAVEAT
from opledger.storage.policy import read_policy
from opledger.storage.records import Purpose
from opledger.storage.store import Store
from opledger.words import flops, plural

_NO_ROOT = (
    "a latest run that was deleted whole, or a ledger that its signer wrote again, would pass too. "
    "Ask for the root that the run printed."
)


def verify_ledger(
    ledger: str,
    run: str | None,
    trust: Sequence[str],
    root: str | None,
    policy: str | None,
    parents: Sequence[str],
    address: str | None,
    json: bool,
    samples: str | None = None,
) -> int:
    store, keys = Store.existing(ledger), trusted_keys(trust)
    options = verify_options(keys, run, root, policy, parents)
    with ExitStack() as stack:
        if address is not None:
            from opledger.cluster.connection import connect

            stack.enter_context(connect(address))
            from opledger.cluster.services import cluster_pool

            options["pool"] = cluster_pool()
        report = verify_with_progress(store, keys, **options)
    if samples is not None:
        report = with_samples(report, store, samples)
    report = with_late_gaps(report, options["policy"])
    if json:
        print_json(report_json(report))
    else:
        show_report(report, against_root=root is not None)
        if report.ok and trust and root is None:
            say(out, "No --root:", "yellow", _NO_ROOT)
    return int(not report.ok)


def verify_options(
    keys: Set[bytes], run: str | None, root: str | None, policy: str | None, parents: Sequence[str]
) -> dict[str, Any]:
    if root is not None and not re.fullmatch("[0-9a-fA-F]{64}", root.strip()):
        raise UsageError(
            f"{root} is not a root. Give the 64 hexadecimal digits that the run printed."
        )
    rules = None if policy is None else read_policy(policy)
    if rules and (rules.audit_every or rules.stop_on_violation):
        say(err, "Not checked:", "yellow", "audit_every and stop_on_violation only steer a run.")
    return {
        "run": run,
        "root": None if root is None else bytes.fromhex(root),
        "policy": rules,
        "parents": read_parents(parents, keys) if parents else None,
    }


def verify_with_progress(store: Store, keys: Set[bytes], **options: Any) -> Report:
    # A proof's products are small, and on a busy machine BLAS's threads slow them tenfold.
    with counting("Deriving the verdicts again") as progress, threadpool_limits(1, "blas"):
        return verify(store, keys, progress=progress, **options)


def report_json(report: Report) -> dict[str, Any]:
    return {
        "ok": report.ok,
        "findings": report.findings,
        "gaps": [gap for run in report.runs for gap in gaps_json(run.run, run.gaps)],
        "runs": [
            {k: v for k, v in asdict(run).items() if k != "gaps"}
            | {"attestation": run.attestation and attestation_json(run.attestation)}
            | {"checks": checks_json(run.checks, run.flops)}
            for run in report.runs
        ],
        "ignored": report.ignored,
    }


def _state(run: RunReport, findings: int) -> str:
    """A whole log may be that of a job that went wrong. Nothing says how an imported one ended."""
    if run.state is RunState.COMPLETE and run.purpose is Purpose.IMPORTED:
        state = str(run.purpose)
    else:
        state = run.state + f" ({run.purpose})" * (run.purpose is not Purpose.WORKLOAD)
    if findings and run.state is RunState.COMPLETE:
        return f"{state}, with {plural(findings, 'finding')}"
    return state


def show_report(report: Report, against_root: bool = False) -> None:
    counts = Counter(finding.run for finding in report.findings)
    table(
        ["Run", "State", "Devices", "Ops", "Audits", "FLOPs"],
        (
            [
                r.run,
                _state(r, counts[r.run]),
                f"{r.devices:,}",
                f"{r.ops:,}",
                f"{r.audits:,}",
                flops(r.flops),
            ]
            for r in report.runs
        ),
        right=range(2, 6),
    )
    out.print()
    findings = defaultdict(list)
    for finding in report.findings:
        findings[finding.run].append(finding)
    for run in report.runs:
        own = findings.pop(run.run, [])
        if (own or run.gaps or run.attestation or run.checks) and len(report.runs) > 1:
            out.print(f"In run {run.run}:")
        if run.attestation:
            show_devices(run.attestation)
        show_checks(run.checks, run.flops)
        show_witness(run.checks)
        show_gaps(run.gaps)
        show_findings(out, own)
    if findings and len(report.runs) > 1:
        out.print("In the ledger:")
    for name in report.ignored:
        say(out, "Ignored:", "dim", f"{name} is no part of the ledger.")
    show_findings(out, chain(*findings.values()))
    if report.ok:
        checked = "Every seal holds, and every verdict follows from the ops."
        say(out, "Verified.", "bold green", checked + " The root matches." * against_root)
        if any(run.purpose is Purpose.IMPORTED for run in report.runs):
            say(out, "Imported:", "yellow", CAVEAT)
    else:
        if len(report.runs) > 1 and not all(counts[run.run] for run in report.runs):
            out.print("To check one run and what it builds on, pass --run ID.", style="dim")
        say(out, "NOT VERIFIED:", "bold red", f"{plural(len(report.findings), 'finding')}.")
