"""The command that proves a network robust."""

import typer

app = typer.Typer()
