"""Using a cluster for other work than a run: verifying a ledger, and attesting its devices."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import ray

from opledger.attest import (
    Answer,
    Attestation,
    Attestor,
    DeviceInfo,
    Endpoint,
    Question,
    attest,
    cpu_worker,
    take_inventory,
)
from opledger.attest.attestation import MAX_DEVICES
from opledger.attest.messages import Describe
from opledger.audit import Pool
from opledger.audit.witness import Bench
from opledger.cluster.actors import START_SECONDS, cause, pinned, started
from opledger.errors import UsageError


def _result(call: Any, timeout: float | None = None) -> Any:
    try:
        return ray.get(call, timeout=timeout)
    except ray.exceptions.RayTaskError as error:
        raise error.cause from None
    except ray.exceptions.GetTimeoutError:
        raise UsageError(
            "Its actor did not start in time. `ray status` shows what is in use."
        ) from None
    except ray.exceptions.RayError as error:
        raise UsageError(f"An actor on the cluster failed: {cause(error)}") from error


def _succeeded(call: Any) -> bool:
    try:
        ray.get(call, timeout=0.01)
    except ray.exceptions.RayError:
        return False
    return True


class _ActorHost:
    def __init__(self) -> None:
        options = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        self._actor: Any = ray.remote(Bench).options(**options).remote()

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        call = getattr(self._actor, method).remote(*args)
        return lambda: _result(call)

    def close(self) -> None:
        ray.kill(self._actor)


def cluster_pool() -> Pool:
    """One process for each core of the cluster. They read the ledger at the same path."""
    return Pool(max(int(ray.cluster_resources().get("CPU", 0)), 2), _ActorHost)


class _AttestorActor:
    def open(self, worker: int | None, gpu: str | None = None) -> DeviceInfo:
        """Without `gpu`, Ray has made this actor's own the only visible one."""
        if gpu is not None:
            os.environ["CUDA_VISIBLE_DEVICES"] = gpu
        inventory = take_inventory() if worker is None else None
        if inventory and not inventory.gpus:
            raise UsageError(f"Ray lists a GPU that cannot be used: {inventory.absence}.")
        device = inventory.gpus[0] if inventory else cpu_worker(worker or 0)
        if inventory:  # Ray has put NVML's number there, which to CUDA may be another card's.
            os.environ["CUDA_VISIBLE_DEVICES"] = device.uuid
        self._attestor = Attestor(device, ray.util.get_node_ip_address())
        return device

    def answer(self, question: Question) -> Answer:
        return self._attestor.answer(question)


def prove_gpus(
    gpus: Sequence[tuple[str, str]], root: bytes
) -> tuple[Attestation, list[DeviceInfo | None]]:
    """The full proof of GPUs that a run holds, by machine and id, and where each notary proves."""
    actors = [pinned(_AttestorActor, machine).remote() for machine, _ in gpus]
    try:
        calls = [a.open.remote(None, gpu) for a, (_, gpu) in zip(actors, gpus, strict=True)]
        cards = started(calls, "the provers")
        attestation = attest([partial(_answer, actor) for actor in actors], root=root)
    except UsageError as error:
        advice = "To run without proving the GPUs, which is a gap in the verdict, pass --unproven."
        raise UsageError(f"{error}\n{advice}") from error
    finally:
        for actor in actors:
            ray.kill(actor)
    # A card in exclusive mode admits one process, and that is the script. Wait for ours to go.
    deadline = time.monotonic() + START_SECONDS
    for actor, card in zip(actors, cards, strict=True):
        while card.exclusive and time.monotonic() < deadline and _is_alive(actor):
            time.sleep(0.1)
    return attestation, [None if card.exclusive else card for card in cards]


def _is_alive(actor: Any) -> bool:
    try:
        ray.get(actor.answer.remote(Describe()), timeout=1)
    except ray.exceptions.RayError as error:
        return not isinstance(error, ray.exceptions.ActorDiedError)
    return True


def _answer(actor: Any, question: Question) -> Any:
    return _result(actor.answer.remote(question))


@contextlib.contextmanager
def cluster_devices(workers: int | None) -> Iterator[list[Endpoint]]:
    """An endpoint for each GPU of the cluster, or for so many CPU workers over its nodes."""
    nodes = [node for node in ray.nodes() if node["Alive"]]
    places = [n["NodeID"] for n in nodes for _ in range(int(n["Resources"].get("GPU", 0)))]
    if workers is not None:
        places = sorted(nodes[at % len(nodes)]["NodeID"] for at in range(workers))
    elif (free := ray.available_resources().get("GPU", 0)) < len(places):
        raise UsageError(f"A proof fills each card, and only {free:g} of {len(places)} are free.")
    if not places:
        raise UsageError("The cluster has no GPU to prove. To use CPU workers, give -n N.")
    if len(places) > MAX_DEVICES:
        raise UsageError(f"An attestation covers at most {MAX_DEVICES:,} devices.")
    actors = [pinned(_AttestorActor, at, num_gpus=int(workers is None)).remote() for at in places]

    def ask(actor: Any, opened: Any, question: Question) -> Any:
        if isinstance(question, Describe):  # A card that cannot be opened fails alone.
            _result(opened, 1)
        return _answer(actor, question)

    try:
        calls = [a.open.remote(None if workers is None else at) for at, a in enumerate(actors)]
        ray.wait(calls, num_returns=len(calls), timeout=START_SECONDS)
        if not any(map(_succeeded, calls)):
            _result(calls[0], 1)  # With nothing to attest, its cause is the command's error.
        yield [partial(ask, *each) for each in zip(actors, calls, strict=True)]
    finally:
        for actor in actors:
            ray.kill(actor)
