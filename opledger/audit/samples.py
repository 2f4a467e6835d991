"""Judging kept samples again, so that an auditor need not take the devices' word."""

import os
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from opledger.audit.history import History, Run
from opledger.audit.logs import stored_logs
from opledger.audit.verify import Report
from opledger.errors import DamageError, UsageError
from opledger.findings import Finding, Gap
from opledger.graph.spot import judge
from opledger.storage.samples import excess_of, read_sample
from opledger.storage.sampling import SpotCheck
from opledger.storage.store import Store


class Recomputed(NamedTuple):
    agreeing: int
    missing: int
    findings: list[Finding]


def with_samples(report: Report, store: Store, folder: str) -> Report:
    if not os.path.isdir(folder):
        raise UsageError(f"{folder} is no folder. Give the one that --keep-samples named.")
    history = History(store).read([each.run for each in report.runs])
    runs, findings = [], list(report.findings)
    present = absent = 0
    for each in report.runs:
        if each.checks.get("spot_checks"):
            agreeing, missing, found = _recompute(store, history.runs[each.run], folder)
            gaps = (*each.gaps, *[Gap("missing-sample", "", missing)] * bool(missing))
            each = replace(each, checks=each.checks | {"recomputed": agreeing}, gaps=gaps)
            findings += found
            present, absent = present + agreeing, absent + missing
        runs.append(each)
    if absent and not present and not findings:
        raise UsageError(
            f"None of the {absent:,} samples is in {folder}. Give the very folder that "
            "--keep-samples named. Only a run with that option keeps any."
        )
    return replace(report, runs=runs, findings=findings)


def _recompute(store: Store, run: Run, folder: str) -> Recomputed:
    """Segments that cannot be read are left to `verify`, which reports them."""
    agreeing = missing = 0
    problems: dict[int, str] = {}
    for rank, log in enumerate(stored_logs(store, run)):
        for index in range(len(log.chain.heads) - 1):
            try:
                details = log.chain.segment(index).details
            except DamageError:
                continue
            for check in (each for each in details if isinstance(each, SpotCheck) and each.entries):
                try:
                    is_there = _hold_to_its_sample(check, folder)
                    agreeing, missing = agreeing + is_there, missing + (not is_there)
                except ValueError as error:
                    problem = f"The sample of op {check.seq:,} on rank {rank} is false: {error}."
                    problems.setdefault(rank, problem)
    findings = [
        Finding("false-sample", each, (rank,), None, run.id) for rank, each in problems.items()
    ]
    return Recomputed(agreeing, missing, findings)


def _hold_to_its_sample(check: SpotCheck, folder: str) -> bool:
    """Whether the sample is there. Raises ValueError if it does not bear the check out."""
    try:
        sample = read_sample(folder, check.digest)
        judged = sample and judge(sample)
    except OSError as error:
        raise UsageError(f"Cannot read {error.filename}: {error.strerror}.") from error
    except (
        msgspec.DecodeError,
        ArithmeticError,
        AttributeError,
        LookupError,
        MemoryError,
        TypeError,
    ) as error:
        raise ValueError(f"it cannot be recomputed ({error})") from error
    if judged and (bool(excess_of(judged)), bool(judged.entries)) != (bool(check.excess), True):
        raise ValueError("recomputing it gives another outcome than the device logged")
    return judged is not None
