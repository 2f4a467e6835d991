"""A plan's arithmetic as a straight list of array calls, on NumPy or CuPy.

What does not vary with the input is computed once. Calls on small arrays take a whole batch, and
each stretch of calls on large ones takes it a few inputs at a time, so as to stay in the cache.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from opledger.certify.runtime.lazy import VIEWS, Lazy, ufunc
from opledger.graph.operators.machine import NUMPY, Machine, Tensor

_LARGE = 1 << 13
"""Elements for each input."""
_TILE = 2
"""The elements of a stretch's largest array, in tiles of the machine."""
_NO_OUT = frozenset({"where", "greater", "greater_equal", "equal", "not_equal"})


class _Step(NamedTuple):
    """Values are named by their slots in a list."""

    function: Callable[..., Tensor]
    arguments: list[int]
    result: int
    overwrites: int | None
    frees: list[int]


class _Stretch(NamedTuple):
    steps: list[_Step]
    tile: int | None


class Tape:
    """Once prepared, it may be run from several threads at once."""

    def __init__(
        self, inputs: Sequence[Lazy], outputs: Sequence[Lazy], machine: Machine = NUMPY
    ) -> None:
        self.machine = machine
        needed = _needed([*inputs, *outputs])
        self._arrays, self._slots = needed, {each: at for at, each in enumerate(needed)}
        self._inputs, self._outputs = ([self._slots[x] for x in xs] for xs in (inputs, outputs))
        self._values: list[Any] = [None] * len(needed)
        """Then come the arguments that are not arrays."""
        varying = [each for each in needed if each.varies and each.function]
        read = {*outputs, *(operand for each in varying for operand in each.operands)}
        self._setup = self._steps([each for each in needed if not each.varies], read)
        steps = self._steps(varying, set(outputs))
        self._stretches = [each for each in self._cut(steps) if each.steps]
        self.shared_bytes = self._peak(self._setup)
        self.input_bytes = self._peak(steps)
        """The most that one input holds at a time."""

    def __len__(self) -> int:
        return sum(len(stretch.steps) for stretch in self._stretches)

    def prepare(self) -> None:
        if self._setup:
            self._values, self._setup = _run(self._setup, self._values.copy()), []

    def __call__(self, *inputs: Any) -> list[Any]:
        """Each input and each output has the batch as its first axis."""
        self.prepare()
        values, batch = self._values.copy(), len(inputs[0]) if inputs else 1
        for slot, given in zip(self._inputs, inputs, strict=True):
            values[slot] = self.machine.xp.asarray(given, dtype="float64")
        for steps, tile in self._stretches:
            if tile is None or batch <= tile:
                _run(steps, values)
            else:
                self._run_tiled(steps, values, batch, tile)
        results = (self.machine.to_host(values[slot]) for slot in self._outputs)
        return [each if len(each) == batch else each.repeat(batch, 0) for each in results]

    def _run_tiled(self, steps: list[_Step], values: list[Any], batch: int, tile: int) -> None:
        made = {step.result for step in steps}
        freed = {slot for step in steps for slot in step.frees}
        reads = {slot for step in steps for slot in step.arguments if slot < len(self._arrays)}
        cut = [slot for slot in reads - made if self._arrays[slot].varies]
        parts = []
        for start in range(0, batch, tile):
            own = values.copy()
            for slot in cut:
                own[slot] = values[slot][start : start + tile]
            parts.append(_run(steps, own))
        for slot in made - freed:
            values[slot] = self.machine.xp.concatenate([part[slot] for part in parts])
        for slot in freed:
            values[slot] = None

    def _steps(self, calls: Sequence[Lazy], kept: set[Lazy]) -> list[_Step]:
        """An array is freed after its last reader, which may write over it if nothing shares it."""
        made, xp = set(calls) - kept, self.machine.xp
        last = {operand: each for each in calls for operand in each.operands if operand in made}
        shared = {x for each in calls if each.function in VIEWS for x in (each, *each.operands)}
        steps = []
        for each in calls:
            assert each.function
            frees = [x for x in dict.fromkeys(each.operands) if last.get(x) is each]
            function, arguments, spare = partial(each.function, xp), each.arguments, None
            if each.function is ufunc:
                function, arguments = getattr(xp, arguments[0]), arguments[1:]
                fits = (x for x in frees if x.shape == each.shape and x not in shared)
                spare = None if each.arguments[0] in _NO_OUT else next(fits, None)
            slots, result = list(map(self._slot, arguments)), self._slots[each]
            overwrites = self._slots[spare] if spare else None
            steps.append(_Step(function, slots, result, overwrites, list(map(self._slot, frees))))
        return steps

    def _slot(self, argument: Any) -> int:
        if isinstance(argument, Lazy):
            return self._slots[argument]
        self._values.append(argument)
        return len(self._values) - 1

    def _cut(self, steps: Sequence[_Step]) -> Iterator[_Stretch]:
        """Into stretches, wherever no large array is held."""
        held: set[int] = set()
        run: list[_Step] = []
        for step in steps:
            if self._arrays[step.result].size >= _LARGE:
                if not held:
                    yield _Stretch(run, None)
                    run = []
                held.add(step.result)
            run.append(step)
            if held and not (held := held.difference(step.frees)):
                yield _Stretch(run, self._tile(run))
                run = []
        yield _Stretch(run, self._tile(run) if held else None)

    def _tile(self, steps: Sequence[_Step]) -> int | None:
        largest = max(self._arrays[step.result].size for step in steps)
        return self.machine.tile and max(1, self.machine.tile * _TILE // largest)

    def _peak(self, steps: Iterable[_Step]) -> int:
        held = peak = 0
        for step in steps:
            held += self._arrays[step.result].size
            peak = max(peak, held)
            held -= sum(self._arrays[slot].size for slot in step.frees)
        return peak * 8


def _run(steps: Iterable[_Step], values: list[Any]) -> list[Any]:
    value = values.__getitem__
    with np.errstate(all="ignore"):  # A branch that is not taken may divide by zero.
        for function, arguments, result, overwrites, frees in steps:
            if overwrites is None:
                values[result] = function(*map(value, arguments))
            else:
                values[result] = function(*map(value, arguments), out=values[overwrites])
            for slot in frees:
                values[slot] = None
    return values


def _needed(outputs: Iterable[Lazy]) -> list[Lazy]:
    found, waiting = set(), list(outputs)
    while waiting:
        if (each := waiting.pop()) not in found:
            found.add(each)
            waiting += each.operands
    return sorted(found, key=lambda each: each.number)
