"""What an audit reports: findings, which fail it, and gaps, which limit what it covers."""

from msgspec import Struct


class Finding(Struct, frozen=True):
    """Something is wrong. `devices` are the ranks at fault, or every side if none stands out."""

    code: str
    message: str
    devices: tuple[int, ...] = ()
    file: str | None = None
    run: str | None = None


_GAPS = {
    "opaque-op": "{subject} has no FLOP formula, and counts as 0{times}.",
    "unclaimed-flops": "{count:,} FLOPs of training ran before checkpoint {subject} and are in no "
    "checkpoint's lineage. They were discarded, or reached it unseen; its ceiling includes them.",
    "unknown-ancestry": "Data was loaded from {subject}. No known run saved it, so the compute "
    "behind it counts only if a figure has been declared for it since.",
    "from-host": "{subject} data came from outside PyTorch (a list, NumPy, a loader){times}. "
    "What computed it is not counted.",
    "to-host": "Data left PyTorch through {subject}{times}, where lineage cannot follow.",
    "unwritten-read": "{subject} read memory that no recorded op wrote{times}.",
    "merged-writes": "A buffer was written in more parts than are tracked{times}, so a lineage may "
    "include ops that it does not depend on.",
    "unanswered-call": "A checkpoint was saved from a call on stream {subject} that some member "
    "had not made yet, so its lineage lacks that member's work.",
    "outside-call": "{subject} involved processes that are not devices of this run{times}. Such a "
    "call is not matched, and lineage stops at it.",
    "child-process": "The script started a process of its own{times}, which is not recorded.",
    "unrecorded": "{subject} is not recorded{times}.",
    "nothing-recorded": "No op was recorded on {count:,} of the devices.",
    "upper-bound": "Data went back and forth between ranks too often to follow each hop{times}, so "
    "a lineage is an upper bound.",
    "outside-parent": "The parent {subject} is not in this ledger, and is taken as signed.",
    "failed-parent": "A parent comes from a run that has findings.",
    "stale-parent": "A larger figure has since been declared behind the parent {subject}.",
    "declared-flops": "The FLOPs behind {subject} include a declared figure.",
    "no-challenge": "An audit made no challenge{times}, as proofs had used their 1% of the time.",
    "unproven-gpu": "{count:,} of the run's GPUs made no full proof of work.",
    "exclusive-gpu": "{subject} is in exclusive mode, so its notary made short proofs on the CPU.",
    "no-claim": "{subject} claims no known model, so its speed is held to nothing{times}.",
    "no-utilisation": "{subject} reported no SM utilisation{times}.",
    "other-code": "The prover on {subject} reports other code than the challenger's{times}.",
    "unmeasured-link": "A network link was not measured{times}: {subject}.",
    "unsampled": "{subject} was not spot-checked{times}.",
    "unscanned-kernel": "The kernel {subject} has no PTX to search for matrix instructions{times}.",
    "absent-device": "An audit could not reach {subject}{times}, and read the stored log in its "
    "place, with no proof of work.",
    "imported": "This run was imported from {subject}. Its seals prove nothing about the time "
    "before the import, and its devices made no proof of work and no spot check.",
    "uncompared-call": "The files do not hold the partners of a {subject} call{times}, so it is "
    "not compared.",
    "unchecked": "{subject} could not be checked{times}.",
    "unexplained-traffic": "{count:,} bytes {subject} are explained by no op.",
    "unkept-sample": "A sample could not be written to its folder{times}.",
    "missing-sample": "{count:,} of the samples are not in the folder, so only their devices "
    "attest to those outcomes.",
    "after-root": "The root does not cover {subject}, which only its signatures vouch for.",
}
GAP_CODES = tuple(_GAPS)
UNCOUNTED = frozenset({"opaque-op", "unrecorded", "child-process", "outside-call"})
"""Gaps that hide compute even from a ceiling, so a run passes them on to those that build on it."""
PARENT = "the parent "
"""Begins the subject of a gap that is inherited."""


class Gap(Struct, frozen=True):
    """Something is not covered. It is always shown, and does not fail the audit."""

    code: str
    subject: str
    count: int

    @property
    def message(self) -> str:
        if self.subject.startswith(PARENT):
            return f"This gap is in the history of {self.subject}."
        times = f" ({self.count:,} times)" if self.count > 1 else ""
        template = _GAPS.get(self.code, "{subject}{times}")
        return template.format(subject=self.subject, count=self.count, times=times)
