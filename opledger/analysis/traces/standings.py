"""Lining up the dumps of a job: which calls can be compared, and how far each rank had come."""

from collections import defaultdict
from collections.abc import Mapping

from msgspec.structs import replace

from opledger.analysis.traces.dumps import Dump, Tally
from opledger.analysis.traces.partners import Partners, Team
from opledger.analysis.traces.stale import refuse_stale
from opledger.errors import UsageError
from opledger.storage.imported import Standing
from opledger.storage.streams import group_stream, pair_stream

_NO_END = 1 << 63

Ends = tuple[int, int] | None


def line_up(
    dumps: Mapping[int, Dump], world: int
) -> tuple[Partners, dict[int, tuple[Standing, ...]]]:
    if not any(dump.tallies for dump in dumps.values()):
        raise UsageError(
            "No dump lists any call: they are cut off or empty. PyTorch keeps calls only if "
            "TORCH_FR_BUFFER_SIZE (formerly TORCH_NCCL_TRACE_BUFFER_SIZE) is above 0."
        )
    whole = {rank: dump for rank, dump in dumps.items() if not dump.cut}
    partners = _partners(whole, world)
    refuse_stale(whole, partners)
    streams: dict[tuple[Team, Ends], dict[int, Tally]] = defaultdict(dict)
    unlisted = set()
    for rank, dump in whole.items():
        for (key, ends), tally in dump.tallies.items():
            if (team := partners.teams.get((rank, key))) and max(ends or [0]) < len(team.ranks):
                streams[team, ends][rank] = tally
                if not ends and not dump.groups[key].ranks:
                    unlisted.add((team, ends))
    with_messages = {team for team, ends in streams if ends}
    partners.unpaired = {
        team
        for team in with_messages
        if not all(whole[rank].is_whole for rank in team.ranks if rank in whole)
    }

    found: dict[int, list[tuple[int, Standing]]] = defaultdict(list)
    for (team, ends), tallies in streams.items():
        if ends:
            pair = team.ranks[ends[0]], team.ranks[ends[1]]
            stream, here = pair_stream(team.name, *pair, 0), [r for r in pair if r in whole]
            sides = {r: _messages(stream, tallies.get(r), team in partners.unpaired) for r in here}
        else:
            stream = group_stream(team.name, team.ranks)
            sides = {rank: _standing(stream, tally) for rank, tally in tallies.items()}
            silent = {r: whole[r] for r in team.ranks if r in whole and r not in sides}
            # A counter follows messages too, and each rank numbers those by itself.
            counted = None if team in with_messages else team.name
            bounds = min(s.finished for s in sides.values()), max(s.made for s in sides.values())
            is_stuck = any(side.finished < side.made for side in sides.values())
            for rank, dump in silent.items():
                level = _level(dump, counted, *bounds, is_stuck)
                sides[rank] = Standing(stream, level, level)
            firsts = [tally.first for tally in tallies.values()]
            partners.windows[team] = max(*firsts, *(sides[r].made + 1 for r in silent), 0), _NO_END
        if len({number for side in sides.values() for number in (side.made, side.finished)}) > 1:
            for rank, side in sides.items():
                age = tallies[rank].age if side.finished < side.made else _NO_END
                found[rank].append((age, replace(side, listed=(team, ends) not in unlisted)))
    in_order = {rank: sorted(own, key=lambda each: each[0]) for rank, own in found.items()}
    return partners, {rank: tuple(side for _, side in own) for rank, own in in_order.items()}


def _partners(dumps: Mapping[int, Dump], world: int) -> Partners:
    """Gloo lists no members, so a group's are the ranks that have used it."""
    partners, users = Partners(dumps), defaultdict(list)
    defaults = {name for dump in dumps.values() for name in dump.defaults}
    for rank, dump in sorted(dumps.items()):
        for key in dump.groups:
            users[key].append(rank)
    for rank, dump in dumps.items():
        for key, group in dump.groups.items():
            if group.collectives or group.peers:
                ranks = group.ranks or (range(world) if key in defaults else users[key])
                partners.join(rank, key, ranks)
    return partners


def _standing(stream: str, tally: Tally) -> Standing:
    finished = tally.unfinished - 1 if tally.unfinished else tally.last
    return Standing(stream, tally.last, finished, tally.kind, tally.mutual)


def _messages(stream: str, tally: Tally | None, from_unfinished: bool) -> Standing:
    """Without the whole history, the two ends' first unfinished messages are taken for a pair."""
    own = _standing(stream, tally) if tally else Standing(stream, 0, 0)
    return Standing(stream, own.made - own.finished, 0, own.kind) if from_unfinished else own


def _level(dump: Dump, group: str | None, least: int, most: int, is_stuck: bool) -> int:
    """The last call of a rank whose dump lists none in a group, where others have from `least`."""
    if group is not None and dump.counters.get(group, _NO_END) <= most:
        return dump.counters[group]
    return 0 if dump.is_whole else least if is_stuck else most
