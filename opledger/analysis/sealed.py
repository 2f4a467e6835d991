"""A ledger's logs, read on demand and only as they were sealed."""

from collections.abc import Iterator, Sequence
from threading import Lock

import pyarrow as pa

from opledger.audit import History
from opledger.audit.history import damage_finding
from opledger.audit.logs import Expected, StoredLog
from opledger.errors import DamageError
from opledger.findings import Finding
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.segment import Segment


class LedgerError(Exception):
    """No answer is given, because of these findings."""

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        more = f" And {len(self.findings) - 3:,} more findings." * (len(self.findings) > 3)
        return " ".join(finding.message for finding in self.findings[:3]) + more


class Logs:
    """Damage raises LedgerError or, if `partial`, is left out and listed in `damage`.

    A log's seals are followed once, so all answers see a live run's device at the same moment.
    """

    def __init__(self, history: History, names: Sequence[str], partial: bool) -> None:
        self.runs = {name: history.runs[name] for name in names if name in history.runs}
        self._damage: dict[Finding, None] = {}
        self._store = history.store
        self._partial = partial
        self._expected = {name: Expected.of(run) for name, run in self.runs.items()}
        self._logs: dict[tuple[str, int], tuple[Chain | None, list[Finding]]] = {}
        self._lock = Lock()
        self._report(*(history.damage[name] for name in names if name in history.damage))

    @property
    def damage(self) -> list[Finding]:
        with self._lock:
            return sorted(self._damage, key=lambda finding: finding.file or "")

    def length(self, run: str, device: int) -> int:
        """How many segments of a log are under good seals."""
        if (run, device) not in self._logs:
            self._logs.setdefault((run, device), self._follow(run, device))
        chain, damage = self._logs[run, device]
        self._report(*damage)
        return len(chain.heads) - 1 if chain else 0

    def batch(
        self, run: str, device: int, index: int, columns: Sequence[str]
    ) -> pa.RecordBatch | None:
        """Some columns of a segment, safe to compute on."""
        try:
            return self._chain(run, device).columns(index, columns)
        except DamageError as error:
            self._report(damage_finding(error, run, device))
        return None

    def segments(self, run: str, device: int) -> Iterator[Segment]:
        for index in range(self.length(run, device)):
            try:
                yield self._chain(run, device).segment(index)
            except DamageError as error:
                self._report(damage_finding(error, run, device))

    def _chain(self, run: str, device: int) -> Chain:
        chain = self._logs[run, device][0]
        assert chain
        return chain

    def _follow(self, run: str, device: int) -> tuple[Chain | None, list[Finding]]:
        log = StoredLog(self._store, self._expected[run], device, read=False)
        for verdict in self.runs[run].verdicts:
            head, heads = verdict.heads[device], log.chain.heads
            if 0 <= head.segments < len(heads) and heads[head.segments] != head:
                file = layout.verdict(run, verdict.number)
                error = DamageError("false-verdict", file, f"covers another log of rank {device}")
                return None, [damage_finding(error, run, device)]
        return log.chain, log.damage

    def _report(self, *findings: Finding) -> None:
        if findings and not self._partial:
            raise LedgerError(*findings)
        with self._lock:
            self._damage |= dict.fromkeys(findings)
