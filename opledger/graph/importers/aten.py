"""Adding a call of an ATen op to a graph, for both of PyTorch's importers."""

from collections.abc import Mapping, Sequence
from typing import Any

from opledger.graph.builder import Builder, Value, values_in
from opledger.graph.form import TensorSpec
from opledger.graph.table import ZIPPED

INLINED = ("wrap_with_set_grad_enabled", "wrap_with_autocast")
"""Higher-order ops that run their graph once, on the tensors that follow it."""

_NO_NODE = ("aten.sym_", "aten._assert_", "profiler.")


def add_call(
    builder: Builder,
    op: str,
    arguments: Mapping[str, Any],
    results: Sequence[TensorSpec],
    name: str,
) -> tuple[list[Value], dict[str, Value]]:
    """Returns the results, and by its old name each block that an op on lists has rewritten."""
    if op.startswith(_NO_NODE) and not results:
        return [], {}
    items = arguments.get("self")
    if not (op.startswith(ZIPPED) and isinstance(items, list)):
        return builder.node(op, arguments, results, name), {}

    # One node for each index, or the table could not count it.
    parts = []
    for at, item in enumerate(items):
        own = {
            key: (value[at] if value else None) if isinstance(value, list) else value
            for key, value in arguments.items()
        }
        parts.append(builder.node(op, own, results[at :: len(items)] or [item.spec], name))
    made = [value for column in zip(*parts, strict=True) for value in column]
    if results:
        return made, {}
    return [], {old.name: new for old, new in zip(values_in(items), made, strict=True)}


def latest(value: Value, rewritten: Mapping[str, Value]) -> Value:
    while value.name in rewritten:
        value = rewritten[value.name]
    return value
