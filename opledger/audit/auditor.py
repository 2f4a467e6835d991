"""The checks of an audit. A live run and `verify` both go through this one class."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from msgspec.structs import replace
from pyroaring import BitMap

from opledger.attest import SHORT, Attestation, Judgement, Transcript, check, judge
from opledger.audit.policy import Enforcer
from opledger.audit.verdict import Conclusion, Occasion, Verdict
from opledger.findings import Finding, Gap
from opledger.storage.imported import imported
from opledger.storage.policy import Policy
from opledger.storage.records import Head, Opening, Purpose, roster_root, unpack
from opledger.storage.rows import Load
from opledger.storage.streams import name_ranks
from opledger.summaries import ByRank, Checkpoint, Checkpoints, Device, Devices, Find, Matcher
from opledger.summaries.checkpoint import by_digest
from opledger.summaries.checks import CHECKS
from opledger.summaries.imported import import_findings, import_gaps

Spread: TypeAlias = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
"""A `map` over one item for each device, which may use other processes."""


class Audited(NamedTuple):
    conclusion: Conclusion
    findings: list[Finding]
    waits: list[Finding]
    loads: list[tuple[Load, list[Checkpoint]]]


class Auditor:
    """Audits of one run, in order: each builds on what the one before has established."""

    def __init__(self, opening: Opening, devices: Devices, spread: Spread = map) -> None:
        self._opening = opening
        self._devices = devices
        self._spread = spread
        self._matcher = Matcher(devices, len(opening.devices))
        self._checkpoints = Checkpoints(opening.run, devices)
        self.line = self._checkpoints.line
        self._enforcer = opening.policy and enforcer(opening.policy, opening, devices)
        self._judges = {name: make(opening) for name, (_, make) in CHECKS.items()}
        self._is_first = True
        self.attested: Judgement | None = None
        """The judgement of the run's attestation, from its first audit on."""

    def conclude(self, heads: Sequence[Head], occasion: Occasion, find: Find) -> Audited:
        """Audit the logs up to the heads, at which the devices have just cut them."""
        until, closing, absent = occasion.until, occasion.until is None, occasion.absent
        cut = self._devices.ask(Device.cut)
        findings = self._matcher.compare(cut.counts)
        # The devices that may have run more than their logs show.
        lost = BitMap(r for r in (range(len(heads)) if closing else absent) if not heads[r].exit)
        waits = self._matcher.wait(heads, until, occasion.patience, lost)
        if files := imported(self._opening):
            waits = import_findings(files, findings, waits)
        findings += [finding for finding in waits if finding.code != "waiting"]
        findings += [cut.diverged[rank] for rank in sorted(cut.diverged)]
        progress = self._checkpoints.advance(
            cut.events.values(),
            until,
            self._matcher.watermarks,
            find,
            {code for (code, _), n in cut.gaps.items() if n},
            lost,
        )

        gaps = Counter(cut.gaps) + progress.gaps + self._opening_gaps(findings)
        figures: dict[str, int] = {}
        for name, each in self._judges.items():
            outcome = each.conclude(partial(self._inspect, name), heads, closing)
            findings += outcome.findings
            gaps += outcome.gaps
            figures |= outcome.figures
        if files:
            gaps += import_gaps(files)
        elif not occasion.challenged:
            if closing or not self.shares_gpus:
                raise ValueError("it made no challenge, and nothing excuses that")
            gaps["no-challenge", ""] = 1
        if absent:
            message = f"The audit could not reach {name_ranks(absent)}, and covers only what "
            findings.append(Finding("unreachable", f"{message}is stored.", absent))
            gaps["absent-device", name_ranks(absent)] = 1
        if closing and not files:
            findings += _unfinished(heads)
            if self._opening.purpose is Purpose.WORKLOAD:
                gaps += {("nothing-recorded", ""): cut.empty}
        conclusion = Conclusion(
            ops=cut.ops,
            flops=cut.flops,
            checkpoints=tuple(progress.checkpoints),
            paths=tuple(sorted(progress.paths.items())),
            recounts=tuple(sorted(self._checkpoints.recount().items() if closing else ())),
            inherited=tuple(progress.inherited[name] for name in sorted(progress.inherited)),
            gaps=tuple(Gap(*key, count) for key, count in sorted(gaps.items())),
            checks=figures,
        )
        if self._enforcer:
            findings += self._enforcer.check(conclusion, progress.loads, closing)
        waits = [finding for finding in waits if finding.code == "waiting"]
        return Audited(conclusion, findings, waits, progress.loads)

    def _inspect(self, check: str, method: str, *args: Any) -> Any:
        return self._devices.ask(Device.inspect, check, method, *args)

    def repeat(self, verdict: Verdict) -> Audited:
        """Conclude a stored verdict again, with the parents that were found at the time."""
        self._devices.each("cut_at", ByRank(enumerate(verdict.heads)))
        parents = by_digest(verdict.conclusion.inherited)
        return self.conclude(verdict.heads, verdict.occasion, lambda file: parents.get(file, []))

    @property
    def shares_gpus(self) -> bool:
        """Whether a challenge takes a GPU's time away from the workload."""
        return self._opening.devices[0].kind == "gpu" and self._opening.attestation is not None

    def judge(
        self, root: bytes, proofs: Sequence[Transcript], absent: Sequence[int] = ()
    ) -> list[Finding]:
        """Check each device's proof of work for the audit with this root."""
        keys = (device.key for device in self._opening.devices)
        reasons = self._spread(
            partial(_check, root), list(enumerate(zip(keys, proofs, strict=True)))
        )
        excused = set(absent)
        return [
            Finding("failed-proof", f"Rank {rank} failed its proof of work: {reason}.", (rank,))
            for rank, reason in enumerate(reasons)
            if reason and rank not in excused
        ]

    def _opening_gaps(self, findings: list[Finding]) -> Counter[tuple[str, str]]:
        """In the first audit, judge the full proof that came before the workload."""
        gaps: Counter[tuple[str, str]] = Counter()
        if not self._is_first:
            return gaps
        self._is_first, opening, cards = False, self._opening, []
        if opening.attestation is not None:
            root = roster_root(opening.coordinator, opening.devices)
            self.attested = judge(unpack(opening.attestation, Attestation), root=root)
            findings += self.attested.findings
            gaps.update({(gap.code, gap.subject): gap.count for gap in self.attested.gaps})
            described = (each.reported.device for each in self.attested.devices if each.reported)
            cards = [device for device in described if device.kind != "cpu"]
        if opening.devices[0].kind == "gpu":
            gaps["unproven-gpu", ""] = max(len(opening.devices) - len(cards), 0)
            gaps.update(("exclusive-gpu", card.uuid) for card in cards if card.exclusive)
        return gaps


