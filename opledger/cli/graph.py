"""`opledger graph` and `opledger declare`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import msgspec
from rich.filesize import decimal

from opledger.cli.terminal import out, print_json, say, show_findings, show_gaps, table
from opledger.errors import DamageError, UsageError
from opledger.findings import Gap
from opledger.graph.dag import Graph
from opledger.graph.declaration import Declaration
from opledger.graph.files import load, save
from opledger.graph.profile import Profile, step_profiles
from opledger.storage.policy import read_policy, whole_number
from opledger.words import flops, plural

if TYPE_CHECKING:
    from opledger.audit.approval import Ruling

_TRAINS = {True: "yes", False: "no", None: "the format does not say"}


def show_graph(
    file: str, sizes: Sequence[str], output: str | None, policy: str | None, json: bool
) -> int:
    rules = None if policy is None else read_policy(policy)
    found = load(file, _pairs(sizes, "--size"))
    if output is not None:
        save(found, output)
    profiles, ruling = step_profiles(found), None
    if rules:
        from opledger.audit.approval import rule_on

        ruling = rule_on(rules, found, profiles)
    _show(found, profiles, json, ruling)
    return int(bool(ruling and ruling.findings))


def declare_run(
    ledger: str,
    run: str | None,
    output: str,
    dynamic: Sequence[str],
    outside: str | None,
    per_step: str | None,
    json: bool,
) -> int:
    from opledger.audit import History
    from opledger.audit.logs import stored_logs
    from opledger.storage.store import Store
    from opledger.summaries.declared import declare

    regions = _pairs(dynamic, "--dynamic")
    budgets = [
        None if text is None else whole_number(text, option)
        for text, option in ((outside, "--outside"), (per_step, "--per-step"))
    ]
    store = Store.existing(ledger)
    history = History(store).read(store.runs())
    name = store.select(run)[-1]
    logs = None if name in history.damage else stored_logs(store, history.runs[name])
    damaged = UsageError(f"Run {name} is damaged. `opledger verify` says how.")
    if logs is None or any(log.damage for log in logs):
        raise damaged
    try:
        segments = [map(log.chain.segment, range(log.length)) for log in logs]
        declaration = declare(segments, regions, *budgets)
    except DamageError as error:
        raise damaged from error
    save(declaration, output)
    _show(declaration, step_profiles(declaration), json)
    if not json:
        say(out, "Saved", "green", f"{output}, from run {name}.")
    return 0


def _pairs(options: Sequence[str], option: str) -> dict[str, int]:
    pairs = {}
    for text in options:
        name, _, number = text.rpartition("=")
        if not name:
            raise UsageError(f"{option} needs NAME=NUMBER, not {text!r}.")
        if name in pairs:
            raise UsageError(f"{option} gives {name} twice.")
        pairs[name] = whole_number(number, option)
    return pairs


def _show(
    found: Graph | Declaration, profiles: list[Profile], json: bool, ruling: "Ruling | None" = None
) -> None:
    """`ruling` is a policy's, if one was applied."""
    usual = profiles[0]
    terms = {} if isinstance(found, Graph) else _terms(found, profiles)
    if json:
        ruled = {} if ruling is None else {"ok": not ruling.findings, **ruling._asdict()}
        print_json(msgspec.structs.asdict(usual) | terms | ruled)
        return
    _show_profile(usual)
    for number, step in enumerate(terms.get("steps", ()), 1):
        only = ", only at the start of a run" * step["first"]
        cost = f"{plural(step['nodes'], 'op')}, {flops(step['flops'])} FLOPs{only}"
        say(out, f"Step kind {number}:", "bold", cost)
    for module, budget in terms.get("regions", {}).items():
        say(out, "Dynamic region:", "bold", f"{module}, {flops(budget)} FLOPs a step")
    if terms:
        budget = f"{flops(terms['outside'])} FLOPs, and {flops(terms['per_step'])} for each step"
        say(out, "Outside the steps:", "bold", budget)
    show_gaps(Gap("opaque-op", op, count) for op, count in usual.opaque.items())
    if ruling is not None:
        _show_ruling(ruling)


def _show_ruling(ruling: "Ruling") -> None:
    for what in ruling.unchecked:
        say(out, "Not checked:", "yellow", what)
    if ruling.findings:
        show_findings(out, ruling.findings)
        say(out, "REFUSED", "bold red", "by the policy.")
    elif ruling.unchecked:
        say(out, "Approved in part", "bold yellow", "by the policy, for one pass on one device.")
    else:
        say(out, "Approved", "bold green", "by the policy, for one pass on one device.")


def _terms(declaration: Declaration, profiles: list[Profile]) -> dict[str, Any]:
    return {
        "steps": [
            {"fingerprint": p.fingerprint, "nodes": p.nodes, "flops": p.flops, "first": step.first}
            for step, p in zip(declaration.steps, profiles, strict=True)
        ],
        "regions": {region.module: int(region.flops) for region in declaration.regions},
        "outside": int(declaration.outside),
        "per_step": int(declaration.per_step),
    }


def _show_profile(shown: Profile) -> None:
    rows = [(name, flops(value)) for name, value in shown.flops_by_category.items() if value]
    table(("Category", "FLOPs"), [*rows, ("total", flops(shown.flops))], right=[1])
    calls = [f"{n.calls:,} of {op} ({decimal(n.bytes)})" for op, n in shown.communication.items()]
    facts = {
        "Ops": f"{shown.nodes:,}, of which {sum(shown.opaque.values()):,} are opaque",
        "Communication": ", ".join(calls) or "none",
        "Peak memory": decimal(shown.peak_bytes),
        "Dtypes": ", ".join(shown.dtypes),
        "Trains": _TRAINS[shown.trains],
        "Fingerprint": shown.fingerprint,
    }
    out.print()
    for label, fact in facts.items():
        say(out, f"{label}:", "bold", fact)
