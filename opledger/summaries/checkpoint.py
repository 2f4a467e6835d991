"""One checkpoint, and how it takes on the figures of its parents."""

from collections.abc import Callable, Iterable, Mapping

from msgspec import Struct
from msgspec.structs import replace

from opledger.findings import UNCOUNTED
from opledger.storage.rows import File
from opledger.summaries.line import Spans, length, union
from opledger.summaries.measure import Flops
from opledger.summaries.sources import Source, Sources, declared_flops, merged

FAILED = "failed-parent"


class Checkpoint(Struct, frozen=True):
    """One save, and the compute behind it."""

    run: str
    number: int
    path: str | None
    time: int
    devices: tuple[int, ...]
    files: tuple[File, ...]
    spans: Spans
    executed: dict[str, int]
    """What this run had executed by the save, and each run behind its loads by theirs."""
    unclaimed: int = 0
    parents: tuple[str, ...] = ()
    """The loaded checkpoints in its lineage."""
    alike: tuple[str, ...] = ()
    """Other checkpoints that hold the bytes of a loaded file."""
    sources: Sources = {}
    gaps: tuple[str, ...] = ()
    """The codes of the gaps that it passes on."""
    at_most: bool = False
    """Whether its lineage may hold ops that it does not depend on."""
    signer: str | None = None
    """For a parent from another ledger or from a certificate, the key that vouched for it."""

    @property
    def name(self) -> str:
        return f"{self.run}/{self.number}"

    @property
    def title(self) -> str:
        return f"checkpoint {self.number} ({self.path or 'a buffer'})"

    @property
    def lineage(self) -> Flops:
        """What was recorded."""
        return Flops(*(length(self.spans, category) for category in Flops._fields))

    @property
    def declared(self) -> int:
        return declared_flops(source for source in self.sources.values() if source.in_lineage)

    @property
    def flops(self) -> int:
        return self.lineage.total + self.declared

    @property
    def ceiling(self) -> int:
        return sum(self.executed.values()) + declared_flops(self.sources.values())

    @property
    def at_least(self) -> bool:
        return any(source.in_lineage and not source.declared for source in self.sources.values())

    @property
    def has_unknown_source(self) -> bool:
        return not all(source.declared for source in self.sources.values())

    @property
    def ceiling_at_least(self) -> bool:
        return self.has_unknown_source or not UNCOUNTED.isdisjoint(self.gaps)

    @property
    def is_declaration(self) -> bool:
        return any(source.declared == self.name for source in self.sources.values())

    def sources_of(self, digest: str) -> Sources:
        """Those behind one of its files."""
        if self.is_declaration:
            return {digest: Source(True, self.declared, self.name)}
        return self.sources

    def amend(self, declarations: Callable[[str], Iterable["Checkpoint"]]) -> "Checkpoint":
        """Take in the figures that have been declared for its sources, given for each digest."""
        if self.is_declaration or not self.sources:
            return self
        figures = (
            {digest: Source(False, found.declared, found.name)}
            for digest in self.sources
            for found in declarations(digest)
        )
        return replace(self, sources=merged([self.sources, *figures]))

    def inherit(self, loaded: Mapping[str, list["Checkpoint"]]) -> "Checkpoint":
        """Add the files in its lineage, each with the checkpoints that hold it, best first."""
        chosen: dict[str, Checkpoint] = {}
        sources = [self.sources]
        # A frozen shard is the same in many checkpoints. Those that changed say which was loaded.
        for digest, found in sorted(loaded.items(), key=lambda item: (len(item[1]), item[0])):
            if not found:
                sources.append({digest: Source(True)})
                continue
            parent = next((each for each in found if each.name in chosen), found[0])
            if parent.is_declaration or parent.name not in chosen:
                sources.append(parent.sources_of(digest))
            chosen[parent.name] = parent
        others = {each.name for found in loaded.values() for each in found}
        return replace(
            self.joined(chosen.values()),
            parents=tuple(sorted(chosen)),
            alike=tuple(sorted(others - chosen.keys())),
            sources=merged(sources),
        )

    def joined(self, others: Iterable["Checkpoint"]) -> "Checkpoint":
        """With the compute behind other checkpoints too, of which what they share counts once."""
        together = [self, *others]
        return replace(
            self,
            spans=union([each.spans for each in together]),
            executed=most_executed(each.executed for each in together),
            parents=tuple(sorted({parent for each in together for parent in each.parents})),
            sources=merged(each.sources for each in together),
            gaps=tuple(sorted({code for each in together for code in each.gaps})),
            at_most=any(each.at_most for each in together),
        )


def by_digest(checkpoints: Iterable[Checkpoint]) -> dict[str, list[Checkpoint]]:
    """The checkpoints that hold each file."""
    holders: dict[str, list[Checkpoint]] = {}
    for checkpoint in checkpoints:
        for digest in {file.digest for file in checkpoint.files}:
            holders.setdefault(digest, []).append(checkpoint)
    return holders


def best_first(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    """Of checkpoints with the same bytes, the one with the largest ceiling is the parent."""
    distinct = {checkpoint.name: checkpoint for checkpoint in checkpoints}.values()
    return sorted(distinct, key=lambda c: (-c.ceiling, c.run, c.number))


def most_executed(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """What a run had executed only grows, so the larger figure holds the smaller."""
    executed: dict[str, int] = {}
    for part in parts:
        executed |= {run: max(flops, executed.get(run, 0)) for run, flops in part.items()}
    return executed
