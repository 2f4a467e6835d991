"""Checkpoints and the compute behind them, as the verdicts state it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime, timedelta

from msgspec import Struct
from msgspec.structs import replace

from opledger.analysis.robustness import Certified, results
from opledger.audit import History
from opledger.errors import UsageError
from opledger.storage.hashing import hash_tree
from opledger.storage.records import Purpose
from opledger.summaries import Checkpoint


class Lineage(Struct, frozen=True):
    """A checkpoint as users see it."""

    checkpoint: str
    run: str
    number: int
    path: str | None
    time: datetime
    devices: tuple[int, ...]
    digests: tuple[str, ...]
    size: int
    flops: int
    flops_by_category: dict[str, int]
    flops_declared: int
    flops_unclaimed: int
    flops_ceiling: int
    at_least: bool
    ceiling_at_least: bool
    at_most: bool
    parents: tuple[str, ...]
    alike: tuple[str, ...]
    signer: str | None
    imported: bool = False
    robustness: tuple[Certified, ...] = ()


def utc(microseconds: int) -> datetime:
    return datetime.fromtimestamp(0, UTC) + timedelta(microseconds=microseconds)


def lineage_of(saved: Checkpoint) -> Lineage:
    return Lineage(
        checkpoint=saved.name,
        run=saved.run,
        number=saved.number,
        path=saved.path,
        time=utc(saved.time),
        devices=saved.devices,
        digests=tuple(file.digest for file in saved.files),
        size=sum(file.size for file in saved.files),
        flops=saved.flops,
        flops_by_category=saved.lineage._asdict()
        | ({"declared": saved.declared} if saved.declared else {}),
        flops_declared=saved.declared,
        flops_unclaimed=saved.unclaimed,
        flops_ceiling=saved.ceiling,
        at_least=saved.at_least,
        ceiling_at_least=saved.ceiling_at_least,
        at_most=saved.at_most,
        parents=saved.parents,
        alike=saved.alike,
        signer=saved.signer,
    )


def is_imported(history: History, run: str) -> bool:
    return run in history.runs and history.runs[run].opening.purpose is Purpose.IMPORTED


def lineages(history: History, runs: Iterable[str]) -> list[Lineage]:
    """The checkpoints of some runs, oldest first."""
    certified: dict[str, tuple[Certified, ...]] = {}
    for result in results(history):
        certified |= {name: (*certified.get(name, ()), result) for name in result.checkpoints}
    found = [
        replace(
            lineage_of(saved),
            imported=is_imported(history, run),
            robustness=certified.get(saved.name, ()),
        )
        for run in runs
        for saved in history.checkpoints(run)
    ]
    return sorted(found, key=lambda lineage: lineage.time)


def everyone(history: History, outside: Iterable[Checkpoint] = ()) -> dict[str, Lineage]:
    """Every checkpoint that the ledger or its other sources describe, by name."""
    inherited = (parent for run in history.runs.values() for parent in run.inherited())
    known = [*map(lineage_of, (*inherited, *outside)), *lineages(history, history.runs)]
    return {lineage.checkpoint: lineage for lineage in known}


def family(first: Sequence[Lineage], known: Mapping[str, Lineage]) -> list[Lineage]:
    """Some checkpoints and then their ancestors, nearest first."""
    members, seen = list(first), {each.checkpoint for each in first}
    for member in members:
        parents = [parent for parent in member.parents if parent not in seen and parent in known]
        seen.update(parents)
        members += [known[parent] for parent in parents]
    return members


def _holding(candidates: Iterable[Lineage], path: str) -> list[Lineage]:
    """The checkpoint that holds a file, or those whose files are in a folder, largest first."""
    left, is_folder = {file.digest for file in hash_tree(path)}, os.path.isdir(path)
    inside = [c for c in candidates if not is_folder or left.issuperset(c.digests)]
    inside.sort(key=lambda c: (c.size * is_folder, c.flops_ceiling, c.flops, c.time))
    chosen = []
    for each in reversed(inside):
        if left.intersection(each.digests):
            chosen.append(each)
            left.difference_update(each.digests)
    return chosen


def named(candidates: Sequence[Lineage], name: str) -> list[Lineage]:
    """A checkpoint, given as a file, a recorded path or `RUN/NUMBER`, or all in a folder."""
    if os.path.exists(name):
        # What is there is known by its content alone: its name may have been reused.
        if same := _holding(candidates, name):
            return same
        raise UsageError(
            f"No checkpoint in the ledger has the contents of {name}. It has changed since it was "
            "saved, or no recorded run saved it. To see what was saved there, give its RUN/NUMBER."
        )
    if name.isdecimal() and len(runs := {c.run for c in candidates}) == 1:
        name = f"{min(runs)}/{name}"
    wanted = os.path.normpath(name)
    for found in (
        [c for c in candidates if wanted in (c.checkpoint, c.path)],
        [c for c in candidates if c.path and os.path.abspath(c.path) == os.path.abspath(wanted)],
        [c for c in candidates if c.path and c.path.endswith(f"/{wanted}")],
    ):
        if len(paths := {str(lineage.path) for lineage in found}) > 1:
            raise UsageError(
                f"{name} could be any of {', '.join(sorted(paths))}. Give one in full."
            )
        if found:
            return found[-1:]
    raise UsageError(f"The ledger has no checkpoint {name}. `opledger lineage` lists them all.")
