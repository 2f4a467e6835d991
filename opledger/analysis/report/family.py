"""The family tree of checkpoints, laid out as rows with lanes beside them, oldest first."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from opledger.summaries import Checkpoint
from opledger.summaries.line import union

ROWS, LANES = 200, 12
_LOOK_BACK = 8
"""Earlier saves of a run in which to look for the one that a save goes on from."""
_FEW, _STRETCH = 12, 3
"""So few checkpoints in all, or fewer saves in a line, are not worth folding."""


class Row(NamedTuple):
    """A checkpoint, with `skipped` others between it and its one parent.

    It sits in `lane`. Lines come into the row in the lanes `above`, and leave it in those `below`.
    `joins` are the lanes of its parents.
    """

    saved: Checkpoint
    skipped: int
    loaded: tuple[str, ...]
    lane: int
    above: list[int]
    below: list[int]
    joins: list[int]


class Family(NamedTuple):
    rows: list[Row]
    lanes: int
    left_out: int
    """Older checkpoints that did not fit."""


def family_tree(checkpoints: Sequence[Checkpoint], keep: Collection[str] = ()) -> Family:
    """A long line of saves is folded, but for those to `keep`."""
    by_name = {saved.name: saved for saved in checkpoints}
    parents, loaded = _edges(by_name)
    order = _parents_first(sorted(by_name, key=lambda name: (by_name[name].time, name)), parents)
    keep = {*keep, *(name for name in order if loaded[name] or len(order) <= _FEW)}
    skipped = _fold(order, parents, keep)
    order = [name for name in order if name in parents]
    left_out = sum(1 + skipped[name] for name in order[:-ROWS])
    order = order[-ROWS:]

    last_child = {parent: name for name in order for parent in parents[name]}
    lanes: dict[str, int] = {}
    rows = []
    for name in order:
        above = sorted(lanes.values())
        joins = [lanes[parent] for parent in parents[name] if parent in lanes]
        ending = [lanes.pop(p) for p in parents[name] if p in lanes and last_child[p] == name]
        lane = min(ending, default=next(n for n in itertools.count() if n not in above))
        # With no lane to spare, a parent is still named in its children's rows.
        if name in last_child and len(lanes) < LANES - 1:
            lanes[name] = lane
        below = sorted(lanes.values())
        rows.append(Row(by_name[name], skipped[name], loaded[name], lane, above, below, joins))
    return Family(rows, 1 + max((row.lane for row in rows), default=0), left_out)


def _edges(
    by_name: Mapping[str, Checkpoint],
) -> tuple[dict[str, list[str]], dict[str, tuple[str, ...]]]:
    """Each one's nearest ancestors, and the loaded ones among them, which may not be known."""
    parents, loaded = {}, {}
    for name, saved in by_name.items():
        numbers = range(saved.number - 1, max(saved.number - 1 - _LOOK_BACK, 0), -1)
        earlier = (by_name.get(f"{saved.run}/{number}") for number in numbers)
        before = next((each for each in earlier if each and _holds(saved, each)), None)
        loaded[name] = tuple(p for p in saved.parents if not before or p not in before.parents)
        nearest = dict.fromkeys(([before.name] if before else []) + list(loaded[name]))
        parents[name] = [parent for parent in nearest if parent in by_name and parent != name]
    return parents, loaded


def _holds(saved: Checkpoint, earlier: Checkpoint) -> bool:
    """Whether its lineage has all of an earlier one's FLOPs."""
    return bool(earlier.spans) and union([saved.spans, earlier.spans]) == union([saved.spans])


def _parents_first(names: Sequence[str], parents: Mapping[str, list[str]]) -> list[str]:
    """Time alone is not enough: clocks differ, and a figure may be declared after its use."""
    order: list[str] = []
    seen: set[str] = set()
    todo = [(name, False) for name in reversed(names)]
    while todo:
        name, is_ready = todo.pop()
        if is_ready:
            order.append(name)
        elif name not in seen:
            seen.add(name)
            todo += [(name, True), *((parent, False) for parent in parents[name])]
    return order


def _fold(order: Sequence[str], parents: dict[str, list[str]], keep: set[str]) -> Counter[str]:
    """Take the insides of long lines out of `parents`, and count them at each line's end."""
    children = Counter(parent for name in order for parent in parents[name])
    plain = {n for n in order if len(parents[n]) == children[n] == 1 and n not in keep}
    skipped: Counter[str] = Counter()
    for name in order:
        if name in plain or len(parents[name]) != 1:
            continue
        line, parent = [], parents[name][0]
        while parent in plain:
            line.append(parent)
            parent = parents[parent][0]
        if len(line) >= _STRETCH:
            parents[name], skipped[name] = [parent], len(line)
            for inside in line:
                del parents[inside]
    return skipped
