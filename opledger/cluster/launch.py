"""A job from start to end: one run, and another for each restart."""

import contextlib
import os
import signal
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, TypeAlias

from opledger.audit import Charter
from opledger.cluster.connection import connect
from opledger.cluster.environment import Rendezvous, forwarded, inherited
from opledger.cluster.jobs import check_job, in_ray_job
from opledger.cluster.placement import Shape, ShortageError, plan
from opledger.cluster.workers import Script
from opledger.errors import UsageError
from opledger.recorder.boot import STOPS
from opledger.storage.identity import identity
from opledger.storage.records import Exit
from opledger.storage.store import Store

if TYPE_CHECKING:  # These import Ray, which must wait until it is configured.
    from opledger.cluster.attempt import Attempt, Observer
    from opledger.cluster.fleet import Fleet

_Started: TypeAlias = tuple["Fleet", "Attempt", list[int]]
"""With the signals that have come since."""

REJOIN = 600.0
"""Seconds that a restart waits for machines, as under `torchrun`."""
_STALE = 3.0
"""Seconds for which Ray may still count the GPUs of a job that has just ended as taken."""


@dataclass(frozen=True)
class Job:
    script: str
    args: Sequence[str] = ()
    module: bool = False
    """Whether `script` names a module, as with `python -m`."""
    shape: Shape = field(default_factory=Shape)
    address: str | None = None
    charter: Charter = field(default_factory=Charter)
    unproven: bool = False
    """Whether GPUs are used without a proof of work."""
    quiet: bool = False
    """Whether the script's standard output goes to standard error."""
    master_addr: str | None = None
    master_port: int | None = None
    max_restarts: int = 0
    join_timeout: float | None = None
    """Seconds to wait for machines. By default only a restart waits."""
    env: Sequence[str] = ()
    name: str | None = None
    """For TORCHELASTIC_RUN_ID. By default, the id of the first run."""


@dataclass(frozen=True)
class Outcome:
    """Of a job's last run."""

    run: str
    exits: Sequence[Exit]
    first_failure: int | None
    """The rank whose failure stopped the others."""
    stopped: bool
    """Whether the policy stopped the script, which then has not failed by itself."""
    lost: Sequence[str] = ()
    """The addresses of the machines that were lost."""
    earlier: Sequence[str] = ()
    """The runs of which it is a restart."""

    @property
    def failed(self) -> bool:
        return not self.stopped and any(exit.status for exit in self.exits)


def launch(job: Job, ledger: str, observer: "Observer") -> Outcome:
    check_job(ledger)
    if job.address is None and in_ray_job():
        job = replace(job, address=os.environ.get("RAY_ADDRESS", "auto"))
    _check(job)
    launcher = _Launcher(job, Store(ledger), observer)
    with contextlib.ExitStack() as stack:
        with observer.working("Starting Ray" if job.address is None else "Joining Ray"):
            stack.enter_context(connect(job.address))
        return launcher.run()


def _check(job: Job) -> None:
    if not Script(job.script, (), job.module).is_in("."):
        raise UsageError(f"The script {job.script} does not exist. To run a module, use -m.")
    if job.unproven and job.charter.policy and job.charter.policy.forbids_gap("unproven-gpu"):
        raise UsageError(
            "The policy forbids the gap unproven-gpu, and --unproven cannot loosen that."
        )
    if job.address is None and job.shape.machines and job.shape.machines[0] > 1:
        raise UsageError(
            "A run on several machines needs a Ray cluster. Start one with `ray start`, and run "
            "this command once, on any of its machines, with --address HEAD:PORT."
        )


