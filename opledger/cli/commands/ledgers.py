"""Commands that read a ledger."""

from typing import Annotated

import typer

from opledger.cli.commands.options import (
    Address,
    Json,
    Ledger,
    Parents,
    Policies,
    Run,
    Trust,
    one_policy,
)

app = typer.Typer()

_NAMES = "A file, a saved path or RUN/NUMBER."
Root = Annotated[
    str | None, typer.Option(metavar="HASH", help="Check against a root published earlier.")
]
Samples = Annotated[
    str | None,
    typer.Option(metavar="DIR", help="Recompute the samples that --keep-samples kept there."),
]


@app.command()
def verify(
    ledger: Ledger = "ledger",
    run: Run = None,
    trust: Trust = None,
    root: Root = None,
    policy: Policies = None,
    parents: Parents = None,
    address: Address = None,
    samples: Samples = None,
    json: Json = False,
) -> None:
    """Check every seal and signature, and derive every verdict again."""
    from opledger.cli.verify import verify_ledger

    options = (trust or (), root, one_policy(policy), parents or (), address)
    raise typer.Exit(verify_ledger(ledger, run, *options, json, samples))


@app.command()
def lineage(
    ledger: Ledger = "ledger",
    checkpoint: Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=_NAMES)] = None,
    run: Run = None,
    parents: Parents = None,
    trust: Trust = None,
    json: Json = False,
) -> None:
    """Show the FLOPs behind each checkpoint, or behind one and its ancestors."""
    from opledger.cli.lineage import show_lineage

    raise typer.Exit(show_lineage(ledger, checkpoint, run, parents or (), trust or (), json))


@app.command()
def explain(
    ledger: Ledger = "ledger",
    checkpoint: Annotated[str | None, typer.Argument(metavar="CHECKPOINT", help=_NAMES)] = None,
    run: Run = None,
    parents: Annotated[
        list[str] | None,
        typer.Option("--parents", metavar="LEDGER", help="Another ledger with runs behind it."),
    ] = None,
    top: Annotated[
        int, typer.Option(min=1, metavar="N", help="Ops and modules to list for each part.")
    ] = 5,
    depth: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="Add up the modules below this depth.")
    ] = None,
    json: Json = False,
) -> None:
    """Split a checkpoint's FLOPs into own, inherited and left-out work, by op and module."""
    from opledger.cli.explain import show_explanation

    raise typer.Exit(show_explanation(ledger, checkpoint, run, parents or (), top, depth, json))


@app.command()
def diff(
    words: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[LEDGER [LEDGER]] [A B]",
            help="A and B are each RUN, RUN:DEVICE or DEVICE. By default, the two latest runs.",
        ),
    ] = None,
    run: Run = None,
    json: Json = False,
) -> None:
    """Compare two runs or two devices, and show the first op at which they part."""
    from opledger.cli.diff import show_diff

    raise typer.Exit(show_diff(words or (), run, json))


@app.command()
def sql(
    ledger: Ledger = "ledger",
    query: Annotated[
        str | None, typer.Argument(metavar="QUERY", help="In DuckDB's dialect.")
    ] = None,
    run: Run = None,
    verify: Annotated[
        bool, typer.Option("--verify", help="Verify first, and answer only if that passes.")
    ] = False,
    trust: Trust = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="Write .parquet, .csv or .json."),
    ] = None,
    csv: Annotated[bool, typer.Option("--csv", help="Write CSV to standard output.")] = False,
    json: Json = False,
) -> None:
    """Query ops, calls, checkpoints, runs and the other views, which `show tables` lists."""
    from opledger.cli.sql import show_query

    raise typer.Exit(show_query(ledger, query, run, verify, trust or (), output, csv, json))
