"""Telling whether an actor is there: one call at a time, which it should answer at once."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

import ray

from opledger.cluster.actors import cause

T = TypeVar("T")

UNREACHABLE = 15.0
"""Seconds of silence after which audits go on without a device."""
LOST = 120.0
"""Seconds of silence after which an actor is given up, if Ray has not done so first."""


class Pulse(Generic[T]):
    def __init__(self, actor: Any, every: float) -> None:
        self.actor = actor
        self._every = every
        self._call: Future[T] | None = None
        self._next = 0.0
        self._looked = time.monotonic()
        self.silence = 0.0
        self.lost: str | None = None
        """Why it was given up. It has then been killed, and cannot come back."""

    def take(self, ask: Callable[[], Any]) -> T | None:
        """Its answer, if one has come. `ask` makes the next call when that is due."""
        if self.lost:
            return None
        now, answer = time.monotonic(), None
        if self._call or self.silence:  # Time for which we ourselves stood still does not count.
            self.silence += min(now - self._looked, 1)
        self._looked = now
        if self._call and self._call.done():
            call, self._call = self._call, None
            try:
                answer, self.silence = call.result(), 0.0
            except ray.exceptions.ActorUnavailableError:
                pass
            except ray.exceptions.RayError as error:
                self.give_up(cause(error))
        if self.silence > LOST:
            self.give_up(f"it did not answer for {LOST:g} seconds")
        if not self._call and not self.lost and now >= self._next:
            self._call, self._next = ask().future(), now + self._every
        return answer

    def hurry(self) -> None:
        self._next = 0.0

    def give_up(self, why: str) -> None:
        if not self.lost:
            self.lost = why
            ray.kill(self.actor)