def enforcer(
    policy: Policy,
    opening: Opening,
    devices: Devices,
    amend: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
) -> Enforcer:
    """A restart may load what the runs before it saved, and has what they left of the FLOPs."""
    if policy.allowed_parents is not None:
        policy = replace(policy, allowed_parents=(*policy.allowed_parents, *opening.earlier))
    if policy.max_run_flops is not None:
        spent = sum(max(flops, 0) for flops in opening.earlier.values())
        policy = replace(policy, max_run_flops=max(policy.max_run_flops - spent, 0))
    return Enforcer(policy, opening.run, devices, amend)


def _check(root: bytes, item: tuple[int, tuple[bytes, Transcript]]) -> str | None:
    rank, (key, proof) = item
    if proof.sizes != SHORT:
        return "its sizes are not those required"
    if not proof.commitments:
        return "its device failed, took too long or gave a malformed reply"
    return check(proof, root=root, prover_id=key, slot=rank)


def _unfinished(heads: Sequence[Head]) -> list[Finding]:
    causes = {
        "the script was killed": [rank for rank, h in enumerate(heads) if h.exit and h.exit.killed],
        "the log has no end, and whatever ran after its last seal is unrecorded": [
            rank for rank, h in enumerate(heads) if not h.exit
        ],
    }
    message = "The run is incomplete: on {}, {}."
    return [
        Finding("incomplete", message.format(name_ranks(ranks), cause), tuple(ranks))
        for cause, ranks in causes.items()
        if ranks
    ]
