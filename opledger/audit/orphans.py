"""Saves that a run has sealed and no audit has taken in, because it died or has only just saved."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from opledger.audit.control import is_live
from opledger.audit.history import History, Run
from opledger.errors import DamageError
from opledger.storage import layout
from opledger.storage.chain import read_seal, sealed_segment
from opledger.storage.rows import Save
from opledger.storage.store import Store
from opledger.summaries.log import Page

QUIET = 2.0
"""Seconds without a new seal, after which a run that no launcher here answers for seems dead."""
PATIENCE = 60.0
"""Seconds that a run which seems alive has to make the audit itself."""


class Orphans(NamedTuple):
    digests: set[str]
    latest: int
    """The time of the last of them, or 0."""


def lengths(store: Store, run: Run) -> list[int]:
    ranks = range(len(run.opening.devices))
    return store.each(lambda rank: store.count(layout.seals(run.id, rank)), ranks)


def orphans_of(store: Store, run: Run) -> Orphans:
    found = store.each(lambda log: list(_saves(store, run, *log)), enumerate(lengths(store, run)))
    taken = _taken(run)
    saves = [(at, save) for of_rank in found for at, save in of_rank if at > taken]
    digests = {file.digest for _, save in saves for file in save.files}
    return Orphans(digests, max((at for at, _ in saves), default=0))


def await_audit(history: History, name: str, orphans: Orphans) -> int | None:
    """Give a run time to audit its saves. If it does not, gives the `until` of an audit that will.

    Taking a live run for dead costs it a coordinator and no more: the verdict does not close it.
    """
    run, deadline = history.runs[name], time.monotonic() + PATIENCE
    while True:
        before, until = lengths(history.store, run), time.time_ns() // 1000
        time.sleep(QUIET)
        history.read([name])
        if run.closed or _taken(run) >= orphans.latest:
            return None
        alive = is_live(name) or lengths(history.store, run) != before
        if not alive or time.monotonic() > deadline:
            return max(until, orphans.latest)


def _taken(run: Run) -> int:
    """The time up to which audits have taken in saves."""
    return max((verdict.occasion.until or 0 for verdict in run.verdicts), default=0)


def _saves(store: Store, run: Run, rank: int, length: int) -> Iterator[tuple[int, Save]]:
    """A device's latest saves, back to one that was audited. Each seal points to the last."""
    key, taken = run.opening.devices[rank].key, _taken(run)
    with contextlib.suppress(DamageError):  # What cannot be read stays of unknown ancestry.
        while length:
            seal = read_seal(store, run.id, rank, length - 1, key)
            if seal.saved != length:
                length = seal.saved if 0 <= seal.saved < length else 0
                continue
            page = Page(sealed_segment(store, seal))
            for row, detail in page.rows_with(Save):
                yield int(page.segment.time[row]), detail
            length = length - 1 if page.segment.time.min(initial=taken + 1) > taken else 0
