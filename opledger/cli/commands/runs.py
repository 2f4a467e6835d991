"""Commands that start a run, or look at one that is live."""

from typing import Annotated, Any

import typer

from opledger.cli.commands.keys import Identity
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
from opledger.cli.commands.unsupported import LikeTorchrun

app = typer.Typer()


def _torchrun(name: str, **options: Any) -> Any:
    """An option of torchrun's, in both of its spellings."""
    names = dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"])
    return typer.Option(*names, rich_help_panel="As in torchrun", **options)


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


@app.command(cls=LikeTorchrun, context_settings={"allow_interspersed_args": False})
def run(
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="The training script.")],
    args: Annotated[
        list[str] | None, typer.Argument(metavar="[ARG]...", help="Its own arguments.")
    ] = None,
    devices: Annotated[
        int | None,
        typer.Option(
            "-n",
            min=1,
            metavar="N",
            help="Ranks on all machines together. By default one for each GPU, or one CPU worker.",
        ),
    ] = None,
    module: Annotated[bool, typer.Option("-m", "--module", help="SCRIPT is a module.")] = False,
    ledger: Output = "ledger",
    identity: Identity = None,
    address: Address = None,
    nproc_per_node: Annotated[
        str | None, _torchrun("nproc-per-node", metavar="N", help="Ranks on each machine, or gpu.")
    ] = None,
    nnodes: Annotated[
        str | None, _torchrun("nnodes", metavar="N", help="How many machines, or MIN:MAX.")
    ] = None,
    standalone: Annotated[bool, _torchrun("standalone", help="Use one machine.")] = False,
    master_addr: Annotated[
        str | None, _torchrun("master-addr", metavar="HOST", help="Rank 0's address.")
    ] = None,
    master_port: Annotated[
        int | None, _torchrun("master-port", min=0, max=65535, metavar="PORT", help="Its port.")
    ] = None,
    max_restarts: Annotated[
        int, _torchrun("max-restarts", min=0, metavar="N", help="Restart a script that fails.")
    ] = 0,
    node_rank: Annotated[int, _torchrun("node-rank", hidden=True)] = 0,
    rdzv_endpoint: Annotated[str | None, _torchrun("rdzv-endpoint", hidden=True)] = None,
    rdzv_backend: Annotated[str | None, _torchrun("rdzv-backend", hidden=True)] = None,
    rdzv_id: Annotated[str | None, _torchrun("rdzv-id", hidden=True)] = None,
    join_timeout: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Wait so long for machines. A restart waits 10m."),
    ] = None,
    env: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME[=VALUE]", help="Give the ranks on all machines this variable."),
    ] = None,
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
        typer.Option(metavar="RATE", help="The share of ops to recompute. By default 0.0005."),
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
    from opledger.cli.torchrun import check_rendezvous, read_shape
    from opledger.cluster import Job
    from opledger.storage.policy import duration

    check_rendezvous(node_rank, rdzv_endpoint)
    shape = read_shape(devices, nproc_per_node, nnodes, standalone, cpu)
    settings = read_settings(spot_check, snapshot_every, keep_samples, ledger)
    charter = read_charter(
        one_policy(policy), declare, parents or (), trust or (), audit_every, settings
    )
    job = Job(
        script,
        args or (),
        module,
        shape,
        address,
        charter,
        unproven,
        quiet=json,
        master_addr=master_addr,
        master_port=master_port,
        max_restarts=max_restarts,
        join_timeout=None if join_timeout is None else duration(join_timeout, "--join-timeout"),
        env=env or (),
        name=rdzv_id,
    )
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


@app.command()
def recover(
    ledger: Ledger = "ledger", run: Run = None, identity: Identity = None, json: Json = False
) -> None:
    """Audit what runs that died had sealed, so that their last checkpoints have a lineage."""
    from opledger.cli.live import recover_runs

    raise typer.Exit(recover_runs(ledger, run, json))
