"""The IR: immutable values, each with the stack of frames that it ranges over.

Equal values are one object, so repeated work is removed as a program is built. A program is only
its results, so work that none of them needs is not in it. Element-wise ops have NumPy's names.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple, TypeAlias
from weakref import WeakValueDictionary


class Frame(NamedTuple):
    """A dimension. Those of an inner function have a higher level than those around it."""

    level: int
    kind: str

    def __str__(self) -> str:
        return self.kind + "'" * (self.level - 2 if self != TERMS and self.level > 2 else 0)

    @property
    def step(self) -> "Frame":
        """The steps of a back-substitution whose terms are in this frame."""
        return Frame(self.level, "step")


BATCH = Frame(0, "batch")
NEURON = Frame(1, "neuron")
TERMS = Frame(1 << 20, "variables")
"""What an expression's coefficients range over, until a function takes them term by term."""

COMPARISONS = frozenset({"greater", "greater_equal", "equal", "not_equal"})
ELEMENTWISE = COMPARISONS | {
    *("add", "subtract", "multiply", "divide", "power", "maximum", "minimum"),
    *("negative", "absolute", "where"),
}


@dataclass(frozen=True, eq=False)
class Value:
    op: str
    operands: tuple["Value", ...]
    detail: Any
    frames: frozenset[Frame]
    """The smallest shape: the value is the same all along any other frame."""
    number: int = field(default_factory=count().__next__)

    @property
    def axes(self) -> tuple[Frame, ...]:
        """The frames that are a tensor's rows and columns, outermost first."""
        return tuple(sorted(f for f in self.frames if f.kind not in ("batch", "step")))

    @property
    def step(self) -> Frame | None:
        """The innermost loop that it changes in. It is hoisted out of any other."""
        return max((f for f in self.frames if f.kind == "step"), default=None)


Rule: TypeAlias = Mapping[str, Value]
"""The results of one rule, by name."""

_values: WeakValueDictionary[Any, Value] = WeakValueDictionary()


def leaf(op: str, detail: Any = None, *frames: Frame) -> Value:
    return _interned(op, (), detail, frozenset(frames))


def constant(number: float) -> Value:
    return leaf("constant", float(number))


def make(op: str, *operands: Value, detail: Any = None) -> Value:
    """An op's value, with its frames inferred. An op that opens or closes one has it as detail."""
    frames = frozenset[Frame]().union(*(operand.frames for operand in operands))
    match op:
        case "map" | "sum" | "matmul":
            frames -= {detail}
        case "substitute" | "loop":
            frames -= {detail, detail.step}
        case "coefficient" | "bind":
            frames = frames - {TERMS} | {detail}
        case "constant_of":
            frames -= {TERMS}
        case "broadcast":
            frames |= set(detail)
    return _interned(op, operands, detail, frames)


def _interned(op: str, operands: tuple[Value, ...], detail: Any, frames: frozenset[Frame]) -> Value:
    return _values.setdefault((op, operands, detail, frames), Value(op, operands, detail, frames))


ZERO, ONE, HALF = constant(0), constant(1), constant(0.5)


def ordered(results: Iterable[Value]) -> list[Value]:
    """The results and all that they need, each after its operands."""
    done: dict[Value, None] = {}
    waiting = list(results)[::-1]
    while waiting:
        if needed := [each for each in waiting[-1].operands if each not in done]:
            waiting += needed[::-1]
        else:
            done[waiting.pop()] = None
    return list(done)


def transform(rule: Rule, change: Callable[..., Any]) -> dict[str, Any]:
    """Call `change(value, *what its operands became)` on each value, and give the results."""
    became: dict[Value, Any] = {}
    for value in ordered(rule.values()):
        became[value] = change(value, *(became[operand] for operand in value.operands))
    return {name: became[value] for name, value in rule.items()}
