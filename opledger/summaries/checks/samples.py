"""Spot checks: their outcomes, how much they cover, and whether they are the ones that were due."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from opledger.findings import Finding
from opledger.graph import Category
from opledger.storage.records import Head, Opening, digest
from opledger.storage.sampling import Pace, SpotCheck, draws
from opledger.storage.segment import Segment
from opledger.summaries.checks.halves import Ask, Context, Outcome
from opledger.summaries.log import Page
from opledger.summaries.measure import flops_of

FAULTY = 0.01
"""The share of its ops that the device gets wrong, for which a verdict's chance is stated."""


class Tally(NamedTuple):
    checkable: int
    checks: int
    counts: set[int]
    """How many checks each device has had, of those that ran something checkable."""
    wrong: dict[int, SpotCheck]
    """Each device's first failure, if it is new."""
    unsampled: dict[str, int]


class Inspector:
    def __init__(self, context: Context) -> None:
        self._rank = context.rank
        self._is_on = bool(context.opening.spot_check)
        self._seed = context.seed if context.seed and len(context.seed) == 32 else None
        self._pace = self._checkable = self._checks = 0
        self._due: set[int] = set()
        self._wrong: list[SpotCheck] = []
        self._reported = 0
        self._unsampled: Counter[str] = Counter()

    def feed(self, index: int, page: Page) -> None:
        if not self._is_on:
            return
        segment = page.segment
        rows = list(page.rows_with(Pace | SpotCheck))
        self._checkable += flops_of(segment, np.flatnonzero(segment.checkable)).total
        products = segment.in_category(Category.TENSOR_MATH) & (segment.flops > 0)
        self._unsampled.update(segment.op.counts(products & ~segment.checkable))
        self._choose(segment, {row: each.flops for row, each in rows if isinstance(each, Pace)})
        for _, check in rows:
            if isinstance(check, SpotCheck):
                self._due.discard(check.seq)
                self._checks += check.entries > 0
                self._unsampled[check.op] += not check.entries
                self._wrong += [check] * (check.excess > 0 and not self._wrong)

    def _choose(self, segment: Segment, paces: Mapping[int, int]) -> None:
        values = np.array([self._pace, *paces.values()], np.float64)
        self._pace = int(values[-1])
        if self._seed:
            rows = np.flatnonzero(segment.checkable)
            drawn = np.frombuffer(draws(self._seed, segment.first, len(segment)), "<u4")[rows]
            bars = drawn / 2**32 * values[np.searchsorted(list(paces), rows)]
            self._due.update((rows[segment.flops[rows] > bars] + segment.first).tolist())

    def tally(self) -> Tally:
        wrong = {self._rank: self._wrong[0]} if self._wrong[self._reported :] else {}
        unsampled, self._unsampled, self._reported = +self._unsampled, Counter(), len(self._wrong)
        counts = {self._checks} if self._checkable else set()
        return Tally(self._checkable, self._checks, counts, wrong, dict(unsampled))

    def missed(self, ranks: set[int]) -> int:
        return len(self._due) if self._rank in ranks else 0


class Judge:
    def __init__(self, opening: Opening) -> None:
        self._opening = opening

    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        outcome = Outcome()
        if self._opening.spot_check == 0 and closing:
            outcome.gaps["unsampled", "With a rate of 0, the run"] = 1
        if not self._opening.spot_check:
            return outcome
        tally: Tally = ask("tally")
        outcome.findings += [_wrong(rank, tally.wrong[rank]) for rank in sorted(tally.wrong)]
        outcome.gaps.update({("unsampled", op): count for op, count in tally.unsampled.items()})
        outcome.figures = {
            "checkable_flops": tally.checkable,
            "spot_checks": tally.checks,
            "fewest_spot_checks": min(tally.counts, default=0),
        }
        if closing:
            self._reveal(ask, heads, outcome)
        return outcome

    def _reveal(self, ask: Ask, heads: Sequence[Head], outcome: Outcome) -> None:
        seeds = {rank: head.exit.seed for rank, head in enumerate(heads) if head.exit}
        devices = self._opening.devices
        false = tuple(
            rank for rank, seed in seeds.items() if digest(seed) != devices[rank].commitment
        )
        if false:
            message = "A notary revealed another sampling seed than the one that it committed to."
            outcome.findings.append(Finding("false-seed", message, false))
        missed = ask("missed", seeds.keys() - set(false))
        outcome.gaps["unsampled", "An op that the seed chose"] = missed


def _wrong(rank: int, check: SpotCheck) -> Finding:
    how = (
        f"over {2 ** (min(check.excess, 64) - 1):,} times what" if check.excess > 1 else "more than"
    )
    message = (
        f"Rank {rank} computed a wrong result: its op {check.seq:,} ({check.op}) is off by {how} "
        "rounding explains. Take that device out of service, and test it."
    )
    return Finding("wrong-result", message, (rank,))


class Coverage(NamedTuple):
    """What a verdict's figures say about its spot checks."""

    checks: int
    share: float
    """Of the run's FLOPs, those that could be sampled."""
    chance: float
    """Of having caught the least checked device, had it got `FAULTY` of its checkable ops wrong."""

    @classmethod
    def of(cls, figures: Mapping[str, int], flops: int) -> "Coverage | None":
        if "spot_checks" not in figures or not flops:
            return None
        chance = 1 - (1 - FAULTY) ** figures["fewest_spot_checks"]
        return cls(figures["spot_checks"], figures["checkable_flops"] / flops, chance)

    def __str__(self) -> str:
        # Rounded down, so that neither reads as certain.
        share, chance = (int(x * 1000) / 1000 for x in (self.share, min(self.chance, 0.999)))
        return (
            f"{self.checks:,} ops were recomputed, and {share:.1%} of the FLOPs could be sampled. "
            f"A device that gets 1 in {1 / FAULTY:.0f} of those ops wrong would have been "
            f"caught with a chance of {chance:.1%}. That is about faults, and not about a "
            "dishonest host."
        )
