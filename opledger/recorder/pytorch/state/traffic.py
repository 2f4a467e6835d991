"""Logging the system's byte counters from time to time, for an audit to hold against the calls."""

import socket
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from opledger.recorder.counters import NvLinks, Sockets
from opledger.recorder.patches import Patches
from opledger.recorder.pytorch.state.outbox import Outbox
from opledger.storage.digests import Counted, Link
from opledger.storage.rows import Note

_EVERY = 5.0
_CO_TENANTS = ("opledger.node", "ray")
"""A notary under `record()`, or Ray in its own worker, has sockets that are not the workload's."""
_SHARE = 0.001
"""Of the time. A rank may have a socket for each other rank."""


class Traffic:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._counters: dict[Link, Sockets | NvLinks] = {}
        self._logged: dict[Link, tuple[int, int]] = {}
        self._failed: set[Link] = set()
        self._due = 0.0

    def hook(self, patches: Patches) -> None:
        if any(name in sys.modules for name in _CO_TENANTS):
            return
        self._counters["TCP"] = sockets = Sockets()

        def close(original: Callable[..., None], closing: socket.socket, *args: Any) -> None:
            sockets.take(closing.fileno())
            original(closing, *args)

        def destroy(original: Callable[..., None], *args: Any, **kwargs: Any) -> None:
            self.read()
            original(*args, **kwargs)

        patches.wrap(socket.socket, "_real_close", close)
        for owner in (dist, dist.distributed_c10d):
            patches.wrap(owner, "destroy_process_group", destroy)

    def poll(self) -> None:
        if time.monotonic() >= self._due:
            self.read()

    def read(self) -> None:
        start = time.thread_time()
        self._due = time.monotonic() + _EVERY
        if "NVLink" not in self._counters and (card := _card()):
            self._counters["NVLink"] = NvLinks(card)
        for link, counter in list(self._counters.items()):
            try:
                counts = counter.read()
            except OSError:
                if link not in self._failed:
                    self._failed.add(link)
                    self._outbox.put(Note("unchecked", f"Traffic over {link}"))
                continue
            if counts != self._logged.get(link, (0, 0)):
                self._logged[link] = counts
                self._outbox.put(Counted(link, *counts))
        self._due += (time.thread_time() - start) / _SHARE


def _card() -> str | None:
    """The UUID of the card that this rank uses, once it has put something there."""
    if not (torch.cuda.is_initialized() and torch.version.cuda and torch.cuda.memory_reserved()):
        return None
    return f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
