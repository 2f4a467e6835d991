"""The first op at which two logs part.

The recorder's own rows are passed over, since some are made at random. An op's *position* is its
place among the others.
"""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from msgspec import Struct
from msgspec.structs import replace
from numpy.typing import NDArray

from opledger.storage.drain import Ints
from opledger.storage.rows import Call, Detail
from opledger.storage.segment import Segment, Words

OWN = "opledger."
_ODD = 0x2545F4914F6CDD1D
_FIELDS = ("op", "args", "results", "dtype", "flops", "module", "phase", "training", "call")


class Op(Struct, frozen=True):
    """`inputs` says how many positions back each was written, or None if no such op wrote it."""

    seq: int
    op: str
    args: str
    results: str
    dtype: str
    flops: int
    module: str
    phase: str
    training: bool
    call: str
    inputs: tuple[int | None, ...]


class Parting(Struct, frozen=True):
    """After `shared` ops that are the same, the last of them `before`. None is a log's end."""

    devices: tuple[int, int]
    shared: int
    differs: tuple[str, ...]
    before: Op | None
    a: Op | None
    b: Op | None


class _Stretch(NamedTuple):
    """Consecutive ops of one segment. Row `i` of `prints` has a number for each op's field `i`."""

    segment: Segment
    rows: Ints
    prints: Ints
    back: Ints
    """Beside the segment's `sources`: positions back, or 0."""
    exact: bool

    def after(self, count: int) -> "_Stretch":
        return self._replace(rows=self.rows[count:], prints=self.prints[:, count:])

    def op(self, at: int) -> Op:
        segment, row = self.segment, int(self.rows[at])
        words = {name: column.at(row) for name, column in _words(segment).items()}
        details = [segment.details[each] for each in segment.detail[segment.detail_rows == row]]
        back = self.back[segment.offsets[row] : segment.offsets[row + 1]]
        return Op(
            seq=segment.first + row,
            flops=int(segment.flops[row]),
            training=bool(segment.training[row]),
            call="".join(_call(detail, self.exact) for detail in details),
            inputs=tuple(each or None for each in back.tolist()),
            **words,
        )


def first_parting(
    a: Iterable[Segment], b: Iterable[Segment], devices: tuple[int, int]
) -> Parting | None:
    """Ranks play different parts in a call, so only equal ones must agree on that and on inputs."""
    exact = devices[0] == devices[1]
    fields = (*_FIELDS, *["inputs"] * exact)
    lefts, rights = _stretches(a, exact), _stretches(b, exact)
    left, right = next(lefts, None), next(rights, None)
    shared, before, differs = 0, None, list[str]()
    while left and right and not differs:
        count = min(len(left.rows), len(right.rows))
        unequal = left.prints[:, :count] != right.prints[:, :count]
        if unequal.any():
            count = int(unequal.any(axis=0).argmax())
            differs = [fields[at] for at in np.flatnonzero(unequal[:, count])]
        shared, before = shared + count, left.op(count - 1) if count else before
        left = left.after(count) if count < len(left.rows) else next(lefts, None)
        right = right.after(count) if count < len(right.rows) else next(rights, None)
    if not left and not right:
        return None
    ops = (side.op(0) if side else None for side in (left, right))
    return Parting(devices, shared, tuple(differs), before, *ops)


def _stretches(segments: Iterable[Segment], exact: bool) -> Iterator[_Stretch]:
    passed = array("q", [-1])  # The source of unwritten memory is no op either.
    for segment in segments:
        is_own = segment.op.passing(lambda op: op.startswith(OWN))
        passed.frombytes((np.flatnonzero(is_own) + segment.first).tobytes())
        if not len(rows := np.flatnonzero(~is_own)):
            continue
        calls = np.full(len(segment), hash(""))
        calls[segment.detail_rows] = _hashes([_call(each, exact) for each in segment.details])[
            segment.detail
        ]
        columns = {name: _hashes(each.words)[each.which] for name, each in _words(segment).items()}
        columns |= {"flops": segment.flops, "training": segment.training, "call": calls}
        for name in () if exact else ("args", "results", "dtype"):
            columns[name][calls != hash("")] = 0
        back = _back(segment, is_own, passed)
        prints = [*(columns[name] for name in _FIELDS), *([_wiring(segment, back)] * exact)]
        yield _Stretch(segment, rows, np.stack([each[rows] for each in prints]), back, exact)


def _words(segment: Segment) -> dict[str, Words]:
    names = ("op", "args", "results", "dtype", "module", "phase")
    return {name: getattr(segment, name) for name in names}


def _hashes(words: Sequence[str]) -> Ints:
    return np.array(list(map(hash, words)), np.int64)


def _call(detail: Detail, exact: bool) -> str:
    if not isinstance(detail, Call):
        return ""
    if not exact:
        return replace(detail, root=None).signature
    sizes = f", sending {list(detail.sends)} and receiving {list(detail.receives)} bytes"
    return f"{detail.signature} on {detail.stream}{sizes * bool(detail.sends)}"


def _back(segment: Segment, is_own: NDArray[np.bool_], passed: "array[int]") -> Ints:
    seqs = np.frombuffer(passed, np.int64)
    earlier = np.searchsorted(seqs, segment.sources, "right")
    own = len(seqs) - is_own.sum() + np.cumsum(is_own)
    readers = np.repeat(np.arange(len(segment)) + segment.first - own, np.diff(segment.offsets))
    return np.where(seqs[earlier - 1] == segment.sources, 0, readers - (segment.sources - earlier))


def _wiring(segment: Segment, back: Ints) -> Ints:
    """A hash of which outputs of which ops each op reads, in order. Arithmetic wraps."""
    starts, ends = segment.offsets[:-1], segment.offsets[1:]
    place = np.arange(len(back)) - np.repeat(starts, ends - starts)
    edges = ((back * _ODD + segment.outputs) * _ODD + place) * (back > 0)
    for _ in range(2):
        edges = (edges ^ edges >> 32) * _ODD
    sums = np.concatenate(([0], np.cumsum(edges)))
    wiring: Ints = sums[ends] - sums[starts]
    return wiring
