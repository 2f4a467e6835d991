"""The command line."""

import io
import sys
from typing import Annotated

import typer

from opledger.cli.commands import (
    certificates,
    certifiers,
    devices,
    graphs,
    keys,
    ledgers,
    reports,
    runs,
    spools,
    traces,
)
from opledger.errors import UsageError

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    # The width is for help that is piped. At 80 columns most summaries are cut short.
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 120},
    rich_markup_mode="rich" if sys.stdout.isatty() else None,
)

for commands in (
    runs,
    ledgers,
    spools,
    reports,
    traces,
    certificates,
    keys,
    devices,
    graphs,
    certifiers,
):
    app.add_typer(commands.app)


def _show_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"opledger {version('opledger')}")
        raise typer.Exit


@app.callback()
def options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version.")
    ] = False,
) -> None:
    """Show what a GPU cluster really computed."""


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    try:
        app(prog_name="opledger")
    except UsageError as error:
        from opledger.cli.terminal import complain

        complain(str(error))
        sys.exit(2)
