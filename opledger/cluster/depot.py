"""A ledger that is a folder on the launcher's machine, as notaries on other machines reach it."""

from typing import Any

import ray

from opledger.cluster.actors import cause, here, pinned
from opledger.storage.medium import Medium, UnreachableError
from opledger.storage.store import Store

_SECONDS = 30


class DepotActor:
    def __init__(self, medium: Medium) -> None:
        self._medium = medium

    def call(self, method: str, *args: Any) -> tuple[Any, Exception | None]:
        try:
            return getattr(self._medium, method)(*args), None
        except Exception as error:  # As a value, it keeps its class and its errno.
            return None, error


class Depot:
    """The medium. Its actor has no state, so Ray may start it again."""

    remote = True

    def __init__(self, store: Store) -> None:
        host = pinned(DepotActor, here(), max_restarts=-1, max_concurrency=32)
        self.actor = host.remote(store.medium)

    def prepare(self) -> None:
        self._call("prepare")

    def create(self, path: str, data: bytes) -> None:
        self._call("create", path, data)

    def read(self, path: str) -> bytes:
        return bytes(self._call("read", path))

    def names(self, path: str) -> list[str]:
        return list(self._call("names", path))

    def files(self, path: str) -> list[str]:
        return list(self._call("files", path))

    def _call(self, method: str, *args: Any) -> Any:
        try:
            result, failure = ray.get(self.actor.call.remote(method, *args), timeout=_SECONDS)
        except ray.exceptions.RayError as error:
            problem = f"The launcher's machine does not take the ledger's files: {cause(error)}"
            raise UnreachableError(problem) from error
        if failure:
            raise failure
        return result
