"""Calls that some members have made and others have not: who waits, and who is to blame?

A rank that is missing from one call may itself be waiting in another. Blame goes along that chain
to the ranks that wait for nobody. If the chain closes on itself, the ranks are deadlocked.
"""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from pyroaring import BitMap

from opledger.findings import Finding
from opledger.storage.streams import name_ranks

if TYPE_CHECKING:
    from opledger.summaries.device import Idle

MOMENTARY = frozenset({"stalled", "deadlock"})
"""Findings about a moment. They lapse if the run goes on, as the rank was then only slow."""


class Pending(NamedTuple):
    """The first call on a stream that not every member has made."""

    stream: str
    number: int
    sides: dict[str, BitMap]
    """The members that made it, by what they made."""
    absent: BitMap

    @property
    def present(self) -> BitMap:
        return unite(self.sides.values())

    def __str__(self) -> str:
        sides = spell_sides(self.sides | {"no call": self.absent})
        return f"Call {self.number + 1} on stream {self.stream} has no partner: {sides}."


class Ranks(NamedTuple):
    """What is known of the ranks, besides their calls."""

    idle: "Idle"
    ended: BitMap
    succeeded: BitMap
    interrupted: BitMap
    """Ended by a signal to stop the job, and not by a fault of their own."""
    explained: BitMap
    """The members of streams that already have a finding, on which they may be stuck."""
    closing: bool

    @property
    def excused(self) -> BitMap:
        """Those that might yet have made a call, had the job not been stopped."""
        return self.interrupted - self.idle.stuck


def unite(groups: Iterable[BitMap]) -> BitMap:
    return BitMap.union(BitMap(), *groups)


def minority(sides: Iterable[BitMap]) -> BitMap | None:
    """Everyone outside a strict majority, if there is one."""
    sides = list(sides)
    everyone, most = unite(sides), max(sides, key=len)
    return everyone - most if 2 * len(most) > len(everyone) else None


def spell_sides(sides: Mapping[str, BitMap]) -> str:
    order = sorted(sides.items(), key=lambda side: (len(side[1]), side[1].min()))
    return "; ".join(f"{what} on {name_ranks(devices)}" for what, devices in order)


def blame(calls: list[Pending], ranks: Ranks) -> Iterator[Finding]:
    """One finding for each cause. A wait that may yet end has the code `waiting`."""
    blocked = (ranks.idle.settled | ranks.ended) - ranks.succeeded
    waiters = {call.stream: call.present & blocked for call in calls}
    calls = [call for call in calls if ranks.closing or waiters[call.stream]]
    explained = ranks.explained & blocked
    waiting = unite(waiters.values()) | explained

    causes: dict[tuple[int, ...], list[Pending]] = {}
    for call in calls:
        if late := call.absent - waiting:
            causes.setdefault(tuple(_culprits(call, late, ranks)), []).append(call)
    rest = [call for call in calls if call.absent <= waiting]
    for culprits, direct in causes.items():
        held, rest = _held_up(unite(waiters[call.stream] for call in direct), rest, waiters)
        call = direct[0]
        code, state = _state(call.absent - waiting, waiters[call.stream], ranks)
        if extra := call.present & BitMap(culprits):
            state += f" The call may be one too many on {name_ranks(extra)}."
        if others := held - call.present:
            state += f" That also holds up {name_ranks(others)}."
        yield Finding(code, f"{call}{state}", culprits)
    if rest := _held_up(explained, rest, waiters)[1]:
        yield _deadlock(rest, waiters, ranks)


def _culprits(call: Pending, late: BitMap, ranks: Ranks) -> BitMap:
    """Those that never arrived, unless it may be the call that is extra."""
    if late <= ranks.excused:
        return late
    late = late - ranks.excused
    if late <= ranks.succeeded:
        return minority([call.present, late]) or call.present | late
    crashed = ranks.ended - ranks.succeeded - ranks.interrupted
    will_not_come = late <= (ranks.idle.stuck | ranks.succeeded) - crashed
    return call.present if will_not_come and len(call.present) < len(late) else late


def _held_up(
    held: BitMap, calls: list[Pending], waiters: Mapping[str, BitMap]
) -> tuple[BitMap, list[Pending]]:
    """All who wait, through any chain, for these ranks, and the calls that are on no such chain."""
    while behind := [call for call in calls if call.absent.intersect(held)]:
        calls = [call for call in calls if not call.absent.intersect(held)]
        held = held | unite(waiters[call.stream] for call in behind)
    return held, calls


def _state(late: BitMap, patient: BitMap, ranks: Ranks) -> tuple[str, str]:
    """The code for ranks that keep others waiting, and what is known of them."""
    if ranks.closing and late <= ranks.excused:
        return "waiting", f" The job was stopped, and {name_ranks(late)} may only have been slow."
    if ranks.closing:
        return "unmatched-call", ""
    if late <= ranks.ended:
        return "stalled", f" The script has ended on {name_ranks(late)}."
    if (silent := late - ranks.ended) | patient <= ranks.idle.stuck:
        return "stalled", f" Nothing has run for a long time on {name_ranks(silent)}."
    return "waiting", " It may only be slow."


def _deadlock(calls: list[Pending], waiters: Mapping[str, BitMap], ranks: Ranks) -> Finding:
    # Leave out the calls that merely wait behind the cycle: nobody waits for their members.
    while True:
        awaited = unite(call.absent for call in calls)
        cycle = [call for call in calls if waiters[call.stream].intersect(awaited)]
        if not cycle or len(cycle) == len(calls):
            break
        calls = cycle
    calls = sorted(calls, key=lambda call: len(call.absent))
    fewest = calls[0].absent
    stands_out = all(call.absent == fewest or len(call.absent) > len(fewest) for call in calls)
    if stands_out and 2 * len(fewest) < len(awaited):
        culprits, who = fewest, f"{name_ranks(fewest)} took another order than the rest"
    else:
        culprits, who = awaited, f"{name_ranks(awaited)} took different orders"
    code, state = _cycle_state(awaited, ranks)
    message = f"Ranks wait for each other: {who}. {' '.join(map(str, calls[:3]))}{state}"
    return Finding(code, message, tuple(culprits))


def _cycle_state(cycle: BitMap, ranks: Ranks) -> tuple[str, str]:
    """A log does not say whether a call blocks, so only a long silence shows a deadlock."""
    if ranks.closing and cycle <= ranks.interrupted and cycle.intersect(ranks.excused):
        return "waiting", " The job was stopped, and they might yet have gone on."
    if ranks.closing:
        return "unmatched-call", ""
    if cycle <= ranks.idle.stuck:
        return "deadlock", ""
    if cycle <= ranks.idle.in_call:
        return "waiting", " That is a deadlock, unless the calls are asynchronous."
    return "waiting", " They may yet go on."
