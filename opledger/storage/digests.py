"""The details of the rows that hold keyed digests of memory and of messages."""

from typing import TypeAlias

from msgspec import Struct


class Snapshot(Struct, frozen=True, tag="snapshot"):
    digest: str


DigestDetail: TypeAlias = Snapshot
