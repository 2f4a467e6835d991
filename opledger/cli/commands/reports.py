"""The command that writes a page about a ledger."""

from typing import Annotated

import typer

from opledger.cli.commands.ledgers import Root, Samples
from opledger.cli.commands.options import Json, Ledger, Parents, Policies, Run, Trust, one_policy

app = typer.Typer()


@app.command()
def report(
    ledger: Ledger = "ledger",
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")
    ] = "report.html",
    run: Run = None,
    trust: Trust = None,
    root: Root = None,
    policy: Policies = None,
    parents: Parents = None,
    samples: Samples = None,
    json: Json = False,
) -> None:
    """Verify a ledger, and write one self-contained HTML page about it."""
    from opledger.cli.report import write_report

    options = (trust or (), root, one_policy(policy), parents or (), samples)
    raise typer.Exit(write_report(ledger, output, run, *options, json))
