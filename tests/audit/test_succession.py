"""Coordinators that take over a run, devices that are absent, and runs that died unaudited."""

import random
import threading
from functools import reduce

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from opledger.audit import Coordinator, History, mandate, orphans
from opledger.storage import layout
from opledger.storage.identity import identity
from opledger.storage.policy import Policy
from opledger.summaries import Devices, merge
from tests.commands import opledger
from tests.simulator import Simulator, ancestors, by_category


@pytest.fixture(autouse=True)
def impatient(monkeypatch):
    monkeypatch.setattr(orphans, "QUIET", 0.01)


def succeed(sim, absent=(), key=None, run=None):
    """Give a run a new coordinator, with a mandate."""
    present = [notary for rank, notary in enumerate(sim.notaries) if rank not in absent]
    devices = Devices(lambda errand: reduce(merge, map(errand, present))) if present else None
    sim.coordinator = new = Coordinator()
    signed = mandate(key or identity(), run or sim.run, new.enrol())
    new.start(sim.store, sim.run, devices, absent=absent, mandate=signed)
    return sim


def found(findings):
    return [(finding.code, finding.devices) for finding in findings]


@pytest.mark.parametrize("seed", range(4))
def test_lineage_is_exact_whenever_coordinators_change_and_devices_come_and_go(tmp_path, seed):
    rng, sim, weights, until = random.Random(seed), Simulator(tmp_path, 4), None, 1
    for _ in range(6):
        weights = sim.train(rng.randint(1, 3), weights, flops=rng.randrange(1000))
        sim.save([weights[rng.randrange(4)]])
        if rng.random() < 0.3:  # An audit that breaks off half way.
            sim.seal()
            sim.notaries[rng.randrange(4)].answer("cut")
        absent = sorted(rng.sample(range(4), rng.choice([0, 0, 1, 2, 4])))
        until = until if absent else sim.now()
        verdict = succeed(sim, absent).audit(until)
        assert found(verdict.findings) == [("unreachable", tuple(absent))] * bool(absent)
    assert succeed(sim).close().ok
    assert sim.verify().ok
    assert [saved.lineage._asdict() for saved in sim.history().checkpoints()] == [
        by_category(ancestors(save)) for save in sim.saves
    ]


def test_a_new_coordinator_remembers_findings_and_repeats_none(tmp_path):
    sim = Simulator(tmp_path, 1, policy=Policy(max_run_flops=10))
    sim.op(0, flops=11)
    assert found(sim.audit().findings) == [("policy-run-flops", ())]
    closing = succeed(sim).close()
    assert (closing.ok, closing.findings) == (False, ())
    assert found(sim.verify().findings) == [("policy-run-flops", ())]


def test_a_save_that_needs_a_lost_log_is_a_lower_bound_and_blames_no_call(tmp_path):
    sim = Simulator(tmp_path, 2)
    weights = sim.train(2)
    sim.save([weights[0]], "before.pt")
    sim.audit()
    saved = sim.save([sim.train(3, weights)[0]], "after.pt")
    sim.end(0)
    closing = succeed(sim, [1]).coordinator.audit(None)
    assert found(closing.findings) == [("unreachable", (1,)), ("incomplete", (1,))]
    before, after = sim.history().checkpoints()
    assert (before.at_least, before.gaps, before.lineage.tensor_math) == (False, (), 4000)
    assert (after.at_least, after.gaps, after.lineage.tensor_math) == (True, ("unrecorded",), 7000)

    sim.end(1)  # Its machine comes back, and delivers what it had.
    assert found(sim.verify().findings) == found(closing.findings)
    child = Simulator(tmp_path, 1)
    child.save([child.load(0, saved)])
    assert child.close().conclusion.checkpoints[0].at_least


@pytest.mark.parametrize(
    "grant",
    [{"key": Ed25519PrivateKey.generate()}, {"run": layout.new_run()}],
    ids=["by a stranger", "for another run"],
)
def test_a_verdict_needs_the_operators_mandate_for_its_run(tmp_path, grant):
    sim = Simulator(tmp_path, 1)
    sim.op(0)
    succeed(sim, **grant).close()
    assert [finding.code for finding in sim.verify().findings] == ["bad-signature"]


