"""Refusing dumps that cannot be of one job at one moment.

PyTorch names a dump by its rank alone, so a rank that wrote none leaves an earlier file in place.
A dump does not say when it was written. But no rank finishes a mutual call before all have made it.
"""

from collections.abc import Iterator, Mapping

from opledger.analysis.traces.dumps import Dump
from opledger.analysis.traces.partners import Partners, Team
from opledger.errors import UsageError
from opledger.words import plural

_SKEW = 60_000_000
"""Microseconds by which two machines' clocks may differ."""

Conflict = tuple[int, int, str]
"""A rank that lacks something, one that has it, and what that is."""


def refuse_stale(dumps: Mapping[int, Dump], partners: Partners) -> None:
    teams: dict[Team, tuple[int, str]] = {}
    for (rank, key), team in partners.teams.items():
        teams.setdefault(team, (rank, key))
    older: dict[int, str] = {}
    for team, (first, key) in teams.items():
        members = {rank: dumps[rank] for rank in team.ranks if rank in dumps}
        for *ranks, reason in _conflicts(members, key, first):
            older.setdefault(min(ranks, key=lambda rank: dumps[rank].latest), reason)
    if older:
        ranks = sorted(older)
        more = f", as {plural(len(ranks) - 4, 'other')} may be" * (len(ranks) > 4)
        raise UsageError(
            f"The dumps are not of one job at one moment: {older[ranks[0]]}. Leave out what is "
            f"older than the rest: {', '.join(str(dumps[r].path) for r in ranks[:4])}{more}. "
            "If the job was still moving, dump it once it has stopped."
        )


def _conflicts(members: Mapping[int, Dump], key: str, first: int) -> Iterator[Conflict]:
    groups = {rank: dump.groups[key] for rank, dump in members.items() if key in dump.groups}
    listed = groups[first].ranks
    for rank, group in groups.items():
        if listed and group.ranks and group.ranks is not listed and group.ranks != listed:
            yield rank, first, f"ranks {rank} and {first} list other members for group {key}"
    # Some versions number a group's messages with its collectives, each rank by itself.
    if not any(group.peers for group in groups.values()):
        yield from _never_made(members, key)
        yield from _made_too_late(members, key)


def _never_made(members: Mapping[int, Dump], key: str) -> Iterator[Conflict]:
    number, ahead = max((dump.succeeded.get(key, 0), rank) for rank, dump in members.items())
    for rank, dump in members.items():
        tally = dump.tallies.get((key, None))
        if (tally.last if tally else 0 if dump.is_whole else number) < number:
            call = f"call {number} of group {key}"
            yield rank, ahead, f"rank {ahead} finished {call}, which rank {rank} has not made"


def _made_too_late(members: Mapping[int, Dump], key: str) -> Iterator[Conflict]:
    """Each rank's first call is held against the same or a later one that another had finished."""
    ends = [(dump.ended[key], rank) for rank, dump in members.items() if key in dump.ended]
    if not ends:
        return
    (by, number), early = min(ends)
    for rank, dump in members.items():
        tally = dump.tallies.get((key, None))
        if not tally or tally.began <= by + _SKEW:
            continue
        if key in dump.ended and tally.first > members[early].tallies[key, None].last + 1:
            yield early, rank, f"rank {rank} went on in group {key} long after rank {early} stopped"
        elif tally.first <= number:
            late = f"{(tally.began - by) // 1_000_000:,} seconds after rank {early} had finished it"
            yield early, rank, f"rank {rank} made call {tally.first} of group {key} at least {late}"
