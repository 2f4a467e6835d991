"""Which bytes of a call should equal which bytes on its other members."""

from collections.abc import Callable, Iterator
from itertools import accumulate, islice, pairwise
from typing import Any, NamedTuple

from opledger.recorder.pytorch.collectives import Group
from opledger.recorder.pytorch.state.prints import Prints, Span, on_host
from opledger.storage.digests import PIECES, PRIME, Moments
from opledger.storage.rows import Call

ARGUMENTS = ("src", "dst", "input_split_sizes", "output_split_sizes")
"""Those of a call's op that are needed here."""


class Part(NamedTuple):
    """Bytes that go from one rank to another or, with neither, that all members should hold."""

    spans: list[Span]
    source: int | None = None
    destination: int | None = None


class Taken:
    """Some parts, fingerprinted now."""

    def __init__(self, parts: list[Part]) -> None:
        self.prints = Prints([span for part in parts for span in part.spans])
        self._parts = [(len(part.spans), part.source, part.destination) for part in parts]

    def __iter__(self) -> Iterator[tuple[list[int], int | None, int | None]]:
        values = iter(self.prints.values)
        for count, source, destination in self._parts:
            yield list(islice(values, count)), source, destination


def digests(
    given: Taken, got: Taken, digest: Callable[[list[int]], int]
) -> tuple[int, Moments, str]:
    """The last fields of a `Message`."""
    shared, sums, pieces = 0, [0, 0, 0], ""
    for sign, taken in ((1, given), (-1, got)):
        for values, source, destination in taken:
            if source is None or destination is None:
                shared = digest(values)
                pieces = "".join(f"{digest([each]) % 65536:04x}" for each in values[:PIECES])
                continue
            signed = sign * digest([source, destination, *values])
            for at, weight in enumerate((1, source + destination, source * destination)):
                sums[at] = (sums[at] + signed * weight) % PRIME
    return shared, (sums[0], sums[1], sums[2]), pieces


def sent(call: Call, group: Group, named: dict[str, Any], inputs: list[Span]) -> list[Part]:
    me = group.own
    if not call.gives or call.kind == "all_reduce":
        return []
    if call.kind == "broadcast":
        return [Part(inputs)]
    if call.kind in ("scatter", "all_to_all"):
        pieces = _divide(inputs, named.get("input_split_sizes"), len(group.ranks))
        peers = zip(group.ranks, pieces, strict=True)
        return [Part([piece], me, peer) for peer, piece in peers if call.takes or peer != me]
    # If each member of an all-gather finds its own input in the shared result, all are there.
    return [Part(inputs, me, me if call.kind == "all_gather" else _peer(call, group, named))]


def received(
    call: Call, group: Group, named: dict[str, Any], outputs: list[Span], inputs: int
) -> list[Part]:
    """Raises ValueError for a layout that is not known."""
    me, size = group.own, len(group.ranks)
    if not call.takes:
        return []
    filled = [(id(storage), start) for storage, start, end in outputs if start < end]
    if len(set(filled)) < len(filled):
        raise ValueError("the outputs overwrite each other, as in `[tensor] * size`")
    if call.kind == "broadcast":
        return [Part(outputs)]
    if call.kind == "all_reduce":
        return [Part(_pieces(outputs, 4 * size))]
    if call.kind == "all_gather":
        at = group.ranks.index(me)
        if len(outputs) == inputs:
            own = [_divide([output], None, size)[at] for output in outputs]
        else:
            own = _divide(outputs, None, size * inputs)[at * inputs : (at + 1) * inputs]
        return [Part(_pieces(outputs, size)), Part(own, me, me)]
    if call.kind in ("gather", "all_to_all"):
        pieces = _divide(outputs, named.get("output_split_sizes"), size)
        return [Part([piece], peer, me) for peer, piece in zip(group.ranks, pieces, strict=True)]
    return [Part(outputs, _peer(call, group, named), me)]


def _pieces(spans: list[Span], count: int) -> list[Span]:
    """A result in pieces that took different paths. On a device, each would cost launches."""
    if len(spans) > 1 or not on_host(spans[0].storage):
        return spans
    [(storage, start, end)], count = spans, min(count, PIECES)
    edges = (start + (end - start) * at // count for at in range(count + 1))
    return [Span(storage, low, high) for low, high in pairwise(edges)]


def _peer(call: Call, group: Group, named: dict[str, Any]) -> int:
    return group.ranks[named.get("src", named.get("dst", 0))] if call.root is None else call.root


def _divide(spans: list[Span], rows: list[int] | None, count: int) -> list[Span]:
    """A span for each member: as they are listed, or one cut by rows or evenly."""
    if len(spans) == count:
        return spans
    [(storage, start, end)], rows = spans, rows or [1] * count
    row = (end - start) // max(sum(rows), 1)
    edges = accumulate((each * row for each in rows), initial=start)
    return [Span(storage, low, high) for low, high in pairwise(edges)]
