"""Recording and auditing a Ray Train `TorchTrainer`."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from opledger.api.charter import StrPath, read_charter, read_settings
from opledger.cli.run import Announcer, report_run
from opledger.cluster import Outcome
from opledger.cluster.jobs import check_job
from opledger.errors import UsageError
from opledger.findings import Finding
from opledger.storage.identity import identity
from opledger.storage.store import Store

if TYPE_CHECKING:
    from opledger.graph.declaration import Declaration


@dataclass
class Audit:
    """How the latest call of `fit` ended in the ledger."""

    ledger: str
    runs: list[str] = field(default_factory=list)
    """One, and another for each restart."""
    root: str | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return bool(self.runs) and not self.findings


class AuditError(RuntimeError):
    """The audit failed. `result` is what `fit` would have returned, if training came to its end."""

    def __init__(self, findings: list[Finding], result: Any = None) -> None:
        super().__init__(findings, result)
        self.findings = findings
        self.result = result

    def __str__(self) -> str:
        return "\n".join(f"[{finding.code}] {finding.message}" for finding in self.findings)


def attach(
    trainer: Any,
    ledger: StrPath = "ledger",
    *,
    name: str | None = None,
    policy: StrPath | None = None,
    declaration: "StrPath | Declaration | None" = None,
    parents: Iterable[StrPath] = (),
    trust: Iterable[str] = (),
    audit_every: str | None = None,
    spot_check: float | str | None = None,
    snapshot_every: str | None = None,
    keep_samples: StrPath | None = None,
    unproven: bool = False,
) -> Audit:
    """Make `trainer.fit()` recorded and audited. The options are those of `opledger run`."""
    try:
        from opledger.cluster.train_driver import Supervisor, check_trainer
    except ImportError as error:
        raise UsageError(
            f"opledger cannot use the installed Ray Train. It needs its extra `train`. {error}"
        ) from error

    check_trainer(trainer, unproven)
    if "fit" in vars(trainer):
        raise UsageError("opledger is attached to this trainer already.")
    check_job(ledger)
    settings = read_settings(spot_check, snapshot_every, keep_samples, ledger)
    charter = read_charter(policy, declaration, parents, trust, audit_every, settings)
    if unproven and charter.policy and charter.policy.forbids_gap("unproven-gpu"):
        raise UsageError("The policy forbids the gap unproven-gpu, which `unproven` cannot loosen.")
    store, key, plain_fit = Store(ledger), identity(), trainer.fit
    store.prepare()
    audit, title = Audit(store.location), name or trainer.run_config.name

    @functools.wraps(plain_fit)
    def fit() -> Any:
        supervisor = Supervisor(store, key, title, charter, Announcer(store.location), unproven)
        audit.runs, audit.root, audit.findings = [], None, []
        try:
            with supervisor.beside(trainer):
                result = plain_fit()
        except BaseException as error:  # After an interrupt, Ray Train raises SystemExit.
            if outcome := supervisor.outcome:
                _conclude(audit, store, outcome)
                if outcome.stopped:
                    raise AuditError(audit.findings) from error
            raise
        if supervisor.outcome is None:
            raise UsageError("Ray Train did not call opledger, so nothing was recorded.")
        _conclude(audit, store, supervisor.outcome)
        if not audit.ok:
            raise AuditError(audit.findings, result)
        return result

    trainer.fit = fit
    return audit


def _conclude(audit: Audit, store: Store, outcome: Outcome) -> None:
    report = report_run(store, outcome, show=True)
    audit.runs = [*outcome.earlier, outcome.run]
    audit.root, audit.findings = report["root"], report["findings"]
