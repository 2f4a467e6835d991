"""`opledger lineage`."""

import os
from collections.abc import Iterator, Mapping, Sequence

from rich.console import Console

from opledger.analysis.caveats import imported
from opledger.analysis.lineage import Lineage, everyone, family, lineages, named
from opledger.analysis.robustness import Certified, about_file, results
from opledger.audit import History
from opledger.audit.parents import read_parents
from opledger.cli.terminal import err, out, print_json, say, show_findings, show_gaps, table
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.identity import spell_key, trusted_keys
from opledger.storage.store import Store
from opledger.words import flops, safe

_BRANCHES = {True: ("├─ ", "│  ", "└─ "), False: ("|- ", "|  ", "`- ")}


def show_lineage(
    ledger: str,
    checkpoint: str | None,
    run: str | None,
    parents: Sequence[str],
    trust: Sequence[str],
    json: bool,
) -> int:
    is_ledger = bool(Store(ledger).names(layout.RUNS))
    if checkpoint is None and not is_ledger and (os.path.isfile(ledger) or Store("ledger").runs()):
        ledger, checkpoint = "ledger", ledger
    store = Store.existing(ledger)
    runs = store.select(run)
    history = History(store).read(store.runs())
    known = everyone(history, read_parents(parents, trusted_keys(trust)) if parents else ())
    shown = lineages(history, runs)
    loose = [result for result in results(history) if not result.checkpoints]
    if checkpoint is None:
        loose = [result for result in loose if result.run in runs]
    else:
        loose = about_file(loose, checkpoint)
        try:
            shown = family(named(shown, checkpoint), known)
        except UsageError:
            if not loose:
                raise
            shown = []
        runs = sorted({each.run for each in shown} & history.runs.keys() | {r.run for r in loose})

    if json:
        print_json(shown)
        _show_robustness(err, history, [], loose)
    else:
        if shown or not loose:
            show_checkpoints(shown)
        # With no checkpoint named, the tree is that of the latest one with a parent.
        descendants = [
            lineage for lineage in (shown[:1] if checkpoint else shown) if lineage.parents
        ]
        if descendants:
            out.print()
            out.print("\n".join(_tree(descendants[-1], known)))
        _show_robustness(out, history, shown, loose)
        read = (history.runs[name] for name in runs if name in history.runs)
        show_gaps(gap for each in read for gap in history.gaps(each))
        err.print("These are the signed figures. `opledger verify` checks them.", style="dim")
    for note in imported(history, runs):
        err.print(note, style="yellow")
    show_findings(err, [finding for name in runs for finding in history.findings(name)])
    return int(any(name in history.damage for name in runs))


def label(lineage: Lineage, name: str) -> str:
    return name + " (imported)" * lineage.imported


def figure(lineage: Lineage) -> str:
    return (
        "at least " * lineage.at_least + flops(lineage.flops) + " (upper bound)" * lineage.at_most
    )


def ceiling(lineage: Lineage) -> str:
    return "at least " * lineage.ceiling_at_least + flops(lineage.flops_ceiling)


def show_checkpoints(shown: Sequence[Lineage]) -> None:
    if not shown:
        out.print("No checkpoint has been audited.")
        return
    one_run = len({lineage.run for lineage in shown}) == 1
    columns = {
        "Checkpoint": [label(c, str(c.number) if one_run else c.checkpoint) for c in shown],
        "Path": [c.path or "(no path)" for c in shown],
        "Lineage FLOPs": list(map(figure, shown)),
        "Of which declared": [flops(c.flops_declared) if c.flops_declared else "" for c in shown],
        "Unclaimed": [flops(c.flops_unclaimed) if c.flops_unclaimed else "" for c in shown],
        "Ceiling": list(map(ceiling, shown)),
    }
    columns = {header: cells for header, cells in columns.items() if any(cells)}
    table(list(columns), zip(*columns.values(), strict=True), range(2, len(columns)))


def _show_robustness(
    console: Console, history: History, shown: Sequence[Lineage], loose: Sequence[Certified]
) -> None:
    lines = [(f"{result.model} (no checkpoint here)", result, "") for result in loose]
    for each in shown:
        for result in each.robustness:
            is_own = result.operator == spell_key(history.runs[each.run].opening.operator)
            signer = f" Signed by another key, {result.operator}." * (not is_own)
            lines.append((f"{each.path or '(no path)'} [{each.checkpoint}]", result, signer))
    if lines and shown:
        console.print()
    for model, result, signer in lines:
        flaw = f" Its run {result.run} has findings." * (not result.ok)
        say(console, f"Robustness of {model}:", "cyan", f"{result.summary}.{signer}{flaw}")


def _tree(first: Lineage, known: Mapping[str, Lineage]) -> Iterator[str]:
    """A checkpoint above its ancestors. A line of only children, such as resumes, stays in line."""
    fork, through, last = _BRANCHES[out.is_terminal]
    todo, seen = [(first.checkpoint, "", "")], set()
    while todo:
        name, lead, indent = todo.pop()
        member = known.get(name)
        if member is None or name in seen:
            yield safe(f"{lead}{name}  ({'see above' if member else 'in another ledger'})")
            continue
        seen.add(name)
        declared = f", {flops(member.flops_declared)} declared" * bool(member.flops_declared)
        path = member.path or "(no path)"
        yield safe(f"{lead}{path}  {figure(member)} FLOPs{declared}  [{label(member, name)}]")
        if len(member.parents) == 1:
            todo.append((member.parents[0], f"{indent}from ", indent))
        elif member.parents:
            *others, final = member.parents
            todo.append((final, indent + last, indent + " " * len(last)))
            todo += [(parent, indent + fork, indent + through) for parent in reversed(others)]
