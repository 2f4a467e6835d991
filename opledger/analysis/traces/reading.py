"""What has been read from one rank's file, while it waits for the other ranks."""

import pickle
from array import array
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Annotated, NamedTuple

import msgspec
import numpy as np
from msgspec.structs import replace

from opledger.graph import Category, Count, Form, TensorSpec
from opledger.recorder.journal import site_of
from opledger.storage.drain import Batch
from opledger.storage.rows import BLOCKS_PER_OP, Call, Note, Phase, Scope, Site

ROWS, FORMS, READS = 1 << 16, 1 << 13, 1 << 20
"""A segment ends at any of these."""

Natural = Annotated[int, msgspec.Meta(ge=0, lt=1 << 62)]

MESSAGES = ("send", "receive")
MOVES = Count(Category.COMMUNICATION, 0)

_KINDS = {
    "allreducebarrier": "barrier",
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "alltoall": "all_to_all",
    "reducescatter": "reduce_scatter",
    "recv": "receive",
    **{kind: kind for kind in ("reduce", "broadcast", "gather", "scatter", "barrier", "send")},
}


def kind_named(name: str) -> str:
    """The kind of call that a backend's name stands for, such as `_allgather_base`."""
    plain = name.replace("_", "").lower()
    return next((kind for start, kind in _KINDS.items() if plain.startswith(start)), name)


class Sighting(NamedTuple):
    """A call as its own rank saw it. `peer`, a root or a partner, is a place in the group.

    An all-to-all has the bytes for each place, or one figure that they all share out evenly.
    """

    group: str
    kind: str
    dtype: str = ""
    elements: int = 0
    peer: int | None = None
    tag: int = 0
    sends: tuple[int, ...] | int = ()
    receives: tuple[int, ...] | int = ()

    def sized(self, inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> "Sighting":
        """By the side whose size is the same on all members."""
        side = outputs if self.kind in ("scatter", "receive", "all_gather") else inputs
        if (elements := sum(spec.elements for spec in side)) >= 1 << 62:
            raise ValueError("a call is too large")
        return self._replace(dtype=side[0].dtype if side else "", elements=elements)


@dataclass
class Group:
    """What one file says of a process group."""

    ranks: Sequence[int] | None = None
    size: int = 0
    places: set[int] = field(default_factory=set)
    """The rank's own place in it. There are several if it is really several groups."""
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    """The backend's number for each collective, if it gave one."""
    collectives: int = 0
    peers: set[int | None] = field(default_factory=set)
    """Of its messages. None is any source."""


class Rows:
    """A log in the making. Full segments wait in a scratch file, with their calls unplaced."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets: list[int] = []
        self.count = 0
        self._begin()

    def _begin(self) -> None:
        self.known: dict[Hashable, object] = {}
        """For the caller's use of sites, which last until the next `settle` that ends a segment."""
        self._sites: list[Site] = []
        self._columns, self._reads = array("q"), array("q")
        self._calls: dict[int, Sighting] = {}

    def site(
        self, form: Form, writes: int, note: Note | None = None, counted: Count | None = None
    ) -> int:
        self._sites.append(site_of(form, writes, note, counted))
        return len(self._sites) - 1

    def add(
        self, site: int, phase: int, time: int, reads: list[int], call: Sighting | None = None
    ) -> int:
        """Returns the id just below the row's first output block."""
        if call:
            self._calls[len(self._columns) // 4] = call
        self._reads.fromlist(reads)
        self._columns.fromlist([site, phase, time, len(self._reads)])
        self.count += 1
        return (self.count - 1) * BLOCKS_PER_OP

    def settle(self, at_end: bool = False) -> None:
        is_full = len(self._columns) >= 4 * ROWS or len(self._sites) >= FORMS
        if at_end or is_full or len(self._reads) >= READS:
            self._offsets.append(self._scratch.seek(0, 2))
            pickle.dump(self._calls, self._scratch)
            pickle.dump((self._sites, self._columns, self._reads), self._scratch)
            self._begin()

    def calls(self) -> Iterator[Sighting]:
        for offset in self._offsets:
            self._scratch.seek(offset)
            yield from pickle.load(self._scratch).values()  # The file is our own, and has no name.

    def batches(self, place: Callable[[Sighting], Call]) -> Iterator[Batch]:
        for offset in self._offsets:
            self._scratch.seek(offset)
            calls, (sites, columns, reads) = pickle.load(self._scratch), pickle.load(self._scratch)
            site, phase, time, ends = np.array(columns, np.int64).reshape(-1, 4).T.copy()
            placed: dict[tuple[int, Call], int] = {}
            for row, sighting in calls.items():
                key = int(site[row]), place(sighting)
                if key not in placed:
                    placed[key], detail = len(sites), msgspec.json.encode(key[1]).decode()
                    sites.append(replace(sites[key[0]], detail=detail))
                site[row] = placed[key]
            used, site = np.unique(site, return_inverse=True)
            sites = [sites[at] for at in used.tolist()]
            training = np.array([s.phase in _TRAINING for s in _SCOPES])[phase]
            offsets, inputs = np.append(0, ends), np.array(reads, np.int64)
            yield Batch(sites, site, _SCOPES, phase, training, time, offsets, inputs)


PHASES = (Phase.OTHER, Phase.FORWARD, Phase.BACKWARD, Phase.OPTIMIZER)
_SCOPES, _TRAINING = [Scope("", phase) for phase in PHASES], PHASES[1:3]


@dataclass
class Reading:
    path: Path
    rows: Rows
    version: str = ""
    cut: bool = False
    unreadable: int = 0
    on_gpu: bool = False
    groups: dict[str, Group] = field(default_factory=dict)

    def saw(self, call: Sighting, number: int | None) -> Group:
        group = self.groups.setdefault(call.group, Group())
        if call.kind in MESSAGES:
            group.peers.add(call.peer)
        else:
            group.collectives += 1
            group.numbers.fromlist([] if number is None else [number])
        return group
