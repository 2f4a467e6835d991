"""How much a ledger or a certificate may ask of its reader. Writers keep to the same bounds."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 1 << 30
    """The largest file is a verdict, with about 2.5 kB for each device."""
    certificate_bytes: int = 64 << 20
    segment_bytes: int = 256 << 20
    """Decompressed. A ring holds 16 MiB."""
    rows: int = 1 << 21
    """Ops in a segment."""
    nesting: int = 64
    """Of arrays and maps in a record, and of folders in a ledger."""
    devices: int = 1 << 20


LIMITS = Limits()
