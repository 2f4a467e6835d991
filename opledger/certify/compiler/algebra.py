"""Making values through the identities of arithmetic."""

import numpy as np

from opledger.certify.compiler.ir import ELEMENTWISE, ONE, ZERO, Value, constant, make


def simple(op: str, *operands: Value) -> Value:
    """Like `make`. Signs move outwards, so that a lower and an upper bound share their parts."""
    assert op in ELEMENTWISE
    if all(each.op == "constant" for each in operands):
        with np.errstate(all="ignore"):
            return constant(getattr(np, op)(*(each.detail for each in operands)))
    if op in ("add", "multiply"):
        operands = tuple(sorted(operands, key=lambda each: each.number))
        for one, other in (operands, operands[::-1]):
            if one is (ZERO if op == "add" else ONE):
                return other
            if op == "multiply" and one is ZERO:
                return ZERO
            if (positive := negated(one)) and op == "add":
                return simple("subtract", other, positive)
            if positive:
                return simple("negative", simple(op, other, positive))
    match op, operands:
        case "subtract", (a, b) if a is b:
            return ZERO
        case "subtract", (a, b) if b is ZERO:
            return a
        case "subtract", (a, b) if a is ZERO or negated(b):
            return simple("add", a, simple("negative", b)) if negated(b) else simple("negative", b)
        case "divide", (a, b) if b is ONE:
            return a
        case "negative", (a,) if a.op == "negative":
            return a.operands[0]
        case "absolute", (a,) if a.op in ("negative", "absolute"):
            return simple(op, a.operands[0])
        case "where", (condition, yes, no):
            return _choice(condition, yes, no)
    return make(op, *operands)


def negated(value: Value) -> Value | None:
    """What it is the negative of, if it is written as one."""
    if value.op == "constant" and value.detail < 0:
        return constant(-value.detail)
    return value.operands[0] if value.op == "negative" else None


def _choice(condition: Value, yes: Value, no: Value) -> Value:
    if condition.op == "constant":
        return yes if condition.detail else no
    if yes is no:
        return yes
    if condition.op in ("greater", "greater_equal") and set(condition.operands) == {yes, no}:
        return make("maximum" if condition.operands[0] is yes else "minimum", yes, no)
    return make("where", condition, yes, no)
