"""Commands that list and prove devices."""

from typing import Annotated

import typer

from opledger.cli.commands.keys import Identity
from opledger.cli.commands.options import Address, Json, Output

app = typer.Typer()

Workers = Annotated[
    int | None,
    typer.Option(
        "-n", min=1, metavar="N", help="Use N CPU workers, which claim nothing, and no GPU."
    ),
]


@app.command()
def devices(json: Json = False) -> None:
    """List this machine's GPUs and its host, as they report themselves."""
    from opledger.cli.devices import show_devices

    show_devices(json)


@app.command()
def attest(
    workers: Workers = None,
    via: Annotated[
        list[str] | None,
        typer.Option(
            metavar="COMMAND", help="Challenge a prover, as in 'ssh host opledger prove'."
        ),
    ] = None,
    address: Address = None,
    expect: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Hold every device to this, as in 'NVIDIA H200'."),
    ] = None,
    ledger: Output = "ledger",
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Challenge every device at once, and sign what they proved into the ledger."""
    from opledger.cli import attest

    raise typer.Exit(attest.attest(workers, via or (), address, expect, ledger, json))


@app.command()
def prove(
    workers: Workers = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="IP",
            help="Where other provers reach this one to measure the network. "
            "Under ssh, the default is the address that was connected to.",
        ),
    ] = None,
) -> None:
    """Answer challenges on standard input and output, for `opledger attest --via`."""
    from opledger.cli.prove import answer_challenges

    answer_challenges(workers, address)
