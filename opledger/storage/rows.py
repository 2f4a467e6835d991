"""What a row of a device's log says, apart from its inputs and its time."""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from opledger.storage.digests import DigestDetail
from opledger.storage.kernels import KernelDetail
from opledger.storage.sampling import SamplingDetail

BLOCKS_PER_OP = 100_000
"""Output `k` of op `seq`, counted from 1, is block `seq * BLOCKS_PER_OP + k`."""

UNWRITTEN = 0
"""The block of memory that was allocated and that nothing has written."""

SAVE, AUDIT = "opledger.save", "opledger.audit"
"""The ops of the rows that start an audit."""


class Phase(StrEnum):
    FORWARD = "forward"
    BACKWARD = "backward"
    OPTIMIZER = "optimizer"
    OTHER = "other"


class Site(Struct, frozen=True, array_like=True, tag="site"):
    """The columns that all ops of one form share. `args`, `results` and `detail` are JSON."""

    op: str
    category: str
    flops: int
    dtype: str
    args: str
    results: str
    writes: int
    detail: str | None = None
    checkable: bool = False
    """Whether a spot check could pick it."""


class Scope(Struct, frozen=True, array_like=True, tag="scope"):
    module: str
    phase: Phase


class Call(Struct, frozen=True, omit_defaults=True, tag="call"):
    """One device's part in a collective, a send or a receive.

    Partners agree on `kind`, `dtype`, `elements`, `root` and `reduce`. A call `takes` if its output
    holds other members' data and `gives` if its input reaches others. An all-to-all lists the
    bytes that it `sends` to and `receives` from each member, in the order of their ranks.
    """

    stream: str
    kind: str
    dtype: str = ""
    elements: int = 0
    root: int | None = None
    reduce: str = ""
    gives: bool = False
    takes: bool = False
    sends: tuple[int, ...] = ()
    receives: tuple[int, ...] = ()

    @property
    def signature(self) -> str:
        """What the partners must agree on, in words."""
        words = [self.kind]
        if self.dtype:
            words.append(f"of {self.dtype}" if self.sends else f"of {self.elements} {self.dtype}")
        if self.reduce:
            words.append(f"with {self.reduce}")
        if self.root is not None:
            words.append(f"rooted at {self.root}")
        return " ".join(words)


class File(Struct, frozen=True, omit_defaults=True):
    """Bytes that were saved or loaded. `digest` is their BLAKE3 hash, in hexadecimal."""

    digest: str
    size: int
    name: str = ""
    """Its place in a checkpoint that is a folder."""


class Save(Struct, frozen=True, omit_defaults=True, tag="save"):
    """The row's inputs were saved. A save to a buffer has no path.

    A checkpoint that several devices save together has that many `parts`, all with one `key`. A
    save in the background holds the state `as_of` an earlier time.
    """

    path: str | None
    files: tuple[File, ...]
    key: str | None = None
    parts: int = 1
    as_of: int | None = None
    declared: int | None = None
    """The FLOPs that the operator says are behind files that no run saved."""


class Load(Struct, frozen=True, tag="load"):
    """The row's output is a file or a buffer or, with no `file`, weights from the host."""

    path: str | None
    file: File | None

    @property
    def digest(self) -> str:
        return self.file.digest if self.file else ""

    @property
    def origin(self) -> str:
        """Where it came from, in words."""
        return self.path or ("a buffer" if self.file else "outside PyTorch")


class Rename(Struct, frozen=True, tag="rename"):
    old: str
    new: str


class Written(Struct, frozen=True, tag="written"):
    """The bytes of a save to a buffer have reached a file."""

    digest: str
    path: str


class Note(Struct, frozen=True, tag="note"):
    """Something that the recorder could not follow. It becomes the gap with this code."""

    code: str
    subject: str = ""


FileEvent: TypeAlias = Save | Load | Rename | Written
Detail: TypeAlias = Call | FileEvent | Note | DigestDetail | KernelDetail | SamplingDetail


def text(name: str) -> str:
    """A name as valid Unicode, even if it is a path that was not."""
    return name.encode(errors="backslashreplace").decode()
