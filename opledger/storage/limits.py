"""How much a ledger or a certificate may ask of its reader. Writers keep to the same bounds."""

import errno
import io
import re
from dataclasses import dataclass

import msgpack
import numpy as np

from opledger.errors import DamageError
from opledger.storage import layout


@dataclass(frozen=True)
class Limits:
    file_bytes: int = 1 << 30
    """The largest file is a verdict, with about 2.5 kB for each device."""
    seal_bytes: int = 1 << 16
    certificate_bytes: int = 64 << 20
    segment_bytes: int = 256 << 20
    """Stored or decompressed. A segment within the next three limits is within this one."""
    rows: int = 1 << 20
    """Ops in a segment. A full ring holds 700,000."""
    inputs: int = 1 << 22
    """Of all the ops in a segment."""
    text_bytes: int = 32 << 20
    """Of the distinct names, forms and details in a segment."""
    values: int = 1 << 25
    """In a record, at any depth. A verdict has about 64 for each device."""
    nesting: int = 64
    """Of arrays and maps in a record or in JSON, and of folders in a ledger."""
    entries: int = 1 << 25
    """In one folder of a ledger. A device seals that many segments in ten months."""
    devices: int = 1 << 18


LIMITS = Limits()
END_OF_TIME = 253_402_214_400_000_000
"""Microseconds, to the last day that has a date in every time zone."""

_ARRAYS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))


def within(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise ValueError(f"it is past the limit of {limit:,} {what}")


def check_size(path: str, size: int) -> None:
    """Refuse a file of a ledger before it is read or written."""
    is_seal, is_segment = "/seals/" in path, path.startswith(f"{layout.OPS}/")
    limit = LIMITS.segment_bytes if is_segment else LIMITS.file_bytes
    if size > (limit := LIMITS.seal_bytes if is_seal else limit):
        raise DamageError("malformed", path, f"has {size:,} bytes, past the limit of {limit:,}")


def check_entries(count: int) -> None:
    if count > LIMITS.entries:
        problem = f"it is past the limit of {LIMITS.entries:,} files in a folder"
        raise OSError(errno.E2BIG, problem)


def check_msgpack(data: bytes) -> None:
    """Count before decoding, where one byte can become a list. Raises ValueError."""
    reader = msgpack.Unpacker(io.BytesIO(data), max_buffer_size=max(len(data), 1))
    tell, skip = reader.tell, reader.skip
    left = values = 1
    outer: list[int] = []
    try:
        while left or outer:
            if not left:
                left = outer.pop()
                continue
            left -= 1
            if (kind := data[tell()]) in _ARRAYS:
                inside = reader.read_array_header()
            elif kind in _MAPS:
                inside = 2 * reader.read_map_header()
            else:
                skip()
                continue
            outer.append(left)
            left, values = inside, values + inside
            if values > LIMITS.values or len(outer) > LIMITS.nesting:
                within(values, LIMITS.values, "values")
                within(len(outer), LIMITS.nesting, "levels of nesting")
    except (IndexError, msgpack.UnpackException) as error:
        raise ValueError("it is cut short, or is not msgpack") from error


def check_json(text: str) -> None:
    """Raises ValueError if it nests too deeply, where parsers would run out of stack."""
    if text.count("[") + text.count("{") <= LIMITS.nesting:
        return
    plain = np.frombuffer(re.sub(rb"(?s)\\.", b"", text.encode()), np.uint8)
    outside = plain[~np.logical_xor.accumulate(plain == ord('"'))] | 0x20  # "[" becomes "{"
    opens = outside[(outside == ord("{")) | (outside == ord("}"))] == ord("{")
    depths = np.cumsum(opens.view(np.int8) * 2 - 1, dtype=np.int32)
    within(int(depths.max(initial=0)), LIMITS.nesting, "levels of nesting")