class _Launcher:
    def __init__(self, job: Job, store: Store, observer: "Observer") -> None:
        self._job = job
        self._store = store
        self._observer = observer
        self._variables = forwarded(os.environ, job.env)
        self._environment = inherited(os.environ, in_ray_job())
        self._folder = os.getcwd()
        self._shape = job.shape
        self._charter = job.charter
        self._signals: list[int] = []
        store.prepare()
        self._key = identity()

    def run(self) -> Outcome:
        outcome, again = self._attempt()
        while again and (restart := len(self._charter.earlier)) <= self._job.max_restarts:
            self._observer.problem(f"Restart {restart} of {self._job.max_restarts}.")
            try:
                outcome, again = self._attempt()
            except UsageError as error:
                self._observer.problem(f"The job cannot be restarted. {error}")
                break
        return outcome

    def _attempt(self) -> tuple[Outcome, bool]:
        """One run. Also gives whether a restart may follow."""
        from opledger.cluster.attempt import POLL

        with contextlib.ExitStack() as stack:
            fleet, attempt, signals = self._start_patiently(stack)
            stopped, passed = False, 0
            while (exits := fleet.poll()) is None:
                for number in signals[passed:]:
                    fleet.stop(number)
                    passed += 1
                attempt.step()
                if attempt.stopped and not fleet.stopping:
                    stopped = True
                    self._observer.problem("The policy stops the run.")
                    fleet.stop(signal.SIGTERM)
                time.sleep(POLL)
            with self._observer.working("Sealing the logs and closing the run"):
                attempt.finish()
        earlier, self._charter = list(self._charter.earlier), attempt.next_charter()
        outcome = Outcome(attempt.run, exits, fleet.first_failure, stopped, fleet.lost, earlier)
        # If the policy stopped it because recording had failed, a restart mends that.
        return outcome, (outcome.failed or stopped) and not signals and not attempt.violated

    def _start_patiently(self, stack: contextlib.ExitStack) -> _Started:
        """A first run waits only for machines. A restart follows a fault, and waits out any."""
        job, is_restart = self._job, bool(self._charter.earlier)
        patience = REJOIN * is_restart if job.join_timeout is None else job.join_timeout
        patience = max(patience, _STALE * (is_restart or job.address is not None))
        began, told = time.monotonic(), False
        while True:
            with contextlib.ExitStack() as tried:
                try:
                    started = self._start(tried)
                except UsageError as error:
                    waited, is_shortage = time.monotonic() - began, isinstance(error, ShortageError)
                    if self._signals or waited >= patience or not (is_restart or is_shortage):
                        raise
                    if waited > _STALE and not told:
                        told, cause = True, str(error).partition(". ")[0].rstrip(".")
                        self._observer.problem(f"{cause}. Waiting for up to {patience:g} seconds.")
                else:
                    stack.enter_context(tried.pop_all())
                    return started
            time.sleep(0.25 if is_shortage else min(1 + waited / 2, 30))

    def _start(self, stack: contextlib.ExitStack) -> _Started:
        from opledger.cluster.attempt import Attempt
        from opledger.cluster.fleet import Fleet, nodes

        job, observer, earlier = self._job, self._observer, self._charter.earlier
        if earlier:
            self._store.prepare()
        placed = plan(self._shape, nodes(), job.master_addr)
        fleet = Fleet(placed, self._environment, (2 if job.quiet else 1, 2), observer.problem)
        stack.callback(fleet.close)
        settings = self._charter.settings
        script = Script(job.script, job.args, job.module, settings.samples if settings else None)
        seats = fleet.seat(script, self._folder, in_ray_job())
        attempt = Attempt(self._store, seats, observer, job.unproven)
        stack.callback(attempt.close)
        address, port = fleet.meeting_point(job.master_addr, job.master_port)

        signals = self._signals = stack.enter_context(_caught_signals())
        attempt.open(self._key, os.path.basename(job.script), self._charter, fleet.ranks)
        # The name stays the same through restarts, as scripts name their folders by it.
        name = job.name or next(iter(earlier), attempt.run)
        counts = [count for _, count in placed.counts]
        meeting = Rendezvous(name, address, port, counts, len(earlier), job.max_restarts)
        fleet.start(meeting, self._variables, hide_gpus=job.shape.gpus is False)
        # A restart has as many devices as this, and of the same kind, whatever is left by then.
        devices = self._shape.devices if self._shape.machines else len(seats)
        self._shape = replace(self._shape, devices=devices, gpus=placed.gpus)
        return fleet, attempt, signals


@contextlib.contextmanager
def _caught_signals() -> Iterator[list[int]]:
    """Collect signals instead of dying of them, so that the run is sealed. A third ends us."""
    caught: list[int] = []

    def catch(number: int, frame: object) -> None:
        # A scheduler's signal may come by several ways. Only a person's is meant twice.
        if not caught or number in (signal.SIGINT, signal.SIGQUIT):
            caught.append(number)
        if len(caught) > 2:
            raise KeyboardInterrupt

    # One that is ignored, as under nohup, stays ignored. A shell ignores SIGINT for any job with &.
    handled = [n for n in STOPS if n == signal.SIGINT or signal.getsignal(n) != signal.SIG_IGN]
    before = {number: signal.signal(number, catch) for number in handled}
    try:
        yield caught
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
