"""Commands for the operator's key, and for the keys of others."""

import typer

app = typer.Typer()
