"""Rewrites that turn each multiply-and-sum into matrix products.

Afterwards no value has more than two axes. The step that matters most: a choice on the sign of a
coefficient, `c * a if c >= 0 else c * b`, is `c * (a + b) / 2 + abs(c) * (a - b) / 2`.
"""

from collections.abc import Iterable, Iterator
from functools import partial, reduce
from typing import TypeAlias

from opledger.certify.compiler.algebra import negated, simple
from opledger.certify.compiler.ir import (
    ELEMENTWISE,
    HALF,
    ONE,
    TERMS,
    ZERO,
    Frame,
    Rule,
    Value,
    make,
    transform,
)

_Sum: TypeAlias = dict[Value, Value]
"""Tensors, each with its factor."""

_add, _multiply = partial(simple, "add"), partial(simple, "multiply")


def rewrite(rule: Rule) -> Rule:
    return {name: _collected(value) for name, value in transform(rule, _rewritten).items()}


def _rewritten(value: Value, *operands: Value) -> Value:
    match value.op:
        case "broadcast":
            return operands[0]  # The analysis is made again, on the smaller shapes.
        case "sum":
            return _contracted(operands[0], operands[1], value.detail)
        case "bind" | "loop":
            operands = (_collected(operands[0]), *operands[1:])
            if operands[0] is ZERO and value.op == "bind":
                return ZERO
        case op if op in ELEMENTWISE:
            return simple(op, *operands)
    return make(value.op, *operands, detail=value.detail) if operands else value


def _collected(value: Value) -> Value:
    """Coefficients with each matrix named once, so that choices are made among the factors."""
    return _total(_split(value, {TERMS})) if TERMS in value.frames else value


def _total(parts: _Sum) -> Value:
    return reduce(_add, (_multiply(*part) for part in parts.items()), ZERO)


def _contracted(coefficient: Value, body: Value, frame: Frame) -> Value:
    """The sum of `body` over a frame, wherever `coefficient` is not zero."""
    if coefficient is ZERO:
        return ZERO
    products: dict[tuple[Value, Value], _Sum] = {}
    for matrix, weight in _split(body, {TERMS}).items():
        for left, factor in _split(weight, set(coefficient.axes)).items():
            outside, right = ONE, ONE
            for each in (matrix, *_factors(factor)):
                if each.axes and frame not in each.frames:
                    outside = _multiply(outside, each)
                elif each is matrix:
                    continue
                elif each.axes in ((), (frame,)):
                    right = _multiply(right, each)
                else:
                    left = _multiply(left, each)
            inner = matrix if frame in matrix.frames else ONE
            parts = products.setdefault((_masked(left, coefficient), outside), {})
            parts[inner] = _add(parts.get(inner, ZERO), right)
    total = ZERO
    for (left, outside), parts in products.items():
        total = _add(total, _multiply(outside, _product(left, parts, frame)))
    return total


def _product(left: Value, parts: _Sum, frame: Frame) -> Value:
    parts = dict(sorted(parts.items(), key=lambda part: part[0].number))
    if negated(next(iter(parts.values()))):
        opposite = {matrix: simple("negative", factor) for matrix, factor in parts.items()}
        return simple("negative", _product(left, opposite, frame))
    right = _total(parts)
    return ZERO if right is ZERO else make("matmul", left, right, detail=frame)


def _factors(value: Value) -> Iterator[Value]:
    if value.op == "multiply" and len(value.axes) > 1:
        for operand in value.operands:
            yield from _factors(operand)
    else:
        yield value


def _masked(value: Value, coefficient: Value) -> Value:
    """A value that is zero where the coefficient is."""
    if value in (coefficient, simple("absolute", coefficient)):
        return value
    return simple("where", simple("not_equal", coefficient, ZERO), value, ZERO)


def _split(value: Value, frames: set[Frame]) -> _Sum:
    """The value as a sum of tensors that range over all these frames, and `ONE` for the rest."""
    if not frames <= value.frames:
        return {} if value is ZERO else {ONE: value}
    split, op, operands = partial(_split, frames=frames), value.op, value.operands
    small = [not frames <= operand.frames for operand in operands]
    if op in ("add", "subtract", "negative", "where") and not (op == "where" and not small[0]):
        condition = operands[: op == "where"]
        sums = list(map(split, operands[len(condition) :]))
        return {
            key: simple(op, *condition, *(each.get(key, ZERO) for each in sums))
            for key in _keys(sums)
        }
    if op == "multiply" and any(small):
        factor, rest = operands if small[0] else operands[::-1]
        return {key: _multiply(weight, factor) for key, weight in split(rest).items()}
    if op == "divide" and small[1]:
        return {key: simple(op, weight, operands[1]) for key, weight in split(operands[0]).items()}
    return _by_sign(value, frames) or {value: ONE}


def _keys(sums: Iterable[_Sum]) -> list[Value]:
    return list(dict.fromkeys(key for each in sums for key in each))


def _by_sign(value: Value, frames: set[Frame]) -> _Sum | None:
    if value.op in ("maximum", "minimum"):
        compared, (yes, no) = value.operands, value.operands[:: 1 if value.op == "maximum" else -1]
    elif value.op == "where" and value.operands[0].op in ("greater", "greater_equal"):
        compared, (yes, no) = value.operands[0].operands, value.operands[1:]
    else:
        return None
    if ZERO not in compared:
        return None
    tested, yes, no = (compared[0], yes, no) if compared[1] is ZERO else (compared[1], no, yes)
    size, above, below = simple("absolute", tested), _split(yes, frames), _split(no, frames)
    if size is tested or not set(_keys([above, below])) <= {tested, size}:
        return None
    a = _add(above.get(tested, ZERO), above.get(size, ZERO))
    b = simple("subtract", below.get(tested, ZERO), below.get(size, ZERO))
    gap = (
        simple("subtract", a, b)
        if a.number < b.number
        else simple("negative", simple("subtract", b, a))
    )
    return {tested: _multiply(_add(a, b), HALF), size: _multiply(gap, HALF)}
