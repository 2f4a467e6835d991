"""Commands that start a run, or look at one that is live."""

from typing import Annotated

import typer

from opledger.cli.commands.options import (
    Address,
    Json,
    Ledger,
    Output,
    Parents,
    Policies,
    Run,
    Trust,
    one_policy,
)

app = typer.Typer()


@app.command()
def demo(
    folder: Annotated[
        str, typer.Option(metavar="DIR", help="Where its ledger and checkpoints go.")
    ] = "opledger-demo",
    json: Json = False,
) -> None:
    """Train a small model on two ranks, verify the ledger, and catch a changed byte."""
    from opledger.cli.demo import run_demo

    raise typer.Exit(run_demo(folder, json))


@app.command(context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="Its own arguments.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(
            "-n",
            "--nproc-per-node",
            "--nproc_per_node",
            min=1,
            metavar="N",
            help="How many ranks. By default one for each GPU, or one CPU worker.",
        ),
    ] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module.")] = False,
    ledger: Output = "ledger",
    address: Address = None,
    policy: Policies = None,
    declare: Annotated[
        str | None, typer.Option(metavar="GRAPH", help="Hold the run to this declaration.")
    ] = None,
    parents: Parents = None,
    trust: Trust = None,
    audit_every: Annotated[
        str | None, typer.Option(metavar="TIME", help="Also audit this often, such as 10m.")
    ] = None,
    spot_check: Annotated[
        str | None,
        typer.Option(metavar="RATE", help="The share of ops to recompute. By default 0.001."),
    ] = None,
    snapshot_every: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="How often to hash the weights. By default 10m."),
    ] = None,
    keep_samples: Annotated[
        str | None,
        typer.Option(metavar="DIR", help="Keep the sampled values there, for an auditor."),
    ] = None,
    unproven: Annotated[
        bool, typer.Option("--unproven", help="Use GPUs without their proof of work.")
    ] = False,
    cpu: Annotated[bool, typer.Option("--cpu", help="Use CPU workers, and no GPU.")] = False,
    json: Json = False,
) -> None:
    """Run a script like torchrun, recorded and audited."""
    from opledger.api.charter import read_charter, read_settings
    from opledger.cli.run import run_job
    from opledger.cluster import Job

    settings = read_settings(spot_check, snapshot_every, keep_samples, ledger)
    charter = read_charter(
        one_policy(policy), declare, parents or (), trust or (), audit_every, settings
    )
    job = Job(script, args or (), module, devices, cpu, address, charter, unproven, quiet=json)
    raise typer.Exit(run_job(job, ledger, json))


@app.command()
def status(ledger: Ledger = "ledger", run: Run = None, json: Json = False) -> None:
    """Show runs, their devices, their progress and their last verdicts."""
    from opledger.cli.live import show_status

    raise typer.Exit(show_status(ledger, run, json))


@app.command()
def audit(
    ledger: Ledger = "ledger",
    run: Run = None,
    stall_after: Annotated[
        str, typer.Option(metavar="TIME", help="When a rank that keeps others waiting has stalled.")
    ] = "30s",
    json: Json = False,
) -> None:
    """Audit the live run now, also while it hangs."""
    from opledger.cli.live import audit_now

    raise typer.Exit(audit_now(ledger, run, stall_after, json))
