"""A certificate that travels with the weights: an in-toto statement in a DSSE envelope.

It is the operator's signed word about one checkpoint, and is checked with no ledger. FLOPs are
decimal strings, as JSON's numbers are not exact that far.
"""

import base64
import codecs
import functools
import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Set
from pathlib import Path
from typing import Annotated, Literal, TypeVar

import msgspec
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Meta, Struct, field
from msgspec.structs import replace

from opledger.audit.history import History
from opledger.audit.ranges import check_checkpoint
from opledger.audit.verdict import CUT_SHORT
from opledger.audit.verify import Report, RunReport, covered_by
from opledger.errors import UsageError
from opledger.findings import Finding
from opledger.storage.bucket import read_object
from opledger.storage.hashing import hash_tree
from opledger.storage.identity import spell_key
from opledger.storage.limits import LIMITS, check_json, within
from opledger.storage.medium import is_url
from opledger.storage.records import Purpose, public_key
from opledger.storage.rows import File
from opledger.summaries import Checkpoint
from opledger.summaries.checkpoint import FAILED
from opledger.summaries.sources import Source

PAYLOAD_TYPE = "application/vnd.in-toto+json"

T = TypeVar("T")
Figure = Annotated[str, Meta(pattern=r"^[0-9]{1,38}$")]


class Subject(Struct, frozen=True):
    name: str
    digest: dict[str, str]


class Outcome(Struct, frozen=True):
    """How the run stood when it was verified for this certificate."""

    ok: bool
    state: str
    findings: list[str]


class _Source(Struct, frozen=True):
    in_lineage: bool
    flops: Figure
    declared: str


class Predicate(Struct, frozen=True):
    run: str
    number: int
    time: int
    flops: Figure
    flops_by_category: dict[str, Figure]
    flops_declared: Figure
    flops_unclaimed: Figure
    flops_ceiling: Figure
    at_most: bool
    sources: dict[str, _Source]
    inherited_gaps: list[str]
    parents: list[str]
    gaps: dict[str, int]
    """For each kind, how many there are in its run and in those behind it."""
    verdict: Outcome
    root: str
    spans: dict[str, list[tuple[Figure, Figure]]]
    executed: dict[str, Figure]


class Statement(Struct, frozen=True, kw_only=True):
    type: Literal["https://in-toto.io/Statement/v1"] = field(name="_type")
    subject: Annotated[list[Subject], Meta(min_length=1)]
    predicate_type: Literal["urn:opledger:lineage:v1"] = field(name="predicateType")
    predicate: Predicate

    def checkpoint(self, signer: bytes) -> Checkpoint:
        """As a parent for another run."""
        said = self.predicate
        saved = Checkpoint(
            run=said.run,
            number=said.number,
            path=self.subject[0].name if len(self.subject) == 1 else None,
            time=said.time,
            devices=(),
            files=tuple(
                File(each.digest.get("blake3", "?"), 0, each.name) for each in self.subject
            ),
            spans={k: tuple((int(a), int(b)) for a, b in v) for k, v in said.spans.items()},
            executed={run: int(flops) for run, flops in said.executed.items()},
            unclaimed=int(said.flops_unclaimed),
            parents=tuple(said.parents),
            sources={
                digest: Source(each.in_lineage, int(each.flops), each.declared)
                for digest, each in said.sources.items()
            },
            gaps=tuple(said.inherited_gaps),
            at_most=said.at_most,
        )
        return vouched(saved, spell_key(signer), said.verdict.findings)


def vouched(saved: Checkpoint, signer: str, findings: Iterable[str]) -> Checkpoint:
    """A parent from outside the ledger, given the codes of its run's findings."""
    gaps = {*saved.gaps, *[FAILED] * (not CUT_SHORT.issuperset(findings))}
    return replace(saved, signer=signer, gaps=tuple(sorted(gaps)))


class _Signature(Struct, frozen=True):
    sig: str
    keyid: str = ""


class _Envelope(Struct, frozen=True, rename="camel"):
    payload_type: str
    payload: str
    signatures: Annotated[list[_Signature], Meta(max_length=64)]


def _authenticated(payload_type: str, payload: bytes) -> bytes:
    """DSSE's pre-authentication encoding."""
    kind = payload_type.encode()
    return b"DSSEv1 %d %b %d %b" % (len(kind), kind, len(payload), payload)


def _root(history: History, report: Report, run: RunReport) -> str:
    """The earliest that covers a run and the declared figures on which its verification rests."""
    needed = {run.run: run.audits}
    for each in report.runs:
        for saved in history.runs[each.run].checkpoints() if each.run in history.runs else ():
            for digest, source in history.amend(saved).sources.items():
                if source != saved.sources.get(digest):
                    name = source.declared.partition("/")[0]
                    needed[name] = len(history.runs[name].verdicts)
    if len(needed) == 1:
        return run.root or ""
    operator = history.runs[run.run].opening.operator
    for other in sorted(history.runs.values(), key=lambda each: each.opening.time):
        is_ours = other.opening.operator == operator
        if is_ours and other.opening.purpose is Purpose.DECLARED_FLOPS and other.closed:
            covered = covered_by(root := other.verdicts[-1].root, history)
            if all(covered.get(name, -1) >= audits for name, audits in needed.items()):
                return root.hex()
    raise UsageError(
        f"No root covers both run {run.run} and the figures that were declared while it ran. "
        "Repeat one `opledger declare-flops` now, which signs such a root."
    )


