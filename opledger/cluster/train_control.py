"""What runs in Ray Train's controller, and how it talks to the driver, which alone has the key.

For each group of workers the controller sends a `Group`, and waits for None, which lets them train,
or for a `Stop`. A `Stop` may also come while they train. Once they are gone it sends `Ended`.
"""

import asyncio
import signal
from collections import defaultdict
from functools import partial
from typing import Any, NamedTuple

import ray
from ray.train.v2._internal.exceptions import (
    UserExceptionWithTraceback,
    WorkerGroupStartupFailedError,
)
from ray.train.v2._internal.execution.callback import WorkerGroupCallback

from opledger.cluster import train_rank
from opledger.cluster.notaries import Seat
from opledger.errors import UsageError
from opledger.storage.records import Exit

DRIVER, CONTROLLER = "driver", "controller"
KILLED = Exit(-signal.SIGKILL)
"""Ray Train ends the workers that are left with no warning."""

_FINISH_SECONDS = 10


class Group(NamedTuple):
    workers: list[Any]
    seats: list[Seat]


class Ended(NamedTuple):
    exits: list[Exit]
    first_failure: int | None = None


class Stop(NamedTuple):
    reason: str
    final: bool = True
    """If not, Ray Train starts another group."""


class Mailboxes:
    def __init__(self) -> None:
        self._queues: dict[str, asyncio.Queue[Any]] = defaultdict(asyncio.Queue)

    async def put(self, owner: str, message: Any) -> None:
        self._queues[owner].put_nowait(message)

    async def get(self, owner: str) -> Any:
        return await self._queues[owner].get()


class Inbox:
    def __init__(self, mailboxes: Any, owner: str) -> None:
        self._ask = partial(mailboxes.get.remote, owner)
        self._next = self._ask()

    def has_mail(self, timeout: float = 0) -> bool:
        return bool(ray.wait([self._next], timeout=timeout)[0])

    def take(self) -> Any:
        message = ray.get(self._next)
        self._next = self._ask()
        return message


class Notarising(WorkerGroupCallback):
    """Ray Train never tries again after a UsageError from here."""

    def __init__(self, mailboxes: Any, samples: str | None) -> None:
        self._mailboxes = mailboxes
        self._samples = samples
        self._inbox: Inbox | None = None
        self._exits: list[Exit] = []
        self._first_failure: int | None = None

    def after_worker_group_start(self, worker_group: Any) -> None:
        self._report_end()  # A group that fails to start is dropped with no call.
        for problem in filter(None, worker_group.execute(train_rank.prepare, self._samples)):
            raise UsageError(problem)
        self._inbox = self._inbox or Inbox(self._mailboxes, CONTROLLER)
        workers, rings = worker_group.get_workers(), worker_group.execute(train_rank.make_ring)
        seats = [
            Seat(w.metadata.node_id, ring, ",".join(map(str, w.metadata.gpu_ids)) or None)
            for w, ring in zip(workers, rings, strict=True)
        ]
        self._send(Group([worker.actor for worker in workers], seats))
        if stop := self._inbox.take():
            worker_group.execute(train_rank.head)  # If a worker's death is the cause, raise that.
            raise (UsageError if stop.final else WorkerGroupStartupFailedError)(stop.reason)
        self._exits, self._first_failure = [KILLED] * len(seats), None
        worker_group.execute(train_rank.start)

    def after_worker_group_poll_status(self, worker_group_status: Any) -> None:
        statuses = worker_group_status.worker_statuses
        raised = {r for r, s in statuses.items() if isinstance(s.error, UserExceptionWithTraceback)}
        for rank, status in statuses.items():
            if rank in raised or not (status.running or status.error):
                self._exits[rank] = Exit(int(rank in raised))
        if self._first_failure is None and (failed := worker_group_status.errors.keys()):
            # A rank that dies makes the others raise, in the calls that wait for it.
            self._first_failure = min(failed - raised or failed)
        assert self._inbox
        if not worker_group_status.finished and self._inbox.has_mail():
            raise UsageError(self._inbox.take().reason)

    def before_worker_group_shutdown(self, worker_group: Any) -> None:
        # A rank that is still training stays recorded until it is killed.
        ended = [rank for rank, exit in enumerate(self._exits) if not exit.killed]
        calls = [worker_group.execute_single_async(rank, train_rank.finish) for rank in ended]
        ray.wait(calls, num_returns=len(calls), timeout=_FINISH_SECONDS)

    def after_worker_group_shutdown(self, worker_group_context: Any) -> None:
        self._report_end()

    def _report_end(self) -> None:
        if self._exits:
            self._send(Ended(self._exits, self._first_failure))
            self._exits = []

    def _send(self, message: Group | Ended) -> None:
        ray.get(self._mailboxes.put.remote(DRIVER, message))
