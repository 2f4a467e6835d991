"""A run from start to end."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from opledger.attest import Attestation, DeviceInfo, attest, local, take_inventory
from opledger.audit import Charter, Schedule, Verdict, open_run
from opledger.cluster.connection import connect
from opledger.cluster.workers import Workers, environments
from opledger.errors import UsageError
from opledger.storage.identity import identity
from opledger.storage.records import Exit, roster_root
from opledger.storage.store import Store

_POLL = 0.05
_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


@dataclass(frozen=True)
class Job:
    script: str
    args: Sequence[str] = ()
    module: bool = False
    """Whether `script` names a module, as with `python -m`."""
    devices: int | None = None
    cpu: bool = False
    address: str | None = None
    charter: Charter = field(default_factory=Charter)
    unproven: bool = False
    """Whether GPUs are used without a proof of work."""
    quiet: bool = False
    """Whether the script's standard output goes to standard error."""


@dataclass(frozen=True)
class Outcome:
    run: str
    exits: Sequence[Exit]
    first_failure: int | None
    """The rank whose failure stopped the others."""
    stopped: bool
    """Whether the policy stopped the script, which then has not failed by itself."""

    @property
    def failed(self) -> bool:
        return not self.stopped and any(exit.status for exit in self.exits)


class Observer(Protocol):
    def working(self, what: str) -> contextlib.AbstractContextManager[object]: ...
    def started(self, run: str, devices: int, kind: str) -> None: ...
    def audited(self, verdict: Verdict) -> None: ...
    def problem(self, message: str) -> None: ...


def launch(job: Job, store: Store, observer: Observer) -> Outcome:
    if not job.module and not (
        os.path.isfile(job.script) or os.path.isfile(f"{job.script}/__main__.py")
    ):
        raise UsageError(f"The script {job.script} does not exist. To run a module, use -m.")
    if job.unproven and job.charter.policy and job.charter.policy.forbids_gap("unproven-gpu"):
        raise UsageError(
            "The policy forbids the gap unproven-gpu, and --unproven cannot loosen that."
        )
    store.prepare()
    key = identity()
    environment, folder = dict(os.environ), os.getcwd()

    with contextlib.ExitStack() as stack:
        with observer.working("Starting Ray and the notaries"):
            stack.enter_context(connect(job.address))
            from opledger.cluster.actors import Placement
            from opledger.cluster.watch import Watch

            placement = Placement(job.devices, job.cpu)
        kind = "gpu" if placement.on_gpus else "cpu"
        roster = placement.coordinator_key, placement.roster
        if placement.on_gpus or job.cpu:
            # Each rank sees all of the run's GPUs, and its own at LOCAL_RANK, as NCCL expects.
            environment["CUDA_VISIBLE_DEVICES"] = ",".join(placement.gpus)
            environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"  # As Ray numbers them.
        attestation = None
        provers: Sequence[DeviceInfo | None] = [None] * len(placement.roster)
        if placement.on_gpus and not job.unproven:
            with observer.working("Challenging the GPUs"):
                attestation, provers = _prove(placement.gpus, roster_root(*roster))

        workers = stack.enter_context(contextlib.closing(Workers(len(provers))))
        signals = stack.enter_context(_caught_signals())
        name = os.path.basename(job.script)
        run = open_run(store, key, name, *roster, job.charter, attestation).run
        rings = [worker.ring for worker in workers.ranks]
        schedule = stack.enter_context(contextlib.closing(Schedule(run, job.charter, rings)))
        placement.start(
            store,
            run,
            [w.descriptor for w in workers.ranks],
            provers,
            job.charter.parents,
            job.charter.settings,
        )
        observer.started(run, len(rings), kind)

        target = [*["-m"] * job.module, job.script, *job.args]
        for worker, env in zip(
            workers.ranks, environments(environment, len(rings), run), strict=True
        ):
            worker.start(target, env, folder, job.quiet)
        watch = Watch(placement, workers, schedule, observer.audited, observer.problem)
        while (exits := workers.poll()) is None:
            while signals:
                workers.stop(signals.pop(0))
            watch.step()
            time.sleep(_POLL)
        with observer.working("Sealing the logs and closing the run"):
            watch.close()
        return Outcome(run, exits, workers.first_failure, watch.stopped)


def _prove(gpus: Sequence[str], root: bytes) -> tuple[Attestation, list[DeviceInfo | None]]:
    """The full proof, before the workload takes the memory, and where each notary will prove."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)  # Leaving Ray restores the environment.
    try:
        inventory = take_inventory()
        if len(inventory.gpus) != len(gpus):
            absence = inventory.absence or f"the driver shows {len(inventory.gpus)}"
            raise UsageError(f"Ray lists {len(gpus)} GPUs, which cannot be used: {absence}.")
        with local() as endpoints:
            attestation = attest(endpoints, root=root)
    except UsageError as error:
        advice = "To run without proving the GPUs, which is a gap in the verdict, pass --unproven."
        raise UsageError(f"{error}\n{advice}") from error
    # A card in exclusive mode admits one process, and that is the script.
    return attestation, [None if gpu.exclusive else gpu for gpu in inventory.gpus]


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect signals instead of dying of them, so that the run is sealed. A third ends us."""
    caught: list[int] = []
    total = 0

    def catch(number: int, frame: object) -> None:
        nonlocal total
        caught.append(number)
        total += 1
        if total > 2:
            raise KeyboardInterrupt

    # One that is ignored, as under nohup, stays ignored. A shell ignores SIGINT for any job with &.
    handled = [n for n in _SIGNALS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, catch) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
