"""A run's figures on Ray's Prometheus endpoint, where each name begins with `ray_opledger_`.

Each notary reports its own device, so no figure passes through the coordinator. Ray drops a gauge
that is not set again, so a thread sets them all the time, and they end with the run. What must
outlast the run is a counter, which Ray's agent keeps.
"""

import threading
import time
from collections.abc import Callable, Mapping

from ray.util.metrics import Counter, Gauge

from opledger.audit import Verdict
from opledger.node.notary import Progress
from opledger.storage.policy import Policy

_REFRESH = 1.0

GAUGES = {
    "device_ops": "Ops that the device has sealed.",
    "device_bytes": "Bytes in the segments that the device has sealed.",
    "device_unsent_bytes": "Bytes that are sealed and not yet in the ledger.",
    "device_lag_seconds": "Age of the oldest op that is logged and not yet sealed.",
    "device_failed": "1 if the device's log can no longer be written.",
    "run_devices": "Devices in the run.",
    "run_flops": "FLOPs executed by the latest audit, with those of the runs that this restarts.",
    "run_flops_limit": "The policy's max_run_flops.",
    "checkpoint_flops": "The largest figure of a checkpoint, of the kind that the policy limits.",
    "checkpoint_flops_limit": "The policy's max_checkpoint_flops.",
    "checkpoints": "Checkpoints that have been audited.",
    "gaps": "Distinct gaps that audits have reported.",
    "waits": "Waits for a rank that the latest audit saw, and that may only be slow.",
    "audits": "Audits that have ended.",
    "audit_ok": "0 if the latest audit failed.",
    "audit_seconds": "How long the latest audit took.",
    "audit_running_seconds": "How long the audit that is under way has taken, or 0.",
    "audit_age_seconds": "Time since the latest audit ended, or the run began.",
}
COUNTERS = {
    "findings": ("code", "Findings that audits have reported."),
    "losses": ("part", "Notaries and coordinators that were lost."),
    "runs_ended": ("outcome", "Runs that ended as passed, failed or unclosed."),
}


class Meter:
    """Sets gauges to what a function gives, until it is closed."""

    def __init__(self, labels: dict[str, str], read: Callable[[], Mapping[str, float]]) -> None:
        self._labels = labels
        self._read = read
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="opledger-meter", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _run(self) -> None:
        gauges: dict[str, Gauge] = {}
        last = False
        while True:
            for name, value in self._read().items():
                if name not in gauges:
                    gauges[name] = Gauge(f"opledger_{name}", GAUGES[name], tuple(self._labels))
                gauges[name].set(float(value), self._labels)
            if last:
                return
            last = self._closed.wait(_REFRESH)


def meter_device(run: str, rank: int, progress: Callable[[], Progress]) -> Meter:
    def read() -> dict[str, float]:
        now = progress()
        return {
            "device_ops": now.ops,
            "device_bytes": now.bytes,
            "device_unsent_bytes": now.unsent,
            "device_lag_seconds": now.lag,
            "device_failed": now.failed,
        }

    return Meter({"run": run, "device": str(rank)}, read)


class RunMeter:
    """Is told of each audit by whoever watches the run."""

    def __init__(
        self, run: str, script: str, devices: int, policy: Policy | None, spent: int = 0
    ) -> None:
        """`spent` is the FLOPs of the runs of which this is a restart."""
        self._spent = spent
        # A file's name may hold bytes that are not text.
        self._labels = {"run": run, "script": script.encode("unicode_escape").decode()[:100]}
        self._policy = policy = policy or Policy()
        limits = {
            "run_flops_limit": policy.max_run_flops,
            "checkpoint_flops_limit": policy.max_checkpoint_flops,
        }
        self._figures: dict[str, float] = {
            **dict.fromkeys(("audits", "checkpoints", "checkpoint_flops"), 0),
            "run_flops": spent,
            **{name: limit for name, limit in limits.items() if limit is not None},
            "run_devices": devices,
        }
        self._gaps: set[tuple[str, str]] = set()
        self._began: float | None = None
        self._ended = time.monotonic()
        self._outcome = "unclosed"
        self._meter = Meter(self._labels, self.figures)

    def audit_started(self) -> None:
        self._began = time.monotonic()

    def audited(self, verdict: Verdict) -> None:
        began, self._began, self._ended = self._began, None, time.monotonic()
        conclusion, before = verdict.conclusion, self._figures
        by_lineage = self._policy.limit_applies_to == "lineage"
        saved = [each.flops if by_lineage else each.ceiling for each in conclusion.checkpoints]
        self._gaps |= {(gap.code, gap.subject) for gap in conclusion.gaps}
        self._figures = before | {
            "run_flops": self._spent + conclusion.flops.total,
            "checkpoint_flops": max([before["checkpoint_flops"], *saved]),
            "checkpoints": before["checkpoints"] + len(saved),
            "gaps": len(self._gaps),
            "waits": len(verdict.waits),
            "audits": verdict.number,
            "audit_ok": verdict.ok,
            "audit_seconds": 0 if began is None else self._ended - began,
        }
        for finding in verdict.findings:
            self._count("findings", finding.code)
        if verdict.closing:
            self._outcome = "passed" if verdict.ok else "failed"

    def lost(self, rank: int | None) -> None:
        """A rank's notary, or with None the coordinator and the audit that it was making."""
        if rank is None:
            self._began = None
        self._count("losses", "coordinator" if rank is None else "notary")

    def close(self) -> None:
        self._count("runs_ended", self._outcome)
        self._meter.close()

    def figures(self) -> dict[str, float]:
        now, began = time.monotonic(), self._began
        return self._figures | {
            "audit_running_seconds": 0 if began is None else now - began,
            "audit_age_seconds": now - self._ended,
        }

    def _count(self, name: str, value: str) -> None:
        label, description = COUNTERS[name]
        labels = self._labels | {label: value}
        Counter(f"opledger_{name}", description, tuple(labels)).inc(1, labels)
