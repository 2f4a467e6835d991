"""One device's notary."""

import secrets
from functools import partial
from typing import Any, NamedTuple

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec.structs import replace

from opledger.attest import DeviceInfo, Prover, Request, guarded, reserved_prover
from opledger.node.sealer import Sealer
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.records import Exit, Head, Opening, Signed, digest, public_key, sign
from opledger.storage.ring import Ring
from opledger.storage.settings import Settings
from opledger.storage.store import Store
from opledger.summaries import ByRank, Device, Summary

FLUSH_SECONDS = 10


class Progress(NamedTuple):
    ops: int
    bytes: int
    """Of the sealed segments."""
    lag: float
    failed: bool
    unsent: int
    """Bytes that are sealed and not yet in the ledger."""


class Notary:
    """Its key is made here and never leaves. Call `enrol`, then `start`, then the rest."""

    def __init__(self) -> None:
        self._key = Ed25519PrivateKey.generate()
        self._seed = secrets.token_bytes(32)
        self.commitment = digest(self._seed)
        """To its sampling seed, for the run's roster."""

    def enrol(self) -> bytes:
        """The public key, for the run's roster."""
        return public_key(self._key)

    def start(
        self,
        store: Store,
        run: str,
        rank: int,
        ring: Ring,
        gpu: DeviceInfo | None = None,
        settings: Settings | None = None,
    ) -> None:
        """Begin to seal. With a GPU, take the little memory there that every challenge will use."""
        file = layout.opening(run)
        opening = Signed(Opening, store.read(file), file)
        self._store = store.spooled()
        self._chain = chain = Chain(self._store, run, rank, opening.digest)
        self._run = run
        self._rank = rank
        prover = reserved_prover(self.enrol(), rank, gpu) if gpu else Prover(self.enrol(), rank)
        self._prove = guarded(prover.answer)
        self._new_device = partial(Device, rank, opening.unchecked, chain.segment, seed=self._seed)
        self.forget()
        if settings:
            ring.configure(replace(settings, seed=self._seed))
        self._sealer = Sealer(ring, chain, self._key, prompt=settings is not None)

    def news(self) -> tuple[int, str | None]:
        """The time that an audit must reach to take in this device's saves, and any failure."""
        return self._sealer.wanted, self._sealer.failure

    def progress(self) -> Progress:
        """For any thread, and without waiting."""
        chain, sealer = self._chain, self._sealer
        ops, failed = chain.heads[-1].ops, bool(sealer.failure)
        return Progress(ops, chain.bytes, sealer.lag, failed, self._store.backlog)

    def forget(self) -> None:
        """Drop all that audits have established, for a coordinator that derives it again."""
        self._device = self._new_device()

    def cut_at(self, heads: ByRank[Head]) -> None:
        self._device.cut_at(heads[self._rank].segments)

    def cut(self) -> Head:
        """Seal what has been logged, and answer questions about that much from now on."""
        head = self._sealer.seal()
        self._store.flush(FLUSH_SECONDS)  # No verdict may cover a seal that the ledger lacks.
        self._device.cut_at(head.segments)
        return head

    def answer(self, question: str, *args: Any) -> Any:
        return self._device.answer(question, *args)

    def prove(self, request: Request) -> object:
        """A card that fails or hangs gives no reply, which fails its proof and stops no audit."""
        return self._prove(request)

    def sign(self, root: bytes) -> bytes:
        return sign(Summary(self._run, self._rank, root, self._device.statement()), self._key)

    def close(self, exit: Exit) -> tuple[int, str | None]:
        """Seal the end of the log, and give the last news."""
        self._sealer.close(replace(exit, seed=self._seed))
        return self.news()
