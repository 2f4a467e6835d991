"""What must hold for a ledger of `resumable.py`, whatever fault it has been through."""

from pathlib import Path

from opledger.audit import History, verify
from opledger.audit.logs import stored_logs
from opledger.audit.verdict import CUT_SHORT
from opledger.storage.identity import trusted_keys
from opledger.storage.store import Store
from tests.cluster.resumable import STEP


class Aftermath:
    def __init__(self, ledger):
        self.store = Store(ledger)
        history = History(self.store).read(self.store.runs())
        self.report = verify(self.store, trusted_keys())
        self.runs = sorted(history.runs.values(), key=lambda run: run.opening.time)
        self.checkpoints = [saved for run in self.runs for saved in history.checkpoints(run.id)]
        # Nothing is damaged, every verdict follows from the logs, and no sound rank is blamed.
        assert {finding.code for finding in self.report.findings} <= CUT_SHORT, self.report.findings
        derived = {each.run: each.audits for each in self.report.runs}
        assert all(derived[run.id] >= len(run.verdicts) for run in self.runs)

    def findings(self, at):
        ours = (f for f in self.report.findings if f.run == self.runs[at].id)
        return [(f.code, list(f.devices)) for f in ours if f.code != "unmatched-call"]

    def exact(self):
        """The steps of the checkpoints that claim a whole lineage, each of which is right."""
        steps = []
        sizes = {run.id: len(run.opening.devices) for run in self.runs}
        for saved in self.checkpoints:
            if (name := Path(saved.path).stem).startswith("step-"):
                step, ranks = int(name[5:]), sizes[saved.run]
                assert saved.lineage.tensor_math <= ranks * step * STEP
                assert saved.at_least or saved.lineage.tensor_math == ranks * step * STEP, saved
                steps += [step] * (not saved.at_least)
        return steps

    def missing(self, at, rank, folder="."):
        """The times of the steps that a rank ran, and its log lacks."""
        run = self.runs[at]
        job, restarts = next(iter(run.opening.earlier), run.id), len(run.opening.earlier)
        times = Path(folder, f"steps-{job}-{restarts}-{rank}.txt").read_text().split()
        chain = stored_logs(self.store, run)[rank].chain
        segments = map(chain.segment, range(chain.heads[-1].segments))
        sealed = sum(int((segment.flops == STEP).sum()) for segment in segments)
        return list(map(float, times[sealed:]))
