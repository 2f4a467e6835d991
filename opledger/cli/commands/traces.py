"""Commands for other tools' traces."""

import typer

app = typer.Typer()
