"""Where a run's FLOPs went: the largest ops, dtypes and modules, each split by phase."""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping
from itertools import takewhile
from typing import NamedTuple

ROWS = 10

_INDEX = re.compile(r"(?<=\.)\d+(?=\.|$)")


class Bar(NamedTuple):
    name: str
    phases: Counter[str]

    @property
    def flops(self) -> int:
        return self.phases.total()


class Breakdown(NamedTuple):
    """`rest` sums the `others` that have no bar. The bars' names had `prefix` before them."""

    bars: list[Bar]
    rest: Bar
    others: int
    prefix: str


def breakdown(flops: Mapping[tuple[str, str, str], int], column: str) -> Breakdown:
    entries = [(word, phase, n) for (of, word, phase), n in flops.items() if of == column]
    # A model repeats its layers, and the kind of layer is what is worth seeing.
    folds = column == "module" and len({word for word, _, _ in entries}) > ROWS
    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for word, phase, n in entries:
        phases[_INDEX.sub("*", word) if folds else word][phase] += n
    bars = sorted(map(Bar._make, phases.items()), key=lambda bar: (-bar.flops, bar.name))
    shown, others = (bars, []) if len(bars) <= ROWS else (bars[: ROWS - 1], bars[ROWS - 1 :])

    owners = [bar.name.split(".")[:-1] for bar in shown if bar.name and column == "module"]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*owners, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared)
    shown = [Bar(bar.name.removeprefix(prefix), bar.phases) for bar in shown]
    rest = Bar("", sum((bar.phases for bar in others), Counter()))
    return Breakdown(shown, rest, len(others), prefix)


def by_phase(flops: Mapping[tuple[str, str, str], int]) -> Counter[str]:
    phases: Counter[str] = Counter()
    for (column, _, phase), n in flops.items():
        phases[phase] += n * (column == "op")
    return phases
