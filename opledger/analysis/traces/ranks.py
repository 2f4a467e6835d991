"""Which rank wrote each file, and how many ranks there were. Neither format says so outright."""

import re
from collections.abc import Sequence
from pathlib import Path

from opledger.analysis.traces.reading import Reading
from opledger.errors import UsageError
from opledger.storage.limits import LIMITS

_RANK = re.compile(r"rank[-_= ]?(\d{1,9})(?!\d)", re.IGNORECASE | re.ASCII)
_NO_RANK = re.compile(
    r"(?<![a-z])(step|iter|iteration|epoch|lora[-_ ]?r(ank)?)[-_= ]?\d+", re.IGNORECASE | re.ASCII
)


def assign_ranks(readings: Sequence[Reading], ends_in_rank: bool) -> tuple[list[int], int]:
    """PyTorch ends the name of a dump with its rank, and leaves that of a trace to the user."""
    groups = [group for reading in readings for group in reading.groups.values()]
    least = max(
        (max(g.size, _highest(g.ranks) + 1, max(g.places, default=0) + 1) for g in groups),
        default=0,
    )
    paths = [reading.path for reading in readings] if ends_in_rank else _telling(readings)
    # Where no file gives the size of the job, most of its ranks are taken to be here.
    numbered = _named(paths) or _numbered(paths, max(least, 2 * len(paths) - 1))
    numbered = numbered or (_numbered(paths, LIMITS.devices) if ends_in_rank else None)
    ranks = []
    for at, reading in enumerate(readings):
        places = [place for group in reading.groups.values() for place in group.places]
        guesses = (
            _stated(reading),
            numbered[at] if numbered else None,
            max(places, default=None),
            at if least <= 1 and (len(readings) == 1 or not groups) else None,
        )
        if (rank := next((guess for guess in guesses if guess is not None), None)) is None:
            raise UsageError(
                f"Nothing tells which rank wrote {reading.path}. Give one job's files, with the "
                "rank in each name, as in rank3.json."
            )
        ranks.append(rank)

    owners: dict[int, Path] = {}
    for rank, reading in zip(ranks, readings, strict=True):
        if (other := owners.setdefault(rank, reading.path)) != reading.path:
            raise UsageError(
                f"{other} and {reading.path} are both from rank {rank}. An import takes one file "
                "for each rank of one job."
            )
    if (world := max(least, max(ranks) + 1)) > LIMITS.devices:
        raise UsageError(f"The files tell of {world:,} ranks, and the limit is {LIMITS.devices:,}.")
    return ranks, world


def _telling(readings: Sequence[Reading]) -> list[Path]:
    """The paths of traces, without the numbers that count something other than ranks."""
    first = readings[0]
    is_alone = len(readings) == 1 and not (first.groups or first.cut)
    if is_alone and not _RANK.match(first.path.name):
        return [Path()]  # It shows no sign of a job, so the rank in svd_rank16 is a matrix's.
    paths: dict[Path, Path] = {}
    for reading in readings:
        plain = Path(_NO_RANK.sub("_", str(reading.path)))
        if (other := paths.setdefault(plain, reading.path)) != reading.path:
            raise UsageError(
                f"{other} and {reading.path} are named as steps or settings, and not as ranks. "
                "Import each by itself, or put the rank in each name, as in rank3.json."
            )
    return list(paths)


def _highest(ranks: Sequence[int] | None) -> int:
    return -1 if not ranks else ranks[-1] if isinstance(ranks, range) else max(ranks)


def _stated(reading: Reading) -> int | None:
    for group in reading.groups.values():
        if group.ranks and len(group.places) == 1 and max(group.places) < len(group.ranks):
            return group.ranks[max(group.places)]
    return None


def _named(paths: Sequence[Path]) -> list[int] | None:
    ranks = [int(found[-1]) for path in paths if (found := _RANK.findall(path.name))]
    return ranks if len(set(ranks)) == len(paths) else None


def _numbered(paths: Sequence[Path], world: int) -> list[int] | None:
    """The last number in the paths that tells them apart and could be a rank, unlike a pid."""
    texts = [path.name for path in paths] if len(paths) == 1 else map(str, paths)
    numbers = [re.findall(r"(?<!\d\.)(?<!\d)\d{1,9}(?!\.?\d)", text)[::-1] for text in texts]
    for column in zip(*numbers, strict=False):
        ranks = list(map(int, column))
        if len(set(ranks)) == len(ranks) and max(ranks) < world:
            return ranks
    return None
