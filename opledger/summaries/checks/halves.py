"""What the two halves of a check are given, and what they give."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias

from opledger.findings import Finding
from opledger.storage.records import Head, Opening
from opledger.summaries.calls import CallIndex
from opledger.summaries.log import Page

Ask: TypeAlias = Callable[..., Any]
"""`ask("method", *args)` calls that on this check's inspectors, and merges what they give."""


class Context(NamedTuple):
    rank: int
    opening: Opening
    calls: CallIndex
    seed: bytes | None
    """The device's sampling seed. A stored log has it only if it was closed."""


@dataclass
class Outcome:
    """Findings and gaps are those that are new in this audit. Figures cover the run so far."""

    findings: list[Finding] = field(default_factory=list)
    gaps: Counter[tuple[str, str]] = field(default_factory=Counter)
    figures: dict[str, int] = field(default_factory=dict)


class Inspector(Protocol):
    def feed(self, index: int, page: Page) -> None:
        """Take in the log's next segment, whose calls are indexed already."""


class Judge(Protocol):
    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        """Once in each audit, after the cut."""
