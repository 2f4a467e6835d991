"""Stand-ins for a run's notaries, which answer from the stored logs, in one process or many."""

import contextlib
import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from functools import reduce
from typing import Any, Protocol

from opledger.audit.logs import Expected, Reader, StoredLog
from opledger.errors import DamageError
from opledger.findings import Finding
from opledger.storage.records import Head, Signed
from opledger.storage.segment import Segment
from opledger.storage.store import Store
from opledger.summaries import ByRank, Device, Devices, Errand, Summary, merge
from opledger.summaries.tree import visit

BUDGET = 1 << 21
"""Ops that one process keeps in memory."""


class Witness:
    def __init__(
        self, store: Store, expected: Expected, rank: int, budget: int, read: bool = True
    ) -> None:
        self._opening = expected.opening
        self._rank = rank
        self._log = StoredLog(store, expected, rank, read)
        exit = self._log.chain.heads[-1].exit
        seed = exit.seed if exit else None
        self._reader, self._read = expected.reader() if expected.reader else None, 0
        self._device = Device(rank, expected.opening, self._segment, budget, seed)

    def _segment(self, index: int) -> Segment:
        segment = self._log.chain.segment(index)
        if self._reader and index == self._read:
            self._reader.add(segment)
            self._read += 1
        return segment

    def read(self) -> Reader | None:
        """The log's reader, once it has also had the segments that no audit needed."""
        with contextlib.suppress(DamageError):
            for index in range(self._read, self._log.chain.heads[-1].segments):
                self._segment(index)
        return self._reader

    def state(self) -> tuple[list[Finding], int, int]:
        """The log's damage, its length in segments, and its ops under good seals."""
        return self._log.damage, self._log.length, self._log.chain.heads[-1].ops

    def cut_at(self, heads: ByRank[Head]) -> None:
        head = heads[self._rank]
        if self._log.chain.heads[head.segments] != head:
            raise ValueError(f"it covers another log of rank {self._rank}")
        self._device.cut_at(head.segments)

    def answer(self, question: str, *args: Any) -> Any:
        return self._device.answer(question, *args)

    def agrees(self, summaries: ByRank[bytes], root: bytes, file: str) -> bool:
        """Whether the notary signed what its log gives, if it signed."""
        if self._rank not in summaries:
            return True
        summary = Signed(Summary, summaries[self._rank], file).by(
            self._opening.devices[self._rank].key
        )
        return summary == Summary(self._opening.run, self._rank, root, self._device.statement())

    def apply(self, function: Callable[[Any], Any], items: ByRank[Any]) -> Any:
        return function(items[self._rank])


class StandIn(Witness):
    """Takes an absent notary's place in live audits, with the log as it was stored at first."""

    def cut(self) -> Head:
        for finding in self._log.damage:
            file = finding.file or ""
            raise DamageError(finding.code, file, finding.message.removeprefix(f"{file} "))
        head = self._log.chain.heads[-1]
        self._device.cut_at(head.segments)
        return head

    def forget(self) -> None:
        """It is new, and has answered nothing."""

    def prove(self, request: object) -> None:
        """It has no device."""

    def sign(self, root: bytes) -> bytes:
        return b""


def with_stand_ins(
    notaries: Devices | None, store: Store, expected: Expected, absent: Sequence[int]
) -> Devices:
    """All devices of a run, given the notaries of those that are not absent."""
    if notaries and not absent:
        return notaries
    budget = BUDGET // len(absent)
    stand_ins = store.each(lambda rank: StandIn(store, expected, rank, budget, False), absent)

    def send(errand: Errand) -> Any:
        if not errand.listed:
            answers = [errand(each) for each in stand_ins]
            return reduce(merge, [notaries.send(errand), *answers] if notaries else answers)
        results = notaries.send(errand) if notaries else []
        for rank, each in zip(absent, stand_ins, strict=True):
            results[rank:rank] = errand(each)
        return results

    return Devices(send)


class Bench:
    """The witnesses that share one process."""

    def seat(self, store: Store, expected: Expected, ranks: range) -> None:
        self._first = ranks.start
        budget = BUDGET // len(ranks)
        self._witnesses = store.each(lambda rank: Witness(store, expected, rank, budget), ranks)

    def send(self, errand: Errand) -> Any:
        return visit(self._witnesses, errand, self._first)


class Host(Protocol):
    """Somewhere for a `Bench`. `call` starts one of its methods, and gives a way to wait for it."""

    def call(self, method: str, *args: Any) -> Callable[[], Any]: ...
    def close(self) -> None: ...


class Inline:
    def __init__(self) -> None:
        self._bench = Bench()

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        result = getattr(self._bench, method)(*args)
        return lambda: result

    def close(self) -> None:
        self._bench = Bench()


_bench = Bench()


def _call(method: str, *args: Any) -> Any:
    return getattr(_bench, method)(*args)


def _use_one_thread() -> None:
    """Each core has a process already, and BLAS's own threads would spin against them."""
    from threadpoolctl import threadpool_limits

    threadpool_limits(1, "blas")


class Subprocess:
    def __init__(self) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__, "scipy.sparse.csgraph"])
        self._process = ProcessPoolExecutor(1, context, _use_one_thread)

    def call(self, method: str, *args: Any) -> Callable[[], Any]:
        future: Future[Any] = self._process.submit(_call, method, *args)
        return future.result

    def close(self) -> None:
        self._process.shutdown(cancel_futures=True)


@contextlib.contextmanager
def witnesses(store: Store, expected: Expected, hosts: Sequence[Host]) -> Iterator[Devices]:
    count, share = len(expected.audited), len(hosts)
    parts = [range(count * at // share, count * (at + 1) // share) for at in range(share)]

    def send(errand: Errand) -> Any:
        errands = errand.split(parts) if share > 1 else [errand]
        waits = [host.call("send", own) for host, own in zip(hosts, errands, strict=True)]
        return reduce(merge, (wait() for wait in waits))

    try:
        seated = [h.call("seat", store, expected, p) for h, p in zip(hosts, parts, strict=True)]
        for wait in seated:
            wait()
        yield Devices(send)
    finally:
        for host in hosts:
            host.close()
