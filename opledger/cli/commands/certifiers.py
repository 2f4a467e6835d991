"""The command that proves a network robust."""

from typing import Annotated

import typer

from opledger.cli.commands.keys import Identity
from opledger.cli.commands.options import Json
from opledger.errors import UsageError

app = typer.Typer()


@app.command()
def certify(
    model: Annotated[
        str | None, typer.Argument(metavar="MODEL", help="An .onnx, .pt2 or .graph file.")
    ] = None,
    inputs: Annotated[
        str | None, typer.Option(metavar="X.npy", help="The inputs, one in each row.")
    ] = None,
    labels: Annotated[
        str | None, typer.Option(metavar="Y.npy", help="The class of each input.")
    ] = None,
    eps: Annotated[
        float | None, typer.Option(metavar="E", help="How far each element of an input may move.")
    ] = None,
    clip: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LO HI", help="The range that elements stay in, such as 0 1."),
    ] = None,
    method: Annotated[
        str | None,
        typer.Option(
            metavar="M", help="deeppoly (the default), ibp, crown-ibp, zonotope, skippoly or zid."
        ),
    ] = None,
    spec: Annotated[
        str | None, typer.Option(metavar="FILE", help="Run the certifier in this Python file.")
    ] = None,
    weights: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Take the model's weights from this checkpoint."),
    ] = None,
    ledger: Annotated[
        str | None, typer.Option(metavar="DIR", help="Sign the result into this ledger.")
    ] = None,
    gpu: Annotated[bool, typer.Option("--gpu", help="Compute with CuPy.")] = False,
    show_ir: Annotated[
        bool, typer.Option("--show-ir", help="Print each stage of the compiler. Needs no model.")
    ] = False,
    identity: Identity = None,
    json: Json = False,
) -> None:
    """Prove that no small change to an input changes a model's prediction."""
    from opledger.cli.certify import Request, certify_model, show_program, specification

    if method is not None and spec is not None:
        raise UsageError("Give --method or --spec, not both.")
    if show_ir and model is None:
        show_program(specification(method, spec), json)
    elif model is None or inputs is None or labels is None or eps is None:
        needed = {"MODEL": model, "--inputs": inputs, "--labels": labels, "--eps": eps}
        missing = [name for name, value in needed.items() if value is None]
        raise UsageError(f"certify also needs {', '.join(missing)}.")
    else:
        request = Request(model, weights, inputs, labels, eps, clip, ledger, gpu, show_ir)
        raise typer.Exit(certify_model(specification(method, spec), request, json))
