"""What a specification is written in.

Its rules are ordinary methods about one neuron. The compiler calls them on stand-ins that record
what is done to them, and the tests' interpreter on numbers. Each gives its own `Algebra`.
"""

import contextlib
import inspect
import linecache
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, ClassVar, Protocol, Self, TypeAlias, get_type_hints

from opledger.errors import UsageError

RULES = ("input", "affine", "relu")

_hints: Any = cache(get_type_hints)

Replacement: TypeAlias = Callable[[Any, Any], Any]
"""Takes a term's variable and its coefficient, and gives what is to stand for the term."""


class SpecificationError(UsageError):
    def __init__(self, file: str, line: int, problem: str) -> None:
        source = linecache.getline(file, line).strip()
        super().__init__(f"{file}, line {line}: {problem}" + f"\n    {source}" * bool(source))


class Algebra(Protocol):
    """The operations on the values that expressions wrap."""

    def is_number(self, value: object) -> bool: ...
    def lift(self, number: Any, kind: type["Expression"]) -> Any: ...
    def add(self, left: Any, right: Any) -> Any: ...
    def multiply(self, value: Any, number: Any) -> Any: ...
    def constant(self, value: Any) -> Any: ...
    def map(self, expression: "Expression", replace: Replacement) -> Any: ...
    def substitute(self, expression: "Linear", replace: Replacement) -> Any: ...


class Expression:
    """A constant, plus terms that are each a coefficient times a variable."""

    __array_ufunc__ = None
    noun: ClassVar[str]

    def __init__(self, algebra: Algebra, value: Any) -> None:
        self._algebra = algebra
        self._value = value

    @property
    def constant(self) -> Any:
        return self._algebra.constant(self._value)

    def map(self, replace: Replacement) -> Any:
        """The constant plus `replace(variable, coefficient)` for each term that is not zero."""
        return self._algebra.map(self, replace)

    def __add__(self, other: "Expression | float") -> Self:
        addend = value_of(conform(self._algebra, other, kind_of(self), "What is added here"))
        return self._like(self._algebra.add(self._value, addend))

    def __mul__(self, other: float) -> Self:
        conform(self._algebra, other, float, f"A factor of {self.noun}")
        return self._like(self._algebra.multiply(self._value, other))

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: float) -> Self:
        conform(self._algebra, other, float, "A divisor")
        return self * (1 / other)

    def __neg__(self) -> Self:
        return self * -1.0

    def __sub__(self, other: "Expression | float") -> Self:
        return self + -other

    def __rsub__(self, other: float) -> Self:
        return -self + other

    def _has_no_value(self, *_: object) -> Any:
        raise TypeError(f"Only numbers can be compared, and this is {self.noun}. Use its bounds.")

    __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __bool__ = __abs__ = _has_no_value

    def _like(self, value: Any) -> Self:
        made: Self = kind_of(self)(self._algebra, value)
        return made


class Linear(Expression):
    """An expression whose variables are earlier neurons."""

    noun = "a linear expression"

    def substitute(
        self, replace: Replacement, until: Callable[["Neuron"], bool] | None = None
    ) -> "Linear":
        """Back-substitution: replace each layer's terms in turn, from the latest to the inputs.

        A neuron for which `until` holds keeps its term.
        """

        def step(neuron: Neuron, coefficient: float) -> Any:
            if until and until(neuron):
                return coefficient * neuron
            return conform(self._algebra, replace(neuron, coefficient), Linear, "A replacement")

        return Linear(self._algebra, self._algebra.substitute(self, step))


class Symbolic(Expression):
    """An expression whose variables are noise symbols, each of which lies in [-1, 1]."""

    noun = "a symbolic expression"


class Neuron(Linear):
    """An earlier neuron: a variable that also has its `layer` and the certifier's fields."""

    def __init__(self, algebra: Algebra, value: Any, facts: Mapping[str, Any]) -> None:
        super().__init__(algebra, value)
        self._facts = facts

    def __getattr__(self, name: str) -> Any:
        if name not in self._facts:
            raise AttributeError(f"A neuron has no {name!r}. It has {', '.join(self._facts)}.")
        return self._facts[name]


