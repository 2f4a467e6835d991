"""Offline verification of a whole ledger.

Nothing is believed because the ledger says it: keys come from the caller, paths from `layout`, and
figures from the ops. Whatever cannot be checked is a finding.
"""

import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from opledger.attest import Judgement
from opledger.audit.history import History, Run
from opledger.audit.logs import Reader, unexpected_file
from opledger.audit.replay import Replayed, replay
from opledger.audit.verdict import CUT_SHORT
from opledger.audit.witness import Host, Inline, Subprocess
from opledger.findings import Finding, Gap
from opledger.storage import layout
from opledger.storage.identity import spell_key
from opledger.storage.policy import Policy
from opledger.storage.records import Purpose
from opledger.storage.rows import text
from opledger.storage.store import Store
from opledger.summaries import Checkpoint
from opledger.summaries.checkpoint import FAILED

WORTH_A_PROCESS = 2_000_000
"""Ops. A smaller run is verified before a process could start."""


class RunState(StrEnum):
    COMPLETE = "complete"
    FAILED = "failed"
    """Its log is whole, and its script ended with an error."""
    INCOMPLETE = "incomplete"
    UNTRUSTED = "untrusted"
    DAMAGED = "damaged"


class RunReport(Struct, frozen=True):
    """`audits`, `checkpoints`, `flops` and `root` go as far as the verdicts were derived again."""

    run: str
    state: RunState
    purpose: Purpose = Purpose.WORKLOAD
    policy: Policy | None = None
    devices: int = 0
    ops: int = 0
    audits: int = 0
    checkpoints: int = 0
    flops: int = 0
    root: str | None = None
    gaps: tuple[Gap, ...] = ()
    attestation: Judgement | None = None
    checks: dict[str, int] = {}


class Report(Struct, frozen=True):
    runs: list[RunReport]
    findings: list[Finding]
    ignored: list[str]
    """Files outside the format's folders."""
    read: dict[str, list[Reader]] = {}
    """By run and rank, the readers that were asked for."""

    @property
    def ok(self) -> bool:
        return not self.findings


