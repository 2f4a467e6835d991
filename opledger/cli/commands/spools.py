"""Commands for files that have not reached their ledger."""

import typer

from opledger.cli.commands.options import Json, Ledger

app = typer.Typer()


@app.command()
def upload(ledger: Ledger, json: Json = False) -> None:
    """Finish the uploads to a ledger that an outage or a crash left in this machine's spool."""
    from opledger.cli.upload import upload_spool

    raise typer.Exit(upload_spool(ledger, json))
