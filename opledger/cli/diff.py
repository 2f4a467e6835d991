"""`opledger diff`."""

import os
import re
from collections.abc import Sequence
from contextlib import ExitStack

from opledger.analysis.diff import Diff, Totals
from opledger.analysis.parting import Op, Parting
from opledger.cli.reading import opened, refusals, show_caveats
from opledger.cli.terminal import out, print_json, say, table, working
from opledger.errors import UsageError
from opledger.storage.streams import name_ranks
from opledger.words import flops, plural

_SIDE = re.compile(r"\d[\da-f-]*(:.*)?")
_SHOWN = 10


@refusals
def show_diff(words: Sequence[str], run: str | None, json: bool) -> int:
    ledgers, sides = list(words), list[str]()
    while ledgers and _is_side(ledgers[-1]):
        sides.insert(0, ledgers.pop())
    if len(ledgers) > 2 or len(sides) not in (0, 2):
        raise UsageError(
            "Give at most two ledgers, and then two runs or two devices, or none: "
            "opledger diff [LEDGER [LEDGER]] [A B]."
        )
    with ExitStack() as stack:
        sources = [stack.enter_context(opened(each, run)) for each in ledgers or ["ledger"]]
        with working("Comparing"):
            a, b = sides or (None, None)
            diff = sources[0].diff(a, b, *sources[1:])
        if json:
            print_json(diff)
        else:
            _show(diff)
        show_caveats(sources, "`opledger verify` does.", {diff.a.run, diff.b.run})
    return 0


def _is_side(word: str) -> bool:
    return word.isdecimal() or (bool(_SIDE.fullmatch(word)) and not os.path.isdir(word))


def _show(diff: Diff) -> None:
    rows = [_totals("A", diff.a), _totals("B", diff.b)]
    table(["", "Run", "Script", "Devices", "Ops", "FLOPs"], rows, right=(4, 5))
    out.print()
    if diff.same:
        say(out, "The same.", "bold green", "No op differs. Values and times are not compared.")
    if (counts := (len(diff.a.devices), len(diff.b.devices)))[0] != counts[1]:
        extra = name_ranks(range(min(counts), max(counts)))
        say(out, f"Only {'AB'[counts[1] > counts[0]]} has {extra}.", "bold")
        if not diff.partings:
            out.print("On the ranks that both have, no op differs.")
    if diff.partings:
        _show_parting(diff.partings, len(diff.a.devices) > 1 or len(diff.b.devices) > 1)
    if diff.changes:
        out.print()
        changes = (
            [c.op, *(f"{n:,}" for n in c.counts), *map(flops, c.flops)]
            for c in diff.changes[:_SHOWN]
        )
        table(["Op", "Count in A", "Count in B", "FLOPs in A", "FLOPs in B"], changes, range(1, 5))
        if len(diff.changes) > _SHOWN:
            out.print(f"And {len(diff.changes) - _SHOWN:,} more; --json lists all.", style="dim")


def _totals(letter: str, side: Totals) -> list[str]:
    run = side.run + " (imported)" * side.imported + " (incomplete)" * (not side.closed)
    return [letter, run, side.script, name_ranks(side.devices), f"{side.ops:,}", flops(side.flops)]


def _show_parting(partings: Sequence[Parting], by_rank: bool) -> None:
    first = partings[0]
    together = [each.devices[0] for each in partings if each.shared == first.shared]
    where = f" on {name_ranks(together)}" * by_rank
    how = f"the next differs in {', '.join(first.differs)}."
    if not first.differs:
        how = f"{'A' if first.a is None else 'B'} ends there."
    say(out, f"They part after {plural(first.shared, 'op')}{where}:", "bold", how)
    ops = {"Last in common": first.before, "A": first.a, "B": first.b}
    for title, op in ops.items():
        if op:
            out.print()
            say(out, f"{title}:", "bold", f"{op.op}, at seq {op.seq}")
            for field, value in _fields(op, first.differs).items():
                if field in first.differs and op is not first.before:
                    say(out, f"* {field:8}", "yellow", value)
                elif value:
                    say(out, f"  {field:8}", "dim", value)
    if later := [each.devices[0] for each in partings if each.shared != first.shared]:
        out.print()
        out.print(f"On {name_ranks(later)} they part later; --json says where.")


def _fields(op: Op, differs: Sequence[str]) -> dict[str, str]:
    fields = {name: getattr(op, name) for name in ("module", "phase", "args", "results", "call")}
    back = ", ".join("-" if each is None else f"{each:,}" for each in op.inputs)
    rare = {
        "dtype": op.dtype,
        "flops": flops(op.flops),
        "training": str(op.training).lower(),
        "inputs": f"from {back} ops back" if back else "none",
    }
    return fields | {name: value for name, value in rare.items() if name in differs}
