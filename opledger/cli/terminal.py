"""Printing. Users' text stays text, and output is plain when it is not going to a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby
from typing import Any

import msgspec
from rich import box
from rich.cells import cell_len
from rich.console import Console
from rich.table import Table
from rich.text import Text

from opledger.findings import Finding, Gap
from opledger.words import safe

out = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
err = Console(highlight=False, markup=False, emoji=False, soft_wrap=True, stderr=True)

_GAPS_OF_A_KIND = 5
_DECLARE = (
    "`opledger declare-flops PATH FLOPS` signs a figure for such a file. Earlier checkpoints then "
    "include it too, and only later runs are free of the gap."
)
_json = msgspec.json.Encoder(decimal_format="number", enc_hook=str)


def say(console: Console, label: str, style: str, message: str = "") -> None:
    console.print(Text.assemble((safe(label), style), " " * bool(message), safe(message)))


def working(what: str) -> contextlib.AbstractContextManager[object]:
    """Show that something is under way, to someone who is watching."""
    return err.status(what) if err.is_terminal else contextlib.nullcontext()


@contextlib.contextmanager
def counting(what: str) -> Iterator[Callable[[int, int], None]]:
    """As `working`, with a bar that is told how much is done, and of how much."""
    from rich.progress import Progress

    with Progress(console=err, transient=True, disable=not err.is_terminal) as bar:
        task = bar.add_task(what, total=None)
        yield lambda done, total: bar.update(
            task, completed=done, total=total if total > 1 else None
        )


def complain(message: str) -> None:
    err.print(Text.assemble(("Error: ", "bold red"), "\n".join(map(safe, message.split("\n")))))


def to_json(value: Any) -> str:
    return _json.encode(value).decode()


def print_json(value: Any) -> None:
    sys.stdout.write(msgspec.json.format(to_json(value)) + "\n")


def table(headers: Sequence[str], rows: Iterable[Sequence[str]], right: Iterable[int] = ()) -> None:
    right = set(right)
    cells = [[safe(cell) for cell in row] for row in (headers, *rows)]
    if out.is_terminal:
        grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
        for at, header in enumerate(cells[0]):
            width = max(cell_len(row[at]) for row in cells[1:] or cells) if at in right else None
            justify: Any = "right" if at in right else "left"
            grid.add_column(Text(header), justify=justify, overflow="fold", min_width=width)
        for row in cells[1:]:
            grid.add_row(*map(Text, row))
        out.print(grid, soft_wrap=False)
        return
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    line = "  ".join(f"{{:{'>' if at in right else '<'}{n}}}" for at, n in enumerate(widths))
    sys.stdout.writelines(line.format(*row).rstrip() + "\n" for row in cells)


def show_findings(console: Console, findings: Iterable[Finding]) -> None:
    for finding in findings:
        say(console, f"Finding [{finding.code}]", "bold red", finding.message)


def show_gaps(gaps: Iterable[Gap]) -> None:
    for code, group in groupby(sorted(gaps, key=lambda gap: gap.code), lambda gap: gap.code):
        alike = list(group)
        for gap in alike[:_GAPS_OF_A_KIND]:
            say(out, f"Gap [{code}]", "yellow", gap.message)
        if rest := alike[_GAPS_OF_A_KIND:]:
            say(out, f"Gap [{code}]", "yellow", f"And {len(rest):,} more; --json lists all.")
        if code == "unknown-ancestry":
            out.print(_DECLARE, style="dim")


def gaps_json(run: str, gaps: Iterable[Gap]) -> list[dict[str, Any]]:
    return [msgspec.structs.asdict(gap) | {"message": gap.message, "run": run} for gap in gaps]
