"""torchrun's options, in terms of a job."""

import re

from opledger.cluster import Shape
from opledger.errors import UsageError

_ONCE = (
    "opledger needs no rendezvous and no command for each machine. Run it once, with "
    "--address HEAD:PORT of a Ray cluster, and --nnodes and --nproc-per-node as before."
)
_LOCAL = re.compile(r"(localhost|127\.0\.0\.1)(:\d+)?")


def read_shape(
    devices: int | None, per_node: str | None, nnodes: str | None, standalone: bool, cpu: bool
) -> Shape:
    machines = None
    if nnodes is not None:
        match = re.fullmatch(r"([1-9]\d{0,5})(?::([1-9]\d{0,5}))?", nnodes.strip(), re.ASCII)
        machines = (int(match[1]), int(match[2] or match[1])) if match else (1, 0)
        if machines[0] > machines[1]:
            raise UsageError(f"--nnodes takes a number or MIN:MAX, from 1 up, and not '{nnodes}'.")
    if standalone and machines not in (None, (1, 1)):
        raise UsageError(
            "--standalone means one machine. For more, leave it out and use --address."
        )

    each, gpus = None, False if cpu else None
    word = (per_node or "").strip().lower()
    if re.fullmatch(r"[1-9]\d{0,8}", word, re.ASCII):
        each = int(word)
    elif word == "gpu" and not cpu:
        gpus = True
    elif per_node is not None and word != "auto":
        raise UsageError(
            f"--nproc-per-node takes a number from 1 up, auto or, without --cpu, gpu, and not "
            f"'{per_node}'. For CPU workers give --cpu and a number."
        )
    if machines is None and devices and each and not standalone:
        machines = (max(devices // each, 1),) * 2
    elif machines is None and (standalone or per_node is not None):
        machines = 1, 1
    return Shape(devices, each, machines, gpus)


def check_rendezvous(node_rank: int, endpoint: str | None) -> None:
    """Those that only restate a run on one machine are accepted."""
    if node_rank:
        raise UsageError(f"--node-rank has no use here: {_ONCE}")
    if endpoint and not _LOCAL.fullmatch(endpoint):
        raise UsageError(f"--rdzv-endpoint has no use here: {_ONCE}")
