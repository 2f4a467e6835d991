"""Names of streams. A name lists its members, so no device has to register or send them.

A process group is `GROUP@RANKS`, such as `0@0-7` or `3@1-57/8,60`, and the messages from one
device to another are `GROUP@SOURCE>DESTINATION#TAG`.
"""

import functools
from collections.abc import Iterable

from opledger.storage.limits import LIMITS


def spell_ranks(ranks: Iterable[int]) -> str:
    """Write ranks as evenly spaced runs, which keeps a regular group short at any size."""
    runs: list[range] = []
    for rank in sorted(ranks):
        last = runs[-1] if runs else range(0)
        if len(last) == 1 or (last and rank - last[-1] == last.step):
            runs[-1] = range(last.start, rank + 1, rank - last[-1])
        else:
            runs.append(range(rank, rank + 1))
    return ",".join(map(_spell_run, runs))


def name_ranks(ranks: Iterable[int]) -> str:
    spelled = spell_ranks(ranks)
    return f"rank{'s' * (not spelled.isdigit())} {spelled}"


def _spell_run(run: range) -> str:
    if len(run) <= 2:
        return ",".join(map(str, run))
    return f"{run.start}-{run[-1]}" + (f"/{run.step}" if run.step > 1 else "")


def group_stream(group: str, ranks: Iterable[int]) -> str:
    return f"{group}@{spell_ranks(ranks)}"


def pair_stream(group: str, source: int, destination: int, tag: int) -> str:
    return f"{group}@{source}>{destination}#{tag}"


def member_runs(stream: str) -> tuple[range, ...]:
    """The members of a stream. Raises ValueError if its name is malformed."""
    return (_parse_short if len(stream) <= 64 else _parse_long)(stream)


def _parse(stream: str) -> tuple[range, ...]:
    runs, spelled = [], stream.rpartition("@")[2].partition("#")[0].replace(">", ",")
    for run in spelled.split(",", LIMITS.devices):
        span, _, step = run.partition("/")
        first, _, last = span.partition("-")
        runs.append(range(int(first), int(last or first) + 1, int(step or 1)))
    possible = all(run and run.step > 0 and run.stop <= LIMITS.devices for run in runs)
    if not possible or sum(map(len, runs)) > LIMITS.devices:
        raise ValueError(f"stream {stream[:200]} has impossible members")
    return tuple(runs)


_parse_short, _parse_long = functools.lru_cache(1 << 19)(_parse), functools.lru_cache(64)(_parse)


def members(stream: str, devices: int) -> list[int]:
    """In ascending order. Raises ValueError if one is not among so many devices."""
    if any(run.stop > devices for run in member_runs(stream)):
        raise ValueError(f"stream {stream} has members outside the run")
    return sorted(set().union(*member_runs(stream)))
