"""One device's log in a ledger: segments, each under a seal that also covers the seal before."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import pyarrow as pa
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.errors import DamageError
from opledger.storage import layout
from opledger.storage.drain import Batch
from opledger.storage.records import Exit, Head, Seal, Signed, digest, sign
from opledger.storage.rows import SAVE
from opledger.storage.segment import Segment, decode_segment, encode_segment, fitting, read_batch
from opledger.storage.store import Store

T = TypeVar("T")


class Chain:
    """The seals of a device that are known to be good, and the segments under them."""

    def __init__(self, store: Store, run: str, device: int, opening: bytes) -> None:
        self._store = store
        self._run = run
        self._device = device
        self.heads = [Head(segments=0, ops=0, digest=opening)]
        """`heads[n]` is where the log stood after `n` segments."""
        self._seals: list[Seal] = []
        self._saved = 0
        self.bytes = 0

    def append(self, batch: Batch, key: Ed25519PrivateKey, exit: Exit | None = None) -> None:
        *earlier, last = fitting(batch)
        for part in earlier:
            self._append(part, key, None)
        self._append(last, key, exit)

    def _append(self, batch: Batch, key: Ed25519PrivateKey, exit: Exit | None) -> None:
        head = self.heads[-1]
        data = encode_segment(batch, head.ops)
        seal = Seal(
            run=self._run,
            device=self._device,
            index=head.segments,
            first=head.ops,
            count=len(batch.site),
            size=len(data),
            digest=digest(data),
            previous=head.digest,
            exit=exit,
            saved=head.segments + 1 if any(s.op == SAVE for s in batch.sites) else self._saved,
        )
        signed = sign(seal, key)
        # The seal goes last, so that a crash never leaves one without its segment.
        self._store.create(layout.segment(self._run, self._device, seal.index), data)
        self._store.create(layout.seal(self._run, self._device, seal.index), signed)
        self._accept(seal, digest(signed))

    def follow(self, key: bytes) -> None:
        """Read the next stored seal, and accept it if it continues this chain."""
        head = self.heads[-1]
        file = layout.seal(self._run, self._device, head.segments)
        signed = Signed(Seal, self._store.read(file), file)
        seal = signed.by(key)
        expected = (self._run, self._device, head.segments, head.ops, head.digest)
        if (seal.run, seal.device, seal.index, seal.first, seal.previous) != expected or head.exit:
            raise DamageError("broken-chain", file, "does not follow the record before it")
        self._accept(seal, signed.digest)

    def _accept(self, seal: Seal, seal_digest: bytes) -> None:
        self._seals.append(seal)
        self._saved = seal.saved
        self.bytes += seal.size
        self.heads.append(Head(seal.index + 1, seal.first + seal.count, seal_digest, seal.exit))

    def data(self, index: int) -> bytes:
        return sealed_data(self._store, self._seals[index])

    def segment(self, index: int) -> Segment:
        return sealed_segment(self._store, self._seals[index])

    def columns(self, index: int, names: Sequence[str]) -> pa.RecordBatch:
        """Some columns of a segment, safe to compute on."""
        seal = self._seals[index]
        return _decoded(self._store, seal, lambda data: read_batch(data, seal.count, names))


def read_seal(store: Store, run: str, device: int, index: int, key: bytes) -> Seal:
    """One seal, with its signature checked and not the chain before it."""
    file = layout.seal(run, device, index)
    seal = Signed(Seal, store.read(file), file).by(key)
    if (seal.run, seal.device, seal.index) != (run, device, index):
        raise DamageError("broken-chain", file, "belongs in another place")
    return seal


def sealed_data(store: Store, seal: Seal) -> bytes:
    """A segment's bytes, if they are the ones that were sealed."""
    file = layout.segment(seal.run, seal.device, seal.index)
    data = store.read(file)
    if len(data) != seal.size:
        problem = f"has {len(data):,} bytes, and its seal says {seal.size:,}"
        raise DamageError("altered-segment", file, problem)
    if digest(data) != seal.digest:
        raise DamageError("altered-segment", file, "does not have the hash in its seal")
    return data


def sealed_segment(store: Store, seal: Seal) -> Segment:
    return _decoded(store, seal, lambda data: decode_segment(data, seal.first, seal.count))


def _decoded(store: Store, seal: Seal, decode: Callable[[bytes], T]) -> T:
    data = sealed_data(store, seal)
    try:
        return decode(data)
    except ValueError as error:
        file = layout.segment(seal.run, seal.device, seal.index)
        raise DamageError("malformed", file, f"is sealed, but {error}") from error
