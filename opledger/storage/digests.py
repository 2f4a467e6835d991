"""The details of the rows that hold keyed digests of memory and of messages, and byte counters."""

from typing import Literal, TypeAlias

from msgspec import Struct

DIGEST = "opledger.digest"
"""The op of all these rows. They read and write no block, and have the time of the row before."""

PRIME = (1 << 61) - 1
"""Every digest is below this, so that digests can be summed."""

COMPARABLE = ("all_reduce", "broadcast", "all_gather", "gather", "scatter", "all_to_all", "message")
"""The kinds of call that leave the same bytes in two places. A reduction to one place does not."""

PIECES = 64

Moments: TypeAlias = tuple[int, int, int]
"""Three sums over the parts of a call, each of which goes from a rank `s` to a rank `d`.

They are of the part's digest times 1, `s + d` and `s * d`, added by its sender and subtracted by
its receiver. Over all members they come to zero, or else they tell which rank is on every bad link.
"""

Link: TypeAlias = Literal["TCP", "NVLink"]


class Snapshot(Struct, frozen=True, omit_defaults=True, tag="snapshot"):
    """One digest over so many buffers of parameters and optimizer state.

    No op had written the `compared` ones since an earlier digest, so they were held against it.
    """

    occasion: Literal["step", "timer", "save", "end"]
    digest: int
    buffers: int
    compared: int = 0
    skipped: int = 0
    """Those that could not be read, or that something else may be writing."""


class Changed(Struct, frozen=True, tag="changed"):
    """So many buffers changed although no op wrote them. `names` are the first few."""

    names: tuple[str, ...]
    buffers: int


class Replica(Struct, frozen=True, omit_defaults=True, tag="replica"):
    """Parameters that every member of `series`, a stream's name, should hold alike at `number`.

    They are `loose` if the script may be keeping them apart on purpose.
    """

    series: str
    number: int
    steps: int
    """How many steps their optimizer has made."""
    device: str
    digest: int
    loose: bool = False


class Readback(Struct, frozen=True, omit_defaults=True, tag="readback"):
    """How many tensors of a save or a load are, or are not, in its file byte for byte."""

    kind: Literal["save", "load"]
    path: str | None
    right: int = 0
    wrong: int = 0
    unchecked: int = 0


class Message(Struct, frozen=True, omit_defaults=True, tag="message"):
    """The data of the call that is op `seq`. `digest` is of a result that all members share.

    That result also has four hexadecimal digits for each of up to `PIECES` pieces. A
    ring passes a corrupt piece on, and only the ends of the bad link are ever alone with theirs.
    """

    stream: str
    seq: int
    device: str
    digest: int = 0
    moments: Moments = (0, 0, 0)
    pieces: str = ""


class Counted(Struct, frozen=True, tag="counted"):
    """The bytes that the workload has moved so far, by the system's own counters."""

    link: Link
    sent: int
    received: int


DigestDetail: TypeAlias = Snapshot | Changed | Replica | Readback | Message | Counted
