"""Taking a question down a tree of devices, and merging the answers on the way up.

No node has more than `FANOUT` children, and each is sent only the part that concerns it.
"""

from bisect import bisect_right
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Concatenate, NamedTuple, ParamSpec, TypeVar

from opledger.storage.streams import member_runs
from opledger.summaries.device import Device
from opledger.summaries.measure import ByRank, ByStream, merge

A = TypeVar("A")
P = ParamSpec("P")

FANOUT = 32


class Errand(NamedTuple):
    """A method to call on every member. The results merge or, if `listed`, are listed by rank."""

    method: str
    args: tuple[Any, ...] = ()
    listed: bool = False

    def __call__(self, member: Any) -> Any:
        result = getattr(member, self.method)(*self.args)
        return [result] if self.listed else result

    def split(self, parts: Sequence[range]) -> list["Errand"]:
        """The errand for each of some adjacent ranges of ranks."""
        if not any(isinstance(arg, ByRank | ByStream) and arg for arg in self.args):
            return [self] * len(parts)
        columns = zip(*(_split(arg, parts) for arg in self.args), strict=True)
        return [Errand(self.method, args, self.listed) for args in columns]


def _split(value: Any, parts: Sequence[range]) -> list[Any]:
    if not isinstance(value, ByRank | ByStream):
        return [value] * len(parts)
    starts = [part.start for part in parts]
    pieces: list[Any] = [type(value)() for _ in parts]
    for key, item in value.items():
        for run in member_runs(key) if isinstance(key, str) else [range(key, key + 1)]:
            for at in range(
                max(bisect_right(starts, run[0]) - 1, 0), bisect_right(starts, run[-1])
            ):
                # The run's first member that is not below this part.
                first = max(run.start, starts[at] + (run.start - starts[at]) % run.step)
                if first < min(run.stop, parts[at].stop):
                    pieces[at][key] = item
    return pieces


def divide(count: int, most: int) -> list[range]:
    """Cut `range(count)` into as few subtrees as leave each at most `most` children a level."""
    size = 1
    while size * most < count:
        size *= most
    return [range(start, min(start + size, count)) for start in range(0, count, size)]


def visit(members: Sequence[Any], errand: Errand, first: int = 0) -> Any:
    """Run an errand in this process, on members whose ranks begin at `first`."""
    if len(members) <= 2:
        return reduce(merge, [errand(member) for member in members])  # Each picks out its own part.
    parts = divide(len(members), FANOUT)
    errands = errand.split([range(first + part.start, first + part.stop) for part in parts])
    results = (
        visit(members[part.start : part.stop], own, first + part.start)
        for part, own in zip(parts, errands, strict=True)
    )
    return reduce(merge, results)


class Devices:
    """All devices of a run, wherever they are. `send` runs an errand on what answers for them."""

    def __init__(self, send: Callable[[Errand], Any]) -> None:
        self.send = send

    @classmethod
    def local(cls, members: Sequence[Any]) -> "Devices":
        return cls(lambda errand: visit(members, errand))

    def ask(
        self, question: Callable[Concatenate[Device, P], A], /, *args: P.args, **kwargs: P.kwargs
    ) -> A:
        """The merged answer to a question, whose arguments are given by position."""
        assert not kwargs
        answer: A = self.send(Errand("answer", (question.__name__, *args)))
        return answer

    def each(self, method: str, *args: Any) -> list[Any]:
        """What a method of the notaries, or of their stand-ins, gives for each rank."""
        results: list[Any] = self.send(Errand(method, args, listed=True))
        return results
