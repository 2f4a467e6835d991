"""The rows of spot checks, and the draws that choose their ops.

A checkable op is chosen if its FLOPs are above its draw times the pace: the `flops` of the last
`Pace` before it, or 0. So whoever has the seed can tell from a log which ops were due.
"""

from typing import TypeAlias

from blake3 import blake3
from msgspec import Struct

CHECK = "opledger.check"
"""The op of all these rows."""


class Pace(Struct, frozen=True, tag="pace"):
    flops: int


class SpotCheck(Struct, frozen=True, omit_defaults=True, tag="spot-check"):
    """The outcome for the op `seq`. With no `entries`, nothing could be said."""

    seq: int
    op: str
    entries: int = 0
    excess: int = 0
    """The power of two by which its error passes what rounding allows, or 0 if it does not."""
    operands: str | None = None
    """The lower precision that the script allowed for them, such as `tf32`."""
    digest: str = ""
    """Of the sampled values, under a key that only their file holds."""


SamplingDetail: TypeAlias = Pace | SpotCheck


def draws(seed: bytes, first: int, count: int) -> bytes:
    """For so many ops from `first`, a little-endian 32-bit fraction each."""
    return blake3(b"opledger draws", key=seed).digest(4 * count, seek=4 * first)
