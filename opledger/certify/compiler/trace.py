"""From Python to an IR about one neuron, by calling a rule on stand-ins.

When Python asks whether a condition holds, the function is called again for the other answer, and
the results are joined with `where`. So `if`, `and`, `min` and `max` need no special forms.
"""

from collections.abc import Callable
from numbers import Real
from typing import Any

from opledger.certify.compiler.ir import (
    BATCH,
    NEURON,
    ZERO,
    Frame,
    Rule,
    Value,
    constant,
    leaf,
    make,
)
from opledger.certify.language import (
    Certifier,
    Expression,
    Linear,
    Neuron,
    Replacement,
    Symbolic,
    apply_rule,
    blamed,
    conform,
    fields,
    kind_of,
    value_of,
)

MAX_PATHS = 4096
MAX_CONDITIONS = 64


def _binary(op: str, swapped: bool = False) -> Callable[["Number", Any], Any]:
    def method(self: "Number", other: Any) -> Any:
        if not self.tracer.is_number(other):
            return NotImplemented
        operands = (self.value, _value(other))
        return Number(self.tracer, make(op, *(operands[::-1] if swapped else operands)))

    return method


def _comparison(op: str, swapped: bool = False) -> Callable[["Number", Any], Any]:
    def method(self: "Number", other: Any) -> Any:
        found = _binary(op, swapped)(self, other)
        return found if found is NotImplemented else self.tracer.decide(found.value)

    return method


class Number:
    """Stands for a float."""

    __array_ufunc__ = None

    def __init__(self, tracer: "Tracer", value: Value) -> None:
        self.tracer = tracer
        self.value = value

    __add__, __radd__ = _binary("add"), _binary("add", True)
    __sub__, __rsub__ = _binary("subtract"), _binary("subtract", True)
    __mul__, __rmul__ = _binary("multiply"), _binary("multiply", True)
    __truediv__, __rtruediv__ = _binary("divide"), _binary("divide", True)
    __pow__, __rpow__ = _binary("power"), _binary("power", True)
    __gt__, __lt__ = _comparison("greater"), _comparison("greater", True)
    __ge__, __le__ = _comparison("greater_equal"), _comparison("greater_equal", True)
    __eq__, __ne__ = _comparison("equal"), _comparison("not_equal")

    def __neg__(self) -> "Number":
        return Number(self.tracer, make("negative", self.value))

    def __pos__(self) -> "Number":
        return self

    def __abs__(self) -> "Number":
        return Number(self.tracer, make("absolute", self.value))

    def __bool__(self) -> bool:
        return self.tracer.decide(make("not_equal", self.value, ZERO))

    def __float__(self) -> float:
        raise TypeError(
            "This number is not known until the certifier runs. "
            "Use + - * / **, abs, min, max and comparisons on it."
        )

    __index__ = __float__


def _value(item: Any) -> Value:
    if isinstance(item, Expression):
        found: Value = value_of(item)
        return found
    return item.value if isinstance(item, Number) else constant(item)


class Tracer:
    """The compiler's `Algebra`."""

    def __init__(self, certifier: type[Certifier]) -> None:
        self._certifier = certifier
        self._level = NEURON.level
        self._paths = 0
        self._decided: dict[Value, bool] = {}

    def rule(self, name: str) -> Rule:
        arguments: dict[str, list[Any]] = {
            "input": [Number(self, leaf("box", end, BATCH, NEURON)) for end in ("lower", "upper")],
            "affine": [Linear(self, leaf("affine", None, NEURON))],
            "relu": [self._variable(Linear, NEURON)],
        }
        layer, last = Number(self, leaf("this_layer")), Number(self, leaf("last"))
        noise = Symbolic(self, leaf("noise", None, NEURON))

        def run() -> list[Value]:
            neuron = self._certifier(self, layer, last, noise)
            results = list(map(_value, apply_rule(neuron, name, *arguments[name]).values()))
            if any(each.axes not in ((), (NEURON,)) for each in results):
                raise TypeError("A term's value can leave its function only by being returned.")
            return results

        with blamed(getattr(self._certifier, name)):
            return dict(zip(fields(self._certifier), self._explore(run), strict=True))

    def decide(self, condition: Value) -> bool:
        if len(self._decided) >= MAX_CONDITIONS:
            raise TypeError(
                f"More than {MAX_CONDITIONS} conditions follow each other here. "
                "A loop must end after a fixed number of rounds."
            )
        return self._decided.setdefault(condition, True)

    def _explore(self, run: Callable[[], list[Value]]) -> list[Value]:
        """Call a function once for each way through it, given what has been decided so far."""
        self._paths += 1
        if self._paths > MAX_PATHS:
            raise TypeError(f"There are more than {MAX_PATHS:,} ways through this rule.")
        known = len(self._decided)
        results = run()
        while len(self._decided) > known:
            condition = next(reversed(self._decided))
            self._decided[condition] = False
            results = [
                yes if yes is no else make("where", condition, yes, no)
                for yes, no in zip(results, self._explore(run), strict=True)
            ]
            del self._decided[condition]
        return results

    def _variable(self, kind: Any, frame: Frame) -> Expression:
        value = leaf("variable", None, frame)
        if kind is Symbolic:
            return Symbolic(self, value)
        facts: dict[str, Any] = {"layer": Number(self, leaf("layer", None, frame))}
        for name, each in fields(self._certifier).items():
            read = leaf("field" if each is float else "expression", name, BATCH, frame)
            facts[name] = (Number if each is float else each)(self, read)
        return Neuron(self, value, facts)

    def _over_terms(self, op: str, expression: Expression, replace: Replacement) -> Any:
        whole = _value(expression)
        direct = op == "map" and whole.op == "affine"
        frame = Frame(self._level + 1, "previous" if direct else "terms")
        if op == "map":
            coefficient = make("coefficient", whole, detail=frame)
        else:
            coefficient = leaf("front", None, BATCH, *whole.frames, frame, frame.step)
        term = self._variable(kind_of(expression), frame), Number(self, coefficient)
        kind: Any = float

        def run() -> list[Value]:
            nonlocal kind
            with blamed(replace if op == "map" else None):
                result = replace(*term)
                kind = kind_of(result) if kind is float else kind
                return [_value(conform(self, result, kind, "What this function returns"))]

        self._level += 1
        (body,) = self._explore(run)
        self._level -= 1
        value = make(op, whole, coefficient, body, detail=frame)
        if len(value.axes) > 1:
            raise TypeError(
                "This goes over the terms of an expression for every pair of neurons. Inside "
                "another function, it may use the fields of that function's neuron and no more."
            )
        return (Number if kind is float else kind)(self, value)

    def is_number(self, value: object) -> bool:
        return isinstance(value, Real | Number)

    def lift(self, number: Any, kind: type[Expression]) -> Value:
        return _value(number)

    def add(self, left: Value, right: Value) -> Value:
        return make("add", left, right)

    def multiply(self, value: Value, number: Any) -> Value:
        return make("multiply", value, _value(number))

    def constant(self, value: Value) -> Number:
        return Number(self, make("constant_of", value))

    def map(self, expression: Expression, replace: Replacement) -> Any:
        return self._over_terms("map", expression, replace)

    def substitute(self, expression: Linear, replace: Replacement) -> Value:
        return _value(self._over_terms("substitute", expression, replace))
