"""When to audit.

One audit runs at a time and takes in all that has happened, so nothing queues: whatever asks for
an audit while one is under way is served by the next.
"""

import time
from collections.abc import Callable, Sequence
from typing import Protocol

from msgspec.structs import replace

from opledger.audit.control import Desk
from opledger.audit.limits import Shortfall, shortfalls, unaccepted, unchecked
from opledger.audit.opening import Charter
from opledger.audit.policy import is_violation
from opledger.audit.verdict import Verdict

PATIENCE = 300
"""Seconds for which a rank may keep others waiting in silence, unless the asker says otherwise."""

_SILENCES = (30, PATIENCE + 1)
"""Seconds with no op on any device after which an audit looks for a hang."""


class Written(Protocol):
    @property
    def head(self) -> int:
        """A number that grows whenever a device logs an op."""


class Schedule:
    def __init__(
        self,
        run: str,
        charter: Charter,
        rings: Sequence[Written],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._desk = Desk(run)
        self._rings = rings
        self._clock = clock
        self._policy = policy = charter.policy
        self._unchecked: set[tuple[str, str]] = set()
        intervals = [charter.audit_every, policy.audit_every if policy else None]
        self._every = min((each for each in intervals if each is not None), default=None)
        self.stops = bool(policy and policy.stop_on_violation)
        self._started = self._last = self._moved = clock()
        self._written = self._silences = self._until = 0

    def due(self, wanted: int, anyway: bool = False) -> tuple[int, int] | None:
        """The `until` and `patience` of an audit to start now, given the time that saves need."""
        now, requests = self._clock(), self._desk.take()
        asked = anyway or requests or wanted > self._until
        if not (asked or self._is_time(now) or self._is_silent(now)):
            return None
        self._last, self._until = now, max(time.time_ns() // 1000, wanted)
        return self._until, min(requests, default=PATIENCE * 1_000_000)

    def done(self, verdict: Verdict) -> None:
        """Tell those who asked."""
        if verdict.closing:
            self._desk.take()
        self._desk.reply(verdict.number)

    def violated(self, verdict: Verdict) -> bool:
        """A limit that can no longer be checked counts, unless a restart or a wait may help."""
        is_blind = not all(each.may_be_a_fault for each in self._shortfalls(verdict))
        return self.stops and (is_blind or any(map(is_violation, verdict.findings)))

    def with_limits(self, verdict: Verdict) -> Verdict:
        """A verdict as its run is told of it: failed, once a limit could not be checked."""
        new = [s for s in self._shortfalls(verdict) if (s.on, s.cause) not in self._unchecked]
        self._unchecked.update((each.on, each.cause) for each in new)
        if not (self._policy and self._unchecked):
            return verdict
        found = (unchecked(self._policy, each) for each in new)
        return replace(verdict, ok=False, findings=(*verdict.findings, *found))

    def _shortfalls(self, verdict: Verdict) -> list[Shortfall]:
        policy, said = self._policy, verdict.conclusion
        return unaccepted(policy, shortfalls(policy, said.checkpoints, said.gaps)) if policy else []

    def close(self) -> None:
        self._desk.close()

    def _is_time(self, now: float) -> bool:
        every = self._every
        if every is None and self.stops:
            # A limit is then overshot by a tenth of the run so far, at most.
            every = min(max((self._last - self._started) / 10, 2), 600)
        return every is not None and now - self._last >= every

    def _is_silent(self, now: float) -> bool:
        written = sum(ring.head for ring in self._rings)
        if written != self._written:
            self._written, self._moved, self._silences = written, now, 0
        passed = sum(now - self._moved >= silence for silence in _SILENCES)
        is_new, self._silences = passed > self._silences, passed
        return is_new and len(self._rings) > 1
