"""What a ledger's verdicts say, with signatures and order checked and nothing derived again."""

import copy
from collections import Counter
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from opledger.audit.limits import Shortfall, shortfalls, unaccepted, unchecked
from opledger.audit.policy import forbidden, too_large, violation
from opledger.audit.ranges import check_record
from opledger.audit.verdict import Verdict, audit_root, lasting
from opledger.errors import DamageError
from opledger.findings import Finding, Gap
from opledger.storage import layout
from opledger.storage.policy import Policy
from opledger.storage.records import Mandate, Opening, Signed
from opledger.storage.store import Store
from opledger.summaries import Checkpoint


def damage_finding(error: DamageError, run: str | None, *devices: int) -> Finding:
    return Finding(error.code, f"{error}.", devices, error.file, run)


class Run:
    """A run's opening and verdicts. Whether its operator is to be trusted is not decided here."""

    def __init__(self, store: Store, run: str) -> None:
        file = layout.opening(run)
        signed = Signed(Opening, store.read(file), file)
        self.opening = signed.by(signed.unchecked.operator)
        check_record(self.opening, file)
        if self.opening.run != run or not self.opening.devices:
            raise DamageError("broken-chain", file, "is not the opening of this run")
        self._store = store
        self.id = run
        self.verdicts: list[Verdict] = []
        self.digests = [signed.digest]
        """`digests[n]` is the hash of the run's latest record after `n` audits."""

    @property
    def closed(self) -> bool:
        return bool(self.verdicts) and self.verdicts[-1].closing

    def follow(self) -> None:
        """Read the verdicts that are new, up to the first that is damaged."""
        for number in range(len(self.verdicts) + 1, self._store.count(layout.verdicts(self.id))):
            file = layout.verdict(self.id, number)
            signed = Signed(Verdict, self._store.read(file), file)
            verdict = signed.by(self._coordinator(signed.unchecked, file))
            place = (verdict.run, verdict.number, verdict.previous)
            if self.closed or place != (self.id, number, self.digests[-1]):
                raise DamageError("broken-chain", file, "does not follow the record before it")
            parts = (
                verdict.heads,
                verdict.summaries,
                *[verdict.proofs] * verdict.occasion.challenged,
            )
            count, absent = len(self.opening.devices), verdict.occasion.absent
            if any(len(part) != count for part in parts) or list(absent) != sorted(
                {rank for rank in absent if 0 <= rank < count}
            ):
                raise DamageError("malformed", file, "does not cover each device once")
            check_record(verdict, file)
            inputs = (
                verdict.previous,
                verdict.occasion,
                verdict.heads,
                verdict.conclusion.inherited,
            )
            if verdict.root != audit_root(*inputs):
                raise DamageError("false-verdict", file, "has a root that is not of what it covers")
            self.verdicts.append(verdict)
            self.digests.append(signed.digest)

    def _coordinator(self, verdict: Verdict, file: str) -> bytes:
        """The key that may sign a verdict. That of another run may only audit the stored logs."""
        if verdict.mandate is None:
            return self.opening.coordinator
        mandate = Signed(Mandate, verdict.mandate, file).by(self.opening.operator)
        from_files = len(verdict.occasion.absent) == len(self.opening.devices)
        if mandate.run != self.id and (verdict.closing or not from_files):
            raise DamageError("bad-signature", file, "is signed by the coordinator of another run")
        return mandate.coordinator

    def checkpoints(self) -> list[Checkpoint]:
        """Each with its last name and its last count of unclaimed FLOPs."""
        conclusions = [verdict.conclusion for verdict in self.verdicts]
        paths = {number: path for c in conclusions for number, path in c.paths}
        recounts = {number: flops for c in conclusions for number, flops in c.recounts}
        return [
            replace(
                saved,
                path=paths.get(saved.number, saved.path),
                unclaimed=recounts.get(saved.number, saved.unclaimed),
            )
            for conclusion in conclusions
            for saved in conclusion.checkpoints
        ]

    def up_to(self, number: int) -> "Run":
        """The run as it stood after one of its audits."""
        earlier = copy.copy(self)
        earlier.verdicts, earlier.digests = self.verdicts[:number], self.digests[: number + 1]
        return earlier

    def inherited(self) -> list[Checkpoint]:
        return [parent for verdict in self.verdicts for parent in verdict.conclusion.inherited]

    def audit_findings(self) -> list[Finding]:
        """Those that stand at its latest audit."""
        earlier = (
            finding for verdict in self.verdicts[:-1] for finding in lasting(verdict.findings)
        )
        latest = self.verdicts[-1].findings if self.verdicts else ()
        return [replace(finding, run=self.id) for finding in (*earlier, *latest)]

    def findings(self) -> list[Finding]:
        """Those of its audits, and that the run is incomplete if none of them closes it."""
        findings = self.audit_findings()
        if not self.closed:
            file = layout.verdict(self.id, len(self.verdicts) + 1)
            message = (
                f"The run is incomplete: it has no closing verdict, and {file} is missing. "
                "It is still running, it died, or its end was cut off."
            )
            findings.append(Finding("incomplete", message, (), file, self.id))
        return findings

    def gaps(self) -> list[Gap]:
        counts: Counter[tuple[str, str]] = Counter()
        for verdict in self.verdicts:
            counts.update({(gap.code, gap.subject): gap.count for gap in verdict.conclusion.gaps})
        before = 0
        for saved in self.checkpoints():
            # The figure is a running total, so it is news only where it changes.
            if saved.unclaimed != before:
                subject = f"{saved.number} ({saved.path or 'a buffer'})"
                counts["unclaimed-flops", subject] = before = saved.unclaimed
        return [Gap(*key, count) for key, count in counts.items() if count]


