"""The bytes that the system counted for a rank, against the most that its calls can explain."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from pyroaring import BitMap

from opledger.graph import TensorSpec
from opledger.storage.digests import Counted
from opledger.storage.records import Head, Opening
from opledger.storage.rows import Call
from opledger.storage.streams import member_runs, name_ranks
from opledger.summaries.checks.halves import Ask, Context, Outcome
from opledger.summaries.log import Page

_HEADERS, _PER_MEMBER = 1.01, 1024
"""A transport's own share of a call, and its bytes for each member."""
_SETUP = 1 << 20
_ON_GPUS = 4
"""NCCL's trees move up to twice a ring's bytes, and its low-latency protocol doubles that."""
_NAMED = 8


class Usage(NamedTuple):
    figures: dict[str, int]
    unexplained: dict[str, tuple[int, BitMap]]
    """What is new, by direction and link."""


def most_bytes(call: Call) -> tuple[float, float]:
    """The payload that one member may send and receive, by any of gloo's algorithms."""
    count = sum(map(len, member_runs(call.stream)))
    size, others = TensorSpec(call.dtype, (call.elements,)).bytes, (count - 1) / count
    match call.kind:
        case "all_to_all":
            return sum(call.sends), sum(call.receives)
        case "message":
            return size * call.gives, size * call.takes
        case "broadcast":  # Down a binomial tree.
            return size * (count - 1).bit_length(), size * call.takes
        case "all_gather":
            return size * others, size * others
        case "gather":
            return size, size * (count - 1) * call.takes
        case "scatter":
            return size * (count - 1) * call.gives, size
        case "shard_all_to_all":
            return size * count, size * count
    return 2 * size * others, 2 * size * others  # Gloo's reduce-scatter is an all-reduce.


class Inspector:
    def __init__(self, context: Context) -> None:
        self._rank, devices = context.rank, context.opening.devices
        self._factor = _HEADERS * (_ON_GPUS if devices[self._rank].kind == "gpu" else 1)
        # Each rank fetches every other's address, from a store on rank 0.
        self._setup = _SETUP + _PER_MEMBER * len(devices) ** (1 if self._rank else 2)
        self._explained = np.zeros(2)
        self._figures: dict[str, int] = {}
        self._unexplained: Counter[str] = Counter()
        self._reported: Counter[str] = Counter()

    def feed(self, index: int, page: Page) -> None:
        segment = page.segment
        is_counted = [isinstance(detail, Counted) for detail in segment.details]
        if not (page.calls or any(is_counted)):
            return
        each = [self._allowance(d) if isinstance(d, Call) else (0, 0) for d in segment.details]
        explained = self._explained + np.cumsum(np.array(each, float)[segment.detail], axis=0)
        self._explained = explained[-1] if len(explained) else self._explained
        for at in np.flatnonzero(np.array(is_counted)[segment.detail]).tolist():
            counted = segment.details[segment.detail[at]]
            assert isinstance(counted, Counted)
            moved = {"sent": counted.sent, "received": counted.received}
            for (way, count), most in zip(moved.items(), explained[at].tolist(), strict=True):
                self._figures[f"{counted.link.lower()}_bytes_{way}"] = count
                if count > most + self._setup:
                    key = f"{way} over {counted.link}"
                    self._unexplained[key] = max(self._unexplained[key], count - int(most))

    def usage(self) -> Usage:
        new, self._reported = self._unexplained - self._reported, self._unexplained.copy()
        figures = self._figures | {"bytes_that_calls_explain": int(self._explained[0])}
        return Usage(figures, {key: (count, BitMap([self._rank])) for key, count in new.items()})

    def _allowance(self, call: Call) -> tuple[float, float]:
        sent, received = most_bytes(call)
        fixed = _PER_MEMBER * sum(map(len, member_runs(call.stream)))
        return sent * self._factor + fixed, received * self._factor + fixed


class Judge:
    def __init__(self, opening: Opening) -> None:
        pass

    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        usage: Usage = ask("usage")
        outcome = Outcome(figures={key: n for key, n in sorted(usage.figures.items()) if n})
        for key, (count, ranks) in usage.unexplained.items():
            who = name_ranks(ranks[:_NAMED]) + " and others" * (len(ranks) > _NAMED)
            outcome.gaps["unexplained-traffic", f"{key} by {who}"] = count
        return outcome
