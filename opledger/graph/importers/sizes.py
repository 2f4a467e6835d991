"""The values that a user gives to a graph's symbolic sizes."""

import ast
import math
import operator
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, NamedTuple

from opledger.errors import UnsizedError, UsageError

_LIMIT = 1 << 63
_MAX_EXPRESSION = 10_000


def _power(base: Any, exponent: Any) -> Any:
    if abs(exponent) > 64:
        raise OverflowError("a size has too high a power")
    return Fraction(base) ** exponent


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "Max": max,
    "Min": min,
    "Abs": abs,
    "Integer": int,
    "CeilDiv": lambda a, b: -(-a // b),
    "FloatTrueDiv": operator.truediv,
    "TruncToInt": math.trunc,
    **dict.fromkeys(("Float", "ToFloat"), lambda value: float(value)),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), _power),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), operator.floordiv),
    **dict.fromkeys(("Mod", "PythonMod"), operator.mod),
    **dict.fromkeys(("Rational", "IntTrueDiv"), Fraction),
    **dict.fromkeys(("floor", "FloorToInt"), math.floor),
    **dict.fromkeys(("ceiling", "CeilToInt"), math.ceil),
}


class _Linear(NamedTuple):
    """`scale * symbol + offset`. A constant has no symbol."""

    symbol: str | None
    scale: int = 1
    offset: int = 0

    def __str__(self) -> str:
        scale = "" if self.scale == 1 else f"{self.scale}*"
        return f"{scale}{self.symbol}{f'{self.offset:+}' if self.offset else ''}"


class Sizes:
    """A size goes by its symbol, or by the place where an input has it, as in `tokens.0`."""

    def __init__(self, given: Mapping[str, int] | None = None, batch: int | None = None) -> None:
        """`batch` is for an input's first dimension, if that is symbolic and not given."""
        self._batch = batch
        self._given = dict(given or {})
        self._places: dict[str, dict[str, _Linear]] = {}
        self._values: dict[str, int] = {}
        self._used: set[str] = set()
        for name, value in self._given.items():
            if not isinstance(value, int) or not 0 <= value < _LIMIT:
                raise UsageError(f"The size {name} must be a whole number from 0, not {value}.")

    def place(self, symbol: str, name: str, dim: int) -> None:
        """Note that dimension `dim` of an input has this size."""
        self._places.setdefault(symbol, {})[f"{name}.{dim}"] = _Linear(symbol)

    def place_expression(self, expression: str, name: str, dim: int) -> None:
        """As `place`, if the size is linear in one symbol, so that it can be solved for it."""
        size = _linear(_parse(expression))
        if size and size.symbol and size.scale:
            self._places.setdefault(size.symbol, {})[f"{name}.{dim}"] = size

    def __getitem__(self, symbol: str) -> int:
        if symbol not in self._values:
            self._values[symbol] = self._solve(symbol)
        return self._values[symbol]

    def _solve(self, symbol: str) -> int:
        ways = {symbol: _Linear(symbol)} | self._places.get(symbol, {})
        values = {}
        for name in filter(self._given.__contains__, ways):
            given, size = self._given[name], ways[name]
            values[name], rest = divmod(given - size.offset, size.scale)
            if rest or values[name] < 0:
                raise UsageError(
                    f"The size {name} is {size} for a whole number {symbol}, and cannot be {given}."
                )
        self._used.update(values)
        if not values and self._batch and any(place.endswith(".0") for place in ways):
            return self._batch
        if not values:
            raise UnsizedError(
                f"The size {self._describe(symbol)} is symbolic. Give it: --size {symbol}=N."
            )
        if len(set(values.values())) > 1:
            raise UsageError(
                f"The sizes {' and '.join(values)} are one size, and were given apart."
            )
        return next(iter(values.values()))

    def _describe(self, symbol: str) -> str:
        for place, size in self._places.get(symbol, {}).items():
            if place != symbol:
                plain = size == _Linear(symbol)
                return f"{symbol} (also {place})" if plain else f"{symbol} ({place} is {size})"
        return symbol

    def hand_over(self) -> dict[str, int]:
        """The given sizes, for a reader in another process, which must call `finish` itself."""
        self._used.update(self._given)
        return dict(self._given)

    def check(self, symbol: str, low: int | None, high: int | None) -> None:
        """Refuse a size outside the range that the graph was exported for."""
        if symbol not in self._values:
            return
        # PyTorch states 2 as the least size of a graph that also holds for 0 and 1.
        low = low if low and low > 2 else 0
        if not low <= self[symbol] <= (_LIMIT if high is None else high):
            allowed = f"from {low}" + ("" if high is None else f" to {high}")
            raise UsageError(
                f"The size {self._describe(symbol)} is {self[symbol]}, "
                f"and the graph allows {allowed}."
            )

    def finish(self) -> None:
        """Refuse a size that the graph never asked for, which is probably misspelt."""
        if unused := [name for name in self._given if name not in self._used]:
            raise UsageError(f"The graph has no symbolic size {unused[0]}.")

    def evaluate(self, expression: str) -> int:
        """A SymPy expression as `srepr` writes it. It is parsed, and never run."""
        return int(self._value(_parse(expression)))

    def _value(self, tree: ast.expr) -> Any:
        if (symbol := _symbol(tree)) is not None:
            return self[symbol]
        match tree:
            case ast.Constant(value=int() | float() as number):
                return number
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -self._value(operand)
            case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str() as digits)]):
                return float(digits)
            case ast.Call(func=ast.Name(id=name), args=args) if name in _FUNCTIONS:
                value = _FUNCTIONS[name](*map(self._value, args))
                if abs(value) >= _LIMIT or Fraction(value).denominator >= _LIMIT << 64:
                    raise OverflowError("a size is too large")
                return value
        raise UsageError(f"A size is the expression {ast.unparse(tree)[:80]}, which is not known.")


def _linear(tree: ast.expr) -> _Linear | None:
    if (symbol := _symbol(tree)) is not None:
        return _Linear(symbol)
    match tree:
        case ast.Constant(value=int() as number):
            return _Linear(None, 0, number)
        case ast.UnaryOp(op=ast.USub(), operand=operand):
            inner = _linear(operand)
            return inner and _Linear(inner.symbol, -inner.scale, -inner.offset)
        case ast.Call(func=ast.Name(id="Integer"), args=[operand]):
            return _linear(operand)
        case ast.Call(func=ast.Name(id="Add" | "Mul" as name), args=[left, right]):
            a, b = _linear(left), _linear(right)
            if a is None or b is None or (a.symbol and b.symbol):
                return None
            if name == "Add":
                return _Linear(a.symbol or b.symbol, a.scale + b.scale, a.offset + b.offset)
            scale = a.scale * b.offset + b.scale * a.offset
            return _Linear(a.symbol or b.symbol, scale, a.offset * b.offset)
    return None


def _parse(expression: str) -> ast.expr:
    try:
        if len(expression) > _MAX_EXPRESSION:
            raise SyntaxError
        return ast.parse(expression, mode="eval").body
    except (SyntaxError, MemoryError) as error:
        raise UsageError(f"A size is {expression[:80]!r}, which is not an expression.") from error


def _symbol(tree: ast.expr) -> str | None:
    match tree:
        case ast.Name(id=name):
            return name
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str() as name)]):
            return name
    return None
