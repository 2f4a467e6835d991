"""A device's calls, numbered per stream, and the hashes by which members compare them."""

from bisect import bisect_right
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from numpy.typing import NDArray

from opledger.storage.drain import Ints
from opledger.storage.rows import Call
from opledger.storage.streams import members
from opledger.summaries.log import Calls, Log, Page

MODULUS = 1 << 64
Words = NDArray[np.uint64]


class Prefix(NamedTuple):
    """A stream's first `length` calls on one device.

    Members that made the same calls in the same order have the same `digest`. If each all-to-all
    received what was sent, the members' `balance`s sum to zero, modulo 2^64.
    """

    length: int = 0
    digest: int = 0
    balance: int = 0


class _Stream:
    def __init__(self) -> None:
        self.segments: list[int] = []
        self.prefixes = [Prefix()]  # before each of those segments, and after the last

    def part_with(self, number: int) -> int:
        return bisect_right(self.prefixes, number, key=lambda prefix: prefix.length) - 1


class CallIndex:
    def __init__(self, log: Log, device: int, devices: int) -> None:
        self._log = log
        self._device = device
        self._devices = devices
        self._streams: dict[str, _Stream] = {}

    def __contains__(self, stream: str) -> bool:
        return stream in self._streams

    def add(self, index: int, page: Page) -> None:
        for name, calls in page.calls.items():
            stream = self._streams.setdefault(name, _Stream())
            stream.segments.append(index)
            stream.prefixes.append(self._extend(stream.prefixes[-1], calls, len(calls.rows)))

    def is_last(self, seq: int) -> bool:
        """Whether an op is the last call of some stream, and one that waits for a partner."""
        lasts = (self.call(name, count - 1) for name, count in self.counts().items())
        return any(
            last and last[0] == seq and (last[1].takes or not last[1].gives) for last in lasts
        )

    def counts(self) -> dict[str, int]:
        return {name: stream.prefixes[-1].length for name, stream in self._streams.items()}

    def counts_before(self, seq: int) -> dict[str, int]:
        index = self._log.index_of(seq)
        counts = {name: self.first_number(name, index) for name in self._streams}
        for name, calls in self._log.calls(index).items():
            counts[name] += int(np.searchsorted(calls.rows, seq - self._log.firsts[index]))
        return counts

    def first_number(self, name: str, index: int) -> int:
        """How many calls on a stream come before a segment."""
        stream = self._streams[name]
        return stream.prefixes[bisect_right(stream.segments, index - 1)].length

    def prefix(self, name: str, length: int) -> Prefix:
        stream = self._streams[name]
        part = stream.part_with(length)
        before = stream.prefixes[part]
        if before.length == length:
            return before
        calls = self._log.calls(stream.segments[part])[name]
        return self._extend(before, calls, length - before.length)

    def find(self, name: str, numbers: Ints) -> Iterator[tuple[Ints, list[Call], Ints]]:
        """The ops and kinds of calls, given in ascending order, as far as they are logged."""
        stream = self._streams[name]
        while len(numbers) and numbers[0] < stream.prefixes[-1].length:
            part = stream.part_with(int(numbers[0]))
            end = np.searchsorted(numbers, stream.prefixes[part + 1].length)
            at, numbers = numbers[:end] - stream.prefixes[part].length, numbers[end:]
            index = stream.segments[part]
            calls = self._log.calls(index)[name]
            yield calls.rows[at] + self._log.firsts[index], calls.kinds, calls.kind[at]

    def call(self, name: str, number: int) -> tuple[int, Call] | None:
        """A call's op and what it was, if it is logged."""
        for seqs, kinds, kind in self.find(name, np.array([number])):
            return int(seqs[0]), kinds[kind[0]]
        return None

    def _extend(self, prefix: Prefix, calls: Calls, count: int) -> Prefix:
        kind = calls.kind[:count]
        place = _mix(np.arange(prefix.length + 1, prefix.length + count + 1, dtype=np.uint64))
        signatures = np.array([_signature(call) for call in calls.kinds], np.uint64)
        balances = np.array([self._balance(call) for call in calls.kinds], np.uint64)
        return Prefix(
            prefix.length + count,
            (prefix.digest + int(_mix(signatures[kind] + place).sum())) % MODULUS,
            (prefix.balance + int((balances[kind] * (place | np.uint64(1))).sum())) % MODULUS,
        )

    def _balance(self, call: Call) -> int:
        """Add a hash of each message sent and subtract one of each message received."""
        if not call.sends:
            return 0
        peers = np.array(members(call.stream, self._devices), np.uint64)
        own, shift = np.uint64(self._device), np.uint64(32)
        sent = _mix(_mix(own << shift | peers) + np.array(call.sends, np.uint64))
        received = _mix(_mix(peers << shift | own) + np.array(call.receives, np.uint64))
        return int((sent - received).sum())


def _signature(call: Call) -> int:
    return int.from_bytes(blake3(call.signature.encode()).digest(8), "little")


def _mix(words: Words) -> Words:
    """The finaliser of SplitMix64: a bijection in which each input bit affects every output bit."""
    words = (words ^ words >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> np.uint64(31)
