"""A run's checkpoints: their lineage, their ceiling, their parents and their names."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from pyroaring import BitMap

from opledger.findings import PARENT, UNCOUNTED
from opledger.storage.rows import Load, Rename, Save, Written
from opledger.storage.streams import member_runs, name_ranks
from opledger.summaries.checkpoint import Checkpoint, best_first, most_executed
from opledger.summaries.device import Device, Event
from opledger.summaries.measure import ByRank, ByStream
from opledger.summaries.sources import MAX_SOURCES, NAMELESS, Source, Sources, merged, only_loaded
from opledger.summaries.tracing import Tracer
from opledger.summaries.tree import Devices

Find: TypeAlias = Callable[[str], Sequence[Checkpoint]]
"""Gives the checkpoints of other runs that hold a file with this digest."""

_NAMED_FILES = 32
"""Unknown files that get a gap of their own. A dataset may have a file for each sample."""


class Progress(NamedTuple):
    """What one audit adds."""

    checkpoints: list[Checkpoint]
    paths: dict[int, str]
    """New names, by checkpoint number."""
    loads: list[tuple[Load, list[Checkpoint]]]
    """Each file loaded for the first time, with the checkpoints that hold it."""
    inherited: dict[str, Checkpoint]
    """The checkpoints of other runs that loads were matched with."""
    gaps: Counter[tuple[str, str]]


class Checkpoints:
    def __init__(self, run: str, devices: Devices) -> None:
        self._run = run
        self._devices = devices
        self._tracer = Tracer(run, devices)
        self.line = self._tracer.line
        self._pending: list[Event] = []
        self._parts: dict[str, list[Event]] = {}
        self._count = 0
        self._by_digest: dict[str, list[Checkpoint]] = {}
        self._at_path: dict[str, int] = {}
        self._loaded: dict[str, list[Checkpoint]] = {}  # the matches of each load, best first
        self._executed: dict[str, int] = {}
        self._sources: Sources = {}
        self._unknown = 0
        self._gaps: set[str] = set()
        self._lost = BitMap()
        self.unclaimed: dict[int, int] = {}
        """The checkpoints that have unclaimed FLOPs, by number."""

    def advance(
        self,
        events: Iterable[Event],
        until: int | None,
        watermarks: Mapping[str, int],
        find: Find,
        gaps: Iterable[str],
        lost: BitMap,
    ) -> Progress:
        """Take in the events up to a time, or all of them, in the order in which they happened.

        The devices must have cut their logs after that time. Then all that an event depends on is
        inside the cut, although the cuts are not simultaneous. `gaps` are the codes of the cut's.
        The logs of the `lost` devices may stop short of that time.
        """
        self._lost = lost
        self._gaps |= UNCOUNTED.intersection(gaps)
        events = sorted([*self._pending, *events], key=lambda event: event[:3])
        self._pending = [event for event in events if until is not None and event.time > until]
        progress = Progress([], {}, [], {}, Counter())
        for event in events[: len(events) - len(self._pending)]:
            match event.detail:
                case Save(key=None):
                    self._save([event], watermarks, progress)
                case Save(key=str(key), parts=parts):
                    self._parts.setdefault(key, []).append(event)
                    if len(self._parts[key]) >= parts:
                        self._save(self._parts.pop(key), watermarks, progress)
                case Load() as load:
                    self._load(load, find, progress)
                case Rename(old, new):
                    self._rename(old, new, progress)
                case Written(digest, path):
                    for checkpoint in self._by_digest.get(digest, [])[-1:]:
                        self._name(checkpoint.number, path, progress)
        while until is None and self._parts:  # Some device died before its part.
            progress.gaps["unrecorded", "A part of a sharded checkpoint"] += 1
            self._save(self._parts.pop(next(iter(self._parts))), watermarks, progress)
        return progress

    def recount(self) -> dict[int, int]:
        """Excuse what a later checkpoint claimed. Returns the figures that changed."""
        traces = [number - 1 for number in self.unclaimed]
        now = self._devices.ask(Device.recount, traces) if traces else {}
        changed = {t + 1: flops for t, flops in now.items() if flops != self.unclaimed[t + 1]}
        self.unclaimed = {trace + 1: flops for trace, flops in now.items() if flops}
        return changed

    def _save(self, parts: list[Event], watermarks: Mapping[str, int], progress: Progress) -> None:
        saves = [event.detail for event in parts if isinstance(event.detail, Save)]
        time = max(save.as_of or event.time for save, event in zip(saves, parts, strict=True))
        path = next((save.path for save in saves if save.path is not None), None)
        files = tuple(dict.fromkeys(file for save in saves for file in save.files))
        calls = ByStream[int]()
        for event in parts:
            calls.update({s: max(count, calls.get(s, 0)) for s, count in event.calls.items()})

        savers = ByRank({event.device: event.seq for event in parts})
        traced = self._tracer.trace(ByRank({device: [seq] for device, seq in savers.items()}))
        share = self._devices.ask(Device.finish, time, savers, calls)
        sources = self._sources
        for stream, numbers in traced.needed.items():
            if max(numbers) >= watermarks[stream]:
                progress.gaps["unanswered-call", stream] += 1
                if any(self._lost.intersect(BitMap(run)) for run in member_runs(stream)):
                    sources = merged([sources, {NAMELESS: Source(True)}])  # So it is "at least".
        if self._lost and (short := self._lost & self._devices.ask(Device.silent_since, time)):
            self._gaps.add("unrecorded")
            progress.gaps[
                "unrecorded", f"What may have run on {name_ranks(short)} before a save"
            ] += 1
        if traced.at_most:
            progress.gaps["upper-bound", ""] += 1

        self._count += 1
        if (declared := saves[0].declared) is not None:
            figure = Source(True, declared, f"{self._run}/{self._count}")
            sources = {file.digest: figure for file in files}
        checkpoint = Checkpoint(
            run=self._run,
            number=self._count,
            path=path,
            time=time,
            devices=tuple(sorted(savers)),
            files=files,
            spans=traced.spans,
            executed=self._executed | {self._run: share.executed},
            unclaimed=share.unclaimed,
            sources=sources,
            gaps=tuple(self._gaps),
            at_most=traced.at_most,
        ).inherit({digest: self._loaded.get(digest, []) for digest in traced.loads})
        progress.checkpoints.append(checkpoint)
        for digest in {file.digest for file in files}:
            self._by_digest.setdefault(digest, []).append(checkpoint)
        if path is not None:
            self._at_path[path] = checkpoint.number
        if share.unclaimed:
            self.unclaimed[checkpoint.number] = share.unclaimed

    def _load(self, load: Load, find: Find, progress: Progress) -> None:
        digest = load.digest
        if digest in self._loaded:
            return

        def others(file: str, declarations: bool = False) -> list[Checkpoint]:
            found = [each for each in find(file) if each.is_declaration or not declarations]
            progress.inherited.update({each.name: each for each in found})
            return found

        # A figure may have been declared for a parent's own sources since it was saved.
        found = self._loaded[digest] = best_first(
            each.amend(partial(others, declarations=True))
            for each in (*self._by_digest.get(digest, []), *others(digest))
        )
        progress.loads.append((load, found))
        path = load.origin
        if not found:
            self._unknown += 1
            if self._unknown <= MAX_SOURCES + 1:  # More would change nothing.
                self._sources = merged([self._sources, {digest: Source(False)}])
            named = self._unknown <= _NAMED_FILES
            progress.gaps["unknown-ancestry", path if named else "further files"] += 1
            return
        parent = found[0]
        self._executed = most_executed([self._executed, parent.executed])
        self._sources = merged([self._sources, only_loaded(parent.sources_of(digest))])
        if parent.run != self._run:
            self._gaps.update(parent.gaps)
            for code in (*parent.gaps, *["unknown-ancestry"] * parent.has_unknown_source):
                progress.gaps[code, PARENT + parent.name] = 1
        if parent.signer:
            progress.gaps["outside-parent", f"{parent.name}, signed by {parent.signer},"] = 1
        if parent.declared:
            progress.gaps["declared-flops", path] = 1

    def _rename(self, old: str, new: str, progress: Progress) -> None:
        inside = [old] if old in self._at_path else self._at_path
        for path in [path for path in inside if f"{path}/".startswith(f"{old}/")]:
            self._name(self._at_path.pop(path), new + path[len(old) :], progress)

    def _name(self, number: int, path: str, progress: Progress) -> None:
        self._at_path[path] = number
        progress.paths[number] = path