class Certifier:
    """A subclass annotates what each neuron carries, and has three rules that set all of it.

    A field is a `float`, `Linear` or `Symbolic`. The numbers `lower` and `upper` bound the neuron.
    """

    lower: float
    upper: float

    def __init__(self, algebra: Algebra, layer: Any, last: Any, noise: Symbolic) -> None:
        vars(self).update(_algebra=algebra, _place=(layer, last, noise))

    @property
    def layer(self) -> Any:
        """Inputs are in layer 0, and each affine layer and each ReLU has the next number."""
        return vars(self)["_place"][0]

    @property
    def last(self) -> Any:
        """Whether this neuron is a margin: the label's output less another."""
        return vars(self)["_place"][1]

    @property
    def noise(self) -> Any:
        """A noise symbol that is this neuron's own."""
        return vars(self)["_place"][2]

    def __setattr__(self, name: str, value: Any) -> None:
        kinds = fields(type(self))
        if name not in kinds:
            raise AttributeError(f"{name!r} is not among the annotated fields: {', '.join(kinds)}.")
        vars(self)[name] = conform(vars(self)["_algebra"], value, kinds[name], repr(name))


def kind_of(value: object) -> Any:
    return next((kind for kind in (Linear, Symbolic) if isinstance(value, kind)), float)


def value_of(expression: Expression) -> Any:
    return expression._value


def conform(algebra: Algebra, value: Any, kind: Any, what: str) -> Any:
    """The value as one of this kind. A number may stand for an expression."""
    if algebra.is_number(value):
        return value if kind is float else kind(algebra, algebra.lift(value, kind))
    if kind is float or not isinstance(value, kind):
        found = value.noun if isinstance(value, Expression) else f"of type {type(value).__name__}"
        wanted = "a number" if kind is float else f"a number or {kind.noun}"
        raise TypeError(f"{what} must be {wanted}, and is {'None' if value is None else found}.")
    return value


def fields(certifier: type[Certifier]) -> dict[str, Any]:
    """Each field's kind: `float`, `Linear` or `Symbolic`."""
    kinds: dict[str, Any] = _hints(certifier)
    for name, kind in kinds.items():
        if hasattr(Certifier, name) or hasattr(Linear, name):
            raise TypeError(f"A field cannot be named {name!r}, which has a meaning already.")
        if kind not in ((float,) if name in ("lower", "upper") else (float, Linear, Symbolic)):
            raise TypeError(
                f"The field {name!r} has the wrong annotation. `lower` and `upper` are float, "
                "and any other is float, Linear or Symbolic."
            )
    return kinds


def apply_rule(neuron: Certifier, rule: str, *arguments: Any) -> dict[str, Any]:
    """The fields that a rule gives a neuron."""
    method = getattr(neuron, rule)
    with blamed(method, sys.modules[type(neuron).__module__].__file__):
        method(*arguments)
        if missing := [name for name in fields(type(neuron)) if name not in vars(neuron)]:
            raise TypeError(f"This rule must set self.{missing[0]} in each of its branches.")
    return {name: vars(neuron)[name] for name in fields(type(neuron))}


@contextlib.contextmanager
def blamed(function: Any, preferred: str | None = None) -> Iterator[None]:
    """Report any error at the last line that ran in a function's file, or else at its first.

    A function may be inherited, and then a line in the subclass's file is `preferred`.
    """
    try:
        yield
    except SpecificationError:
        raise
    except (Exception, SystemExit) as error:
        code = getattr(inspect.unwrap(function), "__code__", None)
        if code is None:
            raise
        if any(each.filename == preferred for each in traceback.extract_tb(error.__traceback__)):
            raise located(error, str(preferred), 1) from error
        raise located(error, code.co_filename, code.co_firstlineno) from error


def located(error: BaseException, file: str, line: int) -> SpecificationError:
    frames = traceback.extract_tb(error.__traceback__)
    line = next((f.lineno or line for f in reversed(frames) if f.filename == file), line)
    said = str(error)
    return SpecificationError(file, line, said if said.endswith(".") else f"{error!r}")
