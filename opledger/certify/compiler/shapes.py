"""Shape analysis: where a value's frames are fewer than its reader's, it is broadcast."""

from opledger.certify.compiler.ir import ELEMENTWISE, Rule, Value, make, transform


def with_broadcasts(rule: Rule) -> Rule:
    """Spell out each one. A value with no axes needs none, and nor does the batch."""
    return transform(rule, _spelled_out)


def _spelled_out(value: Value, *operands: Value) -> Value:
    if value.op in ELEMENTWISE:
        operands = tuple(
            each if each.axes in ((), value.axes) else make("broadcast", each, detail=value.axes)
            for each in operands
        )
    return make(value.op, *operands, detail=value.detail) if operands else value
