"""Compiled kernels: which were loaded, and whether one hides matrix math."""

from collections.abc import Sequence

from pyroaring import BitMap

from opledger.findings import Finding
from opledger.storage.kernels import HiddenMath, Kernel
from opledger.storage.records import Head, Opening, Purpose
from opledger.storage.streams import name_ranks
from opledger.summaries.checks.halves import Ask, Context, Outcome
from opledger.summaries.log import Page


class Inspector:
    def __init__(self, context: Context) -> None:
        self._rank = context.rank
        self._rows: list[Kernel | HiddenMath] = []
        self._told = 0
        if context.opening.purpose is Purpose.IMPORTED:
            self._rows.append(Kernel("", "", "the imported job", False))

    def feed(self, index: int, page: Page) -> None:
        self._rows += [detail for _, detail in page.rows_with(Kernel | HiddenMath)]

    def news(self) -> dict[Kernel | HiddenMath, BitMap]:
        new, self._told = self._rows[self._told :], len(self._rows)
        return {row: BitMap([self._rank]) for row in new}

    def outside(self, allowed: frozenset[str]) -> dict[Kernel, BitMap]:
        kernels = (row for row in self._rows if isinstance(row, Kernel))
        return {each: BitMap([self._rank]) for each in kernels if each.digest not in allowed}


class Judge:
    def __init__(self, opening: Opening) -> None:
        self._digests: set[str] = set()

    def conclude(self, ask: Ask, heads: Sequence[Head], closing: bool) -> Outcome:
        outcome = Outcome()
        for row, ranks in sorted(ask("news").items(), key=repr):
            if isinstance(row, HiddenMath):
                outcome.findings.append(Finding("hidden-math", _hidden(row, ranks), tuple(ranks)))
            elif row.digest and row.digest not in self._digests:
                self._digests.add(row.digest)
                outcome.gaps["unscanned-kernel", row.name] += row.matrix is None
        outcome.figures = {"kernels": len(self._digests)} if self._digests else {}
        return outcome


def _hidden(row: HiddenMath, ranks: BitMap) -> str:
    cause = (
        f"its op {row.op} counts no tensor_math. Give the op a formula with register_formula()."
        if row.op
        else "the script declared no tensor_math after loading it. Log its work with declare()."
    )
    return f"The kernel {row.name} on {name_ranks(ranks)} has matrix instructions, and {cause}"
