"""`opledger sql`."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path

from opledger.analysis import formats
from opledger.analysis.ledger import Ledger
from opledger.analysis.sql import Relation
from opledger.cli.output import replacing
from opledger.cli.reading import opened, refusals, show_caveats
from opledger.cli.terminal import err, out, show_findings, table, working
from opledger.errors import UsageError
from opledger.storage.store import Store
from opledger.words import safe

_ROWS_ON_SCREEN = 200


@refusals
def show_query(
    ledger: str,
    query: str | None,
    run: str | None,
    verify: bool,
    trust: Sequence[str],
    output: str | None,
    csv: bool,
    json: bool,
) -> int:
    if query is None:
        if os.path.isdir(ledger) or re.match(r"\w+://", ledger):
            raise UsageError('Give a query too, such as "show tables".')
        ledger, query = "ledger", ledger
    if csv + json + (output is not None) > 1:
        raise UsageError("Give only one of --json, --csv and -o. A file's ending is its format.")
    with ExitStack() as stack:
        if output is not None:
            if (write := formats.WRITERS.get(Path(output).suffix.lower())) is None:
                raise UsageError(f"{output} must end in one of {', '.join(formats.WRITERS)}.")
            file = stack.enter_context(replacing(output, Store(ledger)))
        source = stack.enter_context(opened(ledger, run, verify, trust, partial=True))
        with working("Running the query"):
            relation = source.database.query(query)
        with source.database.refusing():
            if relation is None:
                if output or csv or json:
                    raise UsageError("The query has no result to write. End it with a select.")
            elif output and write:
                with working(f"Writing {safe(output)}"):
                    write(relation, file)
            elif csv or json:
                _print(formats.as_json(relation) if json else formats.as_csv(relation))
            else:
                _print_table(relation)
        sys.stdout.flush()
        return _conclude(source)


def _conclude(source: Ledger) -> int:
    show_caveats([source], "--verify does.")
    if source.damage:
        show_findings(err, source.damage)
        err.print("The result leaves out what is damaged.", style="bold red")
    return int(bool(source.damage))


def _print(chunks: Iterable[str]) -> None:
    for chunk in chunks:
        sys.stdout.write("\n".join(map(safe, chunk.split("\n"))) if out.is_terminal else chunk)


def _print_table(relation: Relation) -> None:
    numbers, batches = formats.numeric(relation), formats.cells(relation)
    if relation.columns == ["explain_key", "explain_value"]:
        _print(plan + "\n" for _, plan in chain.from_iterable(batches))
    elif out.is_terminal:
        with working("Running the query"):
            rows = list(islice(chain.from_iterable(batches), _ROWS_ON_SCREEN + 1))
        table(relation.columns, rows[:_ROWS_ON_SCREEN], numbers)
        if len(rows) > _ROWS_ON_SCREEN:
            err.print(
                f"Only {_ROWS_ON_SCREEN} rows are shown. Pipe the output, or use -o, for all."
            )
    else:
        # The first batch sets the widths, so that a result of any size streams.
        first = [list(map(safe, row)) for row in (relation.columns, *next(batches, ()))]
        widths = [max(map(len, column)) for column in zip(*first, strict=True)]
        line = "  ".join(f"{{:{'<>'[at in numbers]}{n}}}" for at, n in enumerate(widths))
        rest = (map(safe, row) for row in chain.from_iterable(batches))
        sys.stdout.writelines(line.format(*row).rstrip() + "\n" for row in chain(first, rest))
