"""Commands for figures that travel with weights."""

from typing import Annotated

import typer

from opledger.cli.commands.keys import Identity
from opledger.cli.commands.options import Json, Output, Run, Trust

app = typer.Typer()
certificate = typer.Typer(help="Issue or check a checkpoint's certificate.", no_args_is_help=True)
app.add_typer(certificate, name="certificate")

Weights = Annotated[str, typer.Argument(metavar="WEIGHTS", help="A file or a folder.")]


@certificate.command()
def issue(
    checkpoint: Annotated[
        str, typer.Argument(metavar="CHECKPOINT", help="A file, a saved path or RUN/NUMBER.")
    ],
    ledger: Annotated[str, typer.Option(metavar="DIR", help="The ledger that has it.")] = "ledger",
    run: Run = None,
    output: Annotated[
        str | None,
        typer.Option("-o", "--output", metavar="FILE", help="By default NAME.intoto.json."),
    ] = None,
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Verify a checkpoint's run, and sign its figures for whoever has the weights."""
    from opledger.cli.certificate import issue_certificate

    raise typer.Exit(issue_certificate(checkpoint, ledger, run, output, json))


@certificate.command()
def check(
    file: Annotated[str, typer.Argument(metavar="CERTIFICATE")],
    weights: Weights,
    trust: Trust = None,
    json: Json = False,
) -> None:
    """Check a certificate against the weights, with no ledger."""
    from opledger.cli.certificate import check_certificate

    raise typer.Exit(check_certificate(file, weights, trust or (), json))


@app.command()
def declare_flops(
    weights: Weights,
    flops: Annotated[str, typer.Argument(metavar="FLOPS", help="Such as 3.8e25.")],
    source: Annotated[str, typer.Option(metavar="TEXT", help="Where the figure is from.")] = "",
    ledger: Output = "ledger",
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Sign a figure for weights that no run saved, such as a downloaded model."""
    from opledger.cli.certificate import declare

    raise typer.Exit(declare(weights, flops, source, ledger, json))
