"""Ray Train's driver: a thread beside `fit` makes one run for each group of workers."""

import contextlib
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import ray
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer

from opledger.audit import Charter
from opledger.cluster import train_rank
from opledger.cluster.actors import cause, here, pinned
from opledger.cluster.attempt import POLL, Attempt, Observer
from opledger.cluster.launch import REJOIN, Outcome
from opledger.cluster.train_control import (
    CONTROLLER,
    DRIVER,
    KILLED,
    Ended,
    Group,
    Inbox,
    Mailboxes,
    Notarising,
    Stop,
)
from opledger.errors import UsageError
from opledger.recorder.patches import Patches
from opledger.storage.records import Exit
from opledger.storage.store import Store

_ASK_EVERY = 2.0
_POLICY = Stop("The policy stops the run.")


def check_trainer(trainer: Any, unproven: bool) -> None:
    if not isinstance(trainer, DataParallelTrainer):
        raise UsageError(
            f"opledger attaches to a TorchTrainer of Ray Train V2, not a {type(trainer).__name__} "
            f"from {type(trainer).__module__}."
        )
    if trainer.backend_config.backend_cls.has_replica_groups:
        raise UsageError("A run's devices are fixed, and torchft replaces workers one by one.")
    gpus = trainer.scaling_config.num_gpus_per_worker
    if gpus not in (0, 1) and not unproven:
        raise UsageError(
            f"Each worker has {gpus:g} GPUs, and a proof of work needs exactly one. To run without "
            "proving the GPUs, which is a gap in the verdict, pass unproven=True."
        )


class _Rank:
    def __init__(self, worker: Any) -> None:
        self._worker = worker
        self._head, self._due = 0, 0.0
        self._asked: Any = None
        self.exit: Exit | None = None

    @property
    def head(self) -> int:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _ASK_EVERY
            with contextlib.suppress(ray.exceptions.RayError):  # It is busy, or gone.
                if self._asked is not None:
                    self._head = ray.get(self._asked, timeout=0)
                self._asked = self._worker.execute.remote(train_rank.head)
        return self._head

    def abandon(self) -> None:
        self._worker.execute.remote(train_rank.abandon)


class Supervisor:
    def __init__(
        self,
        store: Store,
        key: Ed25519PrivateKey,
        name: str,
        charter: Charter,
        observer: Observer,
        unproven: bool,
    ) -> None:
        self._store = store
        self._key = key
        self._name = name
        self._charter = charter
        self._observer = observer
        self._unproven = unproven
        self._troubled_since: float | None = None
        self._stop: Stop | None = None
        self.outcome: Outcome | None = None
        """Of the latest run."""

    @contextlib.contextmanager
    def beside(self, trainer: Any) -> Iterator[None]:
        """For the time of one call of `fit`. Leaving waits for the closing audit."""
        if not ray.is_initialized():
            ray.init()  # As `fit` would.
        self._mailboxes = pinned(Mailboxes, here()).remote()
        settings = self._charter.settings
        notarising = Notarising(self._mailboxes, settings.samples if settings else None)
        callbacks = [*(trainer.run_config.callbacks or ()), notarising]
        with Patches() as patches, ThreadPoolExecutor(1, "opledger-supervisor") as thread:
            patches.replace(trainer.run_config, "callbacks", callbacks)
            supervising = thread.submit(self._supervise, Inbox(self._mailboxes, DRIVER))
            try:
                yield
            finally:
                self._mailboxes.put.remote(DRIVER, None)
                try:
                    supervising.result()
                finally:
                    ray.kill(self._mailboxes)

    def _supervise(self, inbox: Inbox) -> None:
        """Until `fit` is over, which is the message None."""
        try:
            while (group := inbox.take()) and self._serve(group, inbox):
                pass
        except Exception as error:
            self._tell(Stop(f"opledger cannot go on: {cause(error)}"))
            raise

    def _serve(self, group: Group, inbox: Inbox) -> bool:
        """One run. Gives whether `fit` goes on."""
        if self._stop:
            self._tell(self._stop)
            return True
        ranks, earlier = [_Rank(worker) for worker in group.workers], self._charter.earlier
        with contextlib.ExitStack() as stack:
            try:
                attempt = Attempt(self._store, group.seats, self._observer, self._unproven)
                stack.callback(attempt.close)
                attempt.open(self._key, self._name, self._charter, ranks)
            except UsageError as error:
                self._refuse(error)
                return True
            self._troubled_since = None
            self._tell(None)

            while not inbox.has_mail(POLL):
                attempt.step()
                if attempt.stopped and not self._stop:
                    self._stop = _POLICY
                    self._observer.problem(_POLICY.reason)
                    self._tell(_POLICY)
            ended = inbox.take()
            exits, first_failure = ended or Ended([KILLED] * len(ranks))
            if not ended:  # If the controller outlives `fit`, it must not train on unrecorded.
                self._tell(Stop("The driver has left."))
            for rank, exit in zip(ranks, exits, strict=True):
                rank.exit = exit
            attempt.finish()
            stopped = self._stop is not None and any(exit.killed for exit in exits)
            self._stop = _POLICY if attempt.violated else self._stop
            self._charter = attempt.next_charter()
            self.outcome = Outcome(attempt.run, exits, first_failure, stopped, earlier=[*earlier])
        return ended is not None

    def _refuse(self, error: UsageError) -> None:
        """A restart waits out any trouble, as it follows a fault."""
        self._troubled_since = since = self._troubled_since or time.monotonic()
        final = not self._charter.earlier or time.monotonic() - since > REJOIN
        self._tell(Stop(str(error).replace("--unproven", "unproven=True"), final))

    def _tell(self, message: Stop | None) -> None:
        self._mailboxes.put.remote(CONTROLLER, message)
