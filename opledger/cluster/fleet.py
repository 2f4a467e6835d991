"""All ranks on all machines, started and stopped as `torchrun` would."""

import contextlib
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node

from opledger.cluster.actors import here, pinned, started
from opledger.cluster.environment import Rendezvous, inherited
from opledger.cluster.notaries import Seat
from opledger.cluster.placement import Node, Plan
from opledger.cluster.pulse import UNREACHABLE, Pulse
from opledger.cluster.workers import Report, Script, Workers
from opledger.recorder.boot import STOPS
from opledger.storage.records import Exit

GRACE = 30.0
"""Seconds that a rank has between a signal and being killed, as under `torchrun`."""
_EVERY, _CLOSING = 0.1, 5.0


def nodes() -> list[Node]:
    free = available_resources_per_node()
    return [
        Node(
            id=(name := node["NodeID"]),
            address=node["NodeManagerAddress"],
            gpus=int(node["Resources"].get("GPU", 0)),
            free=int(free.get(name, {}).get("GPU", 0)),
            cores=node["Resources"].get("CPU", 0),
            memory=int(node["Resources"].get("memory", 0)),
            is_here=name == here(),
        )
        for node in ray.nodes()
        if node["Alive"]
    ]


class MachineActor:
    """Holds a machine's GPUs for the run, and runs its ranks unless the launcher is there."""

    def __init__(self, count: int) -> None:
        for number in STOPS:  # A child would inherit a signal that is ignored.
            if signal.getsignal(number) == signal.SIG_IGN:
                signal.signal(number, lambda *_: None)
        environment = inherited(os.environ, from_ray=True)
        if environment.get("OMP_NUM_THREADS") == "1":  # Ray's choice for an actor.
            del environment["OMP_NUM_THREADS"]
        self._workers = Workers(count, environment, relayed=True)

    def gpus(self) -> list[str]:
        return sorted(map(str, ray.get_gpu_ids()), key=lambda gpu: (len(gpu), gpu))

    def prepare(self, script: Script, folder: str, in_job: bool) -> list[str]:
        """In a job, Ray has put this process in its own copy of the job's folder."""
        return self._workers.prepare(script, [folder, *[os.getcwd()] * in_job])

    def call(self, method: str, *args: Any) -> Any:
        return getattr(self._workers, method)(*args)


@dataclass
class FleetRank:
    head: int = 0
    exit: Exit | None = None
    abandoned: bool = False

    def abandon(self) -> None:
        self.abandoned = True


class _Machine:
    def __init__(self, node: Node, count: int, gpus: bool, environment: Mapping[str, str]) -> None:
        self.node = node
        self.ranks = [FleetRank() for _ in range(count)]
        self.gpus: list[str] = []
        self.own = Workers(count, environment, relayed=False) if node.is_here else None
        self.actor: Any = None
        if gpus or not self.own:
            host = pinned(MachineActor, node.id, num_gpus=count * gpus)
            self.actor = host.remote(0 if self.own else count)
        self.pulse = Pulse[Report](self.actor, _EVERY)

    def begin(self, method: str, *args: Any) -> Any:
        """A call of its `Workers`, as a reference to the result."""
        if self.own:
            return ray.put(getattr(self.own, method)(*args))
        return self.actor.call.remote(method, *args)

    def tend(self, number: int | None) -> Report | None:
        abandoned = {at for at, rank in enumerate(self.ranks) if rank.abandoned}
        if self.own:
            return self.own.tend(number, abandoned)
        return self.pulse.take(lambda: self.begin("tend", number, abandoned))


