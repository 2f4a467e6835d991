"""The numbers that a signed record can hold and no run can produce.

Readers turn them into dates and into columns of fixed width, and add them up.
"""

import math
from collections.abc import Iterable
from typing import TypeVar

from opledger.audit.verdict import Verdict
from opledger.errors import DamageError
from opledger.storage.imported import Imported
from opledger.storage.limits import END_OF_TIME, LIMITS
from opledger.storage.records import Opening, Purpose, unpack
from opledger.storage.robustness import Robustness
from opledger.summaries import Checkpoint

T = TypeVar("T")

_SMALL, _COUNT, _FLOPS = 1 << 31, 1 << 63, 10**38


def check_record(record: Opening | Verdict, file: str) -> None:
    try:
        _below(END_OF_TIME, "time", [record.time])
        if isinstance(record, Verdict):
            _check_verdict(record)
        else:
            _below(_SMALL, "number of audits", (cover.audits for cover in record.covers))
            _below(_FLOPS, "FLOP count", [*record.earlier.values(), sum(record.earlier.values())])
            if not 0 <= (record.spot_check or 0) <= 1:
                raise ValueError("it holds an impossible rate of spot checks")
            _check_statement(record)
    except ValueError as error:
        raise DamageError("malformed", file, f"is signed, but {error}") from error


def _check_statement(opening: Opening) -> None:
    if opening.purpose is Purpose.IMPORTED:
        files = _statement(opening, Imported)
        ranks = [*files.missing, *(source.rank for source in files.sources)]
        _below(len(opening.devices), "rank", ranks)
        if len(set(ranks)) < len(ranks):
            raise ValueError("its statement lists a rank twice")
        _below(_COUNT, "file size", (source.size for source in files.sources))
        _below(_COUNT, "count", files.uncompared.values())
    elif opening.purpose is Purpose.ROBUSTNESS:
        result = _statement(opening, Robustness)
        low, high = result.clip or (0, 0)
        if not (0 <= result.radius < math.inf and low <= high):
            raise ValueError("it holds an impossible radius or range")


def _statement(opening: Opening, kind: type[T]) -> T:
    try:
        return unpack(opening.statement or b"", kind)
    except ValueError as error:
        raise ValueError(f"its statement is missing or malformed ({error})") from error


def _check_verdict(verdict: Verdict) -> None:
    said, heads, findings = verdict.conclusion, verdict.heads, (*verdict.findings, *verdict.waits)
    _below(END_OF_TIME, "time", [verdict.occasion.until or 0])
    _below(_COUNT, "patience", [verdict.occasion.patience])
    _below(LIMITS.entries + 1, "number of segments", (head.segments for head in heads))
    _below(_COUNT, "count", [said.ops, *said.checks.values(), *(head.ops for head in heads)])
    _below(_SMALL, "exit status", (abs(head.exit.status) for head in heads if head.exit))
    _below(LIMITS.devices, "rank", (rank for finding in findings for rank in finding.devices))
    figures = (*said.flops, said.flops.total, *(flops for _, flops in said.recounts))
    _below(_FLOPS, "FLOP count", figures)
    _below(_FLOPS, "count", (abs(gap.count) for gap in said.gaps))
    for saved in (*said.checkpoints, *said.inherited):
        check_checkpoint(saved)
    if any(saved.run != verdict.run for saved in said.checkpoints):
        raise ValueError("it holds a checkpoint of another run as its own")


def check_checkpoint(saved: Checkpoint) -> None:
    """Raises ValueError. An interval that ran backward would take FLOPs off a descendant."""
    _below(END_OF_TIME, "time", [saved.time])
    _below(_SMALL, "checkpoint number", [saved.number])
    _below(LIMITS.devices, "rank", saved.devices)
    sizes = [file.size for file in saved.files]
    _below(_COUNT, "file size", [*sizes, sum(sizes)])
    held = 0
    for intervals in saved.spans.values():
        reached = 0
        for start, end in intervals:
            if start < 0 or end >= _FLOPS:
                raise ValueError("it holds an impossible FLOP count")
            if not reached <= start <= end:
                raise ValueError("its intervals of FLOPs are out of order")
            reached, held = end, held + end - start
    totals = [saved.unclaimed, held, sum(saved.executed.values())]
    declared = (source.flops for source in saved.sources.values())
    _below(_FLOPS, "FLOP count", [*totals, *saved.executed.values(), *declared])


def _below(limit: int, what: str, numbers: Iterable[int]) -> None:
    if not all(0 <= number < limit for number in numbers):
        raise ValueError(f"it holds an impossible {what}")
