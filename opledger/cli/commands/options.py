"""Arguments that several commands take."""

from typing import Annotated

import typer

from opledger.errors import UsageError

Ledger = Annotated[str, typer.Argument(metavar="LEDGER", help="A folder, or s3://BUCKET/PREFIX.")]
Run = Annotated[str | None, typer.Option("--run", metavar="ID", help="Only this run.")]
Json = Annotated[bool, typer.Option("--json", help="Write only JSON to standard output.")]
Output = Annotated[
    str,
    typer.Option(
        "--ledger", metavar="DIR", help="The ledger to add to: a folder, or s3://BUCKET/PREFIX."
    ),
]
Address = Annotated[
    str | None, typer.Option("--address", metavar="HOST:PORT", help="Use this running Ray cluster.")
]
Trust = Annotated[
    list[str] | None,
    typer.Option(
        "--trust", metavar="KEY", help="Also trust this public key, or the one in this file."
    ),
]
Parents = Annotated[
    list[str] | None,
    typer.Option(
        "--parents",
        metavar="LEDGER",
        help="Another ledger, or a certificate, that parents may be in.",
    ),
]
Policies = Annotated[
    list[str] | None, typer.Option("--policy", metavar="FILE", help="Apply this TOML policy.")
]


def one_policy(policies: list[str] | None) -> str | None:
    """A second --policy would replace the first, and could loosen it."""
    if policies and len(policies) > 1:
        raise UsageError("--policy is given more than once. Put all the rules in one file.")
    return policies[0] if policies else None