class Fleet:
    """The first rank to fail, or a signal to the launcher, stops the others."""

    def __init__(
        self,
        plan: Plan,
        environment: Mapping[str, str],
        output: Sequence[int],
        on_problem: Callable[[str], object],
    ) -> None:
        """`environment` is for the ranks here. Those elsewhere write to `output`."""
        self._machines = [_Machine(node, n, plan.gpus, environment) for node, n in plan.counts]
        self._output = output
        self._on_problem = on_problem
        self._signal: int | None = None
        self._deadline = 0.0
        self._on_gpus = plan.gpus
        self.ranks = [rank for machine in self._machines for rank in machine.ranks]
        self.first_failure: int | None = None
        self.lost: list[str] = []
        """The addresses of the machines that were lost while their ranks ran."""

    def seat(self, script: Script, folder: str, in_job: bool) -> list[Seat]:
        """Reserve the GPUs, and check that each machine has the script."""
        machines = self._machines
        if self._on_gpus:
            held = started([each.actor.gpus.remote() for each in machines], "its actors")
            for machine, gpus in zip(machines, held, strict=True):
                machine.gpus = gpus
        calls = [
            each.begin("prepare", script, [folder])
            if each.own
            else each.actor.prepare.remote(script, folder, in_job)
            for each in machines
        ]
        return [
            Seat(machine.node.id, ring, machine.gpus[at] if machine.gpus else None)
            for machine, rings in zip(machines, started(calls, "its actors"), strict=True)
            for at, ring in enumerate(rings)
        ]

    def meeting_point(self, address: str | None, port: int | None) -> tuple[str, int]:
        first, *others = self._machines
        address = address or (first.node.address if others else "127.0.0.1")
        return address, started([first.begin("port", address, port)], "its actors")[0]

    def start(self, meeting: Rendezvous, variables: Mapping[str, str], hide_gpus: bool) -> None:
        calls = []
        for group, machine in enumerate(self._machines):
            own = dict(variables)
            if machine.gpus or hide_gpus:
                # A rank sees the run's GPUs there, and its own at LOCAL_RANK, as NCCL expects.
                own["CUDA_VISIBLE_DEVICES"] = ",".join(machine.gpus)
                own["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As Ray numbers them.
            calls.append(machine.begin("start", meeting, group, own, self._output[0] != 1))
        started(calls, "the ranks")

    @property
    def stopping(self) -> bool:
        return self._signal is not None

    def stop(self, number: int) -> None:
        """Pass on a signal. If the ranks have had one already, kill them."""
        self._signal = signal.SIGKILL if self.stopping else number
        self._deadline = time.monotonic() + GRACE
        for machine in self._machines:
            machine.pulse.hurry()

    def poll(self) -> list[Exit] | None:
        """How each rank ended, once all have."""
        for machine in self._machines:
            if not all(rank.exit for rank in machine.ranks):
                self._tend(machine)
        failed = [at for at, rank in enumerate(self.ranks) if rank.exit and rank.exit.status]
        if failed and not self.stopping:
            self.first_failure = failed[0]
            self.stop(signal.SIGTERM)
        elif self.stopping and time.monotonic() > self._deadline:
            self.stop(signal.SIGKILL)
        ended = [rank.exit for rank in self.ranks if rank.exit]
        return ended if len(ended) == len(self.ranks) else None

    def close(self) -> None:
        """End what is left of the ranks' process groups, and give the GPUs back."""
        calls = [machine.begin("close") for machine in self._machines if not machine.pulse.lost]
        ray.wait(calls, num_returns=len(calls), timeout=_CLOSING)
        for machine in self._machines:
            if machine.actor:
                ray.kill(machine.actor)

    def _tend(self, machine: _Machine) -> None:
        pulse = machine.pulse
        if report := machine.tend(self._signal):
            for rank, exit, head in zip(machine.ranks, report.exits, report.heads, strict=True):
                rank.exit, rank.head = exit, head
            for descriptor, data in zip(self._output, report.output, strict=True):
                # A terminal that has gone away must not keep the run from being sealed.
                with contextlib.suppress(OSError):
                    while data:
                        data = data[os.write(descriptor, data) :]
        if self._signal == signal.SIGKILL and pulse.silence > UNREACHABLE:
            pulse.give_up("it does not answer")
        if pulse.lost:
            self.lost.append(machine.node.address)
            self._on_problem(f"The ranks on {machine.node.address} are lost: {pulse.lost}.")
            for rank in machine.ranks:
                rank.exit = rank.exit or Exit(-signal.SIGKILL)
