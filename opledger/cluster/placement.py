"""How many ranks go on which machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from opledger.errors import UsageError
from opledger.words import plural

_CPU_WORKER_BYTES = 512 << 20
"""The least memory that a rank with PyTorch and its notary take together."""


class ShortageError(UsageError):
    """The cluster lacks what the run needs. That may change."""


class Node(NamedTuple):
    id: str
    address: str
    gpus: int
    free: int
    """GPUs that no other job holds."""
    cores: float
    memory: int
    is_here: bool


@dataclass(frozen=True)
class Shape:
    """What the user asked for. What is None follows from the cluster."""

    devices: int | None = None
    per_machine: int | None = None
    machines: tuple[int, int] | None = None
    """The fewest and the most."""
    gpus: bool | None = None

    def __post_init__(self) -> None:
        if not (self.devices and self.machines):
            return
        fewest, most = self.machines
        each, rest = divmod(self.devices, fewest)
        if rest or fewest != most or self.per_machine not in (None, each):
            raise UsageError(
                f"-n counts the ranks of all machines, and {self.devices} does not fit --nnodes "
                "and --nproc-per-node. Leave one of them out."
            )


class Plan(NamedTuple):
    counts: list[tuple[Node, int]]
    """In the order of their ranks."""
    gpus: bool


def plan(shape: Shape, nodes: Sequence[Node], first: str | None = None) -> Plan:
    """The machine with the address `first` comes first, and otherwise the launcher's."""
    gpus = any(node.gpus for node in nodes) if shape.gpus is None else shape.gpus
    if gpus:
        room = {node: node.free for node in nodes}
    else:  # A head that offers no core wants no work, unless there is nothing else.
        offered = [node for node in nodes if node.cores] or [n for n in nodes if n.is_here]
        room = {node: max(node.memory // _CPU_WORKER_BYTES, 2) for node in offered}
    order = sorted(
        (node for node in room if room[node]),
        key=lambda node: (node.address != first, not node.is_here, -room[node], node.address),
    )

    if shape.machines:
        fewest, most = shape.machines
        each = shape.per_machine or (shape.devices or 0) // fewest or int(not gpus)
        fitting = [node for node in order if room[node] >= each][:most]
        if len(fitting) < fewest:
            what = f"{each or 1} free GPUs" if gpus else f"memory for {each} CPU workers"
            if len(nodes) == fewest == 1:
                raise _shortage(each or 1, gpus, nodes, sum(room.values()))
            raise ShortageError(
                f"The run needs {fewest} machines with {what}, and the cluster has {len(fitting)}. "
                "`ray status` lists them, and --join-timeout waits for more."
            )
        return Plan([(node, each or room[node]) for node in fitting], gpus)

    wanted = shape.devices or max(sum(node.gpus for node in nodes) * gpus, 1)
    if wanted > sum(room.values()):
        raise _shortage(wanted, gpus, nodes, sum(room.values()))
    counts = dict.fromkeys(order, 0)
    while left := wanted - sum(counts.values()):
        # GPUs go on as few machines as may be, and CPU workers on as many.
        open_ = [node for node in order if counts[node] < room[node]]
        for node in open_[: 1 if gpus else left]:
            share = left if gpus else max(left // len(open_), 1)
            counts[node] += min(share, room[node] - counts[node])
    return Plan([(node, count) for node, count in counts.items() if count], gpus)


def _shortage(wanted: int, gpus: bool, nodes: Sequence[Node], room: int) -> ShortageError:
    place = "this machine" if len(nodes) == 1 else "the cluster"
    if not gpus:
        return ShortageError(
            f"The run needs {wanted} devices. With no GPU in use, {place} has memory "
            f"for at most {room} CPU workers. Lower -n."
        )
    total = sum(node.gpus for node in nodes)
    busy = f", {total - room} of them in use by other jobs" * (room < total)
    return ShortageError(
        f"The run needs {plural(wanted, 'GPU')}, and {place} has {total}{busy}. "
        f"{'Lower -n, or pass' if room else 'Pass'} --cpu to run on CPU workers."
    )
