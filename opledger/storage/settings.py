"""What a notary tells the recorder through the ring, so that no secret is in an environment."""

import secrets

from msgspec import Struct, field

SPOT_CHECK = 0.0005
SNAPSHOT_EVERY = 600.0


class Settings(Struct, frozen=True):
    spot_check: float = SPOT_CHECK
    """The share of ops that are recomputed."""
    snapshot_every: float = SNAPSHOT_EVERY
    """Seconds."""
    samples: str | None = None
    """The absolute path of a folder that keeps the sampled values."""
    secret: bytes = field(default_factory=lambda: secrets.token_bytes(32))
    """Keys the digests that the run's devices compare. It is never stored."""
    seed: bytes = b""
    """Chooses this device's samples. Its notary reveals it in the last seal."""

    def __repr__(self) -> str:
        return "Settings(...)"
