"""Where a run's FLOPs went: the largest ops, dtypes and modules, each split by phase."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Set
from itertools import takewhile
from typing import NamedTuple

ROWS = 10
_DEPTH = 32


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
    words = {word for word, _, _ in entries}
    folded = _folded(words) if column == "module" and len(words) > ROWS else {}
    phases: dict[str, Counter[str]] = defaultdict(Counter)
    for word, phase, n in entries:
        phases[folded.get(word, word)][phase] += n
    bars = sorted(map(Bar._make, phases.items()), key=lambda bar: (-bar.flops, bar.name))
    shown, others = (bars, []) if len(bars) <= ROWS else (bars[: ROWS - 1], bars[ROWS - 1 :])

    owners = [bar.name.split(".")[:-1] for bar in shown if bar.name and column == "module"]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*owners, strict=False))
    prefix = "".join(f"{parts[0]}." for parts in shared)
    shown = [Bar(bar.name.removeprefix(prefix), bar.phases) for bar in shown]
    rest = Bar("", sum((bar.phases for bar in others), Counter()))
    return Breakdown(shown, rest, len(others), prefix)


def _folded(modules: Set[str]) -> dict[str, str]:
    """A model repeats its blocks, and the kind of layer in them is what is worth seeing.

    A block is a numbered module with others in it. The embedding and head of a Sequential are none.
    """
    paths = [module.split(".", _DEPTH) for module in modules]
    blocks: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for path in paths:
        for at, name in enumerate(path[:-1]):
            if name.isdecimal():
                blocks[tuple(path[:at])].add(name)

    def fold(path: list[str], at: int) -> str:
        siblings = blocks.get(tuple(path[:at]), ())
        return "*" if len(siblings) > 1 and path[at] in siblings else path[at]

    return {".".join(path): ".".join(fold(path, at) for at in range(len(path))) for path in paths}


def by_phase(flops: Mapping[tuple[str, str, str], int]) -> Counter[str]:
    phases: Counter[str] = Counter()
    for (column, _, phase), n in flops.items():
        phases[phase] += n * (column == "op")
    return phases
