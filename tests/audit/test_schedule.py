import contextlib
import itertools
import os
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import opledger as api
from opledger.attest import attest, local
from opledger.audit import Charter, Coordinator, Pool, Schedule, verify
from opledger.audit.witness import Inline
from opledger.errors import UsageError
from opledger.storage import layout
from opledger.storage.chain import Chain
from opledger.storage.policy import Policy
from opledger.storage.ring import Ring, create_ring
from tests.commands import opledger, sql
from tests.simulator import Simulator, small_run


def audit_times(seconds, ranks=1, **charter):
    """When audits start in a run in which nothing happens."""
    descriptor, now = create_ring(64), 0
    rings = [Ring(descriptor)] * ranks
    os.close(descriptor)
    with contextlib.closing(
        Schedule(layout.new_run(), Charter(**charter), rings, lambda: now)
    ) as schedule:
        return [now for second in range(seconds) if (now := second) and schedule.due(0)]


def test_audits_come_at_the_shorter_of_the_policys_and_the_options_interval():
    assert audit_times(2000) == []
    assert audit_times(2000, audit_every=600) == [600, 1200, 1800]
    assert audit_times(200, audit_every=60, policy=Policy(audit_every=600)) == [60, 120, 180]


def test_a_silent_run_is_looked_at_twice_for_a_hang():
    assert audit_times(2000, ranks=2) == [30, 301]


def test_a_policy_that_stops_the_run_is_checked_often_at_first_and_then_less():
    times = audit_times(100_000, policy=Policy(stop_on_violation=True))
    assert times[:3] == [2, 4, 6]
    assert all(b <= 1.1 * a + 2 and b - a <= 600 for a, b in itertools.pairwise(times))
    assert len(times) < 250


def test_a_call_from_python_starts_an_audit(folder):
    with api.record() as run:
        api.request_audit()
        while run.root is None:
            time.sleep(0.02)
    assert sql("ledger", "select closing from audits") == [{"closing": False}, {"closing": True}]


def test_requests_that_overlap_are_all_answered_with_what_was_logged_before_them(folder):
    from opledger.audit.control import is_live, request_audit

    with api.record() as run, ThreadPoolExecutor(20) as callers:
        api.declare("work", [], np.ones(1), flops=7)
        assert opledger("status", "--json").json[0]["state"] == "live"
        numbers = list(callers.map(request_audit, [run.run] * 20, [0] * 20))
        report = opledger("audit", "--json").json
    assert max(numbers) < report["audit"] <= 10
    assert (report["ok"], report["findings"], report["flops"]) == (True, [], 7)
    assert not is_live(run.run)
    (status,), ops = opledger("status", "--json").json, len(sql("ledger", "from ops"))
    assert (status["state"], status["devices"], status["verdict"]["ok"]) == (
        "closed", [{"device": 0, "kind": "cpu", "ops": ops, "exit": 0}], True,
    )  # fmt: skip
    assert opledger("audit").status == 2


def test_saves_that_come_faster_than_audits_lose_no_checkpoint(folder):
    weights = np.zeros(1)
    Path("w").write_bytes(b"weights")
    with api.record(audit_every="0.1s") as run:
        api.declare("zeros", [], weights)
        for _ in range(500):
            api.declare("step", weights, weights, flops=1)
            api.checkpoint("w", weights)
            time.sleep(0.001)
    assert [saved.flops for saved in run.checkpoints] == list(range(1, 501))
    assert 1 < sql("ledger", "select count(*) n from audits")[0]["n"] < 100


def test_a_patience_too_long_for_a_verdict_never_runs_out(folder):
    with api.record():
        assert opledger("audit", "--stall-after", "999999999d").status == 0
    assert opledger("verify").status == 0


def is_interrupted(seconds):
    """Whether 6 FLOPs of work, and a wait after it, are interrupted."""
    try:
        api.declare("work", [], np.ones(1), flops=6)
        for _ in range(seconds * 100):
            time.sleep(0.01)
    except KeyboardInterrupt:
        return True
    return False


def test_audits_go_on_when_a_block_catches_the_interrupt(folder):
    Path("policy.toml").write_text("max_run_flops = 5\nstop_on_violation = true")
    with api.record(policy="policy.toml", audit_every="0.1s") as run:
        assert is_interrupted(30)
        root, deadline = run.root, time.monotonic() + 30
        while run.root == root:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    assert [finding.code for finding in run.findings] == ["policy-run-flops"]


@pytest.mark.parametrize("stops", [True, False])
@pytest.mark.parametrize(
    ("part", "method", "error"), [(Chain, "append", UsageError), (Coordinator, "audit", OSError)]
)
def test_a_failure_to_record_or_audit_stops_a_block_if_the_policy_says_so(
    folder, monkeypatch, part, method, error, stops
):
    def fail(*_):
        raise OSError("No space left on device")

    def block():
        monkeypatch.setattr(part, method, fail)  # Any sooner, it could stop the block's start.
        return is_interrupted(30 if stops else 1)

    Path("policy.toml").write_text(f"stop_on_violation = {str(stops).lower()}")
    recording = api.record(policy="policy.toml", audit_every="0.1s")
    with pytest.raises(error, match="No space left"), recording:
        interrupted = block()
    assert interrupted == stops


def test_a_policy_stops_a_recorded_block(folder):
    def work():
        with api.record(policy="policy.toml", audit_every="0.1s"):
            api.declare("work", [], np.ones(1), flops=6)
            while True:
                time.sleep(0.01)

    Path("policy.toml").write_text("max_run_flops = 5\nstop_on_violation = true")
    with pytest.raises(KeyboardInterrupt):
        work()
    assert sql("ledger", "select code from findings") == [{"code": "policy-run-flops"}]


@pytest.fixture(scope="module")
def attested():
    with local(workers=2) as endpoints:
        yield lambda root: attest(endpoints, root=root)


def test_challenges_that_share_gpus_take_one_percent_of_the_run(tmp_path, attested):
    from opledger.node import Notary

    now = [0.0]

    class Slow(Notary):
        def prove(self, request):
            now[0] += 0.01 / 6  # A challenge is three steps on two devices.
            return super().prove(request)

    sim = Simulator(tmp_path, 2, kind="gpu", attest=attested, notary=Slow, clock=lambda: now[0])
    challenged = 0
    for _ in range(40):
        now[0] += 0.25
        challenged += bool(sim.audit().proofs)
        assert challenged * 0.01 <= 0.01 * now[0]
    assert challenged >= 8
    assert sim.close().proofs
    gaps = {gap.code: gap.count for gap in sim.history().gaps()}
    assert gaps["no-challenge"] == 40 - challenged
    assert gaps["unproven-gpu"] == 2  # What was attested was two CPU workers.
    assert sim.verify().ok


def test_an_attestation_for_another_run_fails_the_audit(tmp_path, attested):
    sim = Simulator(tmp_path, 2, kind="gpu", attest=lambda root: attested(bytes(32)))
    assert [finding.code for finding in sim.close().findings] == ["wrong-root"]
    assert [finding.code for finding in sim.verify().findings] == ["wrong-root"]


def test_verifying_in_several_processes_gives_the_same_report(tmp_path, monkeypatch):
    small_run(tmp_path)
    sim = small_run(tmp_path)
    (tmp_path / layout.segment(sim.run, 1, 1)).write_bytes(b"")
    alone = sim.verify(pool=Pool(1, Inline))
    monkeypatch.setitem(verify.__globals__, "WORTH_A_PROCESS", 1)
    assert sim.verify(pool=Pool(4)) == alone
    assert [run.state for run in alone.runs].count("complete") == 1