def test_the_coordinator_of_another_run_cannot_close_this_one(tmp_path):
    sim = Simulator(tmp_path, 1)
    sim.abandon()
    succeed(sim, [0], run=layout.new_run()).coordinator.audit(None)
    assert [finding.code for finding in sim.verify().findings] == ["bad-signature"]


def dead_run(ledger, parent=None):
    """It sealed two saves, with segments between and after them, and made no audit."""
    sim = Simulator(ledger, 2)
    weights = parent and {rank: sim.load(rank, parent) for rank in sim.ranks}
    for _ in range(2):
        weights = sim.train(2, weights)
        sim.save([weights[0]])
        for _ in range(2):
            sim.seal()
            weights = sim.train(1, weights)
    sim.seal()
    return sim


def test_a_run_audits_the_saves_that_it_loads_from_dead_runs_and_theirs_in_turn(tmp_path):
    first = dead_run(tmp_path)
    second = dead_run(tmp_path, first.saves[0])
    bystander = dead_run(tmp_path)
    sim = succeed(Simulator(tmp_path, 1))
    save = sim.save([sim.op(0, [sim.load(0, second.saves[1])], 7)])
    closing = sim.close()
    (saved,) = closing.conclusion.checkpoints
    assert (closing.ok, closing.conclusion.gaps, saved.parents) == (True, (), (f"{second.run}/2",))
    assert (saved.at_least, saved.lineage._asdict()) == (False, by_category(ancestors(save)))
    assert sim.verify(run=sim.run).ok
    assert [len(each.history().verdicts) for each in (first, second, bystander)] == [1, 1, 0]
    assert {f.code for f in sim.verify().findings} == {"incomplete", "unreachable"}


def test_a_live_run_gets_time_to_audit_its_own_save(tmp_path, monkeypatch):
    parent, sim = dead_run(tmp_path), succeed(Simulator(tmp_path, 1))
    audit = threading.Timer(0.2, parent.audit)
    monkeypatch.setattr(orphans, "is_live", lambda run: audit.ident or audit.start() or True)
    sim.save([sim.load(0, parent.saves[1])])
    assert sim.close().conclusion.checkpoints[0].parents == (f"{parent.run}/2",)
    assert parent.close().ok
    assert parent.history().gaps() == []


def test_a_live_run_that_was_taken_for_dead_goes_on_and_passes(tmp_path):
    sim = dead_run(tmp_path)
    (row,) = opledger("recover", tmp_path, "--json").json
    assert (row["run"], row["checkpoints"]) == (sim.run, 2)
    assert opledger("recover", tmp_path, "--json").json == []
    with pytest.raises(FileExistsError):
        sim.audit()
    assert succeed(sim).close().ok
    assert sim.verify().ok


def test_another_operators_runs_are_left_alone(tmp_path):
    theirs = Simulator(tmp_path, 1, key=Ed25519PrivateKey.generate())
    saved = theirs.save([theirs.op(0)])
    theirs.seal()
    sim = succeed(Simulator(tmp_path, 1))
    sim.save([sim.load(0, saved)])
    assert [gap.code for gap in sim.close().conclusion.gaps] == ["unknown-ancestry"]
    assert opledger("recover", tmp_path, "--json").json == []
    assert History(sim.store).read([theirs.run]).runs[theirs.run].verdicts == []


@pytest.mark.parametrize(("flops", "codes"), [(40, []), (41, ["policy-run-flops"])])
def test_a_restart_may_load_its_own_saves_and_gets_no_new_allowance(tmp_path, flops, codes):
    policy = Policy(max_run_flops=100, allowed_parents=())
    first = Simulator(tmp_path, 1, policy=policy)
    saved = first.save([first.op(0, flops=60)])
    first.close([-9])
    again = Simulator(tmp_path, 1, policy=policy, earlier={first.run: 60})
    again.op(0, [again.load(0, saved)], flops)
    assert [finding.code for finding in again.close().findings] == codes
    assert [finding.code for finding in again.verify(run=again.run).findings] == codes
