"""The op table: finds an op's rule by its name and applies it to a form."""

from functools import cache
from operator import index

from opledger.graph import (
    attention,
    convolution,
    elementwise,
    matrix,
    movement,
    recurrent,
    reduction,
)
from opledger.graph.form import Category, Count, Form
from opledger.graph.rule import Formula, Rule

PARAMETERS = frozenset(
    {
        # Formulas read these.
        *("transposed", "output_mask", "accumulate", "reduce"),
        *("expand1", "expand2", "expand3", "sumdim"),
        *("equation", "dims_self", "dimension_numbers", "lhs_dilation"),
        # These say what the op did, or what it wrote.
        *("dim", "stride", "padding", "dilation", "groups", "training", "is_causal"),
    }
)
"""The schema names of the non-tensor arguments that belong in a form."""

ZIPPED = tuple(
    f"aten._{start}"
    for start in ("foreach_", "amp_foreach_", "fused_adam", "fused_adagrad", "fused_sgd")
)
"""How the names begin of the ops on lists that are counted as one op for each index."""

RULES = tuple(
    rule
    for part in (matrix, convolution, attention, recurrent, elementwise, reduction, movement)
    for rule in part.RULES
)

_BUILT_IN: dict[str, Rule] = {name: rule for rule in RULES for name in rule.names()}
_REGISTERED: dict[str, Rule] = {}

_IN_PLACE_OPERATORS = {f"__i{op}__": f"__{op}__" for op in ("and", "or", "xor", "lshift", "rshift")}
_OPAQUE = Count(Category.OPAQUE, 0)


def count(form: Form) -> Count:
    """Give an op's category and FLOPs.

    An op is opaque if it has no formula, or if its formula cannot make sense of the form.
    """
    rule = find_rule(form.op)
    if rule is None or _is_unsplit(form):
        return _OPAQUE
    if rule.only_if is not None and not form.args.get(rule.only_if):
        return Count(Category.MOVEMENT, 0)
    try:
        flops = index(rule.formula(form))
    except Exception:
        # This runs inside the workload, perhaps on a user's formula: a gap beats a dead run.
        return _OPAQUE
    return Count(rule.category, flops) if flops >= 0 else _OPAQUE


def register_formula(op: str, formula: Formula, category: Category = Category.TENSOR_MATH) -> None:
    """Count an op that the table lacks, such as `mylib.matmul`, with `formula`.

    Registering an op again replaces its formula. A built-in entry cannot be replaced.
    """
    parts = op.split(".")
    if len(parts) != 2 or not all(part.isidentifier() for part in parts):
        raise ValueError(
            f"{op!r} is not an op name: give a namespace and a name with no overload, "
            "such as 'mylib.matmul'"
        )
    if _built_in(op) is not None:
        raise ValueError(f"{op} has a built-in formula, which cannot be replaced")
    if not callable(formula):
        raise ValueError(f"the formula for {op} must be a function from a Form to its FLOPs")
    category = Category(category)
    if category is Category.OPAQUE:
        raise ValueError(f"{op} cannot be registered as opaque, which means it has no formula")
    _REGISTERED[op] = Rule(category, formula, op)


def find_rule(op: str) -> Rule | None:
    return _built_in(op) or _REGISTERED.get(op) or _REGISTERED.get(_base_name(op))


def _built_in(op: str) -> Rule | None:
    base = _base_name(op)
    namespace, _, name = base.partition(".")
    # A primitive does what the ATen op of the same name does.
    fallback = f"aten.{name}" if namespace == "prims" else f"{namespace}.*"
    return _BUILT_IN.get(base) or _BUILT_IN.get(fallback) or _static_names().get(base)


def static_rules() -> tuple[Rule, ...]:
    """The rows for ops that only static graphs hold. Most workloads never need to load them."""
    from opledger.graph import composite, foreign

    return (*composite.RULES, *foreign.RULES)


@cache
def _static_names() -> dict[str, Rule]:
    return {name: rule for rule in static_rules() for name in rule.names()}


def _base_name(op: str) -> str:
    """The name of the op's plain variant: neither in place nor over a list."""
    namespace, _, name = op.partition(".")
    if name.endswith("__"):
        return f"{namespace}.{_IN_PLACE_OPERATORS.get(name, name)}"
    return f"{namespace}.{name.removeprefix('_foreach_').removesuffix('_')}"


def _is_unsplit(form: Form) -> bool:
    """Whether a list op still holds several items, of which its rule would count only one."""
    items = form.args.get("self")
    return isinstance(items, tuple) and len(items) > 1 and form.op.startswith("aten.")
