"""A policy's ruling on a graph or a declaration, before anything has run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from opledger.audit.limits import limit_unchecked
from opledger.audit.policy import OFFENCES, excess, forbidden, violation
from opledger.findings import Finding, Gap
from opledger.graph import Category, count
from opledger.graph.dag import Graph
from opledger.graph.declaration import Declaration
from opledger.graph.form import is_floating
from opledger.graph.profile import Profile
from opledger.storage.policy import Policy


class Ruling(NamedTuple):
    """`unchecked` says, in sentences, where a rule could not be applied."""

    findings: list[Finding]
    unchecked: list[str]


def rule_on(policy: Policy, planned: Graph | Declaration, profiles: Sequence[Profile]) -> Ruling:
    """For one pass on one device: the costliest kind of step, with every budget spent.

    `profiles` has one for each kind of step.
    """
    if isinstance(planned, Graph):
        graphs, budgets = [planned], 0
    else:
        graphs, budgets = [step.graph for step in planned.steps], planned.budgets
    findings = list(
        dict.fromkeys(
            violation(policy, finding)
            for graph, costs in zip(graphs, profiles, strict=True)
            for finding in _offences(policy, graph, costs)
        )
    )

    most = max(each.flops for each in profiles)
    limits = _limits(policy)
    for what, limit in limits.items():
        if not excess(most, limit) and (over := excess(most + budgets, limit)):
            message = f"One step and the declaration's budgets take {over} for a {what}"
            findings.append(violation(policy, Finding(f"policy-{what}-flops", message)))

    unchecked = []
    opaque = sorted({op for each in profiles for op in each.opaque})
    if opaque and set(limits.values()) != {None}:
        unchecked.append(f"The FLOP limit, for ops that have no formula: {', '.join(opaque)}.")
        if "opaque-op" not in policy.accepted_gaps:
            findings.append(limit_unchecked(policy, "The FLOP limit", "the graph", "opaque-op"))
    rules = {
        "allowed_ops": policy.allowed_ops is not None,
        "allowed_dtypes": policy.allowed_dtypes is not None,
        "inference_only": policy.inference_only,
        "forbidden_gaps": policy.forbids_gap("opaque-op"),
    }
    # Even a budget of 0 admits ops, as long as they count no FLOPs.
    if isinstance(planned, Declaration) and any(rules.values()):
        keys = ", ".join(key for key, is_set in rules.items() if is_set)
        unchecked.append(f"{keys}, for work under a budget, whose ops are not declared.")
    if policy.allowed_kernels is not None:
        unchecked.append("allowed_kernels, as nothing is compiled before a run.")
    return Ruling(findings, unchecked)


def _limits(policy: Policy) -> dict[str, int | None]:
    return {"run": policy.max_run_flops, "checkpoint": policy.max_checkpoint_flops}


def _offences(policy: Policy, graph: Graph, costs: Profile) -> Iterator[Finding]:
    """What one run of a graph on one device would violate."""
    dtypes = {
        form.dtype
        for form in (node.form for node in graph.nodes)
        if is_floating(form.dtype) or count(form).category is Category.TENSOR_MATH
    }
    for kind, name in (
        *(("op", op) for op in sorted(costs.ops) if not policy.allows_op(op)),
        *(("dtype", dtype) for dtype in sorted(dtypes - {""}) if not policy.allows_dtype(dtype)),
        *[("phase", "backward")] * (policy.inference_only and costs.trains is True),
    ):
        code, problem = OFFENCES[kind]
        yield Finding(code, problem.format(name))
    if policy.inference_only and costs.trains is None:
        unknown = "Only inference is allowed, and this format does not say whether the graph trains"
        yield Finding("policy-training", unknown)
    for what, limit in _limits(policy).items():
        if over := excess(costs.flops, limit):
            yield Finding(f"policy-{what}-flops", f"The graph takes {over} for a {what}")
    if policy.forbids_gap("opaque-op"):
        yield from (forbidden(Gap("opaque-op", *each)) for each in costs.opaque.items())