def issue(
    saved: Checkpoint, history: History, report: Report, identity: Ed25519PrivateKey
) -> bytes:
    """Certify a checkpoint, given the verification of its run."""
    (run,) = (each for each in report.runs if each.run == saved.run)
    predicate = Predicate(
        run=saved.run,
        number=saved.number,
        time=saved.time,
        flops=str(saved.flops),
        flops_by_category={name: str(flops) for name, flops in saved.lineage._asdict().items()},
        flops_declared=str(saved.declared),
        flops_unclaimed=str(saved.unclaimed),
        flops_ceiling=str(saved.ceiling),
        at_most=saved.at_most,
        sources={
            digest: _Source(each.in_lineage, str(each.flops), each.declared)
            for digest, each in saved.sources.items()
        },
        inherited_gaps=list(saved.gaps),
        parents=list(saved.parents),
        gaps=dict(Counter(gap.code for each in report.runs for gap in each.gaps)),
        verdict=Outcome(
            report.ok, run.state, sorted({finding.code for finding in report.findings})
        ),
        root=_root(history, report, run),
        spans={line: [(str(a), str(b)) for a, b in parts] for line, parts in saved.spans.items()},
        executed={name: str(flops) for name, flops in saved.executed.items()},
    )
    whole = os.path.basename(saved.path or "checkpoint")
    statement = Statement(
        type="https://in-toto.io/Statement/v1",
        subject=[Subject(file.name or whole, {"blake3": file.digest}) for file in saved.files],
        predicate_type="urn:opledger:lineage:v1",
        predicate=predicate,
    )
    payload = msgspec.json.encode(statement)
    signature = base64.b64encode(identity.sign(_authenticated(PAYLOAD_TYPE, payload))).decode()
    keyid = hashlib.sha256(public_key(identity)).hexdigest()
    envelope = _Envelope(
        PAYLOAD_TYPE, base64.b64encode(payload).decode(), [_Signature(signature, keyid)]
    )
    data = msgspec.json.encode(envelope) + b"\n"
    if len(data) > LIMITS.certificate_bytes:
        raise UsageError(
            f"The certificate would have {len(data):,} bytes, past the limit of "
            f"{LIMITS.certificate_bytes:,}. Certify the checkpoint's files in smaller groups."
        )
    return data


def read_certificate(path: str, trusted: Set[bytes]) -> tuple[Statement, bytes] | None:
    """What a certificate says and who signed it, or None if no trusted key did."""
    try:
        envelope = _decode(_read(path), _Envelope)
        payload = base64.urlsafe_b64decode(envelope.payload)  # This reads both alphabets.
        message = _authenticated(envelope.payload_type, payload)
        signatures = [base64.urlsafe_b64decode(each.sig) for each in envelope.signatures]
        signer = next((key for key in sorted(trusted) if _signed(key, signatures, message)), None)
        if signer is None:
            return None
        if envelope.payload_type != PAYLOAD_TYPE:
            raise ValueError("its payload is no in-toto statement")
        statement = _decode(payload, Statement)
        check_checkpoint(statement.checkpoint(signer))
        return statement, signer
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read the certificate {path}: {error.strerror}.") from error
    except (ValueError, msgspec.DecodeError) as error:
        raise UsageError(f"{path} is not an opledger certificate: {error}.") from error


def _read(path: str) -> bytes:
    if is_url(path):
        return read_object(path, LIMITS.certificate_bytes)
    with open(path, "rb") as file:
        return file.read(LIMITS.certificate_bytes + 1)


def _decode(data: bytes, kind: type[T]) -> T:
    within(len(data), LIMITS.certificate_bytes, "bytes")
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise ValueError("it was saved as UTF-16, and must be UTF-8")
    check_json(text := data.decode("utf-8-sig"))
    return msgspec.json.decode(text, type=kind)


def _signed(key: bytes, signatures: list[bytes], message: bytes) -> bool:
    for signature in signatures:
        try:
            Ed25519PublicKey.from_public_bytes(key).verify(signature, message)
            return True
        except (InvalidSignature, ValueError):
            continue
    return False


def check_weights(statement: Statement, weights: str) -> list[Finding]:
    """A file may have any name. In a folder, each must have the name that it was saved with."""
    if not os.path.exists(weights):
        raise UsageError(f"{weights} does not exist.")
    if not os.path.isdir(weights) and len(statement.subject) > 1:
        raise UsageError(
            f"The certificate is for {len(statement.subject)} files. Give their folder."
        )
    findings, hashed = [], functools.cache(hash_tree)
    for subject in statement.subject:
        path = os.path.join(weights, subject.name) if os.path.isdir(weights) else weights
        if os.path.isabs(subject.name) or ".." in subject.name.split("/"):
            problem = f"The certificate names {subject.name}, which is outside the folder."
        elif not os.path.isfile(path):
            problem = f"{path} is missing."
        elif [file.digest for file in hashed(os.path.realpath(path))] != [
            subject.digest.get("blake3")
        ]:
            problem = f"{path} is not the file that was certified."
        else:
            continue
        findings.append(Finding("other-weights", problem, file=subject.name))
    return findings


def uncovered(statement: Statement, weights: str) -> list[str]:
    """The files in a folder of which the certificate says nothing."""
    files = {str(file.relative_to(weights)) for file in Path(weights).rglob("*") if file.is_file()}
    return sorted(files - {subject.name for subject in statement.subject})
