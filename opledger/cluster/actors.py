"""The Ray actors of a run, which are thin hosts for a `Notary` or the `Coordinator`."""

import os
from collections.abc import Sequence
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from opledger.attest import DeviceInfo
from opledger.audit import Coordinator, Verdict
from opledger.cluster.relay import relayed, spread
from opledger.errors import UsageError
from opledger.node import Notary
from opledger.storage.records import Enrolled
from opledger.storage.ring import Ring
from opledger.storage.settings import Settings
from opledger.storage.store import Store
from opledger.summaries import Checkpoint, Errand

PLACEMENT_SECONDS = 120
_CPU_WORKER_BYTES = 512 << 20
"""The least memory that a rank with PyTorch and its notary take together."""


class NotaryActor:
    def __init__(self) -> None:
        self._notary = Notary()

    def enrol(self) -> tuple[list[str], bytes, bytes]:
        gpus = [str(gpu) for gpu in ray.get_gpu_ids()]
        return gpus, self._notary.enrol(), self._notary.commitment

    def start(
        self,
        store: Store,
        run: str,
        rank: int,
        ring: str,
        gpu: DeviceInfo | None,
        settings: Settings | None,
    ) -> None:
        if gpu:  # Ray has put NVML's number there, which to CUDA may be another card's.
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu.uuid
        with open(ring, "r+b") as memory:
            self._notary.start(store, run, rank, Ring(memory.fileno()), gpu, settings)

    def call(self, errand: Errand) -> Any:
        return errand(self._notary)


class CoordinatorActor:
    def __init__(self) -> None:
        self._coordinator = Coordinator()

    def enrol(self) -> bytes:
        return self._coordinator.enrol()

    def start(
        self,
        store: Store,
        run: str,
        notaries: Sequence[Any],
        machines: Sequence[str],
        parents: Sequence[Checkpoint],
    ) -> None:
        self._coordinator.start(store, run, relayed(notaries, machines), parents, spread)

    def audit(self, until: int | None, patience: int) -> Verdict:
        return self._coordinator.audit(until, patience)


def cause(error: BaseException) -> str:
    """What went wrong in an actor, in one line."""
    while isinstance(error, ray.exceptions.RayTaskError):
        error = error.cause
    named = "" if isinstance(error, UsageError) else f"{type(error).__name__}: "
    return f"{named}{error}".partition("\n")[0]


class Placement:
    """A coordinator, and a notary for each device, on the launcher's machine."""

    def __init__(self, requested: int | None, cpu: bool) -> None:
        node = self._machine = ray.get_runtime_context().get_node_id()
        gpus = {n["NodeID"]: int(n["Resources"].get("GPU", 0)) for n in ray.nodes() if n["Alive"]}
        self.on_gpus = not cpu and any(gpus.values())
        count = _gpu_count(requested, gpus.get(node, 0)) if self.on_gpus else _cpu_count(requested)

        # The actors take no core from Ray's books: a run may have more ranks than cores.
        here = {"num_cpus": 0, "scheduling_strategy": NodeAffinitySchedulingStrategy(node, False)}
        notary = ray.remote(NotaryActor).options(**here, num_gpus=int(self.on_gpus))
        notaries: list[Any] = [notary.remote() for _ in range(count)]
        self.coordinator: Any = ray.remote(CoordinatorActor).options(**here).remote()
        actors: list[Any] = [self.coordinator, *notaries]
        calls = [actor.enrol.remote() for actor in actors]
        try:
            self.coordinator_key, *enrolled = ray.get(calls, timeout=PLACEMENT_SECONDS)
        except ray.exceptions.GetTimeoutError:
            raise UsageError(
                f"Ray did not place {count} notaries in {PLACEMENT_SECONDS} seconds. "
                "Check with `ray status` whether other jobs hold this machine's GPUs."
            ) from None
        except ray.exceptions.RayError as error:
            raise UsageError(
                f"Ray could not start opledger's actors. It must be installed there.\n{error}"
            ) from error

        order = sorted(range(count), key=lambda at: [(len(g), g) for g in enrolled[at][0]])
        self.notaries = [notaries[at] for at in order]
        kind = "gpu" if self.on_gpus else "cpu"
        self.roster = [Enrolled(enrolled[at][1], kind, enrolled[at][2]) for at in order]
        self.gpus: list[str] = [gpu for at in order for gpu in enrolled[at][0]]

    def start(
        self,
        store: Store,
        run: str,
        rings: Sequence[int],
        provers: Sequence[DeviceInfo | None],
        parents: Sequence[Checkpoint],
        settings: Settings | None,
    ) -> None:
        calls = [
            notary.start.remote(store, run, rank, f"/proc/{os.getpid()}/fd/{ring}", gpu, settings)
            for rank, (notary, ring, gpu) in enumerate(
                zip(self.notaries, rings, provers, strict=True)
            )
        ]
        machines = [self._machine] * len(self.notaries)
        try:
            ray.get(
                [
                    *calls,
                    self.coordinator.start.remote(store, run, self.notaries, machines, parents),
                ]
            )
        except ray.exceptions.RayError as error:
            raise UsageError(
                f"The notaries could not start. {cause(error)}\n"
                "With --address, Ray must run here as the same user, and in the same container."
            ) from error


def _gpu_count(requested: int | None, here: int) -> int:
    count = requested or max(here, 1)
    free = min(here, int(ray.available_resources().get("GPU", 0)))
    if count > free:
        busy = f", {here - free} of them in use by other jobs" if free < here else ""
        raise UsageError(
            f"The run needs {count} GPUs, and this machine has {here}{busy}. "
            "Lower -n, or pass --cpu to run on CPU workers."
        )
    return count


def _cpu_count(requested: int | None) -> int:
    most = max(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // _CPU_WORKER_BYTES, 2)
    if (requested or 1) > most:
        raise UsageError(
            f"The run needs {requested} devices. With no GPU in use, this machine has memory "
            f"for at most {most} CPU workers. Lower -n."
        )
    return requested or 1
