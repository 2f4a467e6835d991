"""`opledger status`, `audit` and `recover`."""

from msgspec.structs import replace
from rich.console import Console

from opledger.analysis.status import Status, status_of
from opledger.audit import History, Verdict, bearing_on
from opledger.audit.control import is_live, request_audit
from opledger.audit.recovery import recover
from opledger.cli.checks import checks_json, show_checks
from opledger.cli.terminal import (
    gaps_json,
    out,
    print_json,
    say,
    show_findings,
    show_gaps,
    table,
    working,
)
from opledger.errors import UsageError
from opledger.storage.identity import identity
from opledger.storage.imported import CAVEAT
from opledger.storage.policy import duration
from opledger.storage.records import Purpose
from opledger.storage.store import Store
from opledger.words import flops, plural

_DEVICES_ON_SCREEN = 16


def show_status(ledger: str, run: str | None, json: bool) -> int:
    store = Store.existing(ledger)
    runs = store.select(run)
    history = History(store).read(store.runs())
    shown = [status_of(history, name) for name in runs]
    shown.sort(key=lambda status: status.started.timestamp() if status.started else 0)
    if json:
        print_json(shown)
    else:
        headers = [
            "Run",
            "State",
            "Script",
            "Devices",
            "Ops sealed",
            "FLOPs audited",
            "Saves",
            "Last verdict",
        ]
        table(headers, map(_row, shown), right=range(3, 7))
        _show_details(shown[-1])
    return int(any(status.state == "damaged" for status in shown))


def _row(status: Status) -> list[str]:
    last = status.verdict
    verdict = (
        f"{last.number} {'passed' if last.ok else 'FAILED'}, {last.time:%H:%M:%S} UTC"
        if last
        else ""
    )
    ops = sum(device.ops or 0 for device in status.devices)
    figures = [
        f"{len(status.devices):,}",
        f"{ops:,}",
        flops(status.flops),
        f"{status.checkpoints:,}",
    ]
    state = status.state + " (imported)" * (status.purpose is Purpose.IMPORTED)
    return [status.run, state, status.script, *figures, verdict]


def _show_details(status: Status) -> None:
    """Of the latest run. The devices that are furthest behind come first."""
    if status.state in ("live", "open"):
        behind = sorted(status.devices, key=lambda device: device.ops or 0)[:_DEVICES_ON_SCREEN]
        out.print()
        rows = (
            [str(d.device), d.kind, f"{d.ops or 0:,}", "" if d.exit is None else str(d.exit)]
            for d in behind
        )
        table(["Device", "Kind", "Ops sealed", "Exit"], rows, right=(0, 2, 3))
    if status.purpose is Purpose.IMPORTED:
        say(out, "Imported:", "yellow", CAVEAT)
    show_findings(out, status.findings)
    for wait in status.waits:
        say(out, "Waiting:", "yellow", wait.message)


def audit_now(ledger: str, run: str | None, stall_after: str, json: bool) -> int:
    patience = int(duration(stall_after, "--stall-after") * 1e6)
    store = Store.existing(ledger)
    live = [name for name in store.select(run) if is_live(name)]
    if len(live) > 1:
        raise UsageError(f"Several runs are live. Pick one with --run: {', '.join(live)}.")
    with working("Auditing"):
        number = request_audit(live[0], patience) if live else None
    if number is None:
        raise UsageError(
            f"No run in {store.location} takes audits on this machine, for this user. "
            "Name the live job's ledger, or check a run that has ended with `opledger verify`."
        )
    history = History(store).read(bearing_on(store, live))
    if damage := history.damage.get(live[0]):
        raise UsageError(f"The audit cannot be read: {damage.message} Run `opledger verify`.")
    audited = history.runs[live[0]].up_to(number)
    findings = [*audited.audit_findings(), *history.limit_findings(audited)]
    verdict = replace(audited.verdicts[-1], ok=not findings)
    checks = verdict.conclusion.checks, verdict.conclusion.flops.total
    if json:
        figures = {"ops": verdict.conclusion.ops, "flops": verdict.conclusion.flops.total}
        print_json(
            {"ok": verdict.ok, "run": verdict.run, "audit": number, "root": verdict.root.hex()}
            | figures
            | {
                "checks": checks_json(*checks),
                "findings": findings,
                "waits": verdict.waits,
                "gaps": gaps_json(verdict.run, history.gaps(audited)),
            }
        )
    else:
        show_checks(*checks)
        show_gaps(history.gaps(audited))
        show_findings(out, findings)
        _show_verdict(out, verdict)
    return int(not verdict.ok)


def recover_runs(ledger: str, run: str | None, json: bool) -> int:
    store = Store.existing(ledger)
    with working("Auditing the stored logs"):
        verdicts = recover(store, identity(), store.select(run))
    rows = [
        {
            "run": verdict.run,
            "audit": verdict.number,
            "ops": verdict.conclusion.ops,
            "checkpoints": len(verdict.conclusion.checkpoints),
            "root": verdict.root.hex(),
        }
        for verdict in verdicts
    ]
    if json:
        print_json(rows)
    elif rows:
        cells = ([str(value) for value in row.values()] for row in rows)
        table(["Run", "Audit", "Ops", "New checkpoints", "Root"], cells, right=(1, 2, 3))
    else:
        out.print("No run of yours has died with ops that no audit covers.")
    return 0


def _show_verdict(console: Console, verdict: Verdict) -> None:
    for wait in verdict.waits:
        say(console, "Waiting:", "yellow", wait.message)
    label = f"Audit {verdict.number} {'passed' if verdict.ok else 'FAILED'}:"
    totals = (
        f"{plural(verdict.conclusion.ops, 'op')}, {flops(verdict.conclusion.flops.total)} FLOPs"
    )
    say(console, label, "bold green" if verdict.ok else "bold red", totals)
    say(console, "Root:", "bold", verdict.root.hex())
