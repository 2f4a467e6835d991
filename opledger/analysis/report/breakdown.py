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
    """`rest` sums the `others` that have no bar. All names had `prefix` before them."""

    bars: list[Bar]
    rest: Bar
    others: int
    prefix: str


def breakdown(flops: Mapping[tuple[str, str, str], int], column: str) -> Breakdown:
    entries = [(word, phase, n) for (of, word, phase), n in flops.items() if of == column]
    words, prefix = {word for word, _, _ in entries}, ""
    names = {word: word for word in words}
    if column == "module":
        if len(words) > ROWS:
            # A model repeats its layers, and the kind of layer is what is worth seeing.
            names = {word: _INDEX.sub("*", word) for word in words}
        owners = [name.split(".")[:-1] for name in names.values() if name]
        shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*owners, strict=False))
        prefix = "".join(f"{parts[0]}." for parts in shared)
    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for word, phase, n in entries:
        phases[names[word].removeprefix(prefix)][phase] += n
    bars = sorted(map(Bar._make, phases.items()), key=lambda bar: (-bar.flops, bar.name))
    shown, rest = (bars, []) if len(bars) <= ROWS else (bars[: ROWS - 1], bars[ROWS - 1 :])
    return Breakdown(shown, Bar("", sum((b.phases for b in rest), Counter())), len(rest), prefix)


def by_phase(flops: Mapping[tuple[str, str, str], int]) -> Counter[str]:
    phases: Counter[str] = Counter()
    for (column, _, phase), n in flops.items():
        phases[phase] += n * (column == "op")
    return phases
