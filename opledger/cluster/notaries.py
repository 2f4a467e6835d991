"""A run's notaries as its launcher sees them: which are there, and what they have sealed."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import ray

from opledger.attest import DeviceInfo
from opledger.cluster.actors import News, NotaryActor, cause, here, hire, started
from opledger.cluster.depot import Depot
from opledger.cluster.pulse import UNREACHABLE, Pulse
from opledger.errors import UsageError
from opledger.storage.records import Enrolled, Exit
from opledger.storage.settings import Settings
from opledger.storage.store import Store

_EVERY, _CALLS_A_SECOND = 0.25, 2000
_TOGETHER = 2.0
"""Seconds within which a rank is seen to end, if what ended its log ended it too."""


class Seat(NamedTuple):
    """Where a rank runs."""

    machine: str
    """Ray's id of the node."""
    ring: str
    """A path there, such as /proc/PID/fd/N."""
    gpu: str | None
    """Ray's id of its GPU, which whoever runs the rank has reserved."""


class Rank(Protocol):
    @property
    def head(self) -> int:
        """Of its ring, as last seen."""

    @property
    def exit(self) -> Exit | None: ...

    def abandon(self) -> None:
        """Tell its ring that nobody reads it."""


class Reach(NamedTuple):
    """The ranks whose notaries may yet come back, and those whose logs have stopped for good."""

    silent: frozenset[int] = frozenset()
    lost: frozenset[int] = frozenset()

    @property
    def absent(self) -> frozenset[int]:
        return self.silent | self.lost


class Notaries:
    def __init__(self, seats: Sequence[Seat]) -> None:
        self.seats = seats
        hired = [hire(NotaryActor, seat.machine) for seat in seats]
        self.actors, self._enrolling = zip(*hired, strict=True)
        every = max(_EVERY, len(seats) / _CALLS_A_SECOND)
        self._pulses = [Pulse[News](actor, every) for actor in self.actors]
        self._news = [News()] * len(seats)
        self._stuck: dict[int, float] = {}
        self._told: set[int] = set()
        self._lost_at: dict[int, float] = {}
        self._outlived: set[int] = set()
        self._depot: Depot | None = None
        self.reach = Reach()
        self.wanted = 0

    def roster(self) -> list[Enrolled]:
        keys = started(self._enrolling, "the notaries")
        return [
            Enrolled(key, "cpu" if seat.gpu is None else "gpu", commitment)
            for seat, (key, commitment) in zip(self.seats, keys, strict=True)
        ]

    def start(
        self,
        store: Store,
        run: str,
        provers: Sequence[DeviceInfo | None],
        settings: Settings | None,
    ) -> None:
        elsewhere = store
        if not store.shared and any(seat.machine != here() for seat in self.seats):
            self._depot = Depot(store)
            elsewhere = Store(store.location, self._depot)
        calls = []
        for rank, (actor, seat) in enumerate(zip(self.actors, self.seats, strict=True)):
            own = store if seat.machine == here() else elsewhere
            calls.append(actor.start.remote(own, run, rank, seat.ring, provers[rank], settings))
        try:
            started(calls, "the notaries")
        except UsageError as error:
            raise UsageError(
                f"The notaries could not start. {cause(error)}\n"
                "Each machine needs its own access to a ledger in S3. On the launcher's, Ray must "
                "run as the same user, and in the same container."
            ) from error

    def tend(self, ranks: Sequence[Rank]) -> Iterator[tuple[int, str]]:
        """Pass on exits and gather news, without waiting. Gives each rank whose log has stopped."""
        now, silent, lost = time.monotonic(), set(), set(self.reach.lost)
        for rank, pulse in enumerate(self._pulses):
            news = self._hear(rank, ranks[rank].exit)
            stuck = now - self._stuck.setdefault(rank, now) if news.stuck else 0
            if not news.stuck:
                self._stuck.pop(rank, None)
            if rank in lost:
                if not ranks[rank].exit and now - self._lost_at[rank] > _TOGETHER:
                    self._outlived.add(rank)
                continue
            if pulse.lost or news.failure:
                lost.add(rank)
                self._lost_at[rank] = now
                ranks[rank].abandon()
                if pulse.lost:
                    yield rank, f"Rank {rank} lost its notary, and is unrecorded: {pulse.lost}."
                else:
                    yield rank, f"The log of rank {rank} cannot be written: {news.failure}"
            elif max(pulse.silence, stuck) > UNREACHABLE:
                silent.add(rank)
        self.reach = Reach(frozenset(silent), frozenset(lost))

    @property
    def stuck(self) -> str | None:
        """Why some notary's files do not reach the ledger."""
        heard = zip(self._news, self._pulses, strict=True)
        return next((news.stuck for news, pulse in heard if news.stuck and not pulse.lost), None)

    def outlived(self) -> bool:
        """Whether a rank ran on after its log had stopped. One whose machine is gone did not."""
        machines = {self.seats[rank].machine for rank in self._outlived}
        return bool(machines) and any(n["Alive"] and n["NodeID"] in machines for n in ray.nodes())

    def settle(self, silence: float) -> bool:
        """Whether each has stored the end of its log or is lost, as it is after so long."""
        for pulse in self._pulses:
            if pulse.silence > silence:
                pulse.give_up(f"it did not answer for {silence:g} seconds")
        return all(
            news.done or (pulse.lost and rank in self.reach.lost)
            for rank, (news, pulse) in enumerate(zip(self._news, self._pulses, strict=True))
        )

    def close(self) -> None:
        for actor in (*self.actors, *([self._depot.actor] if self._depot else [])):
            with contextlib.suppress(ray.exceptions.RayError):
                ray.kill(actor)

    def _hear(self, rank: int, exit: Exit | None) -> News:
        pulse = self._pulses[rank]
        if exit and rank not in self._told:
            self._told.add(rank)
            pulse.hurry()
        if news := pulse.take(lambda: pulse.actor.tend.remote(exit)):
            self._news[rank], self.wanted = news, max(self.wanted, news.wanted)
        return self._news[rank]