class History:
    """The runs of a ledger that can be read, and why the others cannot."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.runs: dict[str, Run] = {}
        self.damage: dict[str, Finding] = {}
        self._by_digest: dict[str, list[tuple[bytes, Checkpoint]]] = {}
        self._indexed: Counter[str] = Counter()

    def read(self, runs: Sequence[str]) -> "History":
        """Read these runs, or what is new in them."""
        for name, (run, damage) in zip(runs, self.store.each(self._follow, runs), strict=True):
            if damage:
                self.damage[name] = damage
            if run:
                self.runs[name] = run
                for verdict in run.verdicts[self._indexed[name] :]:
                    for saved in verdict.conclusion.checkpoints:
                        for digest in {file.digest for file in saved.files}:
                            entry = (run.opening.operator, saved)
                            self._by_digest.setdefault(digest, []).append(entry)
                self._indexed[name] = len(run.verdicts)
        return self

    def _follow(self, name: str) -> tuple[Run | None, Finding | None]:
        run = self.runs.get(name)
        try:
            run = run or Run(self.store, name)
            run.follow()
        except DamageError as error:
            return run, damage_finding(error, name)
        return run, None

    def findings(self, name: str) -> list[Finding]:
        """What reading a run's verdicts shows to be wrong."""
        run = self.runs.get(name)
        audited = [*run.findings(), *self.limit_findings(run)] if run else []
        if name not in self.damage:
            return audited
        # Verdicts that cannot be read may well close the run.
        return [self.damage[name], *(finding for finding in audited if finding.file is None)]

    def gaps(self, run: Run) -> list[Gap]:
        return run.gaps() + self._declared_since(run)

    def shortfalls(self, run: Run, policy: Policy) -> list[Shortfall]:
        """Why the figures that a policy limits may be too low, by all that is now declared."""
        lost = run.closed and not all(head.exit for head in run.verdicts[-1].heads)
        return list(shortfalls(policy, map(self.amend, run.checkpoints()), run.gaps(), lost))

    def limit_findings(self, run: Run, policy: Policy | None = None) -> list[Finding]:
        """What the run's audits leave open under its own policy, or else a verifier's."""
        if not (rules := policy or run.opening.policy):
            return []
        found = [unchecked(rules, each) for each in unaccepted(rules, self.shortfalls(run, rules))]
        if rules.forbids_gap("declared-flops"):
            found += [violation(rules, forbidden(gap)) for gap in self._declared_since(run)]
        # A verifier's policy is applied to the amended figures in the first place.
        for saved in () if policy else run.checkpoints():
            if not too_large(rules, saved) and (finding := too_large(rules, self.amend(saved))):
                found.append(violation(rules, finding))
        return [replace(finding, run=run.id) for finding in found]

    def _declared_since(self, run: Run) -> list[Gap]:
        changed = (saved for saved in run.checkpoints() if self.amend(saved) != saved)
        return [Gap("declared-flops", saved.title, 1) for saved in islice(changed, 1)]

    def find(self, digest: str, reader: Opening) -> list[Checkpoint]:
        """The checkpoints that hold a file, in other runs of the same operator."""
        return [
            saved
            for operator, saved in self._by_digest.get(digest, [])
            if operator == reader.operator and saved.run != reader.run
        ]

    def amend(self, checkpoint: Checkpoint) -> Checkpoint:
        """Add the figures that its operator has declared for its sources, also since."""
        opening = self.runs[checkpoint.run].opening
        return checkpoint.amend(
            lambda digest: (each for each in self.find(digest, opening) if each.is_declaration)
        )

    def checkpoints(self, name: str) -> list[Checkpoint]:
        """A run's checkpoints, with all that the ledger now knows about them."""
        return list(map(self.amend, self.runs[name].checkpoints())) if name in self.runs else []

    def earlier(self, names: Sequence[str]) -> set[str]:
        """The runs here of which these are restarts."""
        openings = (self.runs[name].opening for name in names if name in self.runs)
        return {name for opening in openings for name in opening.earlier if name in self.runs}

    def unexcused(self, names: Sequence[str]) -> set[str]:
        """Those of them that lack more than their last moments. A restart does not mend that."""
        openings = (self.runs[name].opening for name in names if name in self.runs)
        unrecorded = {name for opening in openings for name in opening.unrecorded}
        return {n for n in self.earlier(names) if n in unrecorded or not self.runs[n].closed}

    def behind(self, names: Sequence[str]) -> list[str]:
        """The other runs here that the figures of these runs rest on."""
        todo, seen = list(names), set(names)
        for name in todo:
            inherited = self.runs[name].inherited() if name in self.runs else []
            parents = {
                parent
                for saved in self.checkpoints(name)
                for parent in (*saved.parents, *(each.declared for each in saved.sources.values()))
            }
            others = {parent.partition("/")[0] for parent in parents} & self.runs.keys()
            others |= {parent.run for parent in inherited if parent.signer is None}
            others |= self.earlier([name])
            todo += sorted(others - seen)
            seen |= others
        return todo[len(names) :]
