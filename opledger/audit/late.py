"""Holding to a policy the gaps that only a verifier can see, from its root, parents or samples."""

from collections.abc import Iterator

from msgspec.structs import replace

from opledger.audit.limits import limit_unchecked
from opledger.audit.policy import forbidden, violation
from opledger.audit.verify import Report
from opledger.findings import Finding, Gap
from opledger.storage.policy import Policy

_LATE = ("after-root", "missing-sample", "stale-parent")


def with_late_gaps(report: Report, policy: Policy | None) -> Report:
    """Each run's own policy applies, and the verifier's."""
    found = [
        replace(finding, run=run.run)
        for run in report.runs
        for rules in filter(None, (run.policy, policy))
        for gap in run.gaps
        if gap.code in _LATE
        for finding in _judge(rules, gap)
    ]
    return replace(report, findings=[*report.findings, *found])


def _judge(policy: Policy, gap: Gap) -> Iterator[Finding]:
    if policy.forbids_gap(gap.code):
        yield violation(policy, forbidden(gap))
    is_limited = policy.max_checkpoint_flops is not None
    if gap.code == "stale-parent" and is_limited and gap.code not in policy.accepted_gaps:
        figure = f"the figure copied from {gap.subject}"
        yield limit_unchecked(policy, "max_checkpoint_flops", figure, gap.code)
