"""The Ray actors of a run, which are thin hosts for a `Notary` or the `Coordinator`."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opledger.attest import DeviceInfo
from opledger.audit import Coordinator, Verdict
from opledger.cluster.metrics import meter_device
from opledger.cluster.relay import relayed, spread
from opledger.errors import UsageError
from opledger.node import Notary
from opledger.storage.records import Exit
from opledger.storage.ring import Ring
from opledger.storage.settings import Settings
from opledger.storage.store import Store
from opledger.summaries import Checkpoint, Errand

START_SECONDS = 120
_FOR_THE_STORE = ("HOME", "AWS_", "XDG_STATE_HOME", "OPLEDGER_SPOOL")


class News(NamedTuple):
    wanted: int = 0
    """The time that an audit must reach to take in the device's saves."""
    failure: str | None = None
    """Why its log has stopped."""
    stuck: str | None = None
    """Why what it has sealed does not reach the ledger."""
    done: bool = False
    """Whether it has sealed the script's end, and all is in the ledger."""


class NotaryActor:
    def enrol(self, variables: Mapping[str, str]) -> tuple[bytes, bytes]:
        os.environ.update(variables)
        self._notary, self._term, self._closed = Notary(), 0, False
        return self._notary.enrol(), self._notary.commitment

    def start(
        self,
        store: Store,
        run: str,
        rank: int,
        ring: str,
        gpu: DeviceInfo | None,
        settings: Settings | None,
    ) -> None:
        if gpu:  # By its UUID, as NVML's number may to CUDA be another card's.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        self._store = store.spooled()
        with open(ring, "r+b") as memory:
            self._notary.start(self._store, run, rank, Ring(memory.fileno()), gpu, settings)
        self._meter = meter_device(run, rank, self._notary.progress)

    def call(self, errand: Errand, term: int) -> Any:
        """Run an errand of the run's `term`th coordinator."""
        if term < self._term:  # The network may deliver it long after its sender was replaced.
            raise UsageError("The errand is from an earlier coordinator.")
        self._term = term
        answer = errand(self._notary)
        if failure := self._notary.news()[1]:
            raise UsageError(f"A log cannot be written: {failure}")
        return answer

    @ray.method(concurrency_group="pulse")
    def tend(self, exit: Exit | None) -> News:
        if exit and not self._closed:
            self._closed = True
            self._notary.close(exit)
        done = self._closed and not self._store.backlog
        return News(*self._notary.news(), self._store.stuck, done)


class CoordinatorActor:
    def enrol(self, variables: Mapping[str, str]) -> bytes:
        os.environ.update(variables)
        self._coordinator = Coordinator()
        return self._coordinator.enrol()

    def start(
        self,
        store: Store,
        run: str,
        notaries: Sequence[Any],
        machines: Sequence[str],
        parents: Sequence[Checkpoint],
        mandate: bytes,
        term: int,
        known: int,
    ) -> list[Verdict]:
        """An absent notary is None. Gives the stored verdicts after the `known` ones."""
        absent = [rank for rank, notary in enumerate(notaries) if notary is None]
        devices = relayed(notaries, machines, term) if len(absent) < len(notaries) else None
        stored = self._coordinator.start(store, run, devices, parents, spread, absent, mandate)
        return stored[known:]

    def audit(self, until: int | None, patience: int) -> Verdict:
        return self._coordinator.audit(until, patience)

    @ray.method(concurrency_group="pulse")
    def tend(self) -> bool:
        return True


def here() -> str:
    machine: str = ray.get_runtime_context().get_node_id()
    return machine


def pinned(kind: type, machine: str, **options: Any) -> Any:
    """An actor class for one machine. It takes no core in Ray's books: ranks may be more."""
    there = NodeAffinitySchedulingStrategy(machine, soft=False)
    options |= {"num_cpus": 0, "scheduling_strategy": there}
    return ray.remote(**options)(kind)


def hire(kind: type[NotaryActor | CoordinatorActor], machine: str) -> tuple[Any, Any]:
    """An actor and its call of `enrol`. On this machine it reaches the store as we do.

    Credentials go to no other machine, as a constructor's arguments would, by way of Ray's head.
    """
    variables = {k: v for k, v in os.environ.items() if k.startswith(_FOR_THE_STORE)}
    actor = pinned(kind, machine, concurrency_groups={"pulse": 1}).remote()
    return actor, actor.enrol.remote(variables if machine == here() else {})


def started(calls: Sequence[Any], what: str) -> list[Any]:
    """What the first calls of some actors give."""
    try:
        results: list[Any] = ray.get(list(calls), timeout=START_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise UsageError(
            f"Ray did not start {what} in {START_SECONDS} seconds. "
            "`ray status` shows whether a machine is down, or other jobs hold its GPUs."
        ) from None
    except ray.exceptions.RayTaskError as error:
        raise UsageError(cause(error, whole=True)) from error
    except ray.exceptions.RayError as error:
        raise UsageError(
            f"Ray could not start {what}. opledger must be installed on every machine.\n{error}"
        ) from error
    return results


def cause(error: BaseException, whole: bool = False) -> str:
    """What went wrong in an actor, by default in one line."""
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    if isinstance(error, ray.exceptions.RayActorError):
        return "its process or its machine is gone"
    said = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
    return said if whole else said.partition("\n")[0]
