"""Commands for other tools' traces."""

from typing import Annotated

import typer

from opledger.cli.commands.keys import Identity
from opledger.cli.commands.options import Json, Ledger, Output, Policies, one_policy

app = typer.Typer()


@app.command("import")
def import_(
    files: Annotated[
        list[str],
        typer.Argument(metavar="FILE...", help="One job's files, one for each rank, or folders."),
    ],
    ledger: Output = "ledger",
    policy: Policies = None,
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Audit PyTorch execution traces or Flight Recorder dumps, and add them as a run."""
    from opledger.cli.importing import show_import

    raise typer.Exit(show_import(files, ledger, one_policy(policy), json))


@app.command()
def export(
    ledger: Ledger = "ledger",
    output: Annotated[
        str, typer.Option("-o", "--output", metavar="FILE", help="Compressed if it ends in .gz.")
    ] = "trace.json.gz",
    run: Annotated[
        str | None, typer.Option("--run", metavar="ID", help="By default the latest with ops.")
    ] = None,
    devices: Annotated[
        str | None, typer.Option(metavar="RANKS", help="Only these, such as 0-7,12.")
    ] = None,
    start: Annotated[
        float, typer.Option("--from", metavar="SECONDS", help="From those devices' first op.")
    ] = 0,
    end: Annotated[
        float | None, typer.Option("--to", metavar="SECONDS", help="Leave out the ops after this.")
    ] = None,
    json: Json = False,
) -> None:
    """Write a run as a Perfetto trace, with arrows between the members of each call."""
    from opledger.cli.exporting import show_export

    raise typer.Exit(show_export(ledger, output, run, devices, start, end, json))
