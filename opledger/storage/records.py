"""Signed records: a msgpack envelope around a msgpack body, and the bodies that frame a log.

Every byte of a record's file is fixed by its signature, because only one encoding of the envelope
is accepted.
"""

from collections.abc import Sequence
from enum import StrEnum
from typing import ClassVar, Generic, TypeVar

import msgpack
import msgspec
from blake3 import blake3
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey
from msgspec import Struct

from opledger.errors import DamageError
from opledger.storage.limits import LIMITS, check_msgpack, within
from opledger.storage.policy import Policy

FORMAT = 1


class Record(Struct, frozen=True):
    """The body of a signed record. The kind is signed too, so one cannot pass for another."""

    kind: ClassVar[str]


class Enrolled(Struct, frozen=True):
    """A device on a run's roster: its notary's public key, and `gpu` or `cpu`."""

    key: bytes
    kind: str
    commitment: bytes = b""
    """The hash of its notary's sampling seed."""


class Cover(Struct, frozen=True):
    """Another run as it stood: its number of verdicts, and the hash of its latest record."""

    run: str
    audits: int
    digest: bytes


class Purpose(StrEnum):
    """A run need not have a script. A statement of the operator's is kept as a run too."""

    WORKLOAD = "workload"
    ATTESTATION = "attestation"
    DECLARED_FLOPS = "declared-flops"
    IMPORTED = "imported"
    ROBUSTNESS = "robustness"


class Opening(Record, frozen=True):
    """The start of a run, signed with the operator's identity key."""

    kind = "opening"
    run: str
    time: int
    script: str
    operator: bytes
    coordinator: bytes
    devices: tuple[Enrolled, ...]
    covers: tuple[Cover, ...]
    purpose: Purpose = Purpose.WORKLOAD
    policy: Policy | None = None
    declaration: bytes | None = None
    """A packed `Declaration`."""
    attestation: bytes | None = None
    """A packed `Attestation`, made for `roster_root`."""
    spot_check: float | None = None
    """None for a run without checks, such as a statement."""
    statement: bytes | None = None
    """What the operator signs for this purpose: an import's sources, or a robustness result."""
    earlier: dict[str, int] = {}
    """The runs of which this is a restart, each with the FLOPs that it was seen to execute."""
    unrecorded: tuple[str, ...] = ()
    """Those of them in which a rank trained on after its log had stopped."""

    def __post_init__(self) -> None:
        within(len(self.devices), LIMITS.devices, "devices")


class Mandate(Record, frozen=True):
    """The operator's word that a key is a coordinator of `run`."""

    kind = "mandate"
    run: str
    coordinator: bytes


class Exit(Struct, frozen=True):
    """How a workload process ended: its exit status, or minus the signal that killed it."""

    status: int
    seed: bytes = b""
    """The sampling seed, which the notary adds as it seals the end of the log."""

    @property
    def killed(self) -> bool:
        return self.status < 0


class Seal(Record, frozen=True):
    """A notary's signature over a segment and the seal before it, or the opening for the first."""

    kind = "seal"
    run: str
    device: int
    index: int
    first: int
    count: int
    size: int
    digest: bytes
    previous: bytes
    exit: Exit | None
    saved: int = 0
    """The length of the log up to its latest segment with a save, which may be this one."""


class Head(Struct, frozen=True):
    """Where a device's log stands: `digest` is the hash of its latest seal, or of the opening."""

    segments: int
    ops: int
    digest: bytes
    exit: Exit | None = None


class _Envelope(Struct, frozen=True):
    format: int
    kind: str
    body: bytes
    signature: bytes


R = TypeVar("R", bound=Record)
T = TypeVar("T")


def digest(data: bytes) -> bytes:
    return blake3(data).digest()


def pack(value: object) -> bytes:
    """Encode as msgpack, with integers beyond 64 bits as decimal strings.

    Raises ValueError for what `unpack` would refuse.
    """
    data: bytes = msgpack.packb(msgspec.to_builtins(value, builtin_types=(bytes,)), default=str)
    check_msgpack(data)
    return data


def unpack(data: bytes, kind: type[T]) -> T:
    """Raises ValueError, and nothing else, if it is malformed or past a limit."""
    check_msgpack(data)
    try:
        return msgspec.convert(msgpack.unpackb(data), kind, strict=False, builtin_types=(bytes,))
    except (TypeError, ArithmeticError, msgspec.DecodeError, msgpack.UnpackException) as error:
        raise ValueError(str(error)) from error


def _message(kind: str, body: bytes) -> bytes:
    return f"opledger/{FORMAT}/{kind}\n".encode() + body


def roster_root(coordinator: bytes, devices: Sequence[Enrolled]) -> bytes:
    """A hash that no other run has, since its keys are new."""
    return digest(pack(["opledger roster", coordinator, [device.key for device in devices]]))


def public_key(key: Ed25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def sign(record: Record, key: Ed25519PrivateKey) -> bytes:
    body = pack(record)
    return pack(_Envelope(FORMAT, record.kind, body, key.sign(_message(record.kind, body))))


class Signed(Generic[R]):
    """A record as read from `file`. Its body is only to be believed after `by`."""

    def __init__(self, kind: type[R], data: bytes, file: str) -> None:
        self.file = file
        self.digest = digest(data)
        try:
            self._envelope = envelope = unpack(data, _Envelope)
            if envelope.format > FORMAT:
                problem = (
                    f"has format {envelope.format}, and this version reads {FORMAT}. "
                    "Upgrade opledger; if the latest cannot read it, it is damaged"
                )
                raise DamageError("unknown-format", file, problem)
            if envelope.format != FORMAT or envelope.kind != kind.kind or pack(envelope) != data:
                raise ValueError("its envelope is wrong")
            self.unchecked = unpack(envelope.body, kind)
        except ValueError as error:
            problem = f"is not a valid {kind.kind} record ({str(error) or 'it is not msgpack'})"
            raise DamageError("malformed", file, problem) from error

    def by(self, key: bytes) -> R:
        """The body, if `key` signed it."""
        envelope = self._envelope
        try:
            verifier = Ed25519PublicKey.from_public_bytes(key)
            verifier.verify(envelope.signature, _message(envelope.kind, envelope.body))
        except (InvalidSignature, ValueError) as error:
            problem = "was altered, or signed by a key that is not on this run's roster"
            raise DamageError("bad-signature", self.file, problem) from error
        return self.unchecked
