"""Snapshots of memory: changes that no op made, files that differ from memory, and replicas."""

from collections import Counter, deque
from collections.abc import Sequence
from typing import NamedTuple
from zlib import crc32

import numpy as np

from opledger.findings import Finding
from opledger.storage.digests import Changed, Readback, Replica, Snapshot
from opledger.storage.records import Head, Opening
from opledger.storage.streams import name_ranks
from opledger.summaries.checks.agreement import Comparer, Difference, Entry, Holder, members_of
from opledger.summaries.checks.halves import Ask, Context, Outcome
from opledger.summaries.log import Page
from opledger.summaries.waiting import minority

_RECENT_SAVES = 256


class News(NamedTuple):
    """Each device reports the first of each kind of fault. `figures` cover the run so far."""

    figures: dict[str, int]
    changed: dict[int, Changed]
    wrong: dict[tuple[int, str], Readback]


class Inspector(Holder):
    def __init__(self, context: Context) -> None:
        super().__init__(context.rank)
        self._figures: Counter[str] = Counter()
        self._news = News({}, {}, {})
        self._has_changed = False
        self._paths: deque[str | None] = deque(maxlen=_RECENT_SAVES)

    def feed(self, index: int, page: Page) -> None:
        segment, figures = page.segment, self._figures
        counts = np.bincount(segment.detail, minlength=len(segment.details)).tolist()
        for detail, count in zip(segment.details, counts, strict=True):
            match detail if count else None:
                case Snapshot(compared=compared, skipped=skipped):
                    figures["snapshots"] += count
                    figures["buffers_compared"] += count * compared
                    figures["buffers_skipped"] += count * skipped
                case Changed() as changed if not self._has_changed:
                    self._has_changed, self._news.changed[self._rank] = True, changed
                case Readback(kind, path, right, wrong, unchecked) as readback:
                    figures["tensors_read_back"] += count * (right + wrong)
                    figures["tensors_not_read_back"] += count * unchecked
                    self._paths.extend([path] * (kind == "save"))
                    if wrong:
                        self._news.wrong.setdefault((self._rank, kind), readback)
                case Replica(series, number, steps, device, digest, loose):
                    entry = Entry(crc32(device.encode()), digest, (0, 0, 0), (steps, loose))
                    self.add(series, number, entry)

    def news(self) -> News:
        news, self._news = self._news, News({}, {}, {})
        return news._replace(figures=dict(self._figures))

    def savers(self, paths: set[str]) -> dict[str, int]:
        return dict.fromkeys(paths.intersection(self._paths), 1)


class Judge:
    def __init__(self, opening: Opening) -> None:
        self._is_alone = len(opening.devices) == 1
        self._replicas = Comparer()
        self._doubted: list[tuple[int, Readback]] = []

    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        news: News = ask("news")
        outcome = Outcome([_changed(rank, news.changed[rank]) for rank in sorted(news.changed)])
        wrong = [(key[0], news.wrong[key]) for key in sorted(news.wrong)]
        self._files(ask, wrong, closing, outcome)
        for difference in self._replicas.compare(ask):
            _drifted(difference, outcome)
        figures = news.figures | {"replica_comparisons": self._replicas.compared}
        outcome.figures = dict(sorted(figures.items())) if news.figures else {}
        return outcome

    def _files(
        self, ask: Ask, wrong: list[tuple[int, Readback]], closing: bool, outcome: Outcome
    ) -> None:
        """Ranks that save to one path overwrite each other. The next cut holds the other's save."""
        is_final = closing or self._is_alone
        due, self._doubted = self._doubted, []
        for rank, each in wrong:
            may_be_shared = each.kind == "save" and each.path and not is_final
            (self._doubted if may_be_shared else due).append((rank, each))
        paths = {each.path for _, each in due if each.kind == "save" and each.path}
        savers = ask("savers", paths) if paths else {}
        for rank, each in due:
            if each.kind == "save" and savers.get(each.path, 0) > 1:
                outcome.gaps["unchecked", f"{each.path}, which several ranks wrote at once,"] += 1
            else:
                outcome.findings.append(_differs(rank, each))


def _changed(rank: int, changed: Changed) -> Finding:
    more = changed.buffers - len(changed.names)
    names = ", ".join(changed.names) + (f" and {more:,} more" if more > 0 else "")
    message = (
        f"On rank {rank}, {names} changed although no op wrote it. If the script writes it through "
        "NumPy or an extension, say so with opledger.declare. If not, test that device's memory."
    )
    return Finding("changed-without-op", message, (rank,))


def _differs(rank: int, readback: Readback) -> Finding:
    verb = "saved to" if readback.kind == "save" else "loaded from"
    message = (
        f"{readback.wrong:,} of the tensors that rank {rank} {verb} {readback.path or 'a buffer'} "
        "differ from the bytes there. Test that host's memory and storage."
    )
    return Finding(f"corrupt-{readback.kind}", message, (rank,))


def _drifted(difference: Difference, outcome: Outcome) -> None:
    members, sides = members_of(difference.stream), difference.sides
    drifted = minority(sides.by_digest.values())
    if drifted is None and any(loose for _, loose in sides.by_about):
        subject = f"The replicas on {name_ranks(members)}, whose gradients may not be averaged,"
        outcome.gaps["unchecked", subject] += 1
        return
    steps = max(steps for steps, _ in sides.by_about)
    who = f"{name_ranks(drifted)} drifted from the rest" if drifted else "no majority agrees"
    message = (
        f"Parameters that {name_ranks(members)} should hold alike differ after {steps:,} optimizer "
        f"steps: {who}. Look for an update that not every rank makes, or a faulty device or link."
    )
    outcome.findings.append(Finding("replica-drift", message, tuple(drifted or members)))
