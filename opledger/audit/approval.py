"""A policy's ruling on a graph or a declaration, before anything has run."""

from functools import partial
from typing import NamedTuple

from opledger.audit.limits import limit_unchecked
from opledger.audit.policy import check_graph, excess, violation
from opledger.findings import Finding
from opledger.graph.dag import Graph
from opledger.graph.declaration import Declaration
from opledger.graph.profile import profile
from opledger.storage.policy import Policy


class Ruling(NamedTuple):
    """`unchecked` says, in sentences, where a rule could not be applied."""

    findings: list[Finding]
    unchecked: list[str]


def rule_on(policy: Policy, planned: Graph | Declaration) -> Ruling:
    """For one pass on one device: the costliest kind of step, with every budget spent."""
    if isinstance(planned, Graph):
        graphs, budgets = [planned], 0
    else:
        graphs, budgets = [step.graph for step in planned.steps], planned.budgets
    profiles = [profile(graph) for graph in graphs]
    each_graph = map(partial(check_graph, policy), graphs, profiles)
    findings = list(dict.fromkeys(finding for found in each_graph for finding in found))

    most = max(each.flops for each in profiles)
    limits = {"run": policy.max_run_flops, "checkpoint": policy.max_checkpoint_flops}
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
