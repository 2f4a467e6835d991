"""Decides what an attestation proves.

- It is pure: no clock, no randomness, no I/O.
- An attestation is untrusted, and bad input is a finding and never an exception. A device's sizes
  must be those of the terms before any arithmetic, so none costs more than an honest one.
- A proven figure comes only from a transcript that passed, and the challenger's clock.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from msgspec import Struct
from msgspec.structs import astuple, replace

from opledger.attest.attestation import MAX_DEVICES, Attestation, Evidence, Link
from opledger.attest.bounds import conforms
from opledger.attest.inventory import DeviceInfo
from opledger.attest.messages import Description, Utilisation
from opledger.attest.terms import Capacity, Terms
from opledger.attest.transcript import Transcript
from opledger.attest.verifier import check
from opledger.findings import Finding, Gap


class Standing(Struct, frozen=True):
    """One device: what it proved, what its model is capable of, and what it merely says."""

    slot: int
    ok: bool
    proven: Capacity | None = None
    claimed: Capacity | None = None
    reported: Description | None = None
    utilisation: Utilisation | None = None
    """Self-reported."""


class Judgement(Struct, frozen=True):
    findings: tuple[Finding, ...]
    gaps: tuple[Gap, ...] = ()
    devices: tuple[Standing, ...] = ()
    total: Capacity | None = None
    """What the devices that passed proved together, in the time of the slowest."""
    links: tuple[Link, ...] = ()
    """Self-reported."""

    @property
    def ok(self) -> bool:
        return not self.findings


def judge(
    attestation: Attestation, *, root: bytes | None = None, terms: Terms | None = None
) -> Judgement:
    """Check every proof and hold every device to its claim. Findings name devices by slot.

    With `root`, the attestation must have been made for it. `terms` replace its own.
    """
    if not _is_framed(attestation):
        return Judgement((Finding("malformed-attestation", "The attestation is malformed."),))
    if root is not None and attestation.root != root:
        slots = tuple(range(len(attestation.devices)))
        return Judgement((Finding("wrong-root", "The attestation is for another root.", slots),))

    # Importing it sets a variable, which a launcher would pass on to its script.
    from threadpoolctl import threadpool_limits

    # The products are small, and on a busy machine BLAS's threads make them ten times slower.
    with threadpool_limits(1, "blas"):
        judged = [
            _judge_device(slot, evidence, attestation.root, terms or attestation.terms)
            for slot, evidence in enumerate(attestation.devices)
        ]
    findings: list[Finding] = []
    standings = [standing for standing, _ in judged]
    for slot, (standing, faults) in enumerate(judged):
        name = f" ({standing.reported.device.name})" if standing.reported else ""
        findings += (
            Finding(code, f"Device {slot}{name} {text}.", (slot,)) for code, text in faults
        )
    findings += _duplicates(standings)
    at_fault = {slot for finding in findings for slot in finding.devices}
    passed = [
        evidence.transcript
        for slot, evidence in enumerate(attestation.devices)
        if slot not in at_fault and evidence.transcript
    ]
    return Judgement(
        findings=tuple(findings),
        gaps=_gaps(attestation, standings),
        devices=tuple(replace(each, ok=each.slot not in at_fault) for each in standings),
        total=_proven(passed) if passed else None,
        links=attestation.links,
    )


def _is_framed(attestation: Attestation) -> bool:
    """Whether all but the devices' evidence is well formed. That is tested device by device."""
    return (
        isinstance(attestation, Attestation)
        and isinstance(attestation.devices, tuple)
        and isinstance(attestation.links, tuple)
        and 0 < len(attestation.devices) <= MAX_DEVICES
        and len(attestation.links) <= len(attestation.devices)
        and conforms(replace(attestation, devices=()), Attestation)
        and all(min(astuple(card)) > 0 for card in attestation.terms.cards.values())
        and all(max(x.source, x.target) < len(attestation.devices) for x in attestation.links)
    )


