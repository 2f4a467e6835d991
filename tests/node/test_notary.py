import errno
import threading
import time

import pytest

from opledger.attest import Prover
from opledger.storage import layout
from opledger.storage.records import Exit
from opledger.storage.store import Store
from tests.simulator import Simulator


def test_ops_are_sealed_without_being_asked_for(tmp_path):
    sim = Simulator(tmp_path, 1)
    save = sim.save([sim.op(0)])
    sim.log(0)
    while sim.notaries[0].news()[0] != save.time:
        time.sleep(0.02)
    assert sim.store.count(layout.seals(sim.run, 0)) == 1
    sim.abandon()


def test_a_full_disk_lets_the_workload_go_on_and_fails_the_audit(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    sim = Simulator(tmp_path, 1)
    sim.save([sim.op(0, flops=5)])
    assert sim.audit().ok
    with monkeypatch.context() as patch:
        patch.setattr(Store, "create", full)
        for _ in range(200_000):  # more than the ring holds
            sim.journals[0].event("op")
        assert "No space left" in sim.notaries[0].close(Exit(0))[1]
    (finding,) = sim.coordinator.audit(None).findings
    assert (finding.code, finding.devices) == ("incomplete", (0,))
    assert sim.history().checkpoints()[0].lineage.total == 5
    assert [f.code for f in sim.verify().findings] == ["incomplete"]


@pytest.mark.parametrize("ops", [100, 200_000], ids=["the ring has room", "the ring fills"])
def test_a_mount_that_hangs_holds_the_workload_up_only_for_a_time(tmp_path, monkeypatch, ops):
    sim, create = Simulator(tmp_path, 1), Store.create
    hangs, is_back = threading.Event(), threading.Event()

    def hang(*args):
        hangs.set()
        is_back.wait()
        create(*args)

    monkeypatch.setattr("opledger.storage.ring.PATIENCE", 0.05)
    monkeypatch.setattr(Store, "create", hang)
    sim.journals[0].event("op")
    hangs.wait()
    for _ in range(ops):
        sim.journals[0].event("op")
    failure = sim.notaries[0].news()[1]
    is_back.set()
    assert sim.notaries[0].close(Exit(0))[1] == failure
    sim.coordinator.audit(None)
    codes = [finding.code for finding in sim.verify().findings]
    assert ("may hang" in str(failure), codes) == (ops > 100, ["incomplete"] * (ops > 100))


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: time.sleep(5)], ids=["fails", "hangs"])
def test_a_card_that_breaks_in_a_challenge_is_a_finding(tmp_path, monkeypatch, fault):
    answer = Prover.answer
    monkeypatch.setattr("opledger.attest.panel.TIMEOUT_S", 1)
    monkeypatch.setattr(Prover, "answer", lambda p, r: fault() if p._slot == 1 else answer(p, r))
    sim = Simulator(tmp_path, 2)
    assert [(f.code, f.devices) for f in sim.close().findings] == [("failed-proof", (1,))]
    assert [f.code for f in sim.verify().findings] == ["failed-proof"]
