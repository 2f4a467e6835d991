"""`opledger explain`."""

import shlex
from collections.abc import Iterator, Sequence

from msgspec.structs import asdict

from opledger.analysis import caveats
from opledger.analysis.explain import LINEAGE, Explanation, Part, explain
from opledger.analysis.lineage import lineages, named
from opledger.audit import History, Pool
from opledger.cli.lineage import ceiling, figure, label
from opledger.cli.reading import refusals
from opledger.cli.terminal import err, out, print_json, say, show_gaps, table, working
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.store import Store
from opledger.words import flops, plural, safe

_TITLES = {
    Part.THIS_RUN: "This run's work",
    Part.INHERITED: "Inherited from other runs",
    Part.DECLARED: "Declared",
    Part.UNCLAIMED: "Unclaimed training",
    Part.OTHER_CHECKPOINTS: "Only behind other checkpoints",
    Part.OTHER_TRAINING: "Other training ops",
    Part.EVALUATION: "Evaluation",
    Part.EARLIER_RUNS: "Other runs' remaining work",
    Part.DECLARED_LOADED: "Declared, and only loaded",
}
_ALWAYS = (Part.THIS_RUN, Part.INHERITED, Part.UNCLAIMED, Part.EVALUATION)


@refusals
def show_explanation(
    ledger: str,
    checkpoint: str | None,
    run: str | None,
    parents: Sequence[str],
    top: int,
    depth: int | None,
    json: bool,
) -> int:
    if checkpoint is None:
        if Store(ledger).names(layout.RUNS):
            lister = shlex.join(["opledger", "lineage", ledger])
            raise UsageError(f"Name a checkpoint too. `{lister}` lists them.")
        ledger, checkpoint = "ledger", ledger
    stores = [Store.existing(each) for each in (ledger, *parents)]
    histories = [History(store).read(store.runs()) for store in stores]
    shown, *others = named(lineages(histories[0], stores[0].select(run)), checkpoint)
    with working("Deriving the lineage again"):
        explanation = explain(histories, shown, Pool())
    left, behind = {shown.run, *(work.run for work in explanation.work)}, []
    for history in histories:
        behind.append((history, sorted(left & history.runs.keys())))
        left -= history.runs.keys()
    if json:
        print_json(asdict(shown) | {"parts": explanation.parts, "work": explanation.work})
    else:
        _show(explanation, top, depth)
        gaps = [gap for each, runs in behind for run in runs for gap in each.gaps(each.runs[run])]
        if gaps:
            out.print()
            show_gaps(gaps)
    notes = [note for each in behind for note in (*caveats.imported(*each), *caveats.failed(*each))]
    if others:
        rest = ", ".join(each.checkpoint for each in others)
        notes.append(f"This is the largest checkpoint in {checkpoint}. It also holds {rest}.")
    for note in notes:
        err.print(safe(note), style="yellow")
    stated = sum(work.flops for work in explanation.work if work.op is None)
    basis = f"{flops(stated)} FLOPs are only stated, and the others" if stated else "the figures"
    err.print(
        f"Not verified: {basis} follow from the sealed ops, but nothing has checked who signed "
        "them. `opledger verify` does.",
        style="dim",
    )
    return 0


def _show(explanation: Explanation, top: int, depth: int | None) -> None:
    shown, parts = explanation.checkpoint, explanation.parts

    def rows(chosen: Sequence[Part]) -> Iterator[list[str]]:
        for part in chosen:
            if parts[part] or part in _ALWAYS:
                yield _row(f"  {_TITLES[part]}", parts[part], shown.flops_ceiling)

    say(out, shown.path or "(no path)", "bold", f"[{label(shown, shown.checkpoint)}]")
    out.print()
    outside = shown.flops_ceiling - shown.flops
    summary = [
        ["In the lineage", figure(shown), _share(shown.flops, shown.flops_ceiling)],
        *rows(LINEAGE),
        _row("Not in the lineage", outside, shown.flops_ceiling),
        *rows([part for part in Part if part not in LINEAGE]),
        ["Ceiling", ceiling(shown), ""],
    ]
    table(["Part", "FLOPs", "Share"], summary, right=(1, 2))
    for part, total in parts.items():
        if not total:
            continue
        out.print()
        say(out, _TITLES[part], "bold")
        work = [each for each in explanation.work if each.part == part]
        if work[0].run != shown.run:
            _show_sums("Run", explanation.by(part, "run"), top)
        if any(each.op is not None for each in work):
            _show_sums("Op", explanation.by(part, "op"), top)
            _show_sums("Module", explanation.by(part, "module", depth), top)
        elif part in (Part.INHERITED, Part.EARLIER_RUNS):
            out.print("The ops are in another ledger. Name it with --parents.", style="dim")


def _show_sums(column: str, sums: list[tuple[str | None, int]], top: int) -> None:
    names = {None: "(in another ledger)", "": "(no module)"}
    rows = [(names.get(name) or str(name), count) for name, count in sums]
    if len(rest := rows[top:]) > 1:
        rows[top:] = [(f"({plural(len(rest), 'other')})", sum(count for _, count in rest))]
    total = sum(count for _, count in sums)
    cells = (_row(f"  {name}", count, total) for name, count in rows)
    table([f"  {column}", "FLOPs", "Share"], cells, right=(1, 2))


def _row(name: str, count: int, total: int) -> list[str]:
    return [name, flops(count), _share(count, total)]


def _share(count: int, total: int) -> str:
    return f"{count / total:.1%}" if total else ""