def _judge_device(
    slot: int, evidence: Evidence, root: bytes, terms: Terms
) -> tuple[Standing, list[tuple[str, str]]]:
    if not conforms(evidence, Evidence):
        return Standing(slot, False), [("failed-proof", "has malformed evidence")]
    description, transcript = evidence.description, evidence.transcript
    claim = terms.claim(description) if description else None
    standing = Standing(slot, False, None, claim, description, evidence.utilisation)
    if description is None or transcript is None or evidence.failure is not None:
        cause = (evidence.failure or "no cause was recorded").rstrip(".")
        return standing, [("no-proof", f"gave no proof: {cause}")]
    if transcript.sizes != terms.sizes(description):
        reason: str | None = "its sizes are not those required"
    elif min(transcript.fill_ns, transcript.sweep_ns) <= 0:
        reason = "it took no time"
    else:
        reason = check(transcript, root=root, prover_id=description.device.prover_id, slot=slot)
    if reason:
        return standing, [("failed-proof", f"failed its proof of work: {reason}")]
    proven = _proven([transcript])
    faults = (
        _against_claim(proven, claim, evidence.utilisation, terms)
        if claim
        else _against_own_word(proven, description.device, terms)
    )
    return replace(standing, proven=proven), list(faults)


def _proven(transcripts: Sequence[Transcript]) -> Capacity:
    # Adding the devices' own rates would overstate: one card that answers for two, one after the
    # other, would show one and a half times its speed.
    operations = sum(t.sizes.operations for t in transcripts)
    swept = sum(t.sizes.pool_bytes * t.sizes.rounds for t in transcripts)
    return Capacity(
        tops=operations / max(t.fill_ns for t in transcripts) / 1e3,
        memory_bytes=sum(t.sizes.pool_bytes for t in transcripts),
        bytes_per_second=swept / max(t.sweep_ns for t in transcripts) * 1e9,
    )


def _against_claim(
    proven: Capacity, claim: Capacity, utilisation: Utilisation | None, terms: Terms
) -> Iterator[tuple[str, str]]:
    measures = (
        ("compute", "TOPS", 1, proven.tops, claim.tops, terms.least_compute),
        ("memory", "GiB", 2**30, proven.memory_bytes, claim.memory_bytes, terms.least_memory),
        (
            *("bandwidth", "GB/s", 1e9),
            *(proven.bytes_per_second, claim.bytes_per_second, terms.least_bandwidth),
        ),
    )
    for measure, unit, scale, reached, claimed, least in measures:
        share = reached / claimed
        told = f"proved {reached / scale:.4g} {unit}, {share:.0%} of its {claimed / scale:.4g}"
        if share < least:
            advice = "It is a lesser card, or something else is using it"
            yield f"low-{measure}", f"{told}, where {least:.0%} is required. {advice}"
        elif share > terms.most:
            yield "beyond-claim", f"{told}, which that model cannot do"
    if utilisation and utilisation.peak < terms.least_utilisation:
        yield "unsaturated", f"was at most {utilisation.peak}% busy during its proof"


def _against_own_word(
    proven: Capacity, device: DeviceInfo, terms: Terms
) -> Iterator[tuple[str, str]]:
    """A device of no known model must still hold the memory that it reports."""
    said, held = device.memory_bytes or 0, proven.memory_bytes
    required = min(terms.least_memory * said - terms.overhead_bytes, terms.gpu.pool_bytes)
    if device.kind != "cpu" and held < required:
        yield "low-memory", f"proved {held / 2**30:.4g} GiB, and reports {said / 2**30:.4g}"


def _duplicates(standings: Sequence[Standing]) -> Iterator[Finding]:
    slots_of = defaultdict(list)
    for standing in standings:
        if standing.reported and standing.reported.device.kind != "cpu":
            slots_of[standing.reported.device.uuid].append(standing.slot)
    for uuid, slots in slots_of.items():
        if len(slots) > 1:
            message = f"Devices {', '.join(map(str, slots))} are all the same GPU, {uuid}."
            yield Finding("duplicate-device", message, tuple(slots))


def _gaps(attestation: Attestation, standings: Sequence[Standing]) -> tuple[Gap, ...]:
    gaps: Counter[tuple[str, str]] = Counter()
    for standing in standings:
        if (reported := standing.reported) is None:
            continue
        if standing.claimed is None:
            gaps["no-claim", reported.device.name] += 1
        elif standing.proven and standing.utilisation is None:
            gaps["no-utilisation", reported.device.name] += 1
        if reported.code != attestation.code:
            gaps["other-code", reported.host.name] += 1
    gaps.update(("unmeasured-link", x.failure or "") for x in attestation.links if not x.reported)
    return tuple(Gap(*key, count) for key, count in sorted(gaps.items()))
