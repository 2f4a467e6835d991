"""Commands for the operator's key, and for the keys of others."""

from typing import Annotated, Literal

import typer

from opledger.cli.commands.options import Json

app = typer.Typer()
keys = typer.Typer(help="Show or export your public key, and trust others'.", no_args_is_help=True)
app.add_typer(keys, name="key")


def _use_identity(context: typer.Context, file: str | None) -> str | None:
    if file is not None:
        from opledger.storage.identity import using_identity

        context.with_resource(using_identity(file))
    return file


Identity = Annotated[
    str | None,
    typer.Option(
        "--identity",
        metavar="FILE",
        callback=_use_identity,
        help="Your private key's file. By default $OPLEDGER_IDENTITY, or the config folder's.",
    ),
]
"""A command only has to take this: `identity()` then gives that key until the command ends."""


@keys.command()
def show(identity: Identity = None, json: Json = False) -> None:
    """Show your public key, and where the private one is."""
    from opledger.cli.keys import show_identity

    show_identity(json)


@keys.command()
def export(
    output: Annotated[
        str | None, typer.Option("-o", "--output", metavar="FILE", help="Write it to this file.")
    ] = None,
    form: Annotated[Literal["pem", "text", "openssh"], typer.Option("--format")] = "pem",
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Write your public key for an auditor. No command writes out the private one."""
    from opledger.cli.keys import export_key

    export_key(form, output, json)


@keys.command()
def new(
    file: Annotated[str, typer.Argument(metavar="FILE", help="It must not exist.")],
    json: Json = False,
) -> None:
    """Make an identity in a file, for a cluster or a Kubernetes secret."""
    from opledger.cli.keys import new_identity

    new_identity(file, json)


@keys.command()
def trust(
    key: Annotated[str, typer.Argument(metavar="KEY", help="A public key, or its file.")],
    name: Annotated[
        str | None, typer.Option(metavar="TEXT", help="By default its first 16 digits.")
    ] = None,
    json: Json = False,
) -> None:
    """Trust someone's public key from now on, as if every command had --trust KEY."""
    from opledger.cli.keys import trust_key

    trust_key(key, name, json)


@keys.command()
def untrust(
    key: Annotated[str, typer.Argument(metavar="KEY", help="Its name, the key, or its file.")],
    json: Json = False,
) -> None:
    """Stop trusting a key."""
    from opledger.cli.keys import untrust_key

    untrust_key(key, json)


@keys.command("list")
def list_(identity: Identity = None, json: Json = False) -> None:
    """List every key that is trusted here."""
    from opledger.cli.keys import list_keys

    list_keys(json)
