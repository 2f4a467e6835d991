"""Putting each rank's calls on streams, where an audit compares them by their order.

A rank with no file is left out of its groups. Files may begin at different calls, so a stream
starts at the first one that all of its members hold. A call whose partners cannot be told is put on
a stream of its own, and counted as a gap.
"""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from opledger.analysis.traces.reading import MESSAGES, Reading, Sighting
from opledger.storage.collectives import ROOTED, gives, takes
from opledger.storage.rows import Call, text
from opledger.storage.streams import group_stream, pair_stream


class Team(NamedTuple):
    """A process group, with its ranks in its own order."""

    name: str
    ranks: tuple[int, ...]


class Partners:
    def __init__(self, present: Mapping[int, object]) -> None:
        self._present = present
        self.teams: dict[tuple[int, str], Team] = {}
        """By a rank and its own name for the group."""
        self.windows: dict[Team, tuple[int, int]] = {}
        """The lowest and the highest number of the collectives to compare, if not all."""
        self.unpaired: set[Team] = set()
        """Those whose messages cannot be paired."""
        self._streams: dict[Team, tuple[str, list[int]]] = {}
        self._shared: dict[Team, Team] = {}

    def join(self, rank: int, key: str, ranks: Sequence[int]) -> Team | None:
        if rank not in ranks:
            return None
        team = Team(text(key), tuple(ranks))
        team = self.teams[rank, key] = self._shared.setdefault(team, team)
        return team

    def placer(
        self, rank: int, reading: Reading, uncompared: Counter[str]
    ) -> Callable[[Sighting], Call]:
        """A function to give each of a rank's calls to, in order."""
        made: Counter[str] = Counter()
        spans, placed = {}, dict[tuple[Sighting, bool], tuple[Call, bool]]()
        for key, group in reading.groups.items():
            if (team := self.teams.get((rank, key))) and (window := self.windows.get(team)):
                numbers = group.numbers
                spans[key] = range(
                    bisect_left(numbers, window[0]), bisect_right(numbers, window[1])
                )

        def place(call: Sighting) -> Call:
            shared = True
            if call.kind not in MESSAGES:
                shared = call.group not in spans or made[call.group] in spans[call.group]
                made[call.group] += 1
            if (call, shared) not in placed:
                if len(placed) > 1 << 14:
                    placed.clear()
                team = self.teams.get((rank, call.group)) if shared else None
                found = team and self._call(rank, team, call)
                placed[call, shared] = found or _alone(rank, call), found is None
            found, is_alone = placed[call, shared]
            uncompared["point-to-point" if call.kind in MESSAGES else "collective"] += is_alone
            return found

        return place

    def _call(self, rank: int, team: Team, call: Sighting) -> Call | None:
        kind, size = call.kind, len(team.ranks)
        if call.peer is not None and call.peer >= size:
            return None
        peer = None if call.peer is None else team.ranks[call.peer]
        if kind in MESSAGES:
            if peer is None or peer == rank or peer not in self._present or team in self.unpaired:
                return None
            ends = (rank, peer) if kind == "send" else (peer, rank)
            return _message(pair_stream(team.name, *ends, call.tag), call)
        if team not in self._streams:
            places = [at for at, each in enumerate(team.ranks) if each in self._present]
            places.sort(key=team.ranks.__getitem__)
            stream = group_stream(team.name, (team.ranks[at] for at in places))
            self._streams[team] = stream, places
        stream, places = self._streams[team]
        shares = [(s // size,) * size if isinstance(s, int) else s for s in call[-2:]]
        if any(shares) and set(map(len, shares)) != {size}:
            return None
        sends, receives = (tuple(s[at] for at in places) if s else () for s in shares)
        is_known = kind not in ROOTED or peer is not None
        ways = (gives(kind, peer == rank), takes(kind, peer == rank)) if is_known else (True, True)
        if kind == "barrier":
            ways = False, False
        return Call(stream, kind, call.dtype, call.elements, peer, "", *ways, sends, receives)


def _message(stream: str, call: Sighting) -> Call:
    sends = call.kind == "send"
    return Call(stream, "message", call.dtype, call.elements, gives=sends, takes=not sends)


def _alone(rank: int, call: Sighting) -> Call:
    stream = group_stream(f"{text(call.group)}:alone", [rank])
    if call.kind in MESSAGES:
        return _message(stream, call)
    return Call(stream, call.kind, call.dtype, call.elements)


def trace_partners(readings: Mapping[int, Reading], world: int) -> Partners:
    partners = Partners(readings)
    unlisted = {k for r in readings.values() for k, g in r.groups.items() if g.ranks is None}
    everyone = range(world)
    global_ = {key for key in unlisted if _has_all_ranks(key, readings, world)}
    sides = defaultdict(list)
    for rank, reading in readings.items():
        for key, group in reading.groups.items():
            ranks = everyone if key in global_ else group.ranks
            is_used = group.collectives or group.peers
            if is_used and ranks and (team := partners.join(rank, key, ranks)):
                sides[team].append(group)
    for team, groups in sides.items():
        if any(None in group.peers for group in groups):
            partners.unpaired.add(team)
        # Older versions number messages too, and then the members' numbers drift apart.
        numbered = all(0 < len(g.numbers) == g.collectives and not g.peers for g in groups)
        if numbered and len(firsts := {group.numbers[0] for group in groups}) > 1:
            partners.windows[team] = max(firsts), min(group.numbers[-1] for group in groups)
    return partners


def _has_all_ranks(key: str, readings: Mapping[int, Reading], world: int) -> bool:
    """Whether each rank's place in a group of unknown members is its own rank."""
    return world == 1 or all(
        (group.places == {rank} and group.size in (0, world))
        if (group := reading.groups.get(key))
        else reading.cut
        for rank, reading in readings.items()
    )
