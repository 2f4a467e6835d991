"""From one neuron to tensors. An expression becomes its coefficients and its constant."""

from typing import NamedTuple

from opledger.certify.compiler.ir import NEURON, TERMS, ZERO, Rule, Value, leaf, make, transform


class _Parts(NamedTuple):
    """A number is an expression with no terms."""

    terms: Value
    constant: Value


def terms_of(field: str) -> str:
    """The name of a field's coefficients. Its constant keeps the field's own."""
    return f"{field}.terms"


def lower(rule: Rule) -> Rule:
    results = {}
    for name, parts in transform(rule, _lower).items():
        results[name] = parts.constant
        if parts.terms is not ZERO:
            results[terms_of(name)] = parts.terms
    return results


def _lower(value: Value, *operands: _Parts) -> _Parts:
    op, frame = value.op, value.detail
    match op, operands:
        case "affine", _:
            return _Parts(leaf("weights", None, NEURON, TERMS), leaf("bias", None, NEURON))
        case "variable" | "noise", _:
            return _Parts(leaf(op, None, *value.frames, TERMS), ZERO)
        case "expression", _:
            terms = leaf("field", terms_of(value.detail), *value.frames, TERMS)
            return _Parts(terms, leaf("field", value.detail, *value.frames))
        case _, ():
            return _Parts(ZERO, value)
        case "constant_of", (whole,):
            return _Parts(ZERO, whole.constant)
        case "coefficient", (whole,):
            return _Parts(ZERO, make("bind", whole.terms, detail=frame))
        case "map" | "substitute", (whole, _, _) if whole.terms is ZERO:
            return whole
        case "map" | "substitute", (whole, (_, coefficient), body):
            terms, number = (
                part if part is ZERO else make("sum", coefficient, part, detail=frame)
                for part in body
            )
            if op == "map":
                return _Parts(terms, make("add", whole.constant, number))
            loop = make("loop", *whole, terms, number, detail=frame)
            return _Parts(make("terms_of", loop), make("constant_of", loop))

    number = make(op, *(each.constant for each in operands))
    if all(each.terms is ZERO for each in operands):
        return _Parts(ZERO, number)
    first, second = operands[:2]
    if op == "multiply":
        return _Parts(make(op, first.terms, second.constant), number)
    if op == "add":
        return _Parts(make(op, first.terms, second.terms), number)
    assert op == "where"
    return _Parts(make(op, first.constant, second.terms, operands[2].terms), number)
