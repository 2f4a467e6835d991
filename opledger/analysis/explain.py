"""A checkpoint's figures, split into parts that add up to them, by op and module.

The audits of each run behind it are derived again, and the marks that they leave are read. So there
is one algorithm for lineage, and a part that is shown is a part that was checked.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from enum import StrEnum
from typing import Literal

from msgspec import Struct

from opledger.analysis.lineage import Lineage
from opledger.analysis.sealed import LedgerError
from opledger.audit import History, Pool
from opledger.audit.auditor import Auditor
from opledger.audit.replay import replay
from opledger.findings import Finding
from opledger.summaries import Checkpoint, Device, Devices, Flops
from opledger.summaries.line import length
from opledger.summaries.parts import Fate, Fates, Subject
from opledger.summaries.sources import declared_flops


class Part(StrEnum):
    THIS_RUN = "this_run"
    INHERITED = "inherited"
    DECLARED = "declared"
    UNCLAIMED = "unclaimed"
    OTHER_CHECKPOINTS = "other_checkpoints"
    OTHER_TRAINING = "other_training"
    EVALUATION = "evaluation"
    EARLIER_RUNS = "earlier_runs"
    DECLARED_LOADED = "declared_loaded"


LINEAGE = (Part.THIS_RUN, Part.INHERITED, Part.DECLARED)
"""These add up to `flops`, and all parts to `flops_ceiling`."""


class Work(Struct, frozen=True):
    """`op` and `module` are None for a declared figure, and for a run whose ops are not at hand."""

    part: Part
    run: str
    op: str | None
    module: str | None
    flops: int


class Explanation(Struct, frozen=True):
    checkpoint: Lineage
    parts: dict[Part, int]
    work: list[Work]

    def by(
        self, part: Part, column: Literal["op", "module", "run"], depth: int | None = None
    ) -> list[tuple[str | None, int]]:
        """A part's FLOPs, largest first. `depth` keeps only so many components of each name."""
        sums: Counter[str | None] = Counter()
        for work in self.work:
            if work.part == part:
                name = getattr(work, column)
                sums[name and ".".join(name.split(".")[:depth])] += work.flops
        return sums.most_common()


def explain(
    histories: Sequence[History],
    shown: Lineage,
    pool: Pool,
    on_audit: Callable[[], object] = lambda: None,
) -> Explanation:
    """The checkpoint is in the first ledger. The others may hold runs that it builds on."""
    saved = next(c for c in histories[0].checkpoints(shown.run) if c.name == shown.checkpoint)
    work = list(_declared(saved))
    for run in sorted(saved.executed):
        work += _of_run(histories, saved, run, pool, on_audit)
    work = [each for each in work if each.flops]
    order = list(Part)
    work.sort(key=lambda w: (order.index(w.part), -w.flops, w.run, w.op or "", w.module or ""))
    parts = dict.fromkeys(Part, 0)
    for each in work:
        parts[each.part] += each.flops
    derived = (sum(parts[part] for part in LINEAGE), parts[Part.UNCLAIMED], sum(parts.values()))
    if derived != (saved.flops, saved.unclaimed, saved.ceiling):
        message = f"The figures of {saved.name} are not those of the ops behind it."
        raise LedgerError(Finding("false-verdict", message, run=saved.run))
    return Explanation(shown, parts, work)


def _declared(saved: Checkpoint) -> Iterator[Work]:
    for name in sorted({source.declared for source in saved.sources.values()}):
        sources = [source for source in saved.sources.values() if source.declared == name]
        held = declared_flops(source for source in sources if source.in_lineage)
        run = name.partition("/")[0]
        yield Work(Part.DECLARED, run, None, None, held)
        yield Work(Part.DECLARED_LOADED, run, None, None, declared_flops(sources) - held)


def _of_run(
    histories: Sequence[History],
    saved: Checkpoint,
    run: str,
    pool: Pool,
    on_audit: Callable[[], object],
) -> list[Work]:
    def part(fate: Fate) -> Part:
        if run == saved.run:
            return Part.THIS_RUN if fate is Fate.LINEAGE else Part(fate.value)
        return Part.INHERITED if fate is Fate.LINEAGE else Part.EARLIER_RUNS

    for history in histories:
        if run in history.damage:
            raise LedgerError(history.damage[run])
        # Another run counts up to one of its saves, which is known by what it had executed.
        for last in [saved] if run == saved.run else history.checkpoints(run):
            if last.executed.get(run) == saved.executed[run]:
                sums: Counter[tuple[Part, str, str]] = Counter()
                for (fate, *name), flops in _fates(history, saved, last, pool, on_audit).items():
                    sums[part(fate), name[0], name[1]] += flops
                return [Work(each, run, op, module, n) for (each, op, module), n in sums.items()]
    spans = {line: each for line, each in saved.spans.items() if line.startswith(f"{run}/")}
    held = sum(length(spans, category) for category in Flops._fields)
    return [
        Work(Part.INHERITED, run, None, None, held),
        Work(Part.EARLIER_RUNS, run, None, None, saved.executed[run] - held),
    ]


def _fates(
    history: History,
    saved: Checkpoint,
    last: Checkpoint,
    pool: Pool,
    on_audit: Callable[[], object],
) -> Fates:
    """What a run did up to its save `last`, with respect to the lineage of `saved`."""
    run, found = history.runs[last.run], Fates()

    def ask(auditor: Auditor, devices: Devices) -> None:
        subject = Subject(last.number - 1, auditor.line.held_by(saved.spans), run.closed)
        found.update(devices.ask(Device.fates, subject))

    if damage := replay(history, run, pool.hosts(run), None, on_audit, ask).damage:
        raise LedgerError(*damage)
    return found
