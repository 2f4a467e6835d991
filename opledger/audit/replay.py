"""One run, checked from its files: every seal and hash, and then every verdict derived again."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import asdict, replace

from opledger.attest import Judgement
from opledger.audit.auditor import Audited, Auditor, enforcer
from opledger.audit.history import History, Run, damage_finding
from opledger.audit.logs import Expected, Reader, files_of, unexpected
from opledger.audit.verdict import Verdict, lasting
from opledger.audit.witness import Host, witnesses
from opledger.errors import DamageError
from opledger.findings import Finding
from opledger.storage import layout
from opledger.storage.medium import UnreachableError
from opledger.storage.policy import Policy
from opledger.summaries import ByRank, Devices


@dataclass
class Replayed:
    ops: int = 0
    audits: int = 0
    """How many verdicts were derived again and found the same."""
    attested: Judgement | None = None
    damage: list[Finding] = field(default_factory=list)
    violations: list[Finding] = field(default_factory=list)
    """Of the verifier's own policy."""
    read: list[Reader] = field(default_factory=list)


def replay(
    history: History,
    run: Run,
    hosts: Sequence[Host],
    policy: Policy | None,
    on_audit: Callable[[], object],
    then: Callable[[Auditor, Devices], object] = lambda auditor, devices: None,
    reader: Callable[[], Reader] | None = None,
) -> Replayed:
    """If every verdict follows from the logs, `then` may put further questions to the devices."""
    store, result = history.store, Replayed()
    files = files_of(store, run.id)
    with witnesses(store, Expected.of(run)._replace(reader=reader), hosts) as devices:
        damage, lengths, ops = zip(*devices.each("state"), strict=True)
        result.ops = sum(ops)
        result.damage = [finding for found in damage for finding in found]
        if not result.damage:
            derivation = _Derivation(history, run, devices, policy, result)
            derivation.run(on_audit)
            if not result.damage:
                then(derivation.auditor, devices)
        if reader:
            result.read = devices.each("read")
    result.damage += unexpected(store, run, files, lengths)
    return result


class _Derivation:
    def __init__(
        self, history: History, run: Run, devices: Devices, policy: Policy | None, result: Replayed
    ) -> None:
        self._history = history
        self._run = run
        self._devices = devices
        self._result = result
        self.auditor = Auditor(
            run.opening, devices, lambda check, items: devices.each("apply", check, _by_rank(items))
        )
        self._enforcer = policy and enforcer(policy, run.opening, devices, history.amend)
        self._sound = True

    def run(self, on_audit: Callable[[], object]) -> None:
        result = self._result
        for verdict in self._run.verdicts:
            file = layout.verdict(verdict.run, verdict.number)
            try:
                audited = self._derive(verdict)
                result.damage += self._check_summaries(verdict, file)
            except DamageError as error:
                result.damage.append(damage_finding(error, verdict.run))
            except UnreachableError:
                raise  # An outage says nothing about the verdict.
            except (ValueError, LookupError, OverflowError) as error:
                # A signer can be dishonest, and sign logs that no run could have produced.
                message = f"{file} does not follow from the logs: {error}."
                result.damage.append(Finding("false-verdict", message, (), file, verdict.run))
            if result.damage:
                return
            if self._enforcer:
                found = self._enforcer.check(audited.conclusion, audited.loads, verdict.closing)
                result.violations += [replace(finding, run=verdict.run) for finding in found]
            result.audits += 1
            result.attested = self.auditor.attested
            on_audit()

    def _derive(self, verdict: Verdict) -> Audited:
        self._check_parents(verdict)
        audited = self.auditor.repeat(verdict)
        findings = audited.findings
        if verdict.occasion.challenged:
            findings = findings + self.auditor.judge(
                verdict.root, verdict.proofs, verdict.occasion.absent
            )
        self._sound = self._sound and not lasting(findings)

        stated = asdict(verdict.conclusion) | _claims(verdict.findings, verdict.waits, verdict.ok)
        ok = self._sound and not findings
        derived = asdict(audited.conclusion) | _claims(findings, audited.waits, ok)
        if wrong := [name for name in stated if stated[name] != derived[name]]:
            raise ValueError(f"they give other values for {', '.join(wrong)}")
        return audited

    def _check_parents(self, verdict: Verdict) -> None:
        for parent in verdict.conclusion.inherited:
            for digest in {file.digest for file in parent.files}:
                if not parent.signer and parent not in self._history.find(
                    digest, self._run.opening
                ):
                    raise ValueError(
                        f"it builds on a checkpoint {parent.name} that the ledger lacks"
                    )

    def _check_summaries(self, verdict: Verdict, file: str) -> list[Finding]:
        summaries = ByRank(enumerate(verdict.summaries))
        for rank in verdict.occasion.absent:
            del summaries[rank]
        agreeing = self._devices.each("agrees", summaries, verdict.root, file)
        message = "{} holds a summary by rank {} that does not follow from its log."
        return [
            Finding("false-summary", message.format(file, rank), (rank,), file, verdict.run)
            for rank, agrees in enumerate(agreeing)
            if not agrees
        ]


def _by_rank(items: Sequence[object]) -> ByRank[object]:
    return ByRank(enumerate(items))


def _claims(findings: Sequence[Finding], waits: Sequence[Finding], ok: bool) -> dict[str, object]:
    """The wording of a message is no part of what a verdict claims."""
    return {
        "findings": [(finding.code, finding.devices) for finding in findings],
        "waits": [finding.devices for finding in waits],
        "ok": ok,
    }
