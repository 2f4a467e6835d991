"""The command that writes a page about a ledger."""

import typer

app = typer.Typer()
