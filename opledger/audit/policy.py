"""Holding a run to a policy."""

from collections.abc import Callable, Iterator, Sequence

from opledger.audit.verdict import Conclusion
from opledger.findings import Finding, Gap
from opledger.storage.policy import Policy
from opledger.storage.rows import Load
from opledger.storage.streams import name_ranks
from opledger.summaries import Checkpoint, Device, Devices

OFFENCES = {
    "op": ("policy-op", "The op {} is not allowed"),
    "dtype": ("policy-dtype", "The dtype {} is not allowed"),
    "phase": ("policy-training", "Only inference is allowed, and there are {} ops"),
}


def is_violation(finding: Finding) -> bool:
    """Whether a policy that stops the run does so for this finding."""
    return finding.code.startswith(("policy-", "undeclared-")) or finding.code.endswith("-budget")


class Enforcer:
    """Is given a run's conclusions in order, and reports each violation once."""

    def __init__(
        self,
        policy: Policy,
        run: str,
        devices: Devices,
        amend: Callable[[Checkpoint], Checkpoint] = lambda checkpoint: checkpoint,
    ) -> None:
        self._policy = policy
        self._run = run
        self._devices = devices
        self._amend = amend
        self._reported: set[tuple[str, str]] = set()
        self._unclaimed: dict[int, int] = {}

    def check(
        self, conclusion: Conclusion, loads: Sequence[tuple[Load, list[Checkpoint]]], closing: bool
    ) -> list[Finding]:
        found = [
            *self._limits(conclusion),
            *self._uses(),
            *self._kernels(),
            *self._parents(loads),
            *self._gaps(conclusion, closing),
        ]
        new = []
        for subject, finding in found:
            if (finding.code, subject) not in self._reported:
                self._reported.add((finding.code, subject))
                new.append(violation(self._policy, finding))
        return new

    def _limits(self, conclusion: Conclusion) -> Iterator[tuple[str, Finding]]:
        policy = self._policy
        if over := excess(conclusion.flops.total, policy.max_run_flops):
            yield "", Finding("policy-run-flops", f"The run has executed {over}")
        for saved in map(self._amend, conclusion.checkpoints):
            if finding := too_large(policy, saved):
                yield saved.name, finding

    def _uses(self) -> Iterator[tuple[str, Finding]]:
        policy = self._policy
        if policy.inference_only or (policy.allowed_ops, policy.allowed_dtypes) != (None, None):
            for (kind, name), ranks in sorted(self._devices.ask(Device.offences, policy).items()):
                code, problem = OFFENCES[kind]
                message = f"{problem.format(name)}, on {name_ranks(ranks)}"
                yield name * (kind != "phase"), Finding(code, message, tuple(ranks))

    def _kernels(self) -> Iterator[tuple[str, Finding]]:
        if self._policy.allowed_kernels is None:
            return
        allowed = frozenset(self._policy.allowed_kernels)
        outside = self._devices.ask(Device.inspect, "kernels", "outside", allowed)
        for kernel, ranks in sorted(outside.items(), key=repr):
            what = (
                f"The kernel {kernel.name} from {kernel.loader}, with the digest {kernel.digest},"
                if kernel.digest
                else f"Whatever {kernel.loader} loaded before the recording began is unknown, and"
            )
            message = f"{what} is not allowed, on {name_ranks(ranks)}"
            yield kernel.digest or kernel.loader, Finding("policy-kernel", message, tuple(ranks))

    def _parents(
        self, loads: Sequence[tuple[Load, list[Checkpoint]]]
    ) -> Iterator[tuple[str, Finding]]:
        allowed = self._policy.allowed_parents
        for load, holders in loads if allowed is not None else ():
            names = {load.digest, *(name for c in holders for name in (c.name, c.run))} - {""}
            if names.isdisjoint([*(allowed or ()), self._run]):
                known = f", with the hash {load.digest}," * bool(load.file)
                message = f"What was loaded from {load.origin}{known} is no allowed parent"
                yield load.digest, Finding("policy-parent", message)

    def _gaps(self, conclusion: Conclusion, closing: bool) -> Iterator[tuple[str, Finding]]:
        # A later checkpoint may claim what an earlier one did not, so that waits for the end.
        self._unclaimed |= {saved.number: saved.unclaimed for saved in conclusion.checkpoints}
        self._unclaimed |= dict(conclusion.recounts)
        gaps = list(conclusion.gaps)
        if closing and any(self._unclaimed.values()):
            number = max(self._unclaimed, key=self._unclaimed.__getitem__)
            gaps.append(Gap("unclaimed-flops", str(number), self._unclaimed[number]))
        for gap in gaps:
            if self._policy.forbids_gap(gap.code):
                yield f"{gap.code} {gap.subject}", forbidden(gap)


def too_large(policy: Policy, saved: Checkpoint) -> Finding | None:
    flops = saved.flops if policy.limit_applies_to == "lineage" else saved.ceiling
    if not (over := excess(flops, policy.max_checkpoint_flops)):
        return None
    message = f"The {policy.limit_applies_to} of {saved.title} is {over}"
    return Finding("policy-checkpoint-flops", message, saved.devices)


def excess(flops: int, limit: int | None) -> str | None:
    return (
        None if limit is None or flops <= limit else f"{flops:,} FLOPs, above the {limit:,} allowed"
    )


def forbidden(gap: Gap) -> Finding:
    return Finding("policy-gap", f"The gap {gap.code} is forbidden: {gap.message.rstrip('.')}")


def violation(policy: Policy, finding: Finding) -> Finding:
    named = f" (policy: {policy.name})" * bool(policy.name)
    return Finding(finding.code, f"{finding.message}{named}.", finding.devices)
