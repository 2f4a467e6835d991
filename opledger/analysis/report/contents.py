"""Verifying a ledger, and gathering what the page says about it."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, cast

from opledger.analysis.report.breakdown import by_phase
from opledger.analysis.report.family import Family, family_tree
from opledger.analysis.report.lateness import Lateness, lateness
from opledger.analysis.report.limits import Limit, limits_of
from opledger.analysis.report.tally import DeviceTally, Tally
from opledger.analysis.report.traffic import Traffic, traffic
from opledger.analysis.report.verdict import Basis
from opledger.analysis.robustness import Certified, results
from opledger.audit import History, Report, Run, RunState
from opledger.audit.verify import RunReport
from opledger.errors import UsageError
from opledger.storage.imported import Imported, imported
from opledger.storage.records import Purpose
from opledger.storage.store import Store
from opledger.summaries import Checkpoint
from opledger.summaries.checks.samples import Coverage

DETAILED = 5
"""Only the latest so many runs have charts."""

_SOUND = (RunState.COMPLETE, RunState.FAILED, RunState.INCOMPLETE)


class Entry(NamedTuple):
    """A run as it was verified. `run` is None if its opening cannot be read."""

    report: RunReport
    run: Run | None

    @property
    def is_sound(self) -> bool:
        """Whether a trusted key signed it, and nothing in it is damaged."""
        return self.report.state in _SOUND

    @property
    def is_imported(self) -> bool:
        return self.report.purpose is Purpose.IMPORTED

    @property
    def origin(self) -> Imported | None:
        try:
            return imported(self.run.opening) if self.run else None
        except ValueError:
            return None  # Verification has made it a finding.

    @property
    def coverage(self) -> Coverage | None:
        return Coverage.of(self.report.checks, self.report.flops)

    @property
    def is_timed(self) -> bool:
        """Whether its ops bear the times at which they ran."""
        return not self.is_imported or bool(self.origin and self.origin.timed)


class Detail(NamedTuple):
    """A run with its ops summed up."""

    entry: Entry
    checkpoints: list[Checkpoint]
    tally: Tally
    phases: Counter[str]
    limits: list[Limit]
    lateness: Lateness
    traffic: Traffic

    @property
    def ops(self) -> int:
        return sum(device.ops for device in self.tally.devices)

    @property
    def flops(self) -> int:
        return self.phases.total()

    @property
    def span(self) -> int:
        return self.tally.span * self.entry.is_timed


@dataclass(frozen=True)
class Contents:
    report: Report
    basis: Basis
    entries: dict[str, Entry]
    checkpoints: dict[str, Checkpoint]
    family: Family
    certified: dict[str | None, list[Certified]]
    """By checkpoint. Under None are the results about no checkpoint here."""
    details: list[Detail]
    undetailed: int

    def blamed(self, entry: Entry) -> list[int]:
        """The ranks that a run's findings single out. Saving too large a checkpoint does not."""
        ranks = range(entry.report.devices)
        own = (
            finding.devices
            for finding in self.report.findings
            if finding.run == entry.report.run and finding.code != "policy-checkpoint-flops"
        )
        return sorted(
            {r for devices in own if len(devices) < len(ranks) for r in devices if r in ranks}
        )

    def is_verified(self, saved: Checkpoint) -> bool:
        """Whether its figures were derived again, and no run here that they rest on is unsound."""
        own = self.entries.get(saved.run)
        if own is None or saved.signer or saved.number > own.report.checkpoints:
            return False
        runs = [saved.run, *saved.executed, *(s.declared for s in saved.sources.values())]
        behind = (self.entries.get(name.partition("/")[0]) for name in runs)
        return all(entry.is_sound for entry in behind if entry)


def gather(store: Store, basis: Basis, verify: Callable[..., Report]) -> Contents:
    """`verify` is `audit.verify`, already given the store and all that `basis` tells of."""
    history = History(store).read(store.runs())
    with_ops = [
        run
        for run in history.runs.values()
        if basis.run in (None, run.id)
        if run.opening.purpose in (Purpose.WORKLOAD, Purpose.IMPORTED)
    ]
    with_ops.sort(key=lambda run: run.opening.time, reverse=True)
    report = verify(readers={run.id: DeviceTally for run in with_ops[:DETAILED]})
    tallies = {name: Tally(cast(list[DeviceTally], read)) for name, read in report.read.items()}

    history.read(store.runs())
    entries = {each.run: _entry(each, history) for each in report.runs}
    runs = [entry.run for entry in entries.values() if entry.run]
    checkpoints = {parent.name: parent for run in runs for parent in run.inherited()}
    checkpoints |= {saved.name: saved for run in runs for saved in history.checkpoints(run.id)}
    certified = _certified(history, entries, checkpoints)
    return Contents(
        report=report,
        basis=basis,
        entries=entries,
        checkpoints=checkpoints,
        family=family_tree(list(checkpoints.values()), {name for name in certified if name}),
        certified=certified,
        details=[
            _detail(history, entries[run.id], history.checkpoints(run.id), tallies[run.id], basis)
            for run in with_ops
            if run.id in tallies
        ],
        undetailed=len(with_ops[DETAILED:]),
    )


def _detail(
    history: History, entry: Entry, checkpoints: list[Checkpoint], tally: Tally, basis: Basis
) -> Detail:
    phases = by_phase(tally.by)
    executed = max(phases.total(), entry.report.flops)
    spent = sum(max(n, 0) for n in entry.run.opening.earlier.values()) if entry.run else 0
    limits: list[Limit] = []
    for policy, signed in ((entry.report.policy, True), (basis.policy, False)):
        if policy:
            low = history.shortfalls(entry.run, policy) if entry.run else []
            # The total of a restart holds those of the runs before it.
            for name in history.earlier([entry.report.run]):
                low += [s for s in history.shortfalls(history.runs[name], policy) if s.on == "run"]
            limits += limits_of(policy, signed, executed, spent, checkpoints, low)
    late, sent = lateness(tally), traffic(tally.devices)
    return Detail(entry, checkpoints, tally, phases, limits, late, sent)


def _entry(report: RunReport, history: History) -> Entry:
    """A live run may have grown since it was verified. It must not have become another."""
    run = history.runs.get(report.run)
    verified = run.verdicts[report.audits - 1 : report.audits] if run else []
    if report.root and [verdict.root.hex() for verdict in verified] != [report.root]:
        raise UsageError(f"Run {report.run} changed while it was being read. No page was written.")
    return Entry(report, run)


def _certified(
    history: History, entries: dict[str, Entry], checkpoints: dict[str, Checkpoint]
) -> dict[str | None, list[Certified]]:
    """With `--run`, results from outside it are kept if they are about one of its checkpoints."""
    found: dict[str | None, list[Certified]] = {}
    for result in results(history):
        names: list[str | None] = [name for name in result.checkpoints if name in checkpoints]
        for name in names or ([None] if result.run in entries else []):
            found.setdefault(name, []).append(result)
    return found