@dataclass(frozen=True)
class Pool:
    """Processes that may share the work."""

    size: int = len(os.sched_getaffinity(0))
    host: Callable[[], Host] = Subprocess

    def hosts(self, run: Run, all_ops: int = 0) -> list[Host]:
        """For a run's witnesses: its share of the pool, among runs with so many ops in all."""
        if self.size <= 1 or (ops := _ops(run)) < WORTH_A_PROCESS:
            return [Inline()]
        share = -(-self.size * ops // max(all_ops, ops, 1))
        return [self.host() for _ in range(max(min(share, len(run.opening.devices)), 1))]


def _ops(run: Run) -> int:
    return run.verdicts[-1].conclusion.ops if run.verdicts else 0


def verify(
    store: Store,
    trusted: Set[bytes],
    *,
    run: str | None = None,
    root: bytes | None = None,
    policy: Policy | None = None,
    parents: Sequence[Checkpoint] | None = None,
    pool: Pool | None = None,
    readers: Mapping[str, Callable[[], Reader]] | None = None,
    progress: Callable[[int, int], object] = lambda done, total: None,
) -> Report:
    """Check all runs, or one and those that it builds on.

    `policy` applies besides each run's own. If `parents` are given, each parent from outside the
    ledger must be among them. `progress` is told how many audits are done, of how many.
    """
    names = store.select(run)
    history = History(store).read(store.runs())
    covered = {} if root is None else covered_by(root, history)
    behind = history.behind(names)
    # A restart may load what its earlier runs saved, so the policy must hold for those too.
    policies = dict.fromkeys(behind) | dict.fromkeys([*names, *history.earlier(names)], policy)
    judged = history.unexcused(names).union(names)
    replayed = _replay_all(history, policies, pool or Pool(), readers or {}, progress)

    reports, findings = [], []
    for name in (*behind, *names):
        if name not in history.runs:
            reports.append(RunReport(name, RunState.DAMAGED))
            findings += history.findings(name)
            continue
        report, found = _judge_run(history, history.runs[name], replayed[name], trusted, covered)
        if applied := policies[name]:
            found += history.limit_findings(history.runs[name], applied)
        findings += [f for f in found if name in judged or f.code not in CUT_SHORT]
        if parents is not None:
            false, stale = _check_parents(history.runs[name], parents)
            findings, report = findings + false, replace(report, gaps=(*report.gaps, *stale))
        reports.append(report)
    if root is not None and covered.keys().isdisjoint(names):
        message = (
            f"The root {root.hex()} does not cover {f'run {run}' if run else 'any run here'}. "
            "It belongs to another ledger or run, or this one was rewritten or rolled back."
        )
        findings.append(Finding("unknown-root", message))
    ignored = [
        name for name in store.names("") if name not in (layout.OPS, layout.RUNS, layout.TMP)
    ]
    for file in (*store.files(layout.OPS), *store.files(layout.RUNS)):
        if store.is_litter(file):
            ignored.append(file)
        elif not layout.run_of(file):
            findings.append(unexpected_file(store, file, None))
    ignored = [text(name) for name in ignored + store.files(layout.TMP)]
    return Report(reports, findings, ignored, {n: r.read for n, r in replayed.items() if r.read})


def _replay_all(
    history: History,
    policies: Mapping[str, Policy | None],
    pool: Pool,
    readers: Mapping[str, Callable[[], Reader]],
    progress: Callable[[int, int], object],
) -> dict[str, Replayed]:
    """Runs go side by side, and a large one shares its devices out among its part of the pool."""
    runs = [history.runs[name] for name in policies if name in history.runs]
    sizes = {run.id: _ops(run) for run in runs}
    all_ops = sum(sizes.values())
    audits, done = sum(len(run.verdicts) for run in runs), itertools.count(1)

    def check(run: Run) -> Replayed:
        hosts, policy, reader = pool.hosts(run, all_ops), policies[run.id], readers.get(run.id)
        return replay(
            history, run, hosts, policy, lambda: progress(next(done), audits), reader=reader
        )

    large = [run for run in runs if sizes[run.id] >= WORTH_A_PROCESS]
    with ThreadPoolExecutor(pool.size) as threads:
        started = {run.id: threads.submit(check, run) for run in large}
        # On S3, a tiny run is all round trips, and many of them fit in memory at once.
        tiny = {run.id: run for run in runs if sizes[run.id] < WORTH_A_PROCESS // 16}
        replayed = dict(zip(tiny, history.store.each(check, tiny.values()), strict=True))
        replayed |= {r.id: check(r) for r in runs if r.id not in started and r.id not in tiny}
        return replayed | {name: future.result() for name, future in started.items()}


def _judge_run(
    history: History, run: Run, replay: Replayed, trusted: Set[bytes], covered: dict[str, int]
) -> tuple[RunReport, list[Finding]]:
    damage = [*replay.damage, *_check_covers(run, history), *_check_restart(run, history)]
    audited = history.findings(run.id)
    untrusted = [] if run.opening.operator in trusted else [_untrusted(run)]

    if damage or run.id in history.damage:
        state = RunState.DAMAGED
    elif untrusted:
        state = RunState.UNTRUSTED
    elif any(finding.code == "incomplete" for finding in audited):
        state = RunState.INCOMPLETE
    else:
        failed = any(head.exit and head.exit.status for head in run.verdicts[-1].heads)
        state = RunState.FAILED if failed else RunState.COMPLETE

    gaps = history.gaps(run)
    if covered and (reach := covered.get(run.id, -1)) < len(run.verdicts):
        gaps.append(Gap("after-root", "this run" + f" after audit {reach}" * (reach > 0), 1))
    derived = run.verdicts[: replay.audits]
    stated = replay.attested if run.opening.purpose is Purpose.ATTESTATION else None
    report = RunReport(
        run=run.id,
        state=state,
        purpose=run.opening.purpose,
        policy=run.opening.policy,
        devices=len((stated or run.opening).devices),
        ops=replay.ops,
        audits=len(derived),
        checkpoints=sum(len(verdict.conclusion.checkpoints) for verdict in derived),
        flops=derived[-1].conclusion.flops.total if derived else 0,
        root=derived[-1].root.hex() if derived else None,
        gaps=tuple(gaps),
        attestation=replay.attested,
        checks=derived[-1].conclusion.checks if derived else {},
    )
    return report, [*untrusted, *damage, *audited, *replay.violations]


def _untrusted(run: Run) -> Finding:
    file = layout.opening(run.id)
    message = (
        f"{file} is signed by {spell_key(run.opening.operator)}, which is not a trusted key. "
        "Get the operator's key from the operator, not from the ledger, and pass it with --trust."
    )
    return Finding("untrusted-key", message, (), file, run.id)


def _check_parents(run: Run, known: Sequence[Checkpoint]) -> tuple[list[Finding], list[Gap]]:
    findings, gaps = [], []
    for copy in (parent for parent in run.inherited() if parent.signer):
        same = [each for each in known if each.name == copy.name and _fixed(each) == _fixed(copy)]
        if not any(each.ceiling >= copy.ceiling for each in same):
            message = f"Run {run.id} builds on {copy.name}, which no given parent has like that."
            findings.append(Finding("unknown-parent", message, run=run.id))
        elif any(each.ceiling > copy.ceiling for each in same):
            gaps.append(Gap("stale-parent", copy.name, 1))
    return findings, gaps


def _fixed(saved: Checkpoint) -> object:
    """All that a parent passes on, but for what its ledger may have learned since."""
    files = {file.digest for file in saved.files}
    sources = {digest: source.in_lineage for digest, source in saved.sources.items()}
    gaps = set(saved.gaps) - {FAILED}
    return files, saved.spans, saved.executed, sources, gaps, saved.at_most, saved.signer


def _check_covers(run: Run, history: History) -> Iterator[Finding]:
    for cover in run.opening.covers:
        other = history.runs.get(cover.run)
        if other is None or other.digests[cover.audits : cover.audits + 1] != [cover.digest]:
            file = layout.verdict(cover.run, cover.audits) if cover.audits else None
            file = file or layout.opening(cover.run)
            message = f"{file} was in the ledger when run {run.id} began, and is gone or changed."
            yield Finding("missing-run", message, (), file, run.id)


def _check_restart(run: Run, history: History) -> Iterator[Finding]:
    """What an opening says of earlier runs loosens and tightens its policy, so it must be true."""
    file, stated = layout.opening(run.id), run.opening.earlier
    for name, flops in stated.items():
        other = history.runs.get(name)
        if other is None or other is run or other.opening.operator != run.opening.operator:
            problem = "which is no other run of its operator's in the ledger"
        elif not other.opening.earlier.keys() <= stated.keys():
            problem = "and leaves out the runs before that"
        elif other.closed and flops < other.verdicts[-1].conclusion.flops.total:
            problem = "and gives it fewer FLOPs than it executed"
        else:
            continue
        message = f"{file} says that it restarts run {name}, {problem}."
        yield Finding("false-restart", message, (), file, run.id)


def covered_by(root: bytes, history: History) -> dict[str, int]:
    """How many audits of each run a root fixes: its own, and those that the openings cover."""
    todo = [
        (run.id, verdict.number)
        for run in history.runs.values()
        for verdict in run.verdicts
        if verdict.root == root
    ]
    covered: dict[str, int] = {}
    while todo:
        name, audits = todo.pop()
        if name not in covered and name in history.runs:
            todo += [(cover.run, cover.audits) for cover in history.runs[name].opening.covers]
        covered[name] = max(audits, covered.get(name, 0))
    return covered
